// Adds up the partial sums of a tile whose k was cut: by stream-K, or among the blocks of a cluster.
// The order of the terms never depends on timing.
#pragma once
#include "wgmma_scheduler.cuh"

typedef Vector<Acc, 4> Four;  // the accumulators that move in one access

// A consumer's accumulators in global or shared memory, as fours that its threads hold side by side.
struct Partials {
    Four* own;
    u32 width;

    static DEVICE u32 fours(u32 width) { return STRIPS * width / 8 * 128; }
    DEVICE Partials(Four* first, u32 width) : own(first + thread_index() % 128), width(width) {}

    // Four `j` from the start of a block on.
    DEVICE Four& at(int block, int j) const { return own[(block / STRIP_BLOCKS * (width / 8) + block % STRIP_BLOCKS * 4 + j) * 128]; }
    DEVICE bool has(u32 blocks, int block, int j) const {
        int col = block % STRIP_BLOCKS * 32 + 8 * j;
        return col < MAX_WIDTH && col < width && (blocks >> (block + j / 4) & 1);
    }

    DEVICE void write(Accumulators& acc, u32 blocks) const {
        unrolled_blocks(blocks, [&](int block) {
#pragma unroll
            for (int j = 0; j < 4; ++j) {
                const Acc* four = &accumulator(acc, block, 4 * j);
                if (has(blocks, block, j)) at(block, j) = {four[0], four[1], four[2], four[3]};
            }
        });
    }

    // As many loads are in flight together as the registers beside the accumulators can take.
    DEVICE void add_to(Accumulators& acc, u32 blocks) const {
        constexpr int RUN = SPARE_REGISTERS > 96 ? 4 : SPARE_REGISTERS > 48 ? 2 : 1;
        unrolled_blocks<RUN>(blocks, [&](int block) {
            Four fours[4 * RUN] = {};
#pragma unroll
            for (int j = 0; j < 4 * RUN; ++j)
                if (has(blocks, block, j)) fours[j] = at(block, j);
#pragma unroll
            for (int i = 0; i < 16 * RUN; ++i)
                if (block % STRIP_BLOCKS * 32 + 2 * i < MAX_WIDTH) accumulator(acc, block, i) += fours[i / 4].at[i % 4];
        });
    }
};

// Stream-K. Whichever of a tile's two consumers ends first leaves its partial sums in scratch memory,
// and the other adds them and stores the tile. Nobody waits, so blocks may run in any order, and
// a + b has the bits of b + a. A slot has a line for the flag, then the room of each of the two.
struct StreamKSlot {
    static constexpr u32 FLAG_FOURS = 8;
    Four* start;

    DEVICE StreamKSlot(const WgmmaParams& p, u32 index)
        : start(static_cast<Four*>(p.stream_k.partials) + index * (FLAG_FOURS + 2 * Partials::fours(p.width))) {}
    DEVICE Four* room(const WgmmaParams& p, bool is_head) const { return start + FLAG_FOURS + is_head * Partials::fours(p.width); }

    // Whether the flag was raised. One thread looks, and with RAISE raises it.
    template <bool RAISE> DEVICE bool was_raised(const WgmmaParams& p, u32 consumer) const {
        u64 token = p.stream_k.token, seen = ~token;
        if (threadIdx.x % 128 == 0) {
            if (RAISE) asm volatile("atom.acq_rel.gpu.global.exch.b64 %0, [%1], %2;" : "=l"(seen) : "l"(start), "l"(token) : "memory");
            else asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(seen) : "l"(start) : "memory");
            // The replays of a graph all use the same token.
            if (seen == token) asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" :: "l"(start), "l"(~token) : "memory");
        }
        return any_thread(CONSUMER_BARRIERS + consumer, 128, seen == token);
    }
};

// The chunks that block `split` of a cluster adds up and stores. They are dealt out in turn.
DEVICE u32 chunks_of_split(const WgmmaParams& p, u32 split, u32 consumer, u32 blocks) {
    u32 own = 0, turn = consumer * STRIPS * ((p.width + 63) / 64) % p.cluster_splits;
#pragma unroll 1
    for (u32 rest = blocks & EVEN_BLOCKS; rest; rest &= rest - 1) {
        if (turn == split) own |= 3 * (rest & -rest);
        if (++turn == p.cluster_splits) turn = 0;
    }
    return own & blocks;
}

// Completes the accumulators of a tile whose k was cut, and returns those of `blocks` that this consumer
// is to store. In a cluster, each block leaves partial sums in its `stages`, which are idle by now, and
// must `await_cluster` before it exits.
DEVICE u32 fix_up(const WgmmaParams& p, const Cluster& cluster, const TileScheduler& tile, u32 consumer, u8* stages, Accumulators& acc, u32 blocks, u32 own) {
    bool in_cluster = !PING_PONG && p.cluster_splits > 1;
    StreamKSlot slot(p, (tile.index * cluster.sharers + cluster.sharer(p)) * TILE_CONSUMERS + consumer % TILE_CONSUMERS);
    Four* room = in_cluster ? reinterpret_cast<Four*>(stages) + consumer * Partials::fours(p.width) : slot.room(p, tile.is_head);
    if (in_cluster) sync_threads(TILE_BARRIER, 128 * CONSUMERS);
    else if (!slot.was_raised<false>(p, consumer)) own = 0;
    Partials(room, p.width).write(acc, blocks & ~own);
    if (in_cluster) {
        arrive_cluster(), await_cluster();
    } else if (!own) {
        sync_consumer(consumer);
        if (blocks && slot.was_raised<true>(p, consumer)) own = blocks;
    }
#pragma unroll 1
    for (u32 other = 0; other < (in_cluster ? p.cluster_splits : 1); ++other) {
        if (in_cluster && other == cluster.split) continue;
        Four* from = in_cluster ? in_block(other * cluster.sharers + cluster.sharer(p), room) : slot.room(p, !tile.is_head);
        Partials(from, p.width).add_to(acc, own);
    }
    if (in_cluster) arrive_cluster();
    return own;
}
