// The work of a block of `quantised.cu`, and the pipeline that brings it in shared memory.
//
// A tile of C is `width` rows of A by two panels of the weights: neighbours, or one of the gate and one
// of up. The blocks of a cluster have neighbouring tiles, and share the loads of A.
// Configuration: TMA, or else the producers use `cp.async`.
#pragma once
#include "hopper.cuh"
#include "quantised_layout.cuh"

constexpr int CONSUMER_WARPS = 8;
// A step of a row of A is one line of the 128-byte swizzle.
constexpr int LINE = 128;

DEVICE u32 cluster_index(const QuantisedParams& p) { return blockIdx.x >> p.cluster_log2; }
DEVICE u32 cluster_rank(const QuantisedParams& p) { return blockIdx.x & ((1 << p.cluster_log2) - 1); }

// Some k tiles of one tile. The tiles that do not fill a wave go first, and are shared as stream-K: their
// k tiles make one row, of which each cluster takes its quota. It then takes one tile of each wave.
struct Segment {
    u32 tile, begin, end;

    DEVICE Segment(const QuantisedParams& p) {
        u32 first = cluster_index(p) * p.quota.value;
        tile = quotient(first, p.k_tiles);
        clip(p, first - tile * p.k_tiles.value);
    }
    DEVICE void advance(const QuantisedParams& p) {
        if (tile < p.shared_tiles) ++tile, clip(p, 0);
        else tile += p.clusters;
    }
    DEVICE bool is_done(const QuantisedParams& p) const { return tile >= p.raster.work_tiles; }
    DEVICE bool is_partial(const QuantisedParams& p) const { return end - begin < p.k_tiles.value; }

    // Takes what is left of the quota in this tile from k tile `from` on, or else the first wave's tile.
    DEVICE void clip(const QuantisedParams& p, u32 from) {
        int left = (cluster_index(p) + 1) * p.quota.value - tile * p.k_tiles.value;
        if (tile < p.shared_tiles && left > 0) begin = from, end = min(u32(left), p.k_tiles.value);
        else tile = p.shared_tiles + cluster_index(p), begin = 0, end = p.k_tiles.value;
    }
};

// Where this block's part of a cluster's tile lies. `across` counts tiles along n.
struct Corner {
    Item item;
    u32 row, across;

    DEVICE Corner(const QuantisedParams& p, u32 tile) {
        WorkTile work = locate(p.raster, tile);
        item = work.item, row = work.tile_m * p.width, across = (work.tile_n << p.cluster_log2) + cluster_rank(p);
    }

    // Past the weights the last panel stands in, and makes sums that nobody stores.
    DEVICE const u8* panel(const QuantisedParams& p, u32 second) const {
        const Weights& w = p.weights;
        return w.data + min(p.epilogue.gated ? across + second * (w.panels / 2) : 2 * across + second, w.panels - 1) * w.panel_bytes;
    }
};

// Shared memory has every stage's k tile of A, then every stage's of both panels, each consumer warp's
// groups, a spare barrier, and a full and an empty one for each stage.
extern __shared__ __align__(1024) u8 shared_memory[];

// A stage of the pipeline, and its phase. It only adds as it goes, since the loops have few cycles to spare.
struct Pipeline {
    u32 activations, weights, barrier;  // addresses
    u32 stages_left, parity = 0;        // of this lap

    DEVICE Pipeline(const QuantisedParams& p)
        : activations(shared_address(shared_memory)), weights(activations + p.weights_start), barrier(activations + p.barriers_start), stages_left(p.stages) {}

    DEVICE Barrier full() const { return {barrier}; }
    DEVICE Barrier empty() const { return {barrier + 8}; }

    // Calls `body` for each of the next stages, at least one.
    template <class Body> DEVICE void each_stage(const QuantisedParams& p, u32 count, Body body) {
#pragma unroll 1
        do {
            u32 in_lap = min(count, stages_left), end = barrier + 16 * in_lap;
            count -= in_lap, stages_left -= in_lap;
#pragma unroll 1
            do {
                body();
                activations += 2 * p.step_bytes, weights += 2 * p.weights.tile_bytes, barrier += 16;
            } while (barrier != end);
            if (stages_left == 0) weights = activations, activations -= p.weights_start, barrier -= 16 * p.stages, stages_left = p.stages, parity ^= 1;
        } while (count);
    }

    // Calls `fill(corner, k_tile)` for each k tile of the block's work, once its stage is empty.
    template <class Fill> DEVICE void produce(const QuantisedParams& p, Fill fill) {
#pragma unroll 1
        for (Segment segment(p); !segment.is_done(p); segment.advance(p)) {
            Corner corner(p, segment.tile);
            u32 k_tile = segment.begin;
            each_stage(p, segment.end - segment.begin, [&] {
                empty().wait(parity ^ 1);
                fill(corner, k_tile++);
            });
        }
    }
};

// A k tile that lacks its second step gets the first one twice. That meets zeros of A.
DEVICE u32 stored_bytes(const Weights& w, u32 k_tile) { return w.tile_bytes - (k_tile * K_TILE + STEP < w.k ? 0 : STEP_BYTES); }

// No kernel writes the weights, so their producer fills the pipeline while the kernel before still runs.
#if TMA
// One thread of each of two warps.
constexpr int PRODUCERS = 2;

DEVICE void produce_weights(const QuantisedParams& p) {
    if (!elect_one()) return;
    Pipeline pipe(p);
    pipe.produce(p, [&](const Corner& corner, u32 k_tile) {
        u32 bytes = p.weights.tile_bytes, stored = stored_bytes(p.weights, k_tile);
        pipe.full().expect(2 * bytes);
#pragma unroll
        for (u32 second = 0; second < 2; ++second) {
            const u8* from = corner.panel(p, second) + k_tile * bytes;
            load_bytes(from, stored, pipe.weights + second * bytes, pipe.full(), p.read_once);
            if (stored < bytes) load_bytes(from + p.weights.codes, STEP_BYTES, pipe.weights + second * bytes + stored, pipe.full(), p.read_once);
        }
    });
}

DEVICE void produce_activations(const QuantisedParams& p) {
    if (!elect_one()) return;
    prefetch_map(p.map);
    Pipeline pipe(p);
    pipe.produce(p, [&, is_first = true](const Corner& corner, u32 k_tile) mutable {
        if (is_first) follow_earlier_kernels();
        is_first = false;
        u32 share = cluster_rank(p) * p.share_lines, blocks = p.cluster_log2 ? (1 << (1 << p.cluster_log2)) - 1 : 0;
        pipe.full().expect(2 * p.share_lines * LINE << p.cluster_log2);
#pragma unroll
        for (u32 step = 0; step < 2; ++step) {
            int4 at = {int(k_tile * K_TILE + step * STEP), int(corner.row + share), int(corner.item.inner & p.batch_masks[1]), int(corner.item.outer & p.batch_masks[0])};
            load_box(p.map, at, pipe.activations + step * p.step_bytes + share * LINE, pipe.full(), u16(blocks), false);
        }
    });
    // The block must outlive the last arrivals from the rest of its cluster.
    if (p.cluster_log2) pipe.each_stage(p, p.stages, [&] { pipe.empty().wait(pipe.parity ^ 1); });
}
#else
// Every thread of two warps.
constexpr int PRODUCERS = 64;

// Copies `bytes` of 16, and zeros for the rest.
DEVICE void copy_vector(u32 to, const void* from, u32 bytes) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" :: "r"(to), "l"(from), "r"(bytes) : "memory");
}

// Calls `copy(pipe, corner, k_tile)` for each stage, which is full when those copies have ended.
template <class Copy> DEVICE void produce_by_vectors(const QuantisedParams& p, Copy copy) {
    Pipeline pipe(p);
    pipe.produce(p, [&](const Corner& corner, u32 k_tile) {
        copy(pipe, corner, k_tile);
        asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" :: "r"(pipe.full().address) : "memory");
    });
    asm volatile("cp.async.wait_all;" ::: "memory");
}

DEVICE void produce_weights(const QuantisedParams& p) {
    produce_by_vectors(p, [&](const Pipeline& pipe, const Corner& corner, u32 k_tile) {
        u32 bytes = p.weights.tile_bytes, stored = stored_bytes(p.weights, k_tile), to = pipe.weights;
        const u8 *first = corner.panel(p, 0) + k_tile * bytes, *second = corner.panel(p, 1) + k_tile * bytes;
#pragma unroll 2
        for (u32 byte = threadIdx.x % 32 * 16; byte < bytes; byte += 32 * 16) {
            u32 from = byte < stored ? byte : byte - STEP_BYTES;
            copy_vector(to + byte, first + from, 16), copy_vector(to + bytes + byte, second + from, 16);
        }
    });
}

DEVICE void produce_activations(const QuantisedParams& p) {
    follow_earlier_kernels();
    produce_by_vectors(p, [&](const Pipeline& pipe, const Corner& corner, u32 k_tile) {
        u32 piece = threadIdx.x % 16, column = k_tile * K_TILE + 8 * piece, bytes = 2 * max(0, min(int(p.weights.k - column), 8));
        u32 to = pipe.activations + piece / 8 * p.step_bytes, lines = min(p.width, u32(p.epilogue.sides[0]) - corner.row);
        const T* from = static_cast<const T*>(p.a.data) + corner.item.offset(p.a.batch_strides) + corner.row * p.a.side_stride + (bytes ? column : 0);
#pragma unroll 4
        for (u32 line = threadIdx.x % 32 / 16; line < lines; line += 2) copy_vector(to + line * LINE + (piece ^ line) % 8 * 16, from + line * p.a.side_stride, bytes);
    });
}
#endif
