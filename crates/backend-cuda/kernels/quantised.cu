// 16-bit activations times quantised weights, from sm_80. Two producer warps fill a pipeline in shared
// memory. Each of eight consumer warps decodes 16 rows of the weights from it, into the register operand
// of `wgmma` or `mma.sync`; the other operand is a run-time number of rows of A.
//
// Configuration: ELEMENT, CODES, DECODER, TMA, MAX_WIDTH, BLOCKS_PER_SM; and either MULTIPLY and
// ACCUMULATORS, the text of `wgmma` from `src/kernel/ptx.rs`, or MMA, the name of `mma.sync`.
#include "quantised_decoders.cuh"
#include "quantised_store.cuh"

// Whether there are registers to do work early: the second step's loads, and what the store needs.
constexpr bool WORKS_AHEAD = MAX_WIDTH != 64 || WORDS < (TMA ? 4 : 3);

// A lane's part of the operand, for each run of a step.
typedef u32 Fragments[RUNS][4];

// `multiply` starts acc += weights A for one step of A at `address`, or acc = weights A unless `keep`.
// `await_steps` waits until at most PENDING of those are unfinished.
#ifdef MULTIPLY
// The producers give their registers to the consumers, and so need a warpgroup to themselves.
constexpr int THREADS = 32 * (CONSUMER_WARPS + 4), REGISTERS = BLOCKS_PER_SM == 1 ? 232 : 104, PRODUCER_REGISTERS = 32;

// The low half of a matrix descriptor. Its bits past the address mean nothing with this swizzle.
DEVICE u32 descriptor(u32 address) { return address / 16 & 0x3fff; }

DEVICE void multiply(const QuantisedParams& p, Accumulators& acc, const Fragments& a, u32 address, bool keep) {
#define RUN_OPERANDS(run) "r"(a[run][0]), "r"(a[run][1]), "r"(a[run][2]), "r"(a[run][3])
    asm volatile(MULTIPLY : ACCUMULATORS((&acc))
                 : "r"(p.width_index), "r"(descriptor(address)), "r"(u32(keep)), RUN_OPERANDS(0), RUN_OPERANDS(1), RUN_OPERANDS(2), RUN_OPERANDS(3)
                 : "memory");
}
template <int PENDING> DEVICE void await_steps() { await_wgmma<PENDING>(); }
#else
constexpr int THREADS = 32 * (CONSUMER_WARPS + 2);

DEVICE void multiply(const QuantisedParams& p, Accumulators& acc, const Fragments& a, u32 address, bool keep) {
    if (!keep)
        for (float& sum : acc) sum = 0;
    u32 lane = threadIdx.x % 32, own = lane % 8 * LINE + (lane / 8 ^ lane % 8) * 16;
#pragma unroll
    for (int j = 0; j < MAX_WIDTH / 8 && 8 * j < p.width; ++j) {
        float* d = acc + 4 * j;
        u32 b[2 * RUNS];
#pragma unroll
        for (int i = 0; i < 2 * RUNS; i += 4)
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                         : "=r"(b[i]), "=r"(b[i + 1]), "=r"(b[i + 2]), "=r"(b[i + 3]) : "r"(address + (own ^ 16 * i) + 8 * j * LINE) : "memory");
#pragma unroll
        for (int run = 0; run < RUNS; ++run)
            asm(MMA " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
                : "r"(a[run][0]), "r"(a[run][1]), "r"(a[run][2]), "r"(a[run][3]), "r"(b[2 * run]), "r"(b[2 * run + 1]));
    }
}
template <int PENDING> DEVICE void await_steps() {}
#endif

// How a warp tells the blocks that load for its own that it has finished with a stage: one lane for each.
struct Release {
    u32 shift = 0;  // from a barrier to its twin in this lane's block
    bool tells;

    DEVICE Release(const QuantisedParams& p, u32 lane) : tells(pinned(lane < 1 << p.cluster_log2)) {
        u32 own = shared_address(shared_memory);
        if constexpr (TMA) asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(shift) : "r"(own), "r"(tells ? lane : 0));
        if constexpr (TMA) shift = pinned(shift - own);
    }

    DEVICE void operator()(Barrier empty) const {
        __syncwarp();
        if (!tells) return;
        if constexpr (TMA) asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" :: "r"(empty.address + shift) : "memory");
        else empty.arrive();
    }
};

// Where a lane finds the codes of one of its two rows, from the start of a stage's weights.
struct OwnCodes {
    u32 first_words, third_word;

    DEVICE OwnCodes(const Weights& w, u32 line, u32 lane) {
        u32 start = line / PANEL * w.tile_bytes + w.codes, slot = code_slot(line % PANEL, lane);
        first_words = pinned(start + code_offset(slot, 0)), third_word = WORDS == 3 ? pinned(start + code_offset(slot, 2)) : 0;
    }

    DEVICE void load(const u8* tile, int step, u32 (&words)[WORDS]) const {
        auto first = *reinterpret_cast<const Vector<u32, FIRST_WORDS>*>(tile + first_words + step * STEP_BYTES);
#pragma unroll
        for (int i = 0; i < WORDS; ++i) words[i] = i < FIRST_WORDS ? first.at[i] : *reinterpret_cast<const u32*>(tile + third_word + step * STEP_BYTES);
    }
};

DEVICE void consume(const QuantisedParams& p, u32 warp) {
    const Weights& w = p.weights;
    u32 lane = threadIdx.x % 32, line = 8 * warp + lane / 4;
    const u32 lines[2] = {p.epilogue.gated ? line : 2 * line, p.epilogue.gated ? PANEL + line : 2 * line + 1};
    const OwnCodes codes[2] = {{w, lines[0], lane}, {w, lines[1], lane}};
    DECODER decoder(w, lines, shared_address(shared_memory) + p.groups_start + warp * p.group_bytes);
    Release release(p, lane);
    Pipeline pipe(p);
    // A stage is free once the first step of the next one has been started.
    const Barrier spare = {pipe.barrier - 8};

#pragma unroll 1
    for (Segment segment(p); !segment.is_done(p); segment.advance(p)) {
        await_earlier_kernels();
        Output output(p, Corner(p, segment.tile), warp);
        // With SCALES_SUMS, `part` has the last k tile's sums, which await their `scales`.
        Accumulators acc = {}, part = {};
        float scales[2] = {};
        auto add_part = [&] {
            await_steps<0>();
#pragma unroll
            for (int i = 0; i < MAX_WIDTH / 2; ++i) fence_register(part[i]), acc[i] = multiply_add(part[i], scales[i / 2 % 2], acc[i]), fence_register(acc[i]);
        };
        Barrier used = spare;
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
                if (DECODER::SCALES_SUMS && step == 0) add_part(), decoder.get_scales(scales);
                multiply(p, DECODER::SCALES_SUMS ? part : acc, fragments, pipe.activations + step * p.step_bytes, step || !DECODER::SCALES_SUMS);
                await_steps<1>();
                if (step == 0 && !(TMA && WORKS_AHEAD)) load(1);
                if (step == 0) release(used);
            }
            used = pipe.empty();
        });
        DECODER::SCALES_SUMS ? add_part() : await_steps<0>();
        for (float& sum : acc) fence_register(sum);
        release(used);
        if (!WORKS_AHEAD) output = Output(p, Corner(p, opaque(segment.tile)), warp);
        output.store(p, segment, warp, acc);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) quantised(const __grid_constant__ QuantisedParams p) {
    u32 warp = warp_uniform(threadIdx.x / 32);
    if (threadIdx.x < p.stages) {
        Pipeline own(p);
        own.barrier += 16 * threadIdx.x;
        own.full().init(PRODUCERS);
        own.empty().init(CONSUMER_WARPS << p.cluster_log2);
        if (threadIdx.x == 0) Barrier{own.barrier - 8}.init(1 << 19);
    }
    if constexpr (TMA) publish_barriers(p.cluster_log2);
    else __syncthreads();

    if (warp >= CONSUMER_WARPS) {
#ifdef MULTIPLY
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(PRODUCER_REGISTERS));
#endif
        if (warp == CONSUMER_WARPS) produce_weights(p);
        else if (warp == CONSUMER_WARPS + 1) produce_activations(p);
    } else {
#ifdef MULTIPLY
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(REGISTERS));
#endif
        consume(p, warp);
    }
}
