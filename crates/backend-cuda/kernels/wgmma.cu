// Hopper's persistent, warp-specialised kernel. Two producer threads, one for each operand, fill a
// ring of shared memory by TMA; CONSUMERS warpgroups multiply from it with `wgmma`. They share each
// tile, or with PING_PONG take whole tiles in turn, so that one multiplies while the other stores.
//
// Configuration: ELEMENT, BN, CONSUMERS, PING_PONG, STRIPS (of 64 rows, per consumer), REGISTERS (per
// consumer, or 0 to share them evenly), BLOCKS_PER_SM, ACTIVATED, A_ALONG_K, B_ALONG_K, and the text
// of the instruction: MMA, MMA_OPERANDS and MMA_KEEP.
// The depth of the ring and the shape of the cluster are run-time values.
#include "wgmma_schedule.cuh"

// `setmaxnreg` acts on whole warpgroups.
constexpr int THREADS = 32 * CONSUMER_WARPS + (REGISTERS ? 128 : 64);

// An operand that is contiguous along its side is staged as boxes of WIDTH bytes by BK lines.
template <int SIDE, bool ALONG_K> struct Staged {
    static constexpr u32 WIDTH = ALONG_K || SIDE % 64 == 0 ? 128 : 64;
    static constexpr u32 BOXES = ALONG_K ? 1 : SIDE * sizeof(T) / WIDTH, BOX_BYTES = WIDTH * BK;
    static constexpr u32 STEP_BYTES = ALONG_K ? LINE / STEPS : WIDTH * BK / STEPS;

    // A `wgmma` matrix descriptor: address, bytes between boxes, bytes between groups of 8 lines
    // (all in units of 16), and the swizzle.
    static DEVICE u32 start(u32 address) { return (address & 0x3ffff) / 16 | (ALONG_K ? 1 : BOX_BYTES / 16) << 16; }
    static DEVICE u64 descriptor(u32 start, u32 bytes_on) {
        return u64(8 * WIDTH / 16 | (WIDTH == 128 ? 1u : 2u) << 30) << 32 | (start + bytes_on / 16);
    }
};
typedef Staged<BM, A_ALONG_K> StagedA;
typedef Staged<BN, B_ALONG_K> StagedB;

// A place in the ring. Shared memory holds the stages, each warp's output buffer, then a full and an
// empty barrier for each stage. It only adds as it goes, since the loops have few cycles to spare.
struct Ring {
    u32 base, stage_units, barriers, barriers_end;
    u32 units = 0, barrier, parity = 0;  // units of 16 bytes from the base

    DEVICE Ring(const HopperParams& p, u32 base)
        : base(base), stage_units((p.feeds[0].side + BN) * LINE / 16),
          barriers(base + p.stages.value * stage_units * 16 + CONSUMER_WARPS * WARP_BUFFER),
          barriers_end(barriers + 16 * p.stages.value), barrier(barriers) {}

    DEVICE Barrier full() const { return {barrier}; }
    DEVICE Barrier empty() const { return {barrier + 8}; }
    DEVICE void advance() {
        units += stage_units, barrier += 16;
        if (barrier == barriers_end) units = 0, barrier = barriers, parity ^= 1;
    }
    DEVICE void skip(u32 turns, const Divisor& stages) {
        u32 stage = (barrier - barriers) / 16 + turns, laps = stages.quotient(stage);
        stage -= laps * stages.value;
        units = stage * stage_units, barrier = barriers + 16 * stage, parity ^= laps % 2;
    }
};

template <bool IS_B> DEVICE void produce(const HopperParams& p, const Place& place, Ring ring) {
    constexpr bool ALONG_K = IS_B ? B_ALONG_K : A_ALONG_K;
    using Form = Staged<IS_B ? BN : BM, ALONG_K>;
    const TensorMap& map = p.maps[IS_B];
    const Feed& feed = p.feeds[IS_B];
    u32 blocks = feed.sharers << (IS_B ? place.col << p.cluster_m_log2 : place.row);
    int share = (IS_B ? place.row : place.col) * feed.share_lines;
    u32 to = ring.base + (IS_B ? p.feeds[0].side * LINE : 0) + share * Form::WIDTH;

    bool is_first = true;
    for (Walk walk(p, place); !walk.is_over(p); walk.advance(p, place), is_first = false) {
        Unit unit = locate(p.grid, walk.index);
        int side = min(IS_B ? place.first_col(p, unit) : place.first_row(p, unit), feed.last), item = feed.batched ? unit.item : 0;
        int k_begin = walk.is_tail(p) ? p.relay.head * BK : int(unit.k_begin), k_end = k_begin + walk.turns(p, unit) * BK;
        if (is_first) await_earlier_kernels(p.hands_over_early);
#pragma unroll 1
        for (int k = k_begin; k < k_end; k += BK, ring.advance()) {
            ring.empty().wait(ring.parity ^ 1);
            ring.full().expect(feed.bytes);
#pragma unroll
            for (int box = 0; box < Form::BOXES && (box == 0 || box < feed.boxes); ++box) {
                int x = ALONG_K ? k : side + box * int(Form::WIDTH / sizeof(T)), y = (ALONG_K ? side : k) + share;
                load_box(map, to + 16 * ring.units + box * Form::BOX_BYTES, ring.full(), x, y, item, u16(blocks), feed.read_once);
            }
        }
    }
    // The block must outlive the last arrivals from the rest of its cluster.
    for (u32 i = 0; place.size > 1 && i < p.stages.value; ++i, ring.advance()) ring.empty().wait(ring.parity ^ 1);
}

// Keeps the compiler from moving uses of the sums across the asynchronous instructions.
DEVICE void pin(float& sum) { asm volatile("" : "+f"(sum)); }
DEVICE void pin(int& sum) { asm volatile("" : "+r"(sum)); }

// Gives a sum some value at no cost. With none at all, the compiler serialises the instructions.
DEVICE void declare(float& sum) { asm volatile("" : "=f"(sum)); }
DEVICE void declare(int& sum) { asm volatile("" : "=r"(sum)); }

// Starts sums += A B for one k tile, or sums = A B if they are `empty`.
DEVICE void multiply(Sums& sums, u32 a, u32 b, bool empty) {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int step = 0; step < STEPS; ++step)
#pragma unroll
        for (int strip = 0; strip < STRIPS; ++strip)
            asm volatile("{\n.reg .pred keep;\nsetp.ne.u32 keep, " MMA_KEEP ", 0;\n" MMA "\n}"
                         : MMA_OPERANDS(sums[strip])
                         : "l"(StagedA::descriptor(a, strip * 64 * LINE + step * StagedA::STEP_BYTES)),
                           "l"(StagedB::descriptor(b, step * StagedB::STEP_BYTES)), "r"(u32(step > 0 || !empty)));
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// In ping-pong, a warp waits until its twin in the other consumer is at its last k tile. That also
// keeps it from mistaking an earlier lap of the ring for its own.
DEVICE void await_twin(u32 warp) { asm volatile("bar.sync %0, 64;" :: "r"(1 + warp) : "memory"); }
DEVICE void release_twin(u32 warp) { asm volatile("bar.arrive %0, 64;" :: "r"(1 + (warp ^ 4)) : "memory"); }

DEVICE void consume(const HopperParams& p, const Place& place, Ring ring, u8* buffer, u32 warp) {
    u32 lane = threadIdx.x % 32, own_row = PING_PONG ? 0 : warp / 4 * 64 * STRIPS;
    // Past a short side the instruction reads other data, and makes sums that nobody stores.
    u32 a = settled(StagedA::start(ring.base + own_row * LINE));
    u32 b = settled(StagedB::start(ring.base + p.feeds[0].side * LINE));
    u32 obstacles = obstacles_of(p.c);

    bool is_first = true, is_own = !PING_PONG || warp < 4;
#pragma unroll 1
    for (Walk next(p, place); !next.is_over(p); is_first = false, is_own ^= PING_PONG) {
        Walk walk = next;
        next.advance(p, place);
        if (!is_own) {
            ring.skip(walk.turns(p), p.stages);
            continue;
        }
        Unit unit = locate(p.grid, walk.index);
        int top = place.first_row(p, unit), left = place.first_col(p, unit);
        Corner corner = {unit.slab, min(top, p.feeds[0].last) + int(own_row + warp % 4 * 16), min(left, p.feeds[1].last), top, left};
        Writer writer(p.c, p.grid, Chunk(buffer, l2_policy(p.streams_output)), corner, obstacles);
        auto baton = [&] { return Baton(p.relay, ((walk.index - p.relay.first) * place.size + place.rank) * TILE_WARPS + warp % 4); };
        await_earlier_kernels(false);
        if (!walk.is_head) writer.fetch_bias();

        Sums sums;
        bool empty = !walk.is_tail(p), hands_over = PING_PONG && !next.is_over(p);
        if (empty) {
#pragma unroll
            for (int i = 0; i < STRIPS * STRIP_SUMS; ++i) declare(sums[i / STRIP_SUMS][i % STRIP_SUMS]);
        } else {
            baton().take(sums);
        }
        if (PING_PONG && !is_first) await_twin(warp);
        // A stage is free once the k tile after it has been started.
        Barrier used = {0};
        u32 rank = lane & (place.size - 1), turns = walk.turns(p, unit), turn = 0;
#pragma unroll 1
        do {
            ring.full().wait(ring.parity);
            if (hands_over && turn + 1 == turns) release_twin(warp);
            multiply(sums, a + ring.units, b + ring.units, empty && turn == 0);
            asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
            used.arrive_in(rank, turn > 0 && lane == rank);
            used = ring.empty();
            ring.advance();
        } while (++turn < turns);
        asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
        for (int i = 0; i < STRIPS * STRIP_SUMS; ++i) pin(sums[i / STRIP_SUMS][i % STRIP_SUMS]);
        used.arrive_in(rank, lane == rank);
        if (walk.is_head) baton().pass(sums);
        else writer.store(sums);
    }
}

extern __shared__ __align__(1024) u8 shared_memory[];

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) wgmma(const __grid_constant__ HopperParams p) {
    u32 warp = settled(threadIdx.x / 32);
    Place place(p);
    if (place.index >= p.grid.units) return await_earlier_kernels(p.hands_over_early);
    Ring ring(p, shared_address(shared_memory));
    if (threadIdx.x < p.stages.value) {
        Ring own = ring;
        own.barrier += 16 * threadIdx.x;
        own.full().init(2);
        own.empty().init(TILE_WARPS * place.size);
    }
    if (threadIdx.x == 32 * CONSUMER_WARPS) prefetch_map(p.maps[0]), prefetch_map(p.maps[1]);
    publish_barriers(place.size > 1);

    if (warp >= CONSUMER_WARPS) {
        if constexpr (REGISTERS != 0) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(CONSUMERS == 2 ? 24 : 32));
        if (warp == CONSUMER_WARPS) {
            if (elect_one()) produce<false>(p, place, ring);
        } else if (warp == CONSUMER_WARPS + 1) {
            if (elect_one()) produce<true>(p, place, ring);
        }
    } else {
        if constexpr (REGISTERS != 0) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(REGISTERS));
        consume(p, place, ring, shared_memory + p.stages.value * ring.stage_units * 16 + warp * WARP_BUFFER, warp);
    }
}
