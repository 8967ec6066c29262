// A block of the linear kernels. Producer warps fill a pipeline in shared memory. Each of eight consumer
// warps takes 16 rows of the weights from it, into the register operand of `wgmma` or `mma.sync`; the other
// operand is a run-time number of rows of A.
//
// Configuration: MAX_WIDTH, the most rows of A in a tile; LEAST_WIDTH and CHUNK, the fewest and the most in an
// instruction; BLOCKS_PER_SM; and either MULTIPLY and ACCUMULATORS, the text of `wgmma` from `src/kernel/ptx.rs`,
// or MMA, the name of `mma.sync`, and WEIGHT, the type of its first operand.
#pragma once
#include "linear_store.cuh"

// A lane's part of the operand, for each run of a step.
typedef u32 Fragments[RUNS][4];

// The sums of one instruction.
typedef Accumulator<T> Sums[CHUNK / 2];

DEVICE void load_matrices(u32* four, u32 address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(four[0]), "=r"(four[1]), "=r"(four[2]), "=r"(four[3]) : "r"(address) : "memory");
}

// `multiply` starts acc += weights A for one step of A at `address`, or acc = weights A unless `keep`. Its
// `width` is that of so many rows. `await_steps` waits until at most PENDING of those are unfinished.
#ifdef MULTIPLY
// The producers give their registers to the consumers, and so need a warpgroup to themselves.
constexpr int THREADS = 32 * (CONSUMER_WARPS + 4), REGISTERS = BLOCKS_PER_SM == 1 ? 232 : 104, PRODUCER_REGISTERS = BLOCKS_PER_SM == 1 ? 40 : 32;
constexpr float SUM_FACTOR = 1;

DEVICE u32 width_of(int rows) { return warp_uniform(max(min(rows, CHUNK) - LEAST_WIDTH + 15, 0) / 16); }

// The low half of a matrix descriptor. Its bits past the address mean nothing with this swizzle.
DEVICE u32 descriptor(u32 address) { return address / 16 & 0x3fff; }

DEVICE void multiply(Sums& acc, u32 width, const Fragments& a, u32 address, bool keep) {
#define RUN_OPERANDS(run) "r"(a[run][0]), "r"(a[run][1]), "r"(a[run][2]), "r"(a[run][3])
    asm volatile(MULTIPLY : ACCUMULATORS((&acc))
                 : "r"(width), "r"(descriptor(address)), "r"(u32(keep)), RUN_OPERANDS(0), RUN_OPERANDS(1), RUN_OPERANDS(2), RUN_OPERANDS(3)
                 : "memory");
}
template <int PENDING> DEVICE void await_steps() { await_wgmma<PENDING>(); }
#else
constexpr int THREADS = 32 * (CONSUMER_WARPS + 2);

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

DEVICE void multiply(Sums& acc, u32 width, const Fragments& a, u32 address, bool keep) {
    if (!keep)
        for (auto& sum : acc) sum = 0;
    u32 lane = threadIdx.x % 32, own = lane % 8 * LINE + (lane / 8 ^ lane % 8) * 16;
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

// False. ptxas would serialise the instructions if it knew that a `multiply` starts from 0.
DEVICE bool never(const LinearParams& p) { return TMA && p.width == 0; }

// How a warp tells the blocks that load for its own that it has finished with a stage. Every lane arrives for
// its own reads, which is as fast as one lane for all. In the other block of a cluster one lane counts for 32.
struct Release {
    u32 shift = 0;  // from a barrier to its twin in the other block, or 0 in the lanes that do not tell it

    DEVICE Release(const LinearParams& p) {
        u32 own = shared_address(shared_memory), other = threadIdx.x % 32 ? cluster_rank(p) : cluster_rank(p) ^ p.cluster_log2;
        if constexpr (TMA) shift = pinned(other == cluster_rank(p) ? 0 : in_block(other, own) - own);
    }

    DEVICE void operator()(Barrier empty) const {
        __syncwarp();
        if constexpr (!TMA) empty.arrive();
        else asm volatile("{ .reg .pred tells; .reg .u32 twin; setp.ne.u32 tells, %1, 0; add.u32 twin, %0, %1;\n"
                          "mbarrier.arrive.shared::cta.b64 _, [%0];\n"
                          "@tells mbarrier.arrive.shared::cluster.b64 _, [twin], 32; }" :: "r"(empty.address), "r"(shift) : "memory");
    }
};

// The whole kernel, whose consumer warps call `consume(warp)`.
template <class Consume> DEVICE void run_block(const LinearParams& p, Consume consume) {
    u32 warp = warp_uniform(threadIdx.x / 32);
    if (threadIdx.x < p.stages) {
        Pipeline own(p);
        own.barrier += 16 * threadIdx.x;
        own.full().init(PRODUCERS);
        own.empty().init(32 * CONSUMER_WARPS << p.cluster_log2);
        if (threadIdx.x == 0) spare_barrier(p).init(1 << 19);
    }
    if (TMA && p.cluster_splits.value > 1 && threadIdx.x < CONSUMER_WARPS) ClusterFixup::arrivals(p, threadIdx.x).init(1);
    make_schedule(p);
    if constexpr (TMA) publish_barriers(p.cluster_log2 || p.cluster_splits.value > 1);
    else __syncthreads();

    if (warp >= CONSUMER_WARPS) {
#ifdef MULTIPLY
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(PRODUCER_REGISTERS));
#endif
        if (warp == CONSUMER_WARPS) produce_weights(p);
        else if (warp == CONSUMER_WARPS + 1) produce_activations(p);
        else if (IS_SCALED && warp == CONSUMER_WARPS + 2) produce_scales(p);
    } else {
#ifdef MULTIPLY
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(REGISTERS));
#endif
        consume(warp);
    }
}
