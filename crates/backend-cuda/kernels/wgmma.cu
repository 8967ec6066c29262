// Hopper's persistent, warp-specialised kernel. Two producer threads, one for each input, fill a
// pipeline in shared memory by TMA; CONSUMERS warpgroups multiply from it with `wgmma`. They share each
// tile, or with PING_PONG take whole tiles in turn, so that one multiplies while the other stores.
//
// The tile's width is a run-time value: the main loop branches to the instructions of that width,
// which all use the same accumulators. So are the depth of the pipeline and the shape of the cluster.
//
// Configuration: ELEMENT, CONSUMERS, PING_PONG, STRIPS (per consumer), MAX_WIDTH, REGISTERS (per consumer
// thread), BLOCKS_PER_SM, A_K_MAJOR, B_K_MAJOR, EPILOGUE, and what `multiply` needs.
#include "wgmma_fixup.cuh"
#include "wgmma_rolled.cuh"

// Producers give their registers to two or more consumers. They then need a warpgroup to themselves,
// since `setmaxnreg` acts on whole ones.
constexpr int THREADS = 128 * CONSUMERS + (CONSUMERS > 1 ? 128 : 64), PRODUCER_REGISTERS = CONSUMERS == 3 ? 32 : 24;

// An input that is contiguous along its side is staged in boxes of BK lines.
constexpr u32 BOX_BYTES = LINE * BK;

// The low half of a `wgmma` matrix descriptor: the address, and the bytes between boxes, in units of 16.
DEVICE u32 descriptor(u32 address, bool k_major) { return (address & 0x3ffff) / 16 | (k_major ? 1 : BOX_BYTES / 16) << 16; }

// Shared memory holds the stages, each consumer's bias and buffers, a full and an empty barrier
// for each stage, and each consumer's barriers for the addend.
extern __shared__ __align__(1024) u8 shared_memory[];
DEVICE u8* consumer_memory(const WgmmaParams& p, u32 consumer) {
    return shared_memory + p.stages.value * p.stage_bytes + consumer * (BIAS_BYTES + p.store.buffers * BUFFER);
}

// A stage of the pipeline, and its phase. It only adds as it goes, since the loops have few cycles to spare.
struct PipelineState {
    u32 stage_units, barriers, barriers_end;
    u32 units = 0, barrier, parity = 0;  // units of 16 bytes from the first stage

    DEVICE PipelineState(const WgmmaParams& p)
        : stage_units(p.stage_bytes / 16), barriers(shared_address(consumer_memory(p, CONSUMERS))),
          barriers_end(barriers + 16 * p.stages.value), barrier(barriers) {}

    DEVICE Barrier full() const { return {barrier}; }
    DEVICE Barrier empty() const { return {barrier + 8}; }
    DEVICE void advance() {
        units += stage_units, barrier += 16;
        if (barrier == barriers_end) units = 0, barrier = barriers, parity ^= 1;
    }
    DEVICE void skip(u32 k_tiles, const Divisor& stages) {
        u32 stage = (barrier - barriers) / 16 + k_tiles, laps = quotient(stage, stages);
        stage -= laps * stages.value;
        units = stage * stage_units, barrier = barriers + 16 * stage, parity ^= laps % 2;
    }
};

template <bool IS_B> DEVICE void produce(const WgmmaParams& p, const Cluster& cluster, PipelineState pipe) {
    constexpr bool K_MAJOR = IS_B ? B_K_MAJOR : A_K_MAJOR;
    const TensorMap& map = p.maps[IS_B];
    const TmaLoad& load = p.loads[IS_B];
    u32 blocks = load.multicast << (cluster.first_sharer + (IS_B ? cluster.col << p.cluster_log2[0] : cluster.row));
    int share = (IS_B ? cluster.row : cluster.col) * load.share_lines;
    u32 to = shared_address(shared_memory) + load.offset + share * LINE;

    bool is_first = true;
    for (TileScheduler tile(p, cluster); !tile.is_done(p); tile.advance(p, cluster), is_first = false) {
        WorkTile work = locate(p.raster, tile.index);
        KRange range = tile.k_range(p, cluster, work.k_begin, work.depth);
        int side = min(IS_B ? cluster.first_col(p, work) : cluster.first_row(p, work), load.last);
        // The axes of a gated input are k, a line among 8, gate or up, and the groups of 16 lines.
        int4 at = {0, side + share, int(work.item.inner & load.batch_masks[1]), int(work.item.outer & load.batch_masks[0])};
        if (K_MAJOR && load.gated) at = {0, 0, 0, at.y / (2 * GATE_LINES)};
        auto each_box = [&](int k, auto body) {
            if constexpr (K_MAJOR) {
                body({k, at.y, at.z, at.w}, 0);
            } else {
#pragma unroll 1
                for (int box = 0; box < load.boxes; ++box) body({side + box * BK, k + share, at.z, at.w}, box * BOX_BYTES);
            }
        };
        if (is_first) {
#pragma unroll 1
            for (u32 i = 0; i < min(load.prefetched, range.k_tiles); ++i) each_box(range.begin + i * BK, [&](int4 box, u32) { prefetch_box(map, box); });
            await_earlier_kernels();
            if (p.allows_next) allow_next_kernel();
        }
#pragma unroll 1
        for (int k = range.begin, end = k + range.k_tiles * BK; k < end; k += BK, pipe.advance()) {
            pipe.empty().wait(pipe.parity ^ 1);
            pipe.full().expect(load.bytes);
            each_box(k, [&](int4 box, u32 offset) { load_box(map, box, to + 16 * pipe.units + offset, pipe.full(), u16(blocks), load.read_once); });
        }
    }
    // The block must outlive the last arrivals from the rest of its cluster.
#pragma unroll 1
    for (u32 i = 0; cluster.sharers > 1 && i < p.stages.value; ++i, pipe.advance()) pipe.empty().wait(pipe.parity ^ 1);
}

// Starts acc = A B for one k tile, or acc += A B if `keep`. MULTIPLY is the text from `src/kernel/ptx.rs`.
DEVICE void multiply(Accumulators& acc, u32 width, u32 a, u32 b, u32 keep) {
    asm volatile(MULTIPLY : ACCUMULATORS(acc) : "r"(width), "r"(a), "r"(b), "r"(keep) : "memory");
}

// In ping-pong, a warp waits until its twin in the other consumer is at its last k tile. That also
// keeps it from mistaking an earlier lap of the pipeline for its own.
DEVICE void await_twin(u32 warp) { sync_threads(ORDER_BARRIERS + warp, 64); }
DEVICE void release_twin(u32 warp) { arrive_threads(ORDER_BARRIERS + (warp ^ 4), 64); }

// Where no twin or second block hides it, a later tile's epilogue is prepared while its first k tile is multiplied.
constexpr bool PREPARES_LATE = !PING_PONG && CONSUMERS > 1;

DEVICE void consume(const WgmmaParams& p, const Cluster& cluster, PipelineState pipe, u32 warp) {
    u32 consumer = warp / 4, own_row = consumer % TILE_CONSUMERS * CONSUMER_ROWS;
    // Past a short side the instruction reads other data, and makes sums that nobody stores.
    u32 a = warp_uniform(descriptor(shared_address(shared_memory) + own_row * LINE, A_K_MAJOR));
    u32 b = warp_uniform(descriptor(shared_address(shared_memory) + p.loads[1].offset, B_K_MAJOR));
    AddendBarriers arrivals = {pipe.barriers_end + consumer * AddendBarriers::BYTES};
    // With no value at all, the compiler would serialise the instructions.
    Accumulators acc = {};

    bool is_first = true, is_own = !PING_PONG || consumer == 0, in_cluster = !PING_PONG && p.cluster_splits > 1;
#pragma unroll 1
    for (TileScheduler next(p, cluster); !next.is_done(p); is_first = false, is_own ^= PING_PONG) {
        TileScheduler tile = next;
        next.advance(p, cluster);
        if (!is_own) {
            pipe.skip(tile.k_range(p, cluster, 0, p.raster.k).k_tiles, p.stages);
            continue;
        }
        u32 k_tiles = warp_uniform(tile.k_range(p, cluster, 0, locate(p.raster, tile.index).depth).k_tiles), k_tile = 0;
        u32 handover = warp_uniform(PING_PONG && !next.is_done(p) ? k_tiles - 1 : ~0u), blocks, own;
        EPILOGUE epilogue;
        auto prepare = [&] {
            WorkTile work = locate(p.raster, PREPARES_LATE ? opaque(tile.index) : tile.index);
            int top = cluster.first_row(p, work), left = cluster.first_col(p, work);
            TileOrigin origin = {min(top, p.loads[0].last) + int(own_row), min(left, p.loads[1].last), top, left};
            blocks = warp_uniform(origin.blocks(p)), own = in_cluster ? chunks_of_split(p, cluster.split, consumer, blocks) : blocks;
            await_earlier_kernels();
            epilogue = EPILOGUE(p, warp, consumer_memory(p, consumer), work, origin);
            if (EPILOGUE::HAS_ADDEND && !tile.is_shared(p)) epilogue.prefetch(p, own, arrivals);
        };
        u32 prepares_at = warp_uniform(u32(!is_first && k_tiles > 1));
        if (!PREPARES_LATE) prepare();

        if (PING_PONG && !is_first) await_twin(warp);
        // Lanes tell the blocks that load for this one that a stage is free, one block each.
        u32 lane = thread_index() % 32;
        int sharer = opaque(lane < cluster.sharers ? int(cluster.first_sharer + lane) : -1);
        auto release = [&](Barrier stage, bool is_used) { stage.arrive_in(sharer & 7, is_used && sharer >= 0); };
        // A stage is free once the k tile after it has been started.
        Barrier used = {0};
#pragma unroll 1
        do {
            if (PREPARES_LATE && __builtin_expect(k_tile == prepares_at, 0)) prepare();
            pipe.full().wait(pipe.parity);
            if (PING_PONG && k_tile == handover) release_twin(warp);
            multiply(acc, p.width_index, a + pipe.units, b + pipe.units, k_tile);
            await_wgmma<1>();
            release(used, k_tile > 0);
            used = pipe.empty();
            pipe.advance();
        } while (++k_tile < k_tiles);
        await_wgmma<0>();
#pragma unroll
        for (int i = 0; i < STRIPS * MAX_WIDTH / 2; ++i) fence_register(acc[i / (MAX_WIDTH / 2)][i % (MAX_WIDTH / 2)]);
        release(used, true);

        if (in_cluster || tile.is_shared(p)) own = fix_up(p, cluster, tile, consumer, shared_memory, acc, blocks, own);
        if (EPILOGUE::HAS_ADDEND && tile.is_shared(p)) epilogue.prefetch(p, own, arrivals);
        epilogue.store(p, acc, own, arrivals);
        if (in_cluster) await_cluster();
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) wgmma(const __grid_constant__ WgmmaParams p) {
    u32 warp = warp_uniform(threadIdx.x / 32);
    Cluster cluster(p);
    if (TileScheduler(p, cluster).is_done(p)) return await_earlier_kernels();
    PipelineState pipe(p);
    // A warp makes one barrier at a time, so all take part.
#pragma unroll 1
    for (u32 stage = warp; stage < p.stages.value; stage += THREADS / 32) {
        if (!elect_one()) continue;
        PipelineState own = pipe;
        own.barrier += 16 * stage;
        own.full().init(2);
        own.empty().init(4 * TILE_CONSUMERS * cluster.sharers);
    }
    if (EPILOGUE::HAS_ADDEND && warp < CONSUMER_WARPS && p.store.has_addend && elect_one()) {
        AddendBarriers{pipe.barriers_end}.at(warp).init(4);
        prefetch_map(p.maps[2]);
    }
    if (threadIdx.x == 32 * CONSUMER_WARPS) prefetch_map(p.maps[0]), prefetch_map(p.maps[1]);
    publish_barriers(cluster.sharers > 1);

    if (warp >= CONSUMER_WARPS) {
        if constexpr (CONSUMERS > 1) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(PRODUCER_REGISTERS));
        if (warp == CONSUMER_WARPS) {
            if (elect_one()) produce<false>(p, cluster, pipe);
        } else if (warp == CONSUMER_WARPS + 1) {
            if (elect_one()) produce<true>(p, cluster, pipe);
        }
    } else {
        if constexpr (CONSUMERS > 1) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(REGISTERS));
        consume(p, cluster, pipe, warp);
    }
}
