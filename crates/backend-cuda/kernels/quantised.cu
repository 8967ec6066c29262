// 16-bit activations times quantised weights, which are decoded in registers; from sm_80.
// Configuration: ELEMENT, CODES, DECODER, and that of `linear_multiply.cuh`.
#include "linear_multiply.cuh"
#include "quantised_decoders.cuh"

// Whether there are registers to do work early: the second step's loads, and also what the store needs.
constexpr bool WORKS_AHEAD = MAX_WIDTH != 64 || WORDS < (TMA ? 4 : 3);
constexpr bool PREPARES_STORE = WORKS_AHEAD && (MAX_WIDTH != 64 || CODES != TABLE);

DEVICE void consume(const LinearParams& p, u32 warp) {
    const Weights& w = p.weights;
    const Lines lines(p, warp);
    const OwnCodes codes[2] = {{w, lines.at[0]}, {w, lines.at[1]}};
    DECODER decoder(w, lines.at, shared_address(shared_memory) + p.scales_start + warp * p.scale_bytes);
    Release release(p);
    Pipeline pipe(p);

    each_segment(p, [&](const Segment& segment) {
        await_earlier_kernels();
        Output output(p, TileCoord(p, segment.tile), warp);
        u32 width = width_of(output.rows);
        // With SCALES_SUMS, `part` has the last k tile's sums, which await their `scales`.
        Accumulators acc = {}, part = {};
        float scales[2] = {};
        auto add_part = [&] {
            await_steps<0>();
#pragma unroll
            for (int i = 0; i < MAX_WIDTH / 2; ++i) fence_register(part[i]), acc[i] = multiply_add(part[i], scales[i / 2 % 2], acc[i]), fence_register(acc[i]);
        };
        // A stage is free once the first step of the next one has been started.
        Barrier used = spare_barrier(p);
        pipe.each_stage(p, segment.end - segment.begin, [&] {
            const u8* tile = in_shared(pipe.weights);
            u32 words[2][2][WORDS];
            pipe.full().wait(pipe.parity);
            auto load = [&](int step) { codes[0].load(tile, step, words[step][0]), codes[1].load(tile, step, words[step][1]); };
            load(0);
            decoder.begin(w, tile);
#pragma unroll
            for (int step = 0; step < 2; ++step) {
                Fragments fragments;
#pragma unroll
                for (int run = 0; run < RUNS; ++run) {
                    decoder.select(w, tile, step * RUNS + run);
#pragma unroll
                    for (int i = 0; i < 4; ++i) fragments[run][i] = decoder.pair(w, words[step][i % 2], i % 2, run, i / 2);
                }
                if (step == 0 && TMA && WORKS_AHEAD) load(1);
                if (DECODER::SCALES_SUMS && step == 0) add_part(), scales[0] = decoder.scale(0), scales[1] = decoder.scale(1);
                multiply(DECODER::SCALES_SUMS ? part : acc, width, fragments, pipe.activations + step * p.step_bytes, step || !DECODER::SCALES_SUMS || opaque_false(p));
                await_steps<1>();
                if (step == 0 && !(TMA && WORKS_AHEAD)) load(1);
                if (step == 0) release(used);
            }
            used = pipe.empty();
        });
        DECODER::SCALES_SUMS ? add_part() : await_steps<0>();
        for (float& sum : acc) fence_register(sum);
        release(used);
        if (!PREPARES_STORE) output = Output(p, TileCoord(p, opaque(segment.tile)), warp);
        output.store(p, segment, warp, acc);
    });
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) quantised(const __grid_constant__ LinearParams p) {
    run_block(p, [&](u32 warp) { consume(p, warp); });
}
