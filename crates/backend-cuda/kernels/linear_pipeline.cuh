// The pipeline of the linear kernels in shared memory, and the producers that fill it.
// Configuration: STEPS, the lines of 128 bytes that a k tile has of each row of A; PACKED, if the weights are
// quantised ones; TMA, or else the producers use `cp.async`; and TALL, for `linear_tall.cu`.
#pragma once
#include "linear_schedule.cuh"
#include "quantised_layout.cuh"

constexpr int CONSUMER_WARPS = 8;
// A step of a row is one line of the 128-byte swizzle.
constexpr int LINE = 128, STEP_DEPTH = LINE / sizeof(T), DEPTH = STEPS * STEP_DEPTH;
constexpr bool IS_SCALED = sizeof(T) == 1;

// Shared memory has every stage's k tile of A, then every stage's of both panels, the buffers of a staged
// store or of a `ClusterFixup`, scales, a spare barrier, a full and an empty one for each stage, and the schedule.
//
// This is a stage, and its phase. It only adds as it goes, since the loops have few cycles to spare.
struct Pipeline {
    u32 activations, weights, barrier;  // addresses
    u32 scales;                         // that of those of 8-bit inputs: one for each row of the tile, then a pair for each line of the panels
    u32 stages_left, parity = 0;        // of this lap

    DEVICE Pipeline(const LinearParams& p)
        : activations(shared_address(shared_memory)), weights(activations + p.weights_start), barrier(activations + p.barriers_start),
          scales(activations + p.scales_start), stages_left(p.stages) {}

    DEVICE Barrier full() const { return {barrier}; }
    DEVICE Barrier empty() const { return {barrier + 8}; }

    DEVICE void advance(const LinearParams& p) {
        advance_in_lap(p);
        if (--stages_left == 0) start_lap(p);
    }
    DEVICE void advance_in_lap(const LinearParams& p) { activations += STEPS * p.step_bytes, weights += p.panels_bytes, barrier += 16, scales += p.scale_bytes; }
    DEVICE void start_lap(const LinearParams& p) {
        weights = activations, activations -= p.weights_start, scales = activations + p.scales_start;
        barrier -= 16 * p.stages, stages_left = p.stages, parity ^= 1;
    }

    // Calls `body` for each of the next stages, at least one.
    template <class Body> DEVICE void each_stage(const LinearParams& p, u32 count, Body body) {
#pragma unroll 1
        do {
            u32 in_lap = min(count, stages_left), end = barrier + 16 * in_lap;
            count -= in_lap, stages_left -= in_lap;
#pragma unroll 1
            do {
                body();
                advance_in_lap(p);
            } while (barrier != end);
            if (stages_left == 0) start_lap(p);
        } while (count);
    }

    // Calls `fill(coord, k_tile, is_last)` for each k tile of the block's segments, once its stage is empty.
    template <class Coord = TileCoord, class Fill> DEVICE void produce(const LinearParams& p, Fill fill) {
#pragma unroll 1
        for (Segment segment(p); !segment.is_done(p); segment.advance(p)) {
            Coord coord(p, segment.tile);
            u32 k_tile = segment.begin;
            each_stage(p, segment.end - segment.begin, [&] {
                empty().wait(parity ^ 1);
                fill(coord, k_tile, k_tile + 1 == segment.end);
                ++k_tile;
            });
        }
    }
};

// What a loop releases before it has used a stage. Its phase never ends.
DEVICE Barrier spare_barrier(const LinearParams& p) { return {shared_address(shared_memory) + p.barriers_start - 8}; }

// Past packed weights the last panel stands in, and makes sums that nobody stores.
DEVICE const u8* packed_panel(const LinearParams& p, const TileCoord& coord, u32 second) {
    const Weights& w = p.weights;
    u32 panel = p.has_halves ? coord.across + second * (w.panels / 2) : 2 * coord.across + second;
    return w.data + coord.inner * w.matrix_bytes + min(panel, w.panels - 1) * w.panel_bytes;
}

// A packed k tile that lacks its second step gets the first one twice. That meets zeros of A.
DEVICE u32 stored_bytes(const Weights& w, u32 k_tile) { return w.tile_bytes - (k_tile * K_TILE + STEP < w.k ? 0 : STEP_BYTES); }

// Whether A, and the weights, have scales for each k tile. Others are applied at the end of a segment.
DEVICE bool a_scales_vary(const LinearParams& p) { return !PACKED && p.scales.a.col_stride != 0; }
DEVICE bool b_scales_vary(const LinearParams& p) { return (PACKED && !TALL) || p.b_scales_vary; }

// A tile, and how a warp copies the scales that one of its stages needs. Those of the rows lie as a lane's
// accumulators have them, in fours: of neighbouring rows, or in a tall tile of rows 0, 8, 128 and 136 from its first.
// The warp has no longer than the consumers for a k tile, and nothing hides its latencies, so it holds on to its addresses.
struct ScaledTile : TileCoord {
    const float *of_rows, *of_weights;  // this lane's first ones, for k tile 0
    u32 place, rows_left;

    DEVICE const float* weight_scale(const LinearParams& p, u32 index) const {
        u32 col = min((across * 2 * PANEL + index) >> p.epilogue.gated, u32(p.epilogue.sides[1]) - 1);
        return b_scale_at(p.scales, item(), 0, col, index & p.epilogue.gated);
    }

    DEVICE ScaledTile(const LinearParams& p, u32 tile) : TileCoord(p, tile) {
        if (!IS_SCALED) return;
        u32 lane = threadIdx.x % 32;
        of_rows = pinned(scale_at(p.scales.a, item(), row + lane, 0)), of_weights = pinned(weight_scale(p, lane));
        place = pinned(4 * (TALL ? lane / 16 * 32 + lane % 8 * 4 + lane / 8 % 2 : lane / 16 * 16 + lane % 8 / 2 * 4 + lane / 8 % 2 * 2 + lane % 2)), rows_left = pinned(rows - min(lane, rows));
    }

    static DEVICE void copy(u32 to, const float* from, bool is_wanted = true) {
        asm volatile("{ .reg .pred wanted; setp.ne.u32 wanted, %2, 0; @wanted cp.async.ca.shared.global [%0], [%1], 4; }" :: "r"(to), "l"(from), "r"(u32(is_wanted)) : "memory");
    }

    DEVICE void copy_scales(const LinearParams& p, const Pipeline& pipe, u32 k_tile, bool is_last) const {
        u32 to = pipe.scales, lane = threadIdx.x % 32;
        // A tall tile applies them in the main loop if it applies any there.
        if (is_last || a_scales_vary(p) || (TALL && b_scales_vary(p))) {
            const float* from = of_rows + k_tile * p.scales.a.col_stride;
#pragma unroll
            for (u32 top = 0; top < MAX_WIDTH; top += 32, from += 32 * p.scales.a.row_stride) copy(to + place + 4 * (TALL ? 2 * (top % 128 + top / 128) : top), from, top < rows_left);
        }
        if (PACKED || !(is_last || b_scales_vary(p))) return;
        copy(to + 4 * (MAX_WIDTH + lane), of_weights + k_tile * p.scales.b.row_stride);
        if (p.shares_scales) return;
#pragma unroll 1
        for (u32 index = lane + 32; index < 2 * PANEL; index += 32) copy(to + 4 * (MAX_WIDTH + index), weight_scale(p, index) + k_tile * p.scales.b.row_stride);
    }
};

// A warp calls `copy(pipe, coord, k_tile, is_last)` for each stage, which is full when those copies have ended.
template <class Coord, class Copy> DEVICE void produce_by_copies(const LinearParams& p, Copy copy) {
    Pipeline pipe(p);
    pipe.produce<Coord>(p, [&](const Coord& coord, u32 k_tile, bool is_last) {
        copy(pipe, coord, k_tile, is_last);
        asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" :: "r"(pipe.full().address) : "memory");
    });
    asm volatile("cp.async.wait_all;" ::: "memory");
}

// No kernel writes packed weights, so their producer fills the pipeline while the kernel before still runs.
#if TMA
// One thread of each of two warps, and a warp for the scales.
constexpr int PRODUCERS = 2 + 32 * IS_SCALED;

// With a few rows of A, a block that has its SM to itself waits for these two threads, each of whose instructions
// waits for the one before. So their usual k tile takes a short way.
struct PackedTile {
    const u8* panels[2];
    u32 whole_k_tiles;

    DEVICE PackedTile(const LinearParams& p, u32 tile) : PackedTile(p, TileCoord(p, tile)) {}
    DEVICE PackedTile(const LinearParams& p, const TileCoord& coord)
        : panels{opaque(packed_panel(p, coord, 0)), opaque(packed_panel(p, coord, 1))}, whole_k_tiles(opaque((p.weights.k + STEP - 1) / K_TILE)) {}
};

template <bool READ_ONCE> DEVICE void produce_packed(const LinearParams& p) {
    Pipeline pipe(p);
    u32 bytes = p.weights.tile_bytes, codes = p.weights.codes;
    pipe.produce<PackedTile>(p, [&](const PackedTile& tile, u32 k_tile, bool) {
        pipe.full().expect(2 * bytes);
        auto copy = [&](u32 second, u32 first, u32 count, u32 to) { load_bytes(tile.panels[second] + k_tile * bytes + first, count, pipe.weights + to, pipe.full(), READ_ONCE); };
        if (!TALL && __builtin_expect(k_tile < tile.whole_k_tiles, 1)) return copy(0, 0, bytes, 0), copy(1, 0, bytes, bytes);
        u32 stored = stored_bytes(p.weights, k_tile);
#pragma unroll
        for (u32 second = 0; second < 2; ++second) {
            if (TALL) {
                // One instruction reads a step of both panels, so those lie together, and the scales come last.
                copy(second, codes, STEP_BYTES, second * STEP_BYTES);
                copy(second, stored - STEP_BYTES, STEP_BYTES, (2 + second) * STEP_BYTES);
                copy(second, 0, codes, 4 * STEP_BYTES + second * codes);
            } else {
                copy(second, 0, stored, second * bytes), copy(second, codes, STEP_BYTES, second * bytes + stored);
            }
        }
    });
}

DEVICE void produce_weights(const LinearParams& p) {
    if (!elect_one()) return;
    if (PACKED) return p.read_once ? produce_packed<true>(p) : produce_packed<false>(p);
    Pipeline pipe(p);
    u32 bytes = p.weights.tile_bytes;
    auto box = [&](const TileCoord& coord, u32 k_tile, u32 second) {
        return coord.box(p, 1, k_tile * DEPTH, (TALL && !p.epilogue.gated ? 2 * coord.across + second : coord.across) * PANEL);
    };
    // Other weights can at least be asked of L2.
    if (!p.groups.count) {
        Segment first(p);
        TileCoord coord(p, first.tile);
#pragma unroll 1
        for (u32 i = 2 * first.begin; p.read_once && i < 2 * min(first.end, first.begin + p.stages); ++i) prefetch_box(p.maps[1 + i % 2], box(coord, i / 2, i % 2));
        await_earlier_kernels();
    }
    pipe.produce(p, [&](const TileCoord& coord, u32 k_tile, bool) {
        pipe.full().expect(2 * bytes);
#pragma unroll
        for (u32 second = 0; second < 2; ++second) load_box(p.maps[1 + second], box(coord, k_tile, second), pipe.weights + second * bytes, pipe.full(), 0, p.read_once);
    });
}

// The first line of a tile's activations, and whether they are one box for this block alone.
struct RowsTile : TileCoord {
    int4 first;
    u32 is_one_box;

    DEVICE RowsTile(const LinearParams& p, u32 tile) : TileCoord(p, tile), first(box(p, 0, 0, row)), is_one_box(opaque(u32(!p.cluster_log2 && rows - 1 < p.box_lines))) {
        first.z = opaque(first.z), first.w = opaque(first.w);
        // The wait comes after this arithmetic, and costs later tiles next to nothing.
        follow_earlier_kernels();
    }
};

// The blocks of a cluster take turns with the boxes.
DEVICE void produce_activations(const LinearParams& p) {
    if (!elect_one()) return;
    prefetch_map(p.maps[0]);
    Pipeline pipe(p);
    pipe.produce<RowsTile>(p, [&](const RowsTile& tile, u32 k_tile, bool) {
        auto copy = [&](u32 lines, u32 blocks) {
#pragma unroll
            for (u32 step = 0; step < STEPS; ++step)
                load_box(p.maps[0], {int(k_tile * DEPTH + step * STEP_DEPTH), tile.first.y + int(lines), tile.first.z, tile.first.w},
                         pipe.activations + step * p.step_bytes + lines * LINE, pipe.full(), u16(blocks), false);
        };
        if (__builtin_expect(tile.is_one_box, 1)) return copy(0, 0), pipe.full().expect(STEPS * LINE * p.box_lines);
        u32 lines = 0;
#pragma unroll 1
        for (u32 turn = cluster_rank(p); lines < tile.rows; lines += p.box_lines, turn ^= p.cluster_log2)
            if (turn == 0) copy(lines, p.cluster_log2 ? 3 : 0);
        pipe.full().expect(STEPS * lines * LINE);
    });
    // The block must outlive the last arrivals from the rest of its cluster.
    if (p.cluster_log2) pipe.each_stage(p, p.stages, [&] { pipe.empty().wait(pipe.parity ^ 1); });
}

DEVICE void produce_scales(const LinearParams& p) {
    await_earlier_kernels();
    produce_by_copies<ScaledTile>(p, [&](const Pipeline& pipe, const ScaledTile& tile, u32 k_tile, bool is_last) { tile.copy_scales(p, pipe, k_tile, is_last); });
}
#else
// Every thread of two warps.
constexpr int PRODUCERS = 64;

// Copies `bytes` of 16, and zeros for the rest.
DEVICE void copy_vector(u32 to, const void* from, u32 bytes) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" :: "r"(to), "l"(from), "r"(bytes) : "memory");
}

// A warp copies a k tile of so many `lines` of an input, from line `top` on. Steps are `step_bytes` apart.
DEVICE void copy_lines(const LinearParams& p, const Input& input, const TileCoord& coord, u32 top, int lines, u32 k_tile, u32 to) {
    constexpr int PIECES = 8 * STEPS, VECTOR = 16 / sizeof(T);
    u32 piece = threadIdx.x % PIECES, column = k_tile * DEPTH + VECTOR * piece, bytes = sizeof(T) * max(0, min(int(p.raster.k - column), VECTOR));
    const T* from = static_cast<const T*>(input.data) + coord.item().offset(input.batch_strides) + top * input.side_stride + (bytes ? column : 0);
#pragma unroll 4
    for (int line = threadIdx.x % 32 / PIECES; line < lines; line += 32 / PIECES)
        copy_vector(to + piece / 8 * p.step_bytes + line * LINE + (piece ^ line) % 8 * 16, from + line * input.side_stride, bytes);
}

DEVICE void produce_weights(const LinearParams& p) {
    if (!PACKED) await_earlier_kernels();
    produce_by_copies<TileCoord>(p, [&](const Pipeline& pipe, const TileCoord& coord, u32 k_tile, bool) {
        u32 bytes = p.weights.tile_bytes, stored = stored_bytes(p.weights, k_tile), to = pipe.weights, top = coord.across * PANEL;
        if constexpr (PACKED) {
            const u8 *first = packed_panel(p, coord, 0) + k_tile * bytes, *second = packed_panel(p, coord, 1) + k_tile * bytes;
#pragma unroll 2
            for (u32 byte = threadIdx.x % 32 * 16; byte < bytes; byte += 32 * 16) {
                u32 from = byte < stored ? byte : byte - STEP_BYTES;
                copy_vector(to + byte, first + from, 16), copy_vector(to + bytes + byte, second + from, 16);
            }
        } else {
#pragma unroll 1
            for (u32 i = 0; i < 2; ++i) copy_lines(p, p.panels[i], coord, top, min(int(p.panel_lines[i] - top), PANEL), k_tile, to + i * bytes);
        }
    });
}

DEVICE void produce_activations(const LinearParams& p) {
    follow_earlier_kernels();
    produce_by_copies<ScaledTile>(p, [&](const Pipeline& pipe, const ScaledTile& tile, u32 k_tile, bool is_last) {
        copy_lines(p, p.a, tile, tile.row, tile.rows, k_tile, pipe.activations);
        if (IS_SCALED) tile.copy_scales(p, pipe, k_tile, is_last);
    });
}

DEVICE void produce_scales(const LinearParams&) {}
#endif
