// Hopper's barriers, clusters and tensor copies (TMA). A barrier's `init`, `wait` and `arrive` work from sm_80.
#pragma once
#include "common.cuh"

// An mbarrier, by its address in shared memory.
struct Barrier {
    u32 address;

    DEVICE void init(u32 arrivals) const {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(address), "r"(arrivals) : "memory");
    }

    // Waits until the phase of this parity is over. A new barrier counts as past an odd one.
    DEVICE void wait(u32 parity) const {
#if __CUDA_ARCH__ >= 900
        asm volatile("{\n.reg .pred done;\nagain:\nmbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n@!done bra again;\n}"
                     :: "r"(address), "r"(parity) : "memory");
#else
        asm volatile("{\n.reg .pred done;\nagain:\nmbarrier.test_wait.parity.shared::cta.b64 done, [%0], %1;\n"
                     "@!done nanosleep.u32 20;\n@!done bra again;\n}" :: "r"(address), "r"(parity) : "memory");
#endif
    }

    DEVICE void arrive() const { asm volatile("{\n.reg .b64 state;\nmbarrier.arrive.shared::cta.b64 state, [%0];\n}" :: "r"(address) : "memory"); }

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
template <class V> DEVICE V warp_uniform(V value) { return __shfl_sync(~0u, value, 0); }

DEVICE u64 l2_policy(bool evict_first) {
    u64 first, normal;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
    return evict_first ? first : normal;
}

// Named barriers. Number 0 is `__syncthreads`.
DEVICE void sync_threads(u32 barrier, u32 threads) { asm volatile("bar.sync %0, %1;" :: "r"(barrier), "r"(threads) : "memory"); }
DEVICE void arrive_threads(u32 barrier, u32 threads) { asm volatile("bar.arrive %0, %1;" :: "r"(barrier), "r"(threads) : "memory"); }

// `sync_threads`, and whether any of them says yes.
DEVICE bool any_thread(u32 barrier, u32 threads, bool yes) {
    u32 any;
    asm volatile("{\n.reg .pred p;\nsetp.ne.u32 p, %3, 0;\nbar.red.or.pred p, %1, %2, p;\nselp.u32 %0, 1, 0, p;\n}"
                 : "=r"(any) : "r"(barrier), "r"(threads), "r"(u32(yes)) : "memory");
    return warp_uniform(any);
}

// The two halves of a barrier for the cluster's threads that have not exited.
DEVICE void arrive_cluster() { asm volatile("barrier.cluster.arrive.release;" ::: "memory"); }
DEVICE void await_cluster() { asm volatile("barrier.cluster.wait.acquire;" ::: "memory"); }

// The same place in the shared memory of block `rank` of the cluster.
template <class V> DEVICE V* in_block(u32 rank, V* pointer) {
    asm("mapa.u64 %0, %0, %1;" : "+l"(pointer) : "r"(rank));
    return pointer;
}
DEVICE u32 in_block(u32 rank, u32 address) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
    return address;
}

#define LOAD_BOX "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
#define BOX_OPERANDS "r"(to), "l"(&map), "r"(full.address), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w)
#define BOX " [%0], [%1, {%3, %4, %5, %6}], [%2]"

// Copies the box at `at` to `to`, in this block alone or in each block of the mask `blocks`.
// L2 drops data that is `read_once` first. Other loads carry no hint, since even a neutral one
// slows a line that many blocks read.
DEVICE void load_box(const TensorMap& map, int4 at, u32 to, Barrier full, u16 blocks, bool read_once) {
    if (blocks) asm volatile(LOAD_BOX ".multicast::cluster" BOX ", %7;" :: BOX_OPERANDS, "h"(blocks) : "memory");
    else if (read_once) asm volatile(LOAD_BOX ".L2::cache_hint" BOX ", %7;" :: BOX_OPERANDS, "l"(l2_policy(true)) : "memory");
    else asm volatile(LOAD_BOX BOX ";" :: BOX_OPERANDS : "memory");
}

// Copies consecutive bytes, from and to multiples of 16. The hint is as for a box.
DEVICE void load_bytes(const void* from, u32 bytes, u32 to, Barrier full, bool read_once) {
#define LOAD_BYTES "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
#define BYTES_OPERANDS "r"(to), "l"(from), "r"(bytes), "r"(full.address)
    if (read_once) asm volatile(LOAD_BYTES ".L2::cache_hint [%0], [%1], %2, [%3], %4;" :: BYTES_OPERANDS, "l"(l2_policy(true)) : "memory");
    else asm volatile(LOAD_BYTES " [%0], [%1], %2, [%3];" :: BYTES_OPERANDS : "memory");
}

// Copies a box from shared memory, once every thread that wrote it has passed `fence_for_boxes` and a barrier.
DEVICE void fence_for_boxes() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DEVICE void store_box(const TensorMap& map, int4 at, u32 from) {
    asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5}], [%1];\ncp.async.bulk.commit_group;"
                 :: "l"(&map), "r"(from), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w) : "memory");
}

// Waits until at most PENDING of this thread's stores still read shared memory.
template <int PENDING> DEVICE void await_box_stores() { asm volatile("cp.async.bulk.wait_group.read %0;" :: "n"(PENDING) : "memory"); }

// Brings a box into L2. That is harmless even while an earlier kernel writes it: L2 is where writes go.
DEVICE void prefetch_box(const TensorMap& map, int4 at) {
    asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" :: "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w));
}

DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" :: "l"(&map) : "memory"); }

// Waits until at most PENDING of this warp's groups of `wgmma` instructions are unfinished.
template <int PENDING> DEVICE void await_wgmma() { asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory"); }

// Keeps the compiler from moving uses of an accumulator across those asynchronous instructions.
DEVICE void fence_register(float& acc) { asm volatile("" : "+f"(acc)); }
DEVICE void fence_register(int& acc) { asm volatile("" : "+r"(acc)); }
