// The last step of a mixture of experts: each token's weighted sum of its pairs' results, in their order.
// A thread has one run of a row. Configuration: ELEMENT, the type of the results, whose rows are padded to runs.
#include "epilogue.cuh"
#include "linear_params.cuh"

constexpr int RUN = 8;

extern "C" __global__ void __launch_bounds__(128) moe_sum(const __grid_constant__ MixtureParams p) {
    u32 runs = (p.columns + RUN - 1) / RUN;
    u64 index = u64(blockIdx.x) * blockDim.x + threadIdx.x, token = index / runs, col = index % runs * RUN;
    follow_earlier_kernels();
    if (token >= p.tokens) return;
    float sums[RUN] = {};
#pragma unroll 4
    for (u32 place = 0; place < p.top_k.value; ++place) {
        int slot = p.slots[token * p.top_k.value + place];
        float weight[1];
        gather(weight, p.weights, {{}, i64(token), place, false, 0, 1});
        auto terms = *reinterpret_cast<const Vector<T, RUN>*>(static_cast<const T*>(p.results.data) + max(slot, 0) * p.results.row_stride + col);
#pragma unroll
        for (int i = 0; i < RUN; ++i) sums[i] = slot < 0 ? sums[i] : multiply_add(weight[0], widen(terms.at[i]), sums[i]);
    }
    Run run = {{}, i64(token), i64(col), false, 0, int(p.columns - col)};
    with_type(float(), p.output.dtype, [&](auto zero) { scatter(rounded<decltype(zero)>(sums), p.output, run); });
}
