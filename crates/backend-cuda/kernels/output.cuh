// From sums to elements of C, for any type, strides and epilogue. These are run-time values, which
// keeps the number of kernels small; each choice is made once for a run of several elements.
#pragma once
#include "activation.cuh"

template <class T> DEVICE void narrow(T& out, T x) { out = x; }
DEVICE void narrow(f16& out, float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(out.bits) : "f"(x)); }
DEVICE void narrow(bf16& out, float x) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(out.bits) : "f"(x));
#else
    u32 bits = __float_as_uint(x);
    out.bits = x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}

// Calls `body` with an element of the stored type that `code` names.
template <class Body> DEVICE void with_type(float, u32 code, Body body) {
    if (code == F16) body(f16());
    else if (code == BF16) body(bf16());
    else body(float());
}
template <class S, class Body> DEVICE void with_type(S, u32, Body body) { body(S()); }

// A set of the places in a run of elements: those from `begin` up to `end`.
struct Places {
    u32 bits;
    DEVICE Places(int begin, int end) : bits(~0u << min(max(begin, 0), 31) & ~(~0u << min(max(end, 0), 31))) {}
    DEVICE bool has(int place) const { return bits >> place & 1; }
};

// Reads the `wanted` ones of N elements that lie `step` apart; the rest are 0.
template <class S, int N>
DEVICE void gather(S (&values)[N], const void* data, u32 type, i64 offset, i64 step, Places wanted) {
    with_type(S(), type, [&](auto zero) {
        auto* first = static_cast<const decltype(zero)*>(data) + offset;
        decltype(zero) stored[N];
#pragma unroll
        for (int i = 0; i < N; ++i) stored[i] = wanted.has(i) ? first[i * step] : zero;
#pragma unroll
        for (int i = 0; i < N; ++i) values[i] = widen(stored[i]);
    });
}

// Finishes and stores the `wanted` ones of N sums. The first is at (row, col), and each next one
// is (down, across) further on.
template <class S, int N>
DEVICE void finish(const Output& c, S (&sums)[N], Places wanted, i64 slab, i64 row, i64 col, int down, int across) {
    i64 offset = slab * c.batch_stride + row * c.row_stride + col * c.col_stride;
    i64 step = down * c.row_stride + across * c.col_stride;
    S alpha = S(c.alpha), beta = S(c.beta), terms[N];
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] *= alpha;
    if (c.beta != 0.0) {
        gather(terms, c.data, c.type, offset, step, wanted);
#pragma unroll
        for (int i = 0; i < N; ++i) sums[i] += beta * terms[i];
    }
    if (c.bias) {
        gather(terms, c.bias, c.bias_type, row * c.bias_row_stride + col * c.bias_col_stride,
               down * c.bias_row_stride + across * c.bias_col_stride, wanted);
#pragma unroll
        for (int i = 0; i < N; ++i) sums[i] += terms[i];
    }
    activate(c.activation, sums);
    with_type(S(), c.type, [&](auto element) {
        auto* first = static_cast<decltype(element)*>(c.data) + offset;
#pragma unroll
        for (int i = 0; i < N; ++i) {
            narrow(element, sums[i]);
            if (wanted.has(i)) first[i * step] = element;
        }
    });
}

// A warp passes its sums through shared memory in blocks of 16 x 32, so that its lanes store
// side by side whichever way the matrix unit dealt them out.
constexpr int BLOCK_ROWS = 16, BLOCK_COLS = 32, BLOCK_PITCH = 36;

// Finishes the block at (row, col), from its row and column `begin` up to `end`. The warp has just
// written it to shared memory, where `read(r, j)` finds a sum.
template <class Read> DEVICE void finish_block(const Output& c, i64 slab, i64 row, i64 col, int2 begin, int2 end, Read read) {
    constexpr int RUN = 8;
    int lane = threadIdx.x % 32;
    bool by_column = c.row_stride == 1 && c.col_stride != 1;
    __syncwarp();
#pragma unroll 1
    for (int start = 0; start < BLOCK_ROWS; start += RUN) {
        int r = by_column ? lane % 16 : start, j = by_column ? lane / 16 * 16 + start : lane;
        if (by_column ? r < begin.x || r >= end.x : j < begin.y || j >= end.y) continue;
        decltype(read(0, 0)) sums[RUN];
#pragma unroll
        for (int i = 0; i < RUN; ++i) sums[i] = read(by_column ? r : r + i, by_column ? j + i : j);
        Places wanted = by_column ? Places(begin.y - j, end.y - j) : Places(begin.x - r, end.x - r);
        finish(c, sums, wanted, slab, row + r, col + j, !by_column, by_column);
    }
    __syncwarp();
}

// Finishes a warp's ROWS x COLS sums, which start at (row, col). `stage(i, j)` writes block (i, j) to
// `block`. The loop is rolled, to keep one copy of `finish`; only `stage` is unrolled, since it
// indexes registers.
template <int ROWS, int COLS, class S, class Stage>
DEVICE void finish_warp_tile(const Output& c, const Grid& grid, i64 slab, i64 row, i64 col, S* block, Stage stage) {
    constexpr int ACROSS = (COLS + BLOCK_COLS - 1) / BLOCK_COLS, BLOCKS = ROWS / BLOCK_ROWS * ACROSS;
    int rows = int(min(grid.m - row, i64(ROWS))), cols = int(min(grid.n - col, i64(COLS)));
#pragma unroll 1
    for (int index = 0; index < BLOCKS; ++index) {
        int top = index / ACROSS * BLOCK_ROWS, left = index % ACROSS * BLOCK_COLS;
        if (top >= rows || left >= cols) continue;
#pragma unroll
        for (int known = 0; known < BLOCKS; ++known)
            if (index == known) stage(known / ACROSS, known % ACROSS);
        auto read = [&](int r, int j) { return block[r * BLOCK_PITCH + j]; };
        finish_block(c, slab, row + top, col + left, {0, 0}, {rows - top, cols - left}, read);
    }
}
