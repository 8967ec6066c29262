// Weights that need no decoding, from sm_80: 16-bit ones for grouped rows, and scaled 8-bit ones.
//
// Hopper's FP8 instruction keeps only about 14 bits of a sum. So each k tile, which is one block of the
// scales, starts from 0, and is then promoted: scaled and added to accumulators of f32.
// Configuration: ELEMENT, and that of `linear_multiply.cuh`.
#include "linear_multiply.cuh"

// A lane's share of a stage's weights.
#if PACKED
// The codes of a run lie in another order than their columns, and `rows.cu` gives A the same.
struct Loader {
    OwnCodes codes[2];
    u32 scale_places[2];

    DEVICE Loader(const LinearParams& p, u32 warp) : Loader(p.weights, Lines(p, warp)) {}
    DEVICE Loader(const Weights& w, const Lines& lines) : codes{{w, lines.at[0]}, {w, lines.at[1]}} {
        for (int i = 0; i < 2; ++i) scale_places[i] = Places::pinned_in_stage(w, lines.at[i], 0).at[SCALES];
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

    // The words that hold the scales of the lane's two rows, and those scales.
    DEVICE float2 load_scales(const Pipeline& pipe) const {
        auto word = [&](int i) { return *reinterpret_cast<const float*>(in_shared(pipe.weights + scale_places[i] / 4 * 4)); };
        return {word(0), word(1)};
    }
    DEVICE float2 scales_in(const LinearParams& p, float2 words) const {
        u32 kind = p.weights.numbers[SCALES].kind;
        return {packed_scale(kind, __float_as_uint(words.x), scale_places[0] % 4), packed_scale(kind, __float_as_uint(words.y), scale_places[1] % 4)};
    }
};
#else
// The first panel has the even rows of the weights or the gate, and the second the odd ones or up.
struct Loader {
    u32 place, scale_place;

    DEVICE Loader(const LinearParams& p, u32 warp) {
        u32 lane = threadIdx.x % 32;
        place = pinned((lane / 8 % 2 * PANEL + 8 * warp + lane % 8) * LINE + (lane / 16 ^ lane % 8) * 16);
        scale_place = pinned(4 * MAX_WIDTH + (p.shares_scales ? 0 : 8 * (8 * warp + lane / 4)));
    }

    DEVICE void load(const Pipeline& pipe, Fragments& fragments) const {
#pragma unroll
        for (int run = 0; run < RUNS; ++run) load_matrices(fragments[run], pipe.weights + (place ^ 32 * run));
    }

    DEVICE float2 load_scales(const Pipeline& pipe) const { return *reinterpret_cast<const float2*>(in_shared(pipe.scales + scale_place)); }
    DEVICE float2 scales_in(const LinearParams& p, float2 words) const { return b_scales_vary(p) ? words : float2{1, 1}; }
};
#endif

// The scales of the rows of A that a lane's COUNT accumulators have. Its own start at `address`.
template <int COUNT> struct RowScales {
    Four fours[COUNT / 8];

    DEVICE void load(u32 address, int four) { fours[four] = reinterpret_cast<const Four*>(in_shared(address))[4 * four]; }
    DEVICE float& of(int accumulator) { return fours[accumulator / 8].at[accumulator % 8 / 4 * 2 + accumulator % 2]; }
};

// Which scales change from one k tile to the next: at most those of the weights; those of A, while a lane's
// two rows of the weights share one; or any.
enum Scaling { OF_WEIGHTS, SHARED, SEPARATE };

DEVICE Scaling scaling_of(const LinearParams& p) { return !a_scales_vary(p) ? OF_WEIGHTS : p.shares_scales && !p.epilogue.gated ? SHARED : SEPARATE; }

// Waits until at most PENDING later chunks are unfinished, and adds this one's sums times their scales.
template <int SCALING, int PENDING> DEVICE void promote(float* acc, Sums& sums, float2 weights, u32 row_scales) {
    // So many fours of scales have registers to be loaded during the wait.
    constexpr int ALL = CHUNK / 16, EARLY = MAX_WIDTH == 64 ? 0 : 2;
    RowScales<CHUNK / 2> rows;
    auto load = [&](int first, int end) {
#pragma unroll
        for (int i = first; SCALING != OF_WEIGHTS && i < end; ++i) {
            rows.load(row_scales, i);
            if (SCALING == SHARED)
                for (float& scale : rows.fours[i].at) scale *= weights.x, fence_register(scale);
        }
    };
    load(0, EARLY);
    await_steps<PENDING>();
    load(EARLY, ALL);
    for (auto& sum : sums) fence_register(sum);
#pragma unroll
    for (int i = 0; i < CHUNK / 2; ++i) {
        float sum = sums[i], of_weights = i / 2 % 2 ? weights.y : weights.x;
        acc[i] = multiply_add(SCALING == SEPARATE ? times(sum, of_weights) : sum, SCALING == OF_WEIGHTS ? of_weights : rows.of(i), acc[i]);
        fence_register(acc[i]);
    }
}

DEVICE u32 own_row_scales() { return thread_index() % 4 * sizeof(Four); }

// Calls `body` with each `Constant` in [FIRST, END).
template <int FIRST, int END, class Body> DEVICE void each_constant(Body body) {
    if constexpr (FIRST < END) body(Constant<FIRST>()), each_constant<FIRST + 1, END>(body);
}

// A warp's main loop, for so many `rows` and `k_tiles`. `Acc` is always `Accumulators`: as a template parameter,
// it keeps the loop that a configuration does not use from being compiled.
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

    // One chunk of rows is promoted while the Tensor Cores have the next. Nothing would hide a branch in this loop,
    // so there is a copy of it for each choice. The `last` stage is left to the caller to release.
    template <int CHUNKS, int SCALING> DEVICE void multiply_chunks(const LinearParams& p, float* acc, int rows, u32 k_tiles, Pipeline& last) {
        constexpr int BUFFERS = CHUNKS > 1 ? 2 : 1;
        // Whether a k tile's last chunk is promoted while the next one's weights are loaded. Scales of A would wait for those.
        constexpr bool DEFERS = SCALING == OF_WEIGHTS;
        // As with `opaque_false`, ptxas must not see constants here.
        Sums sums[BUFFERS];
#pragma unroll
        for (int i = 0; i < BUFFERS * CHUNK / 2; ++i) sums[i / (CHUNK / 2)][i % (CHUNK / 2)] = rows;
        u32 width = width_of(rows), own_scales = own_row_scales();
        float2 weights = {};
        auto add = [&](int chunk, auto pending) INLINE {
            u32 row_scales = last.scales + own_scales + chunk * CHUNK * sizeof(float);
            promote<SCALING, decltype(pending)::VALUE>(acc + chunk * CHUNK / 2, sums[chunk % BUFFERS], weights, row_scales);
        };
        Barrier used = spare_barrier(p);
        pipe.each_stage(p, k_tiles, [&]() INLINE {
            Fragments fragments;
            auto start = [&](int chunk) INLINE { multiply(sums[chunk % BUFFERS], width, fragments, pipe.activations + chunk * CHUNK * LINE, opaque_false(p)); };
            pipe.full().wait(pipe.parity);
            loader.load(pipe, fragments);
            if (DEFERS && used.address != spare_barrier(p).address) add(CHUNKS - 1, Constant<0>());
            weights = loader.load_scales(pipe), last = pipe;
#pragma unroll
            for (int chunk = 0; chunk < BUFFERS; ++chunk) start(chunk);
            release(used);
            weights = loader.scales_in(p, weights), weights.x *= SUM_FACTOR, weights.y *= SUM_FACTOR;
#pragma unroll
            for (int chunk = 0; chunk < CHUNKS - 1; ++chunk) {
                add(chunk, Constant<1>());
                if (chunk + BUFFERS < CHUNKS) start(chunk + BUFFERS);
            }
            used = pipe.empty();
            DEFERS ? await_steps<0>() : add(CHUNKS - 1, Constant<0>());
        });
        if (DEFERS) add(CHUNKS - 1, Constant<0>());
    }

    template <class Acc> DEVICE void multiply_scaled(const LinearParams& p, Acc& acc, int rows, u32 k_tiles) {
        Pipeline last = pipe;
        // ptxas finds registers for loops that follow each other, but not for loops that are alternatives.
        each_constant<1, MAX_WIDTH / CHUNK + 1>([&](auto chunks) INLINE {
            each_constant<OF_WEIGHTS, PACKED ? SHARED : SEPARATE + 1>([&](auto scaling) INLINE {
                constexpr int CHUNKS = decltype(chunks)::VALUE, SCALING = decltype(scaling)::VALUE;
                if (warp_uniform(u32((rows + CHUNK - 1) / CHUNK == CHUNKS && scaling_of(p) == SCALING))) multiply_chunks<CHUNKS, SCALING>(p, acc, rows, k_tiles, last);
            });
        });
        // The last stage has the scales that are the same for all k.
        if (!a_scales_vary(p) || !b_scales_vary(p)) {
            float2 weights = b_scales_vary(p) ? float2{1, 1} : loader.load_scales(last);
            RowScales<MAX_WIDTH / 2> of_rows;
            u32 own_scales = last.scales + own_row_scales();
#pragma unroll
            for (int i = 0; i < MAX_WIDTH / 2; ++i) {
                if (i % 8 == 0) of_rows.load(own_scales, i / 8);
                acc[i] = times(acc[i], a_scales_vary(p) ? 1 : of_rows.of(i));
                if (!PACKED) acc[i] = times(acc[i], i / 2 % 2 ? weights.y : weights.x);
            }
        }
        release(last.empty());
    }
};

template <class Acc> DEVICE void consume(const LinearParams& p, u32 warp) {
    Consumer consumer(p, warp);
    each_segment(p, [&](const Segment& segment) INLINE {
        constexpr bool WORKS_AHEAD = TMA && (!IS_SCALED || MAX_WIDTH <= 32);
        // Made anew, these take no registers during the store.
        if (IS_SCALED) consumer.loader = Loader(p, warp), consumer.release = Release(p);
        await_earlier_kernels();
        Output output(p, TileCoord(p, segment.tile), warp);
        Acc acc = {};
        if constexpr (IS_SCALED) consumer.multiply_scaled(p, acc, output.rows, segment.end - segment.begin);
        else consumer.multiply_plainly(p, acc, output.rows, segment.end - segment.begin);
        if (!WORKS_AHEAD) output = Output(p, TileCoord(p, opaque(segment.tile)), warp);
        output.store(p, segment, warp, acc);
    });
    if (STAGES_STORES && threadIdx.x % 128 == 0) await_box_stores<0>();
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) linear(const __grid_constant__ LinearParams p) {
    run_block(p, [&](u32 warp) INLINE { consume<Accumulators>(p, warp); });
}
