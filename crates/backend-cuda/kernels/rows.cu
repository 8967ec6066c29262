// Copies the rows of A for a linear kernel, one in each block: gathers them or their columns, or quantises
// them. Configuration: ELEMENT; TARGET, which is the same or else i8 or f8e4m3; MOST_THREADS and HELD_BYTES.
//
// A quantised row has one scale, which takes its greatest magnitude to the greatest code. It is NaN if the row
// is not finite. The codes of each run lie as `quantised_layout.cuh` has those of the weights.
#include "linear_params.cuh"
#include "common.cuh"

constexpr int RUN = 16;

// Four values in a word, to nearest and saturating.
DEVICE u32 round_quad(i8, const float (&x)[4]) {
    u32 bits = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) bits |= (__float2int_rn(fminf(fmaxf(x[i], -127), 127)) & 0xff) << 8 * i;
    return bits;
}
DEVICE u32 round_quad(f8e4m3, const float (&x)[4]) {
    u16 pairs[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pairs[i]) : "f"(x[2 * i]), "f"(x[2 * i + 1]));
    return pairs[0] | u32(pairs[1]) << 16;
}

// The greatest of all threads' values.
DEVICE u32 block_max(u32 value) {
    __shared__ u32 of_warps[MOST_THREADS / 32];
    auto warp_max = [](u32 value) {
#pragma unroll
        for (int distance = 1; distance < 32; distance *= 2) value = max(value, __shfl_xor_sync(~0u, value, distance));
        return value;
    };
    u32 lane = threadIdx.x % 32;
    value = warp_max(value);
    if (lane == 0) of_warps[threadIdx.x / 32] = value;
    __syncthreads();
    return warp_max(lane < blockDim.x / 32 ? of_warps[lane] : 0);
}

// This block's row. If IS_DENSE, it is whole runs that are aligned, and its columns stay in order.
template <bool IS_DENSE> struct Row {
    const T* from;
    const u32* order;

    DEVICE Row(const RowsParams& p) : order(p.order) {
        u32 item = blockIdx.x / p.rows, row = blockIdx.x - item * p.rows;
        from = static_cast<const T*>(p.from.data) + Item{item / p.inner_items, item % p.inner_items}.offset(p.from.batch_strides) + row * p.from.side_stride;
        if (!IS_DENSE && order && p.groups.count) order += u64(min(group_of(p.groups, row), p.groups.count - 1)) * p.k;
    }

    // Columns past the end are 0.
    template <int COUNT> DEVICE Vector<T, COUNT> read(const RowsParams& p, u32 first) const {
        if (IS_DENSE) return *reinterpret_cast<const Vector<T, COUNT>*>(from + first);
        Vector<T, COUNT> values = {};
#pragma unroll
        for (u32 i = 0; i < COUNT; ++i)
            if (first + i < p.k) values.at[i] = from[(order ? order[first + i] : first + i) * p.from.k_stride];
        return values;
    }
};

template <class Source> DEVICE void copy_row(const RowsParams& p, const Source& row, T) {
    constexpr int COUNT = 16 / sizeof(T);
#pragma unroll 1
    for (u32 first = threadIdx.x * COUNT; first < p.k; first += blockDim.x * COUNT) {
        auto values = row.template read<COUNT>(p, first);
#pragma unroll 4
        for (u32 copy = 0; copy < p.top_k; ++copy) {
            int slot = p.slots ? p.slots[blockIdx.x * p.top_k + copy] : blockIdx.x;
            if (slot >= 0) *reinterpret_cast<decltype(values)*>(static_cast<T*>(p.to) + slot * p.pitch + first) = values;
        }
    }
}

template <class Source, class Target> DEVICE void copy_row(const RowsParams& p, const Source& row, Target) {
    // The host gives a row enough threads for each to hold so many runs, up to MOST_THREADS.
    constexpr int HELD = HELD_BYTES / RUN / sizeof(T);
    // Calls `body(run, first)` for the thread's runs. It keeps the first ones, and reads the others anew.
    Vector<T, RUN> held[HELD];
    u32 stride = blockDim.x * RUN;
#pragma unroll
    for (u32 i = 0, first = threadIdx.x * RUN; i < HELD && first < p.k; ++i, first += stride) held[i] = row.template read<RUN>(p, first);
    auto each_run = [&](auto body) {
        u32 first = threadIdx.x * RUN;
#pragma unroll
        for (int i = 0; i < HELD && first < p.k; ++i, first += stride) body(held[i], first);
#pragma unroll 1
        for (; first < p.k; first += stride) body(row.template read<RUN>(p, first), first);
    };
    // As integers, the bits of magnitudes rise to those of infinity and NaN.
    u32 bits = 0;
    each_run([&](const Vector<T, RUN>& run, u32) {
#pragma unroll
        for (int i = 0; i < RUN; ++i) bits = max(bits, __float_as_uint(widen(run.at[i])) & 0x7fffffff);
    });
    constexpr float GREATEST = IS_SAME<Target, i8> ? 127 : 448;
    bits = block_max(bits);
    // The least magnitude keeps the factor finite.
    float magnitude = fmaxf(__uint_as_float(bits), 0x1p-110f), factor = GREATEST / magnitude;
    if (threadIdx.x == 0) p.scales[blockIdx.x] = bits < 0x7f800000 ? magnitude / GREATEST : __uint_as_float(0x7fffffff);
    each_run([&](const Vector<T, RUN>& run, u32 first) {
        Vector<u32, 4> words;
#pragma unroll
        for (int t = 0; t < 4; ++t) {
            auto scaled = [&](int i) { return widen(run.at[2 * t + i]) * factor; };
            words.at[t] = round_quad(Target(), {scaled(0), scaled(8), scaled(1), scaled(9)});
        }
        *reinterpret_cast<Vector<u32, 4>*>(static_cast<Target*>(p.to) + blockIdx.x * p.pitch + first) = words;
    });
}

// Before Hopper, the registers of two such blocks on an SM are too few.
extern "C" __global__ void __launch_bounds__(MOST_THREADS, __CUDA_ARCH__ >= 900 ? 2 : 1) rows(const __grid_constant__ RowsParams p) {
    follow_earlier_kernels();
    if (!p.order && p.from.vectors && p.from.k_stride == 1 && p.k % RUN == 0) copy_row(p, Row<true>(p), TARGET());
    else copy_row(p, Row<false>(p), TARGET());
}
