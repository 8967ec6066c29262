// Scaled 8-bit inputs with many rows of A, on sm_90. Here A's rows are the instruction's rows, the 128 rows of
// the weights are its columns, and it reads both from shared memory. A lane then has only two rows of A in
// each strip of 128, and so needs few scales to promote its sums, which `linear.cu` explains.
//
// Sums 4j to 4j + 3 of an instruction are rows 8j + 2 (lane % 4) and the next of the weights, for the lane's first
// row of A and then for the one 8 below. If the weights' scales change along k, a panel has one for each k tile.
// The epilogue is alpha, a bias and gating with a sigmoid unit, into 16 bits.
// Configuration: ELEMENT; MULTIPLY and ACCUMULATORS, the text of `wgmma` from `src/kernel/ptx.rs`;
// BOX_ROWS, a warp's rows of a strip; and that of `linear_block.cuh`.
#include "linear_block.cuh"

constexpr int STRIP_ROWS = CONSUMER_WARPS * BOX_ROWS, STRIPS = MAX_WIDTH / STRIP_ROWS, STRIP_SUMS = 64;

// The scales in a stage, as a lane needs them.
struct StageScales {
    u32 own_rows, first, row_step, panel_step, kind;

    DEVICE StageScales(const LinearParams& p, u32 warp) : own_rows(sizeof(Four) * (8 * warp + thread_index() % 32 / 4)) {
        u32 size = p.weights.numbers[SCALES].size;
        kind = p.weights.numbers[SCALES].kind;
        if (PACKED) first = 4 * STEP_BYTES, row_step = size, panel_step = PANEL * size;
        else first = 4 * MAX_WIDTH, row_step = p.shares_scales ? 0 : 4 << p.epilogue.gated, panel_step = p.shares_scales || p.epilogue.gated ? 4 : 4 * PANEL;
    }

    // Those of the lane's two rows in each strip.
    DEVICE Four of_a(const Pipeline& stage) const { return *reinterpret_cast<const Four*>(in_shared(stage.scales + own_rows)); }

    // The word that holds the scale of a row of the weights, and that scale.
    DEVICE u32 word_of(const Pipeline& stage, int panel, u32 row) const {
        u32 at = (PACKED ? stage.weights : stage.scales) + first + panel * panel_step + row * row_step;
        return *reinterpret_cast<const u32*>(in_shared(PACKED ? at & ~3 : at));
    }
    DEVICE float scale_in(u32 word, int row) const { return PACKED ? packed_scale(kind, word, row % 2 * 2) : __uint_as_float(word); }
};

// Neighbours change places, so that a sum and its accumulator are in different banks of the registers.
DEVICE float& accumulator(Accumulators& acc, int strip, int sum) { return acc[strip * STRIP_SUMS + (sum ^ 1)]; }

// That of row 8j + 2 (lane % 4) + `next` of the weights. Packing has exchanged some of those.
DEVICE float& sum_of(Accumulators& acc, int strip, int lower, int j, int next) { return accumulator(acc, strip, 4 * j + 2 * lower + (next ^ (PACKED & j))); }

// Calls `body(sum, row)` for the accumulators of that row of the weights. The lane's rows of A count from 0.
template <class Body> DEVICE void each_sum(Accumulators& acc, int j, int next, Body body) {
#pragma unroll
    for (int row = 0; row < 2 * STRIPS; ++row) body(sum_of(acc, row / 2, row % 2, j, next), row);
}

// The main loop, for so many strips. SCALES_VARY if any of them change along k. A warpgroup waits for each
// instruction, and promotes its sums while the other one multiplies. All else happens while its own instruction
// runs. Returns the last stage, which it has not released.
template <int OWN_STRIPS, bool SCALES_VARY> DEVICE Pipeline multiply(const LinearParams& p, Pipeline& pipe, u32 warp, Accumulators& acc, u32 k_tiles) {
    const StageScales scales(p, warp);
    const Release release(p);
    // ptxas would serialise `wgmma` if it saw constants here.
    Accumulator<T> sums[STRIP_SUMS];
#pragma unroll
    for (auto& sum : sums) sum = k_tiles;
    Four of_a;
    u32 of_panels[2], rows, weights;
    auto describe_stage = [&]() INLINE { rows = opaque(descriptor(pipe.activations + warp / 4 * 64 * LINE)), weights = opaque(descriptor(pipe.weights)); };
    auto await_stage = [&]() INLINE {
        pipe.full().wait(pipe.parity);
        if (SCALES_VARY) of_a = scales.of_a(pipe), of_panels[0] = scales.word_of(pipe, 0, 0), of_panels[1] = scales.word_of(pipe, 1, 0);
    };
    describe_stage(), await_stage();
    Pipeline last = pipe;
#pragma unroll 1
    do {
        // For each of the lane's rows of A, those of both panels.
        float factors[4 * OWN_STRIPS];
#pragma unroll
        for (int strip = 0; strip < OWN_STRIPS; ++strip) {
            bool ends_stage = strip == OWN_STRIPS - 1;
            asm volatile(MULTIPLY : ACCUMULATORS((&sums)) : "r"(rows + strip * STRIP_ROWS * LINE / 16), "r"(weights), "r"(0) : "memory");
#pragma unroll
            for (int i = 0; SCALES_VARY && strip == 0 && i < 4 * OWN_STRIPS; ++i)
                factors[i] = times(of_a.at[i / 2], b_scales_vary(p) ? scales.scale_in(of_panels[i % 2], 0) : 1), fence_register(factors[i]);
            if (ends_stage) last = pipe, pipe.advance(p), describe_stage(), --k_tiles;
            if (ends_stage && k_tiles) await_stage();
            await_wgmma<0>();
            for (auto& sum : sums) fence_register(sum);
            if (ends_stage) release(k_tiles ? last.empty() : spare_barrier(p));
#pragma unroll
            for (int i = 0; i < STRIP_SUMS; ++i) {
                float &own = accumulator(acc, strip, i), sum = sums[i];
                own = SCALES_VARY ? multiply_add(sum, factors[4 * strip + (i & 2) + i / 32], own) : own + sum;
            }
        }
    } while (k_tiles);
    return last;
}

// Applies the scales of the weights that are the same for all k, and those of A unless the main loop has.
DEVICE void scale_sums(const LinearParams& p, const Pipeline& last, u32 warp, Accumulators& acc) {
    const StageScales scales(p, warp);
    Four of_a = a_scales_vary(p) ? Four{1, 1, 1, 1} : scales.of_a(last);
    u32 own = thread_index() % 4 * 2;
#pragma unroll
    for (int i = 0; i < 32; ++i) {
        float of_weights = scales.scale_in(scales.word_of(last, i / 16, i / 2 % 8 * 8 + own + i % 2), i);
        each_sum(acc, i / 2, i % 2, [&](float& sum, int row) { sum = times(times(sum, of_a.at[row]), of_weights); });
    }
}

// Makes each sum alpha sum + bias. Each lane reads four of the tile's biases.
DEVICE void add_biases(const Epilogue& e, const TileCoord& coord, Accumulators& acc) {
    u32 lane = thread_index() % 32;
    float biases[4][1], alpha = e.alpha;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const Matrix& bias = e.biases[e.gated && i >= 2];
        u32 col = e.gated ? coord.across * PANEL + i % 2 * 32 + lane : coord.across * 2 * PANEL + i * 32 + lane;
        biases[i][0] = -0.0f;
        if (bias.data) gather(biases[i], bias, Run{coord.item(), coord.row, col, false, 0, col < e.sides[1]});
    }
#pragma unroll
    for (int i = 0; i < 32; ++i) {
        float bias = __shfl_sync(~0u, biases[i / 8][0], i / 2 % 4 * 8 + lane % 4 * 2 + i % 2);
        each_sum(acc, i / 2, i % 2, [&](float& sum, int) { sum = multiply_add(sum, alpha, bias); });
    }
}

// Copies a box of one line by BOX_ROWS to C, or only its first `rows`: the others may be another group's.
DEVICE void copy_box(const LinearParams& p, const TileCoord& coord, u32 row, u32 col, int rows, u32 buffer) {
    u32 lane = thread_index() % 32;
    fence_for_boxes();
    __syncwarp();
    if (rows >= BOX_ROWS) {
        if (lane == 0) store_box(p.maps[3], coord.box(p, 2, col, row), buffer);
        return;
    }
    typedef Vector<u16, 8> Piece;
#pragma unroll 1
    for (u32 line = lane / 8, first = col + lane % 8 * 8; line < rows && first < p.epilogue.sides[1]; line += 4)
        *reinterpret_cast<Piece*>(Run{coord.item(), row + line, first}.first<u16>(p.epilogue.c)) = *reinterpret_cast<const Piece*>(in_shared(buffer + line * LINE + (lane ^ line) % 8 * 16));
}

// A warp has one buffer for its boxes. More would cost the pipeline a stage, which is worse.
template <bool GATED, class E> DEVICE void store(const LinearParams& p, const TileCoord& coord, u32 warp, Accumulators& acc) {
    constexpr int ABREAST = 2 - GATED;
    u32 lane = thread_index() % 32, buffer = shared_address(shared_memory) + p.staging_start + warp * BOX_ROWS * LINE;
    SigmoidUnit<float> unit(p.epilogue.activation);
    bool clamps = p.epilogue.activation == SWIGLU_OAI;
#pragma unroll
    for (int box = 0; box < STRIPS * ABREAST; ++box) {
        int strip = box / ABREAST, top = strip * STRIP_ROWS + warp * BOX_ROWS, rows = int(coord.rows) - top;
        if (rows <= 0) break;
        if (lane == 0) await_box_stores<0>();
        __syncwarp();
        auto value = [&](int lower, int j, int next) {
            float own = sum_of(acc, strip, lower, box % ABREAST * 8 + j, next);
            if (!GATED) return own;
            float up = sum_of(acc, strip, lower, 8 + j, next);
            return times(unit(clamps ? clamp_gate(own) : own), clamps ? clamp_up(up) : up);
        };
        auto pair = [&](int lower, int j) { return round_pair<E>(value(lower, j, 0), value(lower, j, 1)); };
#pragma unroll
        for (int j = 0; j < 8; j += 2)
            asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                         :: "r"(buffer + lane % 16 * LINE + (j + lane / 16 ^ lane % 8) * 16), "r"(pair(0, j)), "r"(pair(1, j)), "r"(pair(0, j + 1)), "r"(pair(1, j + 1)) : "memory");
        copy_box(p, coord, coord.row + top, (coord.across * ABREAST + box % ABREAST) * PANEL, rows, buffer);
    }
}

DEVICE void consume(const LinearParams& p, u32 warp) {
    const Epilogue& e = p.epilogue;
    Pipeline pipe(p);
    each_segment(p, [&](const Segment& segment) INLINE {
        await_earlier_kernels();
        u32 strips = warp_uniform(u32(1 + (TileCoord(p, segment.tile).rows > STRIP_ROWS + warp / 4 * 64))), k_tiles = segment.end - segment.begin;
        Accumulators acc = {};
        Pipeline last = a_scales_vary(p) || b_scales_vary(p)
            ? strips == 1 ? multiply<1, true>(p, pipe, warp, acc, k_tiles) : multiply<2, true>(p, pipe, warp, acc, k_tiles)
            : strips == 1 ? multiply<1, false>(p, pipe, warp, acc, k_tiles) : multiply<2, false>(p, pipe, warp, acc, k_tiles);
        if (!b_scales_vary(p)) scale_sums(p, last, warp, acc);
        Release{p}(last.empty());
        if (segment.is_partial(p) && !fix_up(p, segment.tile, warp, acc, strips * STRIP_ROWS)) return;
        TileCoord coord(p, opaque(segment.tile));
        if (e.alpha != 1.0 || e.biases[0].data || e.biases[1].data) add_biases(e, coord, acc);
        if (e.c.dtype == F16) e.gated ? store<true, f16>(p, coord, warp, acc) : store<false, f16>(p, coord, warp, acc);
        else e.gated ? store<true, bf16>(p, coord, warp, acc) : store<false, bf16>(p, coord, warp, acc);
    });
    if (threadIdx.x % 32 == 0) await_box_stores<0>();
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) linear_tall(const __grid_constant__ LinearParams p) {
    run_block(p, [&](u32 warp) INLINE { consume(p, warp); });
}
