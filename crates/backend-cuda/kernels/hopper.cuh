// Hopper's barriers, clusters and tensor copies (TMA).
#pragma once
#include "common.cuh"

struct alignas(64) TensorMap { u64 opaque[16]; };

// An mbarrier, by its address in shared memory.
struct Barrier {
    u32 address;

    DEVICE void init(u32 arrivals) const {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(address), "r"(arrivals) : "memory");
    }

    // Waits until the phase of this parity is over. A new barrier counts as past an odd one.
    DEVICE void wait(u32 parity) const {
        asm volatile("{\n.reg .pred done;\nagain:\nmbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n@!done bra again;\n}"
                     :: "r"(address), "r"(parity) : "memory");
    }

    // Arrives, and keeps the phase open until copies have delivered `bytes`.
    DEVICE void expect(u32 bytes) const {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(address), "r"(bytes) : "memory");
    }

    // Where `chosen`, arrives at this barrier's twin in block `rank` of the cluster.
    DEVICE void arrive_in(u32 rank, bool chosen) const {
        asm volatile("{\n.reg .pred chosen;\n.reg .b32 twin;\nsetp.ne.u32 chosen, %2, 0;\n"
                     "mapa.shared::cluster.u32 twin, %0, %1;\n"
                     "@chosen mbarrier.arrive.shared::cluster.b64 _, [twin];\n}"
                     :: "r"(address), "r"(rank), "r"(u32(chosen)) : "memory");
    }
};

// Makes new barriers visible to the block, to its copies and, if there is one, to the cluster.
DEVICE void publish_barriers(bool clustered) {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    __syncthreads();
    if (clustered) asm volatile("barrier.cluster.arrive.relaxed.aligned;\nbarrier.cluster.wait.aligned;" ::: "memory");
}

// True in one lane of a converged warp. The compiler knows that, and keeps what follows uniform.
DEVICE bool elect_one() {
    u32 elected;
    asm volatile("{\n.reg .pred one;\nelect.sync _|one, 0xffffffff;\nselp.u32 %0, 1, 0, one;\n}" : "=r"(elected));
    return elected;
}

// A value that is the same in every lane. The compiler then knows that, and cannot work it out again
// where it is used, as it likes to do inside loops.
template <class V> DEVICE V settled(V value) { return __shfl_sync(~0u, value, 0); }

DEVICE u64 l2_policy(bool drop_first) {
    u64 first, normal;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
    return drop_first ? first : normal;
}

#define LOAD_BOX "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
#define BOX_OPERANDS "r"(to), "l"(&map), "r"(full.address), "r"(x), "r"(y), "r"(z)

// Copies the box at (x, y, z) to `to`, in this block alone or in each block of the mask `blocks`.
// L2 drops data that is `read_once` first. Other loads carry no hint, since even a neutral one
// slows a line that many blocks read.
DEVICE void load_box(const TensorMap& map, u32 to, Barrier full, int x, int y, int z, u16 blocks, bool read_once) {
    if (blocks) {
        asm volatile(LOAD_BOX ".multicast::cluster [%0], [%1, {%3, %4, %5}], [%2], %6;" :: BOX_OPERANDS, "h"(blocks) : "memory");
    } else if (read_once) {
        asm volatile(LOAD_BOX ".L2::cache_hint [%0], [%1, {%3, %4, %5}], [%2], %6;" :: BOX_OPERANDS, "l"(l2_policy(true)) : "memory");
    } else {
        asm volatile(LOAD_BOX " [%0], [%1, {%3, %4, %5}], [%2];" :: BOX_OPERANDS : "memory");
    }
}

DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" :: "l"(&map) : "memory"); }
