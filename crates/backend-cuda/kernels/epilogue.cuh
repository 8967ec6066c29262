// From accumulators to elements of C, for any type, strides and epilogue. These are run-time values,
// which keeps the number of kernels small; each choice is made once for a run of several elements.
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

// Two values rounded to a type, if that has 16 bits.
template <class E = T> DEVICE u32 round_pair(float low, float high) {
    u32 bits = 0;
    if constexpr (IS_SAME<E, f16>) asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(low), "f"(high));
    if constexpr (IS_SAME<E, bf16>) asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(low), "f"(high));
    return bits;
}

template <class E, class S, int N> DEVICE Vector<E, N> rounded(const S (&values)[N]) {
    Vector<E, N> stored;
#pragma unroll
    for (int i = 0; i < N; ++i) narrow(stored.at[i], values[i]);
    return stored;
}

// Calls `body` with an element of the stored type `dtype`, for accumulators of the first type.
template <class Body> DEVICE void with_type(float, u32 dtype, Body body) {
    if (dtype == F16) body(f16());
    else if (dtype == BF16) body(bf16());
    else body(float());
}
template <class Body> DEVICE void with_type(double, u32, Body body) { body(double()); }
template <class Body> DEVICE void with_type(int, u32, Body body) { body(int()); }

// Every path to C takes the same steps with these, which the compiler may not fuse or split. The bits
// of an element then do not depend on the path.
DEVICE float multiply_add(float x, float y, float z) { return __fmaf_rn(x, y, z); }
DEVICE double multiply_add(double x, double y, double z) { return __fma_rn(x, y, z); }
DEVICE int multiply_add(int x, int y, int z) { return x * y + z; }
DEVICE float times(float x, float y) { return __fmul_rn(x, y); }
DEVICE double times(double x, double y) { return __dmul_rn(x, y); }
DEVICE int times(int x, int y) { return x * y; }
DEVICE float plus(float x, float y) { return __fadd_rn(x, y); }
DEVICE double plus(double x, double y) { return __dadd_rn(x, y); }
DEVICE int plus(int x, int y) { return x + y; }

// Some elements in a line: the first is at (row, col), and the next is below it or to its right.
// Those from `begin` up to `end` are wanted.
struct Run {
    Item item;
    i64 row, col;
    bool downwards;
    int begin, end;

    DEVICE bool has(int place) const { return place >= begin && place < end; }
    DEVICE i64 step(const Matrix& matrix) const { return downwards ? matrix.row_stride : matrix.col_stride; }
    template <class E> DEVICE E* first(const Matrix& matrix) const {
        return static_cast<E*>(matrix.data) + item.offset(matrix.batch_strides) + row * matrix.row_stride + col * matrix.col_stride;
    }
    template <class E, int N> DEVICE bool is_vector(const Matrix& matrix, const E* first) const {
        return step(matrix) == 1 && begin <= 0 && end >= N && u64(first) % alignof(Vector<E, N>) == 0;
    }
};

// Reads a run. The elements that are not wanted are 0.
template <class S, int N> DEVICE void gather(S (&values)[N], const Matrix& matrix, const Run& run) {
    with_type(S(), matrix.dtype, [&](auto zero) {
        using E = decltype(zero);
        const E* from = run.first<E>(matrix);
        if (N > 1 && run.is_vector<E, N>(matrix, from)) {
            Vector<E, N> stored = *reinterpret_cast<const Vector<E, N>*>(from);
#pragma unroll
            for (int i = 0; i < N; ++i) values[i] = widen(stored.at[i]);
        } else {
            E stored[N];
#pragma unroll
            for (int i = 0; i < N; ++i, from += run.step(matrix)) stored[i] = run.has(i) ? *from : zero;
#pragma unroll
            for (int i = 0; i < N; ++i) values[i] = widen(stored[i]);
        }
    });
}

template <class E, int N> DEVICE void scatter(const Vector<E, N>& stored, const Matrix& matrix, const Run& run, i64 offset = 0) {
    E* to = run.first<E>(matrix) + offset;
    if (N > 1 && run.is_vector<E, N>(matrix, to)) {
        *reinterpret_cast<Vector<E, N>*>(to) = stored;
    } else {
#pragma unroll
        for (int i = 0; i < N; ++i, to += run.step(matrix))
            if (run.has(i)) *to = stored.at[i];
    }
}

// Applies the epilogue to N elements and stores them: a run, or any place with a `gather` and a `scatter`.
// `fetch(values, is_up)` gives their accumulators, or those of up. The loops are rolled to keep the code short.
template <class S, int N, class Place = Run, class Fetch> DEVICE void finish(const Epilogue& e, const Place& run, u32 split, Fetch fetch) {
    S values[N], ups[N] = {}, terms[N];
#pragma unroll 1
    for (int is_up = e.gated;; --is_up) {
        fetch(values, is_up);
#pragma unroll
        for (int i = 0; i < N; ++i) terms[i] = -S(0);
        if (e.biases[is_up].data) gather(terms, e.biases[is_up], run);
#pragma unroll
        for (int i = 0; i < N; ++i) values[i] = multiply_add(values[i], S(e.alpha), terms[i]);
        if (!is_up) break;
#pragma unroll
        for (int i = 0; i < N; ++i) ups[i] = values[i];
    }
    if (e.beta != 0.0) {
        gather(terms, e.c, run);
#pragma unroll
        for (int i = 0; i < N; ++i) values[i] = multiply_add(terms[i], S(e.beta), values[i]);
    }
    clamp_for<N>(e.activation, values, ups, true);
    activate<N>(e.activation, values);
    if (e.gated) {
#pragma unroll
        for (int i = 0; i < N; ++i) values[i] = times(values[i], ups[i]);
    }
    if (e.residual.data) {
        gather(terms, e.residual, run);
#pragma unroll
        for (int i = 0; i < N; ++i) values[i] = plus(values[i], terms[i]);
    }
    with_type(S(), e.c.dtype, [&](auto zero) { scatter(rounded<decltype(zero)>(values), e.c, run, split * e.split_stride); });
}

// A warp passes its accumulators through shared memory in blocks of 16 x 32, so that its lanes store
// side by side whichever way the matrix instruction dealt them out.
constexpr int BLOCK_ROWS = 16, BLOCK_COLS = 32;

// Finishes the block at (row, col) of the raster, from its row and column `begin` up to `end`. The warp
// has just written it to shared memory, where `at(r, j)` points to an accumulator; fours are aligned.
template <class S, int RUN, class At>
DEVICE void finish_block(const Epilogue& e, const WorkTile& work, i64 row, i64 col, int2 begin, int2 end, At at) {
    if (e.gated) col /= 2, begin.y /= 2, end.y /= 2;
    end = {int(min(e.sides[0] - row, i64(end.x))), int(min(e.sides[1] - col, i64(end.y)))};
    // Lanes side by side take neighbours in memory: vectors of a row, or single elements of a row or column.
    bool by_column = e.c.row_stride == 1 && e.c.col_stride != 1, downwards = !by_column && !e.vectors;
    int lane = thread_index() % 32, cols_log2 = e.gated ? 4 : 5, runs_log2 = cols_log2 - (RUN == 8 ? 3 : 2);
    auto read_along = [&](S (&values)[RUN], int r, int j) {
#pragma unroll
        for (int i = 0; i < RUN; i += 4) {
            Vector<S, 4> four = *reinterpret_cast<const Vector<S, 4>*>(at(r, j + i));
#pragma unroll
            for (int part = 0; part < 4; ++part) values[i + part] = four.at[part];
        }
    };
    __syncwarp();
    // The usual block gets a short way, without a test for each run.
    if (e.is_plain && e.vectors && begin.x <= 0 && begin.y <= 0 && end.y % RUN == 0) {
        constexpr int ABREAST = BLOCK_COLS / RUN, DOWN = 32 / ABREAST;
        int r = lane / ABREAST, j = lane % ABREAST * RUN, rows = j < end.y ? end.x : 0;
        with_type(S(), e.c.dtype, [&](auto zero) {
            using E = decltype(zero);
            E* to = Run{work.item, row + r, col + j}.first<E>(e.c) + work.split * e.split_stride;
#pragma unroll
            for (int down = 0; down < BLOCK_ROWS; down += DOWN, to += DOWN * e.c.row_stride) {
                S values[RUN];
                read_along(values, r + down, j);
                if (r + down < rows) *reinterpret_cast<Vector<E, RUN>*>(to) = rounded<E>(values);
            }
        });
        return __syncwarp();
    }
#pragma unroll 1
    for (int index = lane; index < BLOCK_ROWS << runs_log2; index += 32) {
        int r = index >> runs_log2, j = (index - (r << runs_log2)) * RUN;
        if (by_column) r = index % BLOCK_ROWS, j = index / BLOCK_ROWS * RUN;
        if (downwards) r = (index >> cols_log2) * RUN, j = index & ((1 << cols_log2) - 1);
        Run run = {{opaque(work.item.outer), opaque(work.item.inner)}, row + r, col + j, downwards, downwards ? begin.x - r : begin.y - j, downwards ? end.x - r : end.y - j};
        if (run.end <= 0 || (downwards ? j < begin.y || j >= end.y : r < begin.x || r >= end.x)) continue;
        finish<S, RUN>(e, run, work.split, [&](S (&values)[RUN], int is_up) {
            int line = e.gated ? gate_line(j) + is_up * GATE_LINES : j;
            if (!downwards) return read_along(values, r, line);
#pragma unroll
            for (int i = 0; i < RUN; ++i) values[i] = *at(r + i, line);
        });
    }
    __syncwarp();
}
