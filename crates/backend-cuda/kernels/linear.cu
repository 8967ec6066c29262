// Weights that need no decoding, from sm_80: 16-bit ones for grouped rows, and scaled 8-bit ones.
//
// Hopper's FP8 instruction keeps only about 14 bits of a sum. So each k tile, which is one block of the
// scales, starts from 0, and is then promoted: scaled and added to accumulators of f32.
// Configuration: ELEMENT, and that of `linear_block.cuh`.
#include "linear_block.cuh"

// A lane's share of a stage's weights.
#if PACKED
// The codes of a run lie in another order than their columns, and `rows.cu` gives A the same.
struct Loader {
    OwnCodes codes[2];
    u32 scale_places[2];

    DEVICE Loader(const LinearParams& p, u32 warp) : Loader(p.weights, Lines(p, warp)) {}
    DEVICE Loader(const Weights& w, const Lines& lines) : codes{{w, lines.at[0]}, {w, lines.at[1]}} {
        for (int i = 0; i < 2; ++i) scale_places[i] = pinned(lines.at[i] / PANEL * w.tile_bytes + Places::of(w.numbers[SCALES], lines.at[i] % PANEL, 0));
    }

    DEVICE void load(const Pipeline& pipe, Fragments& fragments) const {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            u32 words[WORDS], step = i / 2, row = i % 2;
            codes[row].load(in_shared(pipe.weights), step, words);
#pragma unroll
            for (int j = 0; j < 4; ++j) fragments[2 * step + j / 2][j % 2 * 2 + row] = words[j] ^ (CODES == INT8 ? 0x80808080 : 0);
        }
    }

    DEVICE float2 scales(const LinearParams& p, const Pipeline& pipe) const {
        auto read = [&](auto type) {
            auto at = [&](int i) { return widen(*reinterpret_cast<const decltype(type)*>(in_shared(pipe.weights + scale_places[i]))); };
            return float2{at(0), at(1)};
        };
        u32 kind = p.weights.numbers[SCALES].kind;
        return kind == SCALE_F32 ? read(float()) : kind == SCALE_F16 ? read(f16()) : read(bf16());
    }
};
#else
// The first panel has the even rows of the weights or the gate, and the second the odd ones or up.
struct Loader {
    u32 place;

    DEVICE Loader(const LinearParams& p, u32 warp) {
        u32 lane = threadIdx.x % 32;
        place = pinned((lane / 8 % 2 * PANEL + 8 * warp + lane % 8) * LINE + (lane / 16 ^ lane % 8) * 16);
    }

    DEVICE void load(const Pipeline& pipe, Fragments& fragments) const {
#pragma unroll
        for (int run = 0; run < RUNS; ++run) load_matrices(fragments[run], pipe.weights + (place ^ 32 * run));
    }

    DEVICE float2 scales(const LinearParams& p, const Pipeline& pipe) const {
        return reinterpret_cast<const float2*>(in_shared(pipe.scales(p) + 4 * MAX_WIDTH))[p.shares_scales ? 0 : thread_index() / 4];
    }
};
#endif

// Calls `body(index, second, scale)` for so many accumulators: whether it is of the lane's second row of the
// weights, and the scale of its row of A, times `factor`. The lane's start at `scales`.
template <int COUNT, class Body> DEVICE void with_row_scales(u32 scales, float factor, Body body) {
    const Four* fours = reinterpret_cast<const Four*>(in_shared(scales));
#pragma unroll
    for (int top = 0; top < COUNT; top += 8) {
        Four four = fours[top / 2];
#pragma unroll
        for (int i = 0; i < 8; ++i) body(top + i, i / 2 % 2, four.at[i / 4 * 2 + i % 2] * factor);
    }
}

// Adds a k tile's sums, times the scales of the `weights`, and those of A if it has them for each k tile.
DEVICE void promote(const LinearParams& p, float* acc, Sums& sums, float2 weights, u32 row_scales) {
    auto add = [&](int i, float factor) { acc[i] = multiply_add(float(sums[i]), factor, acc[i]), fence_register(acc[i]); };
    for (auto& sum : sums) fence_register(sum);
    if (!a_scales_vary(p)) {
#pragma unroll
        for (int i = 0; i < CHUNK / 2; ++i) add(i, i / 2 % 2 ? weights.y : weights.x);
    } else if (p.shares_scales && !p.epilogue.gated) {
        with_row_scales<CHUNK / 2>(row_scales, weights.x, [&](int i, bool, float scale) { add(i, scale); });
    } else {
        with_row_scales<CHUNK / 2>(row_scales, 1, [&](int i, bool second, float scale) { add(i, scale * (second ? weights.y : weights.x)); });
    }
}

DEVICE u32 own_row_scales(const LinearParams& p, const Pipeline& pipe) { return pipe.scales(p) + thread_index() % 4 * sizeof(Four); }

// A warp's main loop, for so many `rows` and `k_tiles`.
struct Consumer {
    Loader loader;
    Release release;
    Pipeline pipe;

    DEVICE Consumer(const LinearParams& p, u32 warp) : loader(p, warp), release(p), pipe(p) {}

    template <class Acc> DEVICE void multiply_plainly(const LinearParams& p, Acc& acc, int rows, u32 k_tiles) {
        u32 width = width_of(rows);
        pipe.each_stage(p, k_tiles, [&] {
            Fragments fragments;
            pipe.full().wait(pipe.parity);
            loader.load(pipe, fragments);
            multiply(acc, width, fragments, pipe.activations, true);
            await_steps<0>();
            release(pipe.empty());
        });
        for (float& sum : acc) fence_register(sum);
    }

    // The two warpgroups run freely: making them take turns at the tensor cores is slower.
    // A stage is released only in the next one, since the last has the scales that are the same for all k.
    template <class Acc> DEVICE void multiply_scaled(const LinearParams& p, Acc& acc, int rows, u32 k_tiles) {
        // ptxas would serialise the instructions if it knew that this is false, or that the sums start as constants.
        bool keeps = TMA && p.width == 0;
        Sums sums;
        for (auto& sum : sums) sum = rows;
        u32 widths[2] = {width_of(rows), width_of(rows - CHUNK)};
        bool has_second = warp_uniform(u32(CHUNK < MAX_WIDTH && rows > CHUNK));
        Pipeline last = pipe;
        Barrier used = {shared_address(shared_memory) + p.barriers_start - 8};
        pipe.each_stage(p, k_tiles, [&] {
            Fragments fragments;
            pipe.full().wait(pipe.parity);
            loader.load(pipe, fragments);
            multiply(sums, widths[0], fragments, pipe.activations, keeps);
            release(used);
            float2 weights = b_scales_vary(p) ? loader.scales(p, pipe) : float2{1, 1};
            weights.x *= SUM_FACTOR, weights.y *= SUM_FACTOR;
#pragma unroll
            for (int top = 0; top < MAX_WIDTH && (top == 0 || has_second); top += CHUNK) {
                if (top > 0) multiply(sums, widths[1], fragments, pipe.activations + top * LINE, keeps);
                u32 row_scales = opaque(own_row_scales(p, pipe));
                await_steps<0>();
                promote(p, acc + top / 2, sums, weights, row_scales + 4 * top);
            }
            used = pipe.empty(), last = pipe;
        });
        if (!a_scales_vary(p) || !b_scales_vary(p)) {
            float2 weights = b_scales_vary(p) ? float2{1, 1} : loader.scales(p, last);
            with_row_scales<MAX_WIDTH / 2>(own_row_scales(p, last), 1, [&](int i, bool second, float scale) {
                acc[i] = times(acc[i], a_scales_vary(p) ? 1 : scale);
                if (!PACKED) acc[i] = times(acc[i], second ? weights.y : weights.x);
            });
        }
        release(used);
    }
};

template <class Acc> DEVICE void consume(const LinearParams& p, u32 warp) {
    Consumer consumer(p, warp);
    each_segment(p, [&](const Segment& segment) {
        constexpr bool WORKS_AHEAD = TMA && (!IS_SCALED || MAX_WIDTH <= 32);
        await_earlier_kernels();
        Output output(p, Corner(p, segment.tile), warp);
        Acc acc = {};
        if constexpr (IS_SCALED) consumer.multiply_scaled(p, acc, output.rows, segment.end - segment.begin);
        else consumer.multiply_plainly(p, acc, output.rows, segment.end - segment.begin);
        if (!WORKS_AHEAD) output = Output(p, Corner(p, opaque(segment.tile)), warp);
        output.store(p, segment, warp, acc);
    });
    if (STAGES_STORES && threadIdx.x % 128 == 0) await_box_stores<0>();
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) linear(const __grid_constant__ LinearParams p) {
    run_block(p, [&](u32 warp) { consume<Accumulators>(p, warp); });
}
