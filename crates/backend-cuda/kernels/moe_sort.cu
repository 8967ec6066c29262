// Sorts the pairs of a mixture of experts by expert, and otherwise keeps their order. Each block reads all
// pairs and gives slots to those of one expert, so that no block waits for another. A pair whose expert does
// not exist gets slot -1.
#include "linear_params.cuh"
#include "common.cuh"

constexpr int WARPS = 32;

extern "C" __global__ void __launch_bounds__(32 * WARPS) moe_sort(const __grid_constant__ MixtureParams p) {
    __shared__ u32 earlier[WARPS], own[WARPS];
    u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32, pairs = p.tokens * p.top_k, share = (pairs + 32 * WARPS - 1) / (32 * WARPS) * 32;
    // Calls `body(pair, expert)` for this warp's share, in all lanes. Negative experts count as large ones.
    auto each_pair = [&](auto body) {
#pragma unroll 8
        for (u32 pair = warp * share + lane; pair - lane < min((warp + 1) * share, pairs); pair += 32) {
            u32 token = pair / p.top_k;
            const u32* at = static_cast<const u32*>(p.experts.data) + token * p.experts.row_stride + (pair - token * p.top_k) * p.experts.col_stride;
            body(pair, pair < pairs ? *at : ~0u);
        }
    };
    auto warp_sum = [](u32 value) {
#pragma unroll
        for (int distance = 1; distance < 32; distance *= 2) value += __shfl_xor_sync(~0u, value, distance);
        return value;
    };
    follow_earlier_kernels();
    u32 before = 0, count = 0;
    each_pair([&](u32, u32 expert) { before += expert < blockIdx.x, count += expert == blockIdx.x; });
    before = warp_sum(before), count = warp_sum(count);
    if (lane == 0) earlier[warp] = before, own[warp] = count;
    __syncthreads();
    u32 slot = warp_sum(earlier[lane] + (lane < warp ? own[lane] : 0));
    if (threadIdx.x == 32 * WARPS - 1) p.ends[blockIdx.x] = slot + count;
    if (count == 0 && blockIdx.x > 0) return;
    each_pair([&](u32 pair, u32 expert) {
        u32 lanes = __ballot_sync(~0u, expert == blockIdx.x);
        if (expert == blockIdx.x) p.slots[pair] = slot + __popc(lanes & ((1 << lane) - 1));
        else if (blockIdx.x == 0 && expert >= p.count && pair < pairs) p.slots[pair] = -1;
        slot += __popc(lanes);
    });
}
