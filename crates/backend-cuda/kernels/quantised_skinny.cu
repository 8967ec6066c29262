// A few rows of 16-bit activations times quantised weights, on sm_90. Here `mma.sync` is faster than `wgmma`: a
// warp waits for no other, and can scale the sums of each group instead of each weight.
// Configuration: ELEMENT, CODES, DECODER, the GROUPINGS that get a main loop, and that of `linear_multiply.cuh`.
#include "linear_multiply.cuh"
#include "quantised_decoders.cuh"

constexpr Grouping ALL_GROUPINGS[] = {GROUPINGS};

// The terms of the offsets: each times the sum of A over its group. Both steps take the Tensor Cores.
struct Offsets {
    float sums[4] = {};  // 0 and 2 together are those of row `lane / 4` over run 2t, and 1 and 3 over the next

    // Two runs of 8 `rows` are the first operand, and the second has ones in the columns that are to get them.
    DEVICE void add_runs(const u32 (&rows)[4], int first, bool are_one_group) {
        u32 column = threadIdx.x % 32 / 4, ones[2] = {column == first ? ONES : 0, column == first + !are_one_group ? ONES : 0};
        multiply_run(sums, rows, ones);
    }

    // What TF32 drops of a number. Leaving out the product of two such rests costs at most 2^-18 of a term.
    static DEVICE float rest(float x) { return x - __uint_as_float(__float_as_uint(x) & 0xffffe000); }

    DEVICE void add_to(float* d, const float (&offsets)[2][2], int later) const {
        float sum = sums[later] + sums[later + 2], first = offsets[0][later], second = offsets[1][later];
        auto bits = [](float x) { return __float_as_uint(x); };
        MULTIPLY_ADD("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32", "+f", bits(first), bits(second), bits(rest(first)), bits(rest(second)), bits(sum), bits(sum));
        asm("mma.sync.aligned.m16n8k4.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
            : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(bits(first)), "r"(bits(second)), "r"(bits(rest(sum))));
    }
};

template <class D> struct Consumer {
    OwnCodes codes[2];
    D decoder;
    Release release;
    Pipeline pipe;
    u32 own_rows;

    DEVICE Consumer(const LinearParams& p, const Lines& lines, u32 warp)
        : codes{{p.weights, lines.at[0]}, {p.weights, lines.at[1]}}, decoder(p.weights, lines.at, shared_address(shared_memory) + p.scales_start + warp * p.scale_bytes),
          release(p), pipe(p), own_rows(pinned(own_line())) {}

    // For so many tiles of 8 rows. The `grouping` is a constant.
    template <int TILES> DEVICE void multiply(const LinearParams& p, Grouping grouping, Accumulators& acc, u32 k_tiles) {
        const Weights& w = p.weights;
        bool has_offsets = grouping.shift == SHIFT_OFFSET;
        // Scales that only the sums need are worked out while the first instructions run.
        int lag = IS_SAME<D, Summing> && grouping.shift != SHIFT_ZEROPOINT ? grouping.runs - 1 : -1;
        pipe.each_stage(p, k_tiles, [&]() INLINE {
            const u8* tile = in_shared(pipe.weights);
            u32 words[2][2][WORDS], rows[TILES][4];
            pipe.full().wait(pipe.parity);
            decoder.grouping = grouping;
#pragma unroll
            for (int i = 0; i < 4; ++i) codes[i % 2].load(tile, i / 2, words[i / 2][i % 2]);
            Accumulators sums = {};
            Offsets offsets[TILES];
#pragma unroll
            for (int run = 0; run < 2 * RUNS; ++run) {
                auto select = [&](int run) INLINE {
                    if (run == 0) decoder.begin(w, tile);
                    decoder.select(w, tile, run);
                };
                if (lag < 0) select(run);
                u32 fragment[4];
#pragma unroll
                for (int i = 0; i < 4; ++i) fragment[i] = decoder.pair(w, words[run / RUNS][i % 2], i % 2, run % RUNS, i / 2);
#pragma unroll
                for (int j = 0; j < TILES; ++j) {
                    if (run % 2 == 0) load_matrices(rows[j], pipe.activations + run / RUNS * p.step_bytes + (own_rows ^ run % RUNS * 32) + 8 * j * LINE);
                    if (run % 2 == 0 && has_offsets) offsets[j].add_runs(rows[j], run, grouping.runs > 1);
                    multiply_run((D::SCALES_SUMS ? sums : acc) + 4 * j, fragment, rows[j] + run % 2 * 2);
                }
                if (lag >= 0 && run >= lag) select(run - lag);
#pragma unroll
                for (int i = 0; D::SCALES_SUMS && (run + 1) % grouping.runs == 0 && i < 4 * TILES; ++i) acc[i] = multiply_add(sums[i], decoder.scale(i / 2 % 2), acc[i]), sums[i] = 0;
            }
            release(pipe.empty());
            if constexpr (IS_SAME<D, Summing>)
#pragma unroll
                for (int i = 0; has_offsets && i < 2 / grouping.runs * TILES; ++i) offsets[i % TILES].add_to(acc + i % TILES * 4, decoder.offsets, i / TILES);
        });
    }
};

DEVICE void consume(const LinearParams& p, u32 warp) {
    Consumer<DECODER> consumer(p, Lines(p, warp), warp);
    each_segment(p, [&](const Segment& segment) INLINE {
        await_earlier_kernels();
        Output output(p, TileCoord(p, segment.tile), warp);
        Accumulators acc = {};
        with_constant<0, 2 * sizeof(ALL_GROUPINGS) / sizeof(Grouping)>(2 * p.grouping + (output.rows > 8), [&](auto index) INLINE {
            constexpr Grouping GROUPING = ALL_GROUPINGS[index.VALUE / 2];
            consumer.multiply<1 + index.VALUE % 2>(p, GROUPING, acc, segment.end - segment.begin);
        });
        // Made anew, it takes no registers during the longest loops.
        if (IS_INTEGER && IS_SAME<DECODER, Summing>) output = Output(p, TileCoord(p, opaque(segment.tile)), warp);
        output.store(p, segment, warp, acc);
    });
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) quantised_skinny(const __grid_constant__ LinearParams p) {
    run_block(p, [&](u32 warp) INLINE { consume(p, warp); });
}
