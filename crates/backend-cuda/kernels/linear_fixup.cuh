// Adds up a warp's part of a tile of the linear kernels whose k was cut. The order of the terms never
// depends on timing.
#pragma once
#include "linear_pipeline.cuh"

// A lane has four accumulators for every 8 rows of A.
typedef float Accumulators[MAX_WIDTH / 2];
// Those four, which move in one access.
typedef Vector<float, 4> Four;

// Stream-K. Each cluster that has a segment of the tile leaves its sums in scratch memory, and the last one
// to come adds them, in the order of k. Nobody waits, so blocks may run in any order.
struct StreamKFixup {
    // The low bits of a counter count, and the others are the launch's token.
    static constexpr u64 COUNT = 1023;
    u32 before, others;  // the clusters that have earlier segments, and all but this one
    u64* counter;
    Four* own;  // this lane's first four in its cluster's slot; those of the next 8 rows are 32 later

    static DEVICE int slot_fours(const LinearParams& p) { return (CONSUMER_WARPS * 4 << p.cluster_log2) * p.width; }

    DEVICE StreamKFixup(const LinearParams& p, u32 tile, u32 warp) {
        Divisor k_tiles_each = schedule(p).k_tiles_each;
        u32 first = quotient(tile * p.k_tiles, k_tiles_each), in_cluster = cluster_rank(p) * CONSUMER_WARPS + warp;
        before = cluster_index(p) - first, others = quotient((tile + 1) * p.k_tiles - 1, k_tiles_each) - first;
        counter = p.counters + (tile * CONSUMER_WARPS << p.cluster_log2) + in_cluster;
        own = static_cast<Four*>(p.partials) + ((cluster_index(p) + tile) * slot_fours(p) + in_cluster * 4 * p.width + thread_index() % 32);
    }

    // Leaves the sums for `rows` rows of A, and tells whether all the others have left theirs.
    DEVICE bool is_last(const LinearParams& p, const Accumulators& acc, u32 rows) const {
        u64 token = p.token & ~COUNT, seen;
        asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(seen) : "l"(counter) : "memory");
#pragma unroll
        for (int j = 0; j < MAX_WIDTH / 8; ++j)
            if (8 * j < rows) own[32 * j] = {acc[4 * j], acc[4 * j + 1], acc[4 * j + 2], acc[4 * j + 3]};
        asm volatile("fence.acq_rel.gpu;" ::: "memory");
        __syncwarp();
        if (threadIdx.x % 32 == 0) {
            // Only the first to come can succeed in this.
            if ((seen & ~COUNT) != token) atomicCAS(counter, seen, token);
            asm volatile("atom.acquire.gpu.global.add.u64 %0, [%1], 1;" : "=l"(seen) : "l"(counter) : "memory");
            // The replays of a graph all use the same token.
            if ((seen & COUNT) == others) asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" :: "l"(counter), "l"(~token) : "memory");
        }
        __syncwarp();
        return warp_uniform(u32(seen & COUNT)) == others;
    }

    // Turns this cluster's sums into the whole ones. The first two terms may change places, and so one of
    // them can stay in the accumulators. As many loads are in flight as the other registers can take.
    DEVICE void complete(const LinearParams& p, Accumulators& acc, u32 rows) const {
        constexpr int ALL = MAX_WIDTH / 8, DOWN = ALL < 8 ? ALL : 8, ABREAST = ALL <= 4 ? 3 : 1;
        u32 kept = before < 2 ? before : ~0u;
        if (before >= 2)
            for (float& sum : acc) sum = 0;
#pragma unroll 1
        for (u32 first = 0; first < others + (before >= 2); first += ABREAST)
#pragma unroll
            for (int top = 0; top < ALL && 8 * top < rows; top += DOWN) {
                Four parts[ABREAST * DOWN];
#pragma unroll
                for (int i = 0; i < ABREAST * DOWN; ++i) {
                    u32 part = first + i / DOWN + (first + i / DOWN >= kept);
                    const Four* from = own + int(part - before) * slot_fours(p);
                    parts[i] = part <= others && 8 * (top + i % DOWN) < rows ? from[32 * (top + i % DOWN)] : Four{};
                }
#pragma unroll
                for (int i = 0; i < 4 * ABREAST * DOWN; ++i) acc[4 * top + i % (4 * DOWN)] += parts[i / 4].at[i % 4];
            }
    }
};

// Split-K among the blocks of a cluster, which have no other work. The blocks take turns to own a warp's part,
// and the others write their sums straight into its shared memory: there a barrier for each warp comes first,
// then a slot for each warp that it owns and each other block.
struct ClusterFixup {
    u32 own, owner, slots;  // two ranks, and this lane's first four in the warp's first slot

    static DEVICE Barrier arrivals(const LinearParams& p, u32 warp) { return {shared_address(shared_memory) + p.staging_start + 8 * warp}; }
    static DEVICE u32 slot_bytes(const LinearParams& p) { return 4 * p.width * sizeof(Four); }

    DEVICE ClusterFixup(const LinearParams& p, u32 tile, u32 warp) {
        u32 turn = quotient(warp, p.cluster_splits);
        own = blockIdx.x - tile * p.cluster_splits.value, owner = warp - turn * p.cluster_splits.value;
        slots = arrivals(p, CONSUMER_WARPS).address + turn * (p.cluster_splits.value - 1) * slot_bytes(p) + thread_index() % 32 * sizeof(Four);
    }

    DEVICE void send(const LinearParams& p, u32 warp, const Accumulators& acc, u32 rows) const {
        u32 to = in_block(owner, slots + (own - (own > owner)) * slot_bytes(p)), barrier = in_block(owner, arrivals(p, warp).address);
#pragma unroll
        for (int j = 0; j < MAX_WIDTH / 8; ++j)
            if (8 * j < rows)
                asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];"
                             :: "r"(to + u32(32 * j * sizeof(Four))), "r"(barrier), "f"(acc[4 * j]), "f"(acc[4 * j + 1]), "f"(acc[4 * j + 2]), "f"(acc[4 * j + 3]) : "memory");
    }

    DEVICE void receive(const LinearParams& p, u32 warp, Accumulators& acc, u32 rows) const {
        if (elect_one()) arrivals(p, warp).expect((p.cluster_splits.value - 1) * ((rows + 7) / 8) * 32 * sizeof(Four));
        arrivals(p, warp).wait(0);
#pragma unroll 1
        for (u32 other = 0; other < p.cluster_splits.value - 1; ++other) {
            const Four* from = reinterpret_cast<const Four*>(in_shared(slots + other * slot_bytes(p)));
#pragma unroll
            for (int j = 0; j < MAX_WIDTH / 8; ++j) {
                Four part = 8 * j < rows ? from[32 * j] : Four{};
#pragma unroll
                for (int i = 0; i < 4; ++i) acc[4 * j + i] += part.at[i];
            }
        }
    }
};

// Whether this warp is to store its part of the tile, whose whole sums for `rows` rows of A it then has.
DEVICE bool fix_up(const LinearParams& p, u32 tile, u32 warp, Accumulators& acc, u32 rows) {
    if constexpr (TMA) {
        if (p.cluster_splits.value > 1) {
            ClusterFixup fixup(p, tile, warp);
            fixup.own == fixup.owner ? fixup.receive(p, warp, acc, rows) : fixup.send(p, warp, acc, rows);
            return fixup.own == fixup.owner;
        }
    }
    StreamKFixup fixup(p, tile, warp);
    if (!fixup.is_last(p, acc, rows)) return false;
    fixup.complete(p, acc, rows);
    return true;
}
