// Copies the rows of A for a linear kernel, one in each block: gathers them or their columns, or quantises
// them. Configuration: ELEMENT, and TARGET, which is the same or else i8 or f8e4m3.
//
// A quantised row has one scale, which takes its greatest magnitude to the greatest code. It is NaN if the row
// is not finite. The codes of each run lie as `quantised_layout.cuh` has those of the weights.
#include "linear_params.cuh"
#include "common.cuh"

constexpr int THREADS = 128, RUN = 16;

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
    __shared__ u32 of_warps[THREADS / 32];
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) value = max(value, __shfl_xor_sync(~0u, value, distance));
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = value;
    __syncthreads();
    for (u32 other : of_warps) value = max(value, other);
    return value;
}

template <class Target> DEVICE void copy_row(const RowsParams& p) {
    u32 item = blockIdx.x / p.rows, row = blockIdx.x - item * p.rows;
    int slot = p.slots ? p.slots[row] : blockIdx.x;
    u32 group = p.order && p.groups.count ? min(group_of(p.groups, row), p.groups.count - 1) : 0;
    if (slot < 0) return;
    const T* from = static_cast<const T*>(p.from.data) + Item{item / p.inner_items, item % p.inner_items}.offset(p.from.batch_strides) + row / p.top_k * p.from.side_stride;
    auto* to = reinterpret_cast<Vector<Target, RUN>*>(static_cast<Target*>(p.to) + slot * p.pitch);
    auto read = [&](u32 first) {
        if (!p.order && p.from.vectors && p.from.k_stride == 1 && first + RUN <= p.k) return *reinterpret_cast<const Vector<T, RUN>*>(from + first);
        Vector<T, RUN> run = {};
#pragma unroll
        for (u32 i = 0; i < RUN; ++i)
            if (first + i < p.k) run.at[i] = from[(p.order ? p.order[u64(group) * p.k + first + i] : first + i) * p.from.k_stride];
        return run;
    };
    if constexpr (IS_SAME<T, Target>) {
        for (u32 first = threadIdx.x * RUN; first < p.k; first += THREADS * RUN) to[first / RUN] = read(first);
    } else {
        // Calls `body(run, first)` for the thread's runs. It keeps the first ones, and reads the others anew.
        constexpr int HELD = 8 / sizeof(T), STRIDE = THREADS * RUN;
        Vector<T, RUN> held[HELD];
#pragma unroll
        for (u32 i = 0, first = threadIdx.x * RUN; i < HELD && first < p.k; ++i, first += STRIDE) held[i] = read(first);
        auto each_run = [&](auto body) {
            u32 first = threadIdx.x * RUN;
#pragma unroll
            for (int i = 0; i < HELD && first < p.k; ++i, first += STRIDE) body(held[i], first);
#pragma unroll 1
            for (; first < p.k; first += STRIDE) body(read(first), first);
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
        if (threadIdx.x == 0) p.scales[slot] = bits < 0x7f800000 ? magnitude / GREATEST : __uint_as_float(0x7fffffff);
        each_run([&](const Vector<T, RUN>& run, u32 first) {
            Vector<u32, 4> words;
#pragma unroll
            for (int t = 0; t < 4; ++t) {
                auto scaled = [&](int i) { return widen(run.at[2 * t + i]) * factor; };
                words.at[t] = round_quad(Target(), {scaled(0), scaled(8), scaled(1), scaled(9)});
            }
            *reinterpret_cast<Vector<u32, 4>*>(to + first / RUN) = words;
        });
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 4) rows(const __grid_constant__ RowsParams p) {
    follow_earlier_kernels();
    copy_row<TARGET>(p);
}
