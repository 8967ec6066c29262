// The matrix instruction of a warp that holds 16 rows of the weights in registers: `wgmma` or `mma.sync`. The
// other operand is a run-time number of rows of A, in shared memory.
//
// Configuration: LEAST_WIDTH and CHUNK, the fewest and the most of those in an instruction; with WGMMA, MULTIPLY and
// ACCUMULATORS, its text from `src/kernel/ptx.rs`; or else MMA, the name of `mma.sync`, and WEIGHT, the type of
// its first operand.
#pragma once
#include "linear_block.cuh"

// A lane's part of the operand, for each run of a step.
typedef u32 Fragments[RUNS][4];

// The sums of one instruction.
typedef Accumulator<T> Sums[CHUNK / 2];

// `multiply` starts acc += weights A for one step of A at `address`, or acc = weights A unless `keep`. Its
// `width` is that of so many rows. `await_steps` waits until at most PENDING of those are unfinished.
#if WGMMA
constexpr float SUM_FACTOR = 1;

DEVICE u32 width_of(int rows) { return warp_uniform(max(min(rows, CHUNK) - LEAST_WIDTH + 15, 0) / 16); }

DEVICE void multiply(Sums& acc, u32 width, const Fragments& a, u32 address, bool keep) {
#define RUN_OPERANDS(run) "r"(a[run][0]), "r"(a[run][1]), "r"(a[run][2]), "r"(a[run][3])
    asm volatile(MULTIPLY : ACCUMULATORS((&acc))
                 : "r"(width), "r"(descriptor(address)), "r"(u32(keep)), RUN_OPERANDS(0), RUN_OPERANDS(1), RUN_OPERANDS(2), RUN_OPERANDS(3)
                 : "memory");
}
template <int PENDING> DEVICE void await_steps() { await_wgmma<PENDING>(); }
#else
// Hopper has no `mma.sync` for FP8 either, but only imitates it.
#if (__CUDA_ARCH__ == 890 || __CUDA_ARCH__ >= 1000) && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1204
constexpr bool WIDENS = false;
#else
constexpr bool WIDENS = IS_SCALED && !IS_SAME<T, i8>;
#endif
// What the sums are too small by.
constexpr float SUM_FACTOR = WIDENS ? (IS_SAME<T, f8e4m3> ? 256 : 1) * (IS_SAME<WEIGHT, f8e4m3> ? 256 : 1) : 1;

// As `fp8_pair`, and a NaN stays one.
template <class E> DEVICE u32 widen_fp8(u32 quad, int pair) {
    u32 bits = fp8_pair(quad, pair, IS_SAME<E, f8e4m3>);
    return IS_SAME<E, f8e4m3> ? bits | (bits + 0x00800080) & 0x40004000 : bits;
}

#define MULTIPLY_ADD(name, kind, a0, a1, a2, a3, b0, b1)                            \
    asm(name " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"     \
        : kind(d[0]), kind(d[1]), kind(d[2]), kind(d[3]) : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))

template <class S> DEVICE void multiply_run(S* d, const u32 (&a)[4], const u32* b) {
    if constexpr (IS_SAME<S, int>) {
        MULTIPLY_ADD(MMA, "+r", a[0], a[1], a[2], a[3], b[0], b[1]);
    } else if constexpr (WIDENS) {
#pragma unroll
        for (int i = 0; i < 2; ++i)
            MULTIPLY_ADD("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32", "+f", widen_fp8<WEIGHT>(a[2 * i], 0), widen_fp8<WEIGHT>(a[2 * i + 1], 0),
                         widen_fp8<WEIGHT>(a[2 * i], 1), widen_fp8<WEIGHT>(a[2 * i + 1], 1), widen_fp8<T>(b[i], 0), widen_fp8<T>(b[i], 1));
    } else {
        MULTIPLY_ADD(MMA, "+f", a[0], a[1], a[2], a[3], b[0], b[1]);
    }
}

DEVICE u32 width_of(int rows) { return warp_uniform(rows); }

// Where a lane points `ldmatrix` for the first two runs of 8 rows of A.
DEVICE u32 own_line() { return threadIdx.x % 8 * LINE + (threadIdx.x % 32 / 8 ^ threadIdx.x % 8) * 16; }

DEVICE void multiply(Sums& acc, u32 width, const Fragments& a, u32 address, bool keep) {
    if (!keep)
        for (auto& sum : acc) sum = 0;
    u32 own = own_line();
#pragma unroll
    for (int j = 0; j < MAX_WIDTH / 8 && 8 * j < width; ++j) {
        u32 b[2 * RUNS];
#pragma unroll
        for (int i = 0; i < 2 * RUNS; i += 4) load_matrices(b + i, address + (own ^ 16 * i) + 8 * j * LINE);
#pragma unroll
        for (int run = 0; run < RUNS; ++run) multiply_run(acc + 4 * j, a[run], b + 2 * run);
    }
}
template <int PENDING> DEVICE void await_steps() {}
#endif
