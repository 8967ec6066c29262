// Copies an operand into dense lines that start on 16 bytes, which TMA and vector loads need.
// Configuration: ELEMENT, an unsigned integer of the element's size; and TRANSPOSED, if the source is
// contiguous across the lines rather than along them.
#include "common.cuh"

constexpr int VECTOR = 16 / sizeof(T), THREADS = 256;
// The tile of one block, as in `src/launch/repack.rs`.
constexpr int LINES = TRANSPOSED ? 64 : 32, LENGTH = TRANSPOSED ? 64 : 32 * VECTOR;

extern "C" __global__ void __launch_bounds__(THREADS) repack(const __grid_constant__ Repack p) {
    u32 strip = blockIdx.x / p.tiles_along, item = strip / p.tiles_down, outer = item / p.inner_items;
    i64 top = i64(strip - item * p.tiles_down) * LINES, left = i64(blockIdx.x - strip * p.tiles_along) * LENGTH;
    int lines = int(min(p.lines - top, i64(LINES))), length = int(min(p.length - left, i64(LENGTH + 2 * VECTOR)));
    i64 item_offset = Item{outer, item - outer * p.inner_items}.offset(p.batch_strides);
    const T* from = static_cast<const T*>(p.from) + item_offset + top * p.line_stride + left * p.step;
    T* to = static_cast<T*>(p.to) + item * p.item_stride + left;
    auto to_line = [&](int line) { return to + (p.gated ? gate_line(top + line) : top + line) * p.pitch; };
    follow_earlier_kernels();

#if TRANSPOSED
    __shared__ T tile[LINES][LENGTH + (sizeof(T) < 4 ? 4 / sizeof(T) : 1)];
    constexpr int EACH = LINES * LENGTH / THREADS;
    T held[EACH];
    int line = threadIdx.x % LINES, first = threadIdx.x / LINES * EACH;
#pragma unroll
    for (int i = 0; i < EACH; ++i) held[i] = line < lines && first + i < length ? from[line * p.line_stride + (first + i) * p.step] : 0;
#pragma unroll
    for (int i = 0; i < EACH; ++i) tile[line][first + i] = held[i];
    __syncthreads();
#pragma unroll
    for (int index = threadIdx.x * VECTOR; index < LINES * LENGTH; index += THREADS * VECTOR) {
        int line = index / LENGTH, at = index % LENGTH;
        Vector<T, VECTOR> vector;
#pragma unroll
        for (int i = 0; i < VECTOR; ++i) vector.at[i] = tile[line][at + i];
        if (line < lines && at < length) *reinterpret_cast<Vector<T, VECTOR>*>(to_line(line) + at) = vector;
    }
#else
    constexpr int EACH = LINES / (THREADS / 32);
    int first = threadIdx.x / 32 * EACH, at = threadIdx.x % 32 * VECTOR;
    if (at >= length) return;
    // Inner vectors are read as five aligned words and shifted. Those at the ends of a line go by
    // elements, so that nothing outside it is read. All loads start before any is used.
    bool inner = p.step == 1 && left + at > 0 && at + VECTOR + 4 <= length;
    auto start = [&](int i) { return from + min(first + i, lines - 1) * p.line_stride + at * p.step; };
    u32 words[EACH][5] = {};
    union { u32 words[4]; Vector<T, VECTOR> elements; uint4 whole; } held[EACH];
#pragma unroll
    for (int i = 0; i < EACH; ++i)
#pragma unroll
        for (int j = 0; j < (sizeof(T) < 4 ? 5 : 4); ++j)
            if (inner) words[i][j] = reinterpret_cast<const u32*>(u64(start(i)) & ~3ull)[j];
    if (!inner) {
#pragma unroll
        for (int i = 0; i < EACH; ++i)
#pragma unroll
            for (int j = 0; j < VECTOR; ++j) held[i].elements.at[j] = at + j < length ? start(i)[j * p.step] : 0;
    }
#pragma unroll
    for (int i = 0; i < EACH; ++i) {
#pragma unroll
        for (int j = 0; inner && j < 4; ++j) held[i].words[j] = __funnelshift_r(words[i][j], words[i][j + 1], u32(u64(start(i))) % 4 * 8);
        if (first + i < lines) *reinterpret_cast<uint4*>(to_line(first + i) + at) = held[i].whole;
    }
#endif
}
