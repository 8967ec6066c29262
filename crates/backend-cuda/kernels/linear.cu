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
        return reinterpret_cast<const float2*>(in_shared(pipe.scales(p) + 4 * MAX_WIDTH))[p.shares_scale ? 0 : thread_index() / 4];
    }
};
#endif

// Calls `body(index, second, scale)` for so many accumulators: whether it is of the lane's second row of the
// weights, and the scale of its row of A, times `factor`. Those of the rows start at `scales`.
template <int COUNT, class Body> DEVICE void with_row_scales(u32 scales, float factor, Body body) {
    const Four* fours = reinterpret_cast<const Four*>(in_shared(scales)) + threadIdx.x % 4;
#pragma unroll
    for (int top = 0; top < COUNT; top += 8) {
        Four four = fours[top / 2];
#pragma unroll
        for (int i = 0; i < 8; ++i) body(top + i, i / 2 % 2, four.at[i / 4 * 2 + i % 2] * factor);
    }
}

// Adds a k tile's sums, times the scales of the `weights`, and those of A if it has them for each k tile.
DEVICE void promote(const LinearParams& p, float* acc, const Sums& sums, float2 weights, u32 row_scales) {
    auto add = [&](int i, float factor) { acc[i] = multiply_add(float(sums[i]), factor, acc[i]), fence_register(acc[i]); };
    if (PACKED || !has_block_scales(p)) {
#pragma unroll
        for (int i = 0; i < CHUNK / 2; ++i) add(i, i / 2 % 2 ? weights.y : weights.x);
    } else if (p.shares_scale) {
        with_row_scales<CHUNK / 2>(row_scales, weights.x, [&](int i, bool, float scale) { add(i, scale); });
    } else {
        with_row_scales<CHUNK / 2>(row_scales, 1, [&](int i, bool second, float scale) { add(i, scale * (second ? weights.y : weights.x)); });
    }
}

template <class Acc> DEVICE void consume(const LinearParams& p, u32 warp) {
    const Loader loader(p, warp);
    Release release(p);
    Pipeline pipe(p);
    const Barrier spare = {pipe.barrier - 8};
    // It is false. If ptxas knew that, it would serialise the instructions.
    bool keeps = p.width == 0;

    each_segment(p, [&](const Segment& segment) {
        constexpr bool WORKS_AHEAD = !IS_SCALED || MAX_WIDTH <= 32;
        await_earlier_kernels();
        Output output(p, Corner(p, segment.tile), warp);
        u32 widths[2] = {width_of(output.rows), width_of(output.rows - CHUNK)}, scales;
        bool has_second = warp_uniform(u32(CHUNK < MAX_WIDTH && output.rows > CHUNK));
        Acc acc = {};
        // Any value will do that is not a constant.
        Sums sums;
        for (auto& sum : sums) sum = segment.tile;
        Barrier used = spare;
        pipe.each_stage(p, segment.end - segment.begin, [&] {
            Fragments fragments;
            if (IS_SCALED) release(used);
            pipe.full().wait(pipe.parity);
            loader.load(pipe, fragments);
            if constexpr (IS_SCALED) {
                float2 weights = loader.scales(p, pipe);
                weights.x *= SUM_FACTOR, weights.y *= SUM_FACTOR, scales = pipe.scales(p);
#pragma unroll
                for (int top = 0; top < MAX_WIDTH && (top == 0 || has_second); top += CHUNK) {
                    multiply(sums, widths[top > 0], fragments, pipe.activations + top * LINE, TMA && keeps);
                    await_steps<0>();
                    for (auto& sum : sums) fence_register(sum);
                    promote(p, acc + top / 2, sums, weights, scales + 4 * top);
                }
                used = pipe.empty();
            } else {
                multiply(acc, widths[0], fragments, pipe.activations, true);
                await_steps<0>();
                release(pipe.empty());
            }
        });
        for (float& sum : acc) fence_register(sum);
        if constexpr (IS_SCALED) {
            if (!has_block_scales(p)) with_row_scales<MAX_WIDTH / 2>(scales, 1, [&](int i, bool, float scale) { acc[i] = times(acc[i], scale); });
            release(used);
        }
        if (!WORKS_AHEAD) output = Output(p, Corner(p, opaque(segment.tile)), warp);
        output.store(p, segment, warp, acc);
    });
    if (STAGES_STORES && threadIdx.x % 128 == 0) await_box_stores<0>();
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) linear(const __grid_constant__ LinearParams p) {
    run_block(p, [&](u32 warp) { consume<Accumulators>(p, warp); });
}
