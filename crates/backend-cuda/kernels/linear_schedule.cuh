// The work of a block of the linear kernels, which are `quantised.cu`, `linear.cu` and `linear_tall.cu`.
//
// A tile of C is up to `width` rows of A by two panels of the weights. The blocks of a cluster have
// neighbouring tiles, and share the loads of A. If the rows are grouped, no tile crosses a group's end, and
// each block works out the schedule for itself.
// Configuration: MOST_GROUPED_PARTS.
#pragma once
#include "hopper.cuh"
#include "linear_params.cuh"

extern __shared__ __align__(1024) u8 shared_memory[];
DEVICE u8* in_shared(u32 address) { return static_cast<u8*>(__cvta_shared_to_generic(address)); }

DEVICE u32 cluster_index(const LinearParams& p) { return blockIdx.x >> p.cluster_log2; }
DEVICE u32 cluster_rank(const LinearParams& p) { return blockIdx.x & ((1 << p.cluster_log2) - 1); }

// What comes before a group: rows, and strips, which are rows of tiles. One more tells what all have.
struct Start { u32 row, strip; };

// Shared memory has the schedule, then the starts.
DEVICE Schedule& schedule(const LinearParams& p) { return *reinterpret_cast<Schedule*>(shared_memory + p.schedule_start); }
DEVICE Start* starts(const LinearParams& p) { return reinterpret_cast<Start*>(shared_memory + p.schedule_start + 32); }

template <class Combine> DEVICE u32 warp_prefix(u32 value, Combine combine) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
        u32 before = __shfl_up_sync(~0u, value, distance);
        if (threadIdx.x % 32 >= distance) value = combine(value, before);
    }
    return value;
}

// All threads call this, and then wait for each other.
DEVICE void make_schedule(const LinearParams& p) {
    if (!p.groups.count) {
        if (threadIdx.x == 0) schedule(p) = p.schedule;
        return;
    }
    follow_earlier_kernels();
    for (u32 group = threadIdx.x; group < p.groups.count; group += blockDim.x)
        starts(p)[group + 1].row = min(max(p.groups.ends[group * p.groups.stride], 0), int(p.epilogue.sides[0]));
    __syncthreads();
    if (threadIdx.x >= 32) return;
    Start all = {0, 0};
    for (u32 group = threadIdx.x; group - threadIdx.x < p.groups.count; group += 32) {
        bool exists = group < p.groups.count;
        u32 end = warp_prefix(max(exists ? starts(p)[group + 1].row : 0, all.row), [](u32 x, u32 y) { return max(x, y); });
        u32 begin = __shfl_up_sync(~0u, end, 1), rows = end - (threadIdx.x ? begin : all.row);
        // The width of a grouped product is a power of two.
        u32 strips = all.strip + warp_prefix((rows + p.width - 1) >> (31 - __clz(p.width)), [](u32 x, u32 y) { return x + y; });
        if (exists) starts(p)[group + 1] = {end, strips};
        all = {__shfl_sync(~0u, end, 31), __shfl_sync(~0u, strips, 31)};
    }
    if (threadIdx.x > 0) return;
    u32 tiles = all.strip * p.tiles_n.value, rest = tiles % p.clusters, parts = min(p.clusters / max(rest, 1), u32(MOST_GROUPED_PARTS));
    u32 k_tiles_each = (p.k_tiles + parts - 1) / parts, shift = 63 - __clz(k_tiles_each - 1);
    bool is_cut = rest > 0 && p.k_tiles - k_tiles_each >= p.least_saving;
    starts(p)[0] = {0, 0};
    schedule(p) = {tiles, is_cut ? rest : 0, {k_tiles_each, is_cut ? u32(((1ull << shift) + k_tiles_each - 1) / k_tiles_each) : 0, shift}};
}

// Some k tiles of one tile. The tiles that do not fill a wave go first, and are shared as stream-K: their
// k tiles make one row, of which each cluster takes an equal share. It then takes one tile of each wave.
struct Segment {
    u32 tile, begin, end;

    DEVICE Segment(const LinearParams& p) {
        u32 first = cluster_index(p) * schedule(p).k_tiles_each.value;
        tile = quotient(first, p.k_span);
        clip(p, first - tile * p.k_span.value);
    }
    DEVICE void advance(const LinearParams& p) {
        if (tile < schedule(p).shared_tiles) ++tile, clip(p, 0);
        else tile += p.clusters;
    }
    DEVICE bool is_done(const LinearParams& p) const { return tile >= schedule(p).work_tiles; }
    DEVICE bool is_partial(const LinearParams& p) const { return end - begin < p.k_tiles; }

    // Takes what is left of its share in this tile from k tile `from` on, or else the first wave's tile.
    DEVICE void clip(const LinearParams& p, u32 from) {
        int left = (cluster_index(p) + 1) * schedule(p).k_tiles_each.value - tile * p.k_span.value;
        if (tile < schedule(p).shared_tiles && left > 0) begin = from, end = min(u32(left), p.k_tiles);
        else tile = schedule(p).shared_tiles + cluster_index(p), begin = 0, end = p.k_tiles;
    }
};

// Calls `body(segment)` for each of the block's segments, in a whole warp that is known to agree on them.
template <class Body> DEVICE void each_segment(const LinearParams& p, Body body) {
#pragma unroll 1
    for (Segment segment(p); !warp_uniform(u32(segment.is_done(p))); segment.advance(p)) {
        segment.tile = warp_uniform(segment.tile), segment.begin = warp_uniform(segment.begin), segment.end = warp_uniform(segment.end);
        body(segment);
    }
}

// Where this block's part of a cluster's tile lies. `across` counts tiles along n.
struct TileCoord {
    u32 outer, inner, row, rows, across;

    DEVICE TileCoord(const LinearParams& p, u32 tile) {
        if (p.groups.count) {
            find_in_groups(p, tile);
        } else {
            WorkTile work = locate(p.raster, tile);
            outer = work.item.outer, inner = work.item.inner, across = work.tile_n;
            row = work.tile_m * p.width, rows = min(p.width, u32(p.epilogue.sides[0]) - row);
        }
        across = (across << p.cluster_log2) + cluster_rank(p);
    }

    // Tiles go down a band of a group's strips, and then across it. The strips share its rows evenly.
    DEVICE void find_in_groups(const LinearParams& p, u32 tile) {
        constexpr u32 BAND = 8;
        u32 strip = quotient(tile, p.tiles_n), group = 0;
#pragma unroll 1
        for (u32 step = 1 << (31 - __clz(p.groups.count)); step; step /= 2)
            if (group + step < p.groups.count && starts(p)[group + step].strip <= strip) group += step;
        Start own = starts(p)[group], next = starts(p)[group + 1];
        u32 strips = next.strip - own.strip, top = (strip - own.strip) / BAND * BAND, down = min(BAND, strips - top);
        u32 rest = tile - (own.strip + top) * p.tiles_n.value, height = min(((next.row - own.row + strips - 1) / strips + 31) / 32 * 32, p.width);
        outer = 0, inner = group, across = rest / down;
        row = own.row + (top + rest - across * down) * height, rows = min(height, next.row - row);
    }

    DEVICE Item item() const { return {outer, inner}; }

    // The place of a box of A, B or C, which are `operand` 0, 1 and 2.
    DEVICE int4 box(const LinearParams& p, int operand, u32 element, u32 line) const {
        return {int(element), int(line), int(inner & p.batch_masks[operand][1]), int(outer & p.batch_masks[operand][0])};
    }
};
