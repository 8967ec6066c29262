// A block of the linear kernels. Producer warps fill a pipeline in shared memory, and eight consumer warps
// multiply and store. Configuration: MAX_WIDTH, the most rows of A in a tile, and BLOCKS_PER_SM.
#pragma once
#include "linear_store.cuh"

// With `wgmma` the producers give their registers to the consumers, and so need a warpgroup to themselves.
constexpr int THREADS = 32 * (CONSUMER_WARPS + (TMA ? 4 : 2));
constexpr int REGISTERS = BLOCKS_PER_SM == 1 ? 232 : 104, PRODUCER_REGISTERS = BLOCKS_PER_SM == 1 ? 40 : 32;

// For lambdas, which the compiler would stop inlining in a kernel this large.
#define INLINE __attribute__((always_inline))

// The low half of a matrix descriptor. Its bits past the address mean nothing with a swizzle.
DEVICE u32 descriptor(u32 address) { return address / 16 & 0x3fff; }

// False, which the compiler cannot tell. ptxas would serialise `wgmma` if it knew that a sum starts from 0.
DEVICE bool opaque_false(const LinearParams& p) { return TMA && p.width == 0; }

// The scale of packed 8-bit weights that starts at a `byte` of a word. It has no branch.
DEVICE float packed_scale(u32 kind, u32 word, u32 byte) {
    u16 half = word >> 8 * byte;
    float of_f16 = widen(f16{half}), other = kind == SCALE_F32 ? __uint_as_float(word) : widen(bf16{half});
    fence_register(of_f16);
    return kind == SCALE_F16 ? of_f16 : other;
}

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
#if TMA
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(PRODUCER_REGISTERS));
#endif
        if (warp == CONSUMER_WARPS) produce_weights(p);
        else if (warp == CONSUMER_WARPS + 1) produce_activations(p);
        else if (IS_SCALED && warp == CONSUMER_WARPS + 2) produce_scales(p);
    } else {
#if TMA
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(REGISTERS));
#endif
        consume(warp);
    }
}
