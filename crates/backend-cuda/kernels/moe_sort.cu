// Sorts the pairs of a mixture of experts by expert, and otherwise keeps their order. Each block reads all
// pairs and gives slots to those of one expert, so that no block waits for another. A pair whose expert does
// not exist gets slot -1.
#include "linear_params.cuh"
#include "common.cuh"

// A warp reads 32 pairs in a step. It has the loads of so many steps in flight, and remembers what so many found.
constexpr int WARPS = 32, IN_FLIGHT = 8, REMEMBERED = 128;

extern "C" __global__ void __launch_bounds__(32 * WARPS) moe_sort(const __grid_constant__ MixtureParams p) {
    __shared__ u32 earlier[WARPS], own[WARPS], found[WARPS][REMEMBERED];
    u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32, pairs = p.tokens * p.top_k.value, steps = (pairs + 32 * WARPS - 1) / (32 * WARPS);
    auto pair_of = [&](u32 step) { return (warp * steps + step) * 32 + lane; };
    auto exists = [&](u32 step) { return step < steps && pair_of(step) < pairs; };
    // Negative experts count as large ones.
    auto expert_of = [&](u32 step) {
        u32 token = quotient(pair_of(step), p.top_k), place = pair_of(step) - token * p.top_k.value;
        return exists(step) ? static_cast<const u32*>(p.experts.data)[token * p.experts.row_stride + place * p.experts.col_stride] : ~0u;
    };
    auto warp_sum = [](u32 value) {
#pragma unroll
        for (int distance = 1; distance < 32; distance *= 2) value += __shfl_xor_sync(~0u, value, distance);
        return value;
    };
    follow_earlier_kernels();
    u32 before = 0, count = 0;
#pragma unroll 1
    for (u32 first = 0; first < steps; first += IN_FLIGHT) {
        u32 experts[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; ++i) experts[i] = expert_of(first + i);
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; ++i) {
            u32 lanes = __ballot_sync(~0u, experts[i] == blockIdx.x);
            before += experts[i] < blockIdx.x, count += __popc(lanes);
            if (lane == 0 && first < REMEMBERED) found[warp][first + i] = lanes;
            if (blockIdx.x == 0 && experts[i] >= p.count && exists(first + i)) p.slots[pair_of(first + i)] = -1;
        }
    }
    before = warp_sum(before);
    if (lane == 0) earlier[warp] = before, own[warp] = count;
    __syncthreads();
    u32 slot = warp_sum(earlier[lane] + (lane < warp ? own[lane] : 0)), end = slot + count;
    if (threadIdx.x == 32 * WARPS - 1) p.ends[blockIdx.x] = end;
#pragma unroll 1
    for (u32 step = 0; step < steps && slot < end; ++step) {
        u32 lanes = step < REMEMBERED ? found[warp][step] : __ballot_sync(~0u, expert_of(step) == blockIdx.x);
        if (lanes >> lane & 1) p.slots[pair_of(step)] = slot + __popc(lanes & ((1 << lane) - 1));
        slot += __popc(lanes);
    }
}
