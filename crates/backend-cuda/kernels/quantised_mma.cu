// A few rows of activations times quantised weights, which are decoded in registers, from sm_80.
//
// The weights are the 16-row operand of `mma.sync`, and up to 8 rows of activations the other. Its terms
// may be in any order that both share, so a lane's quad fills one instruction's four places along k.
// A block takes two strips: neighbours, or one of the gate and one of up. Its warps take their steps in
// turn, and their sums are added in a fixed order.
// Configuration: that of `quantised.cuh`; ELEMENT; TILES, each of 8 rows; and MMA, the instruction's name.
#include "quantised.cuh"

constexpr int STRIPS = 2, ROWS = 8 * TILES;
// As in `src/quantised/plan.rs`: the warps whose registers fill an SM, and the sums of one row, padded
// against bank conflicts.
constexpr int MOST_WARPS = TILES < 4 ? 16 : 12, PITCH = STRIPS * STRIP + 4;
// The turns of a warp by which its requests to L2 run ahead.
constexpr u32 AHEAD = 3;

extern __shared__ __align__(16) float sums[];

DEVICE void prefetch_l2(const u8* line) { asm volatile("prefetch.global.L2 [%0];" :: "l"(line)); }

DEVICE u32 round_pair(float low, float high) {
    u32 bits;
    if constexpr (IS_SAME<T, f16>) asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(low), "f"(high));
    else asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(low), "f"(high));
    return bits;
}

DEVICE void instruction(float (&d)[4], const u32* a, const u32* b) {
    asm(MMA " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// The 16 activations from `column` on of one row in each tile, in the weights' order. Others are 0.
DEVICE void load_activations(const MmaParams& p, u32 row, u32 column, Vector<u32, 8> (&x)[TILES]) {
    const Weights& w = p.weights;
    const u16* first = static_cast<const u16*>(p.a.data) + row * p.a.side_stride;
    auto has = [&](int tile) { return row + 8 * tile < u32(p.epilogue.sides[0]); };
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) x[tile] = {};
    if (p.a.vectors && column + 16 <= w.k) {
#pragma unroll
        for (int tile = 0; tile < TILES; ++tile)
            if (has(tile)) x[tile] = *reinterpret_cast<const Vector<u32, 8>*>(first + tile * p.a.stride_8 + column);
        return;
    }
    // A rolled loop, which spares registers. They cannot be indexed, so each pair is pushed in from the end.
#pragma unroll 1
    for (u32 place = column; place < column + 16; place += 2) {
        u32 pairs[TILES] = {};
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            u32 own = min(place + i, w.k - 1);
            const u16* from = first + (w.order ? __ldg(w.order + own) : own) * p.a.k_stride;
#pragma unroll
            for (int tile = 0; tile < TILES; ++tile) pairs[tile] |= u32(has(tile) && place + i < w.k ? from[tile * p.a.stride_8] : 0) << 16 * i;
        }
#pragma unroll
        for (int i = 0; i < 8 * TILES; ++i) x[i / 8].at[i % 8] = i % 8 == 7 ? pairs[i / 8] : x[i / 8].at[i % 8 + 1];
    }
}

extern "C" __global__ void __launch_bounds__(32 * MOST_WARPS, 1) quantised_mma(const __grid_constant__ MmaParams p) {
    const Weights& w = p.weights;
    const Epilogue& e = p.epilogue;
    u32 lane = opaque(threadIdx.x % 32), warp = threadIdx.x / 32, warps = blockDim.x / 32;
    u32 across = quotient(blockIdx.x, p.passes), top = (blockIdx.x - across * p.passes.value) * ROWS;
    u32 first = e.gated ? across : STRIPS * across, second = e.gated ? first + u32(e.sides[1]) / STRIP : min(first + 1, w.strips - 1);
    const u8* const strips[STRIPS] = {opaque(w.data + first * w.strip_bytes), opaque(w.data + second * w.strip_bytes)};

    // No kernel writes the weights, so they are asked for while the one before still runs.
    const u8* own_line = (lane / 16 ? strips[1] : strips[0]) + lane % 16 * 128;
    auto prefetch_step = [&](u32 step) {
        if (step < w.steps && lane % 16 < STEP_BYTES / 128) prefetch_l2(own_line + step * STEP_BYTES);
    };
    Codes codes[STRIPS], next[STRIPS];
    auto load_step = [&](u32 step) {
#pragma unroll
        for (int s = 0; s < STRIPS; ++s) next[s].load(strips[s], min(step, w.steps - 1), lane);
    };
    load_step(warp);
    for (u32 byte = w.steps * STEP_BYTES + warp * 16 * 128; byte + lane % 16 * 128 < w.strip_bytes; byte += warps * 16 * 128) prefetch_l2(own_line + byte);
#pragma unroll
    for (u32 turn = 1; turn < AHEAD; ++turn) prefetch_step(warp + turn * warps);
    float entry = w.table[lane % 16], acc[STRIPS][TILES][4] = {};
    follow_earlier_kernels();

#pragma unroll 1
    for (u32 step = warp; step < w.steps; step += warps) {
        Vector<u32, 8> x[TILES];
        load_activations(p, top + lane / 4, step * STEP + lane % 4 * 16, x);
        Decoder<STRIPS> decoder(w, strips, step, lane);
#pragma unroll
        for (int s = 0; s < STRIPS; ++s) codes[s] = next[s];
        load_step(step + warps);
        prefetch_step(step + AHEAD * warps);
        decoder.prepare(w);
#pragma unroll
        for (int index = 0; index < 4; ++index)
#pragma unroll
            for (int s = 0; s < STRIPS; ++s) {
                u32 a[4];
#pragma unroll
                for (int row = 0; row < 2; ++row) {
                    float quad[4];
                    decoder.quad(w, entry, codes[s], s, row, index, quad);
                    a[row] = round_pair(quad[0], quad[1]), a[row + 2] = round_pair(quad[2], quad[3]);
                }
#pragma unroll
                for (int tile = 0; tile < TILES; ++tile) instruction(acc[s][tile], a, x[tile].at + 2 * index);
            }
    }

    // A lane has columns g and g + 8 of C in rows 2 t and 2 t + 1 of each tile.
#pragma unroll
    for (int s = 0; s < STRIPS; ++s)
#pragma unroll
        for (int i = 0; i < 4 * TILES; ++i)
            sums[(warp * ROWS + i / 4 * 8 + lane % 4 * 2 + i % 2) * PITCH + s * STRIP + lane / 4 + i % 4 / 2 * 8] = acc[s][i / 4][i % 4];
    __syncthreads();
    u32 runs_log2 = e.gated ? 2 : 3, rows = min(u32(e.sides[0]) - top, u32(ROWS));
#pragma unroll 1
    for (u32 index = threadIdx.x; index < rows << runs_log2; index += blockDim.x) {
        u32 row = index >> runs_log2, left = (index - (row << runs_log2)) * 4;
        i64 col = i64(first) * STRIP + left;
        if (col >= e.sides[1]) continue;
        finish<float, 4>(e, {{0, 0}, top + row, col, false, 0, int(e.sides[1] - col)}, 0, [&](float (&values)[4], int is_up) {
            for (float& value : values) value = 0;
#pragma unroll 4
            for (u32 from = 0; from < warps; ++from) {
                Vector<float, 4> part = *reinterpret_cast<const Vector<float, 4>*>(sums + (from * ROWS + row) * PITCH + is_up * STRIP + left);
#pragma unroll
                for (int i = 0; i < 4; ++i) values[i] += part.at[i];
            }
        });
    }
}
