// The main loop that the `mma`, `wmma`, `dmma` and `simt` kernels share: one block per work tile, with
// k tiles of A and B in a pipeline of stages in shared memory.
//
// Configuration: ELEMENT, BM, BN, BK, WARPS_M, WARPS_N, STAGES, ASYNC, BLOCKS_PER_SM; A_K_MAJOR and
// B_K_MAJOR (whether that input is contiguous along k); and against bank conflicts, SWIZZLED or
// K_MAJOR_PAD and SIDE_MAJOR_PAD (the elements after each staged line).
#pragma once
#include "epilogue.cuh"
#include "operand.cuh"

DEVICE void commit_copies() {
    if constexpr (COPIES_ASYNC) asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int PENDING> DEVICE void await_copies() {
    if constexpr (COPIES_ASYNC) asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory");
    __syncthreads();
}

extern __shared__ __align__(128) u8 shared_memory[];

// Where a warp's accumulators lie in the block's tile.
DEVICE int warp_row() { return threadIdx.x / 32 % WARPS_M * WM; }
DEVICE int warp_col() { return threadIdx.x / 32 / WARPS_M * WN; }

// The `begin` and `add` of a matrix instruction. `Self` has K_STEPS, `read(slot, stage, step)`, which
// fills one of two sets of fragments, and `multiply(slot)`. The copies are spread over the steps.
template <class Self> struct Stepped {
    DEVICE void begin(const T* stage) { static_cast<Self*>(this)->read(0, stage, 0); }

    template <class Refill, class Advance> DEVICE void add(const T* stage, Refill refill, Advance advance) {
        Self& self = *static_cast<Self*>(this);
        static_assert(Self::K_STEPS % 2 == 0, "each k tile starts in slot 0");
        constexpr int PARTS = Self::K_STEPS < 4 ? 1 : 3;
#pragma unroll
        for (int step = 1; step < Self::K_STEPS; ++step) {
            self.read(step % 2, stage, step);
            if (step <= PARTS) refill(step - 1, PARTS);
            self.multiply(1 - step % 2);
        }
        self.read(0, advance(), 0);
        self.multiply(1);
    }
};

constexpr int BLOCK_PITCH = 36;

// The `stage` of `mma.sync`, whose results are 16 x 8 with a pair in each of two rows for each lane.
template <class S, class Wide, int DOWN, int ACROSS> DEVICE void stage_fragments(const Wide (&acc)[DOWN][ACROSS][4], int i, int block_col, S* block) {
    int lane = thread_index() % 32;
    auto* pairs = reinterpret_cast<Vector<S, 2>*>(block + lane / 4 * BLOCK_PITCH) + lane % 4;
#pragma unroll
    for (int j = 4 * block_col; j < 4 * block_col + 4 && j < ACROSS; ++j)
#pragma unroll
        for (int half = 0; half < 2; ++half) pairs[half * 4 * BLOCK_PITCH + j % 4 * 4] = {S(acc[i][j][2 * half]), S(acc[i][j][2 * half + 1])};
}

// Finishes the accumulators of each warp of the tile at (row, col). The loop is rolled, to keep one copy
// of `finish`; only `math.stage` is unrolled, since it indexes registers.
template <class Math> DEVICE void finish_tile(const Params& p, const WorkTile& work, u32 row, u32 col, Math& math) {
    using S = Accumulator<T>;
    constexpr int ACROSS = (WN + BLOCK_COLS - 1) / BLOCK_COLS, BLOCKS = WM / BLOCK_ROWS * ACROSS;
    S* block = reinterpret_cast<S*>(shared_memory) + threadIdx.x / 32 * BLOCK_ROWS * BLOCK_PITCH;
#pragma unroll 1
    for (int index = 0; index < BLOCKS; ++index) {
        i64 top = row + warp_row() + index / ACROSS * BLOCK_ROWS, left = col + warp_col() + index % ACROSS * BLOCK_COLS;
        if (top >= p.raster.sides[0] || left >= p.raster.sides[1]) continue;
#pragma unroll
        for (int known = 0; known < BLOCKS; ++known)
            if (index == known) math.stage(known / ACROSS, known % ACROSS, block);
        auto at = [&](int r, int j) { return block + r * BLOCK_PITCH + j; };
        finish_block<S, sizeof(T) <= 2 ? 8 : 4>(p.epilogue, work, top, left, {0, 0}, {BLOCK_ROWS, min(WN, BLOCK_COLS)}, at);
    }
}

// `Math` holds a warp's accumulators, and has the `Operand` types A and B and these methods:
// - `begin(stage)` reads the first fragments of a staged k tile;
// - `add(stage, refill, advance)` multiplies that tile. It calls `refill(part, parts)` for each part early
//   on. Before its last step it calls `advance()` and begins the stage that this returns, so that no
//   instruction waits for it;
// - `stage(i, j, block)` writes block (i, j) of the accumulators to shared memory.
template <class Math> DEVICE void multiply_tile(const Params& p) {
    using A = typename Math::A;
    using B = typename Math::B;
    constexpr int STAGE = A::SIZE + B::SIZE;
    T* stages = reinterpret_cast<T*>(shared_memory);
    WorkTile work = locate(p.raster, blockIdx.x);
    A a(p.inputs[0], work, work.tile_m * BM, p.raster.sides[0]);
    B b(p.inputs[1], work, work.tile_n * BN, p.raster.sides[1]);
    Math math = {};
    follow_earlier_kernels();

    // While one k tile is multiplied, the one AHEAD of it is loaded into the stage before.
    constexpr int AHEAD = STAGES > 1 ? STAGES - 1 : 1, PENDING = AHEAD - 1;
    int depth = int(work.depth), k_tiles = (depth + BK - 1) / BK, k_tile = 0;
    auto load_any = [&](T* stage, int tile, int part, int) {
        int k_left = min(depth - tile * BK, BK);
        if (part == 0 && k_left > 0) a.load(stage, k_left), b.load(stage + A::SIZE, k_left);
        if (part == 0) commit_copies();
    };
    auto load_whole = [&](T* stage, int, int part, int parts) {
        a.template copy_lines<true>(stage, BK, part, parts), b.template copy_lines<true>(stage + A::SIZE, BK, part, parts);
        if (part + 1 == parts) commit_copies();
    };
    T *current = stages, *spare = stages + (STAGES - 1) * STAGE;
    auto add_k_tile = [&](auto load) {
        auto refill = [&](int part, int parts) { load(spare, k_tile + AHEAD, part, parts); };
        math.add(current, [&](int part, int parts) { if (STAGES > 1) refill(part, parts); }, [&] {
            if (STAGES == 1) __syncthreads(), refill(0, 1);
            await_copies<PENDING>();
            spare = current;
            return current = current == stages + (STAGES - 1) * STAGE ? stages : current + STAGE;
        });
    };

#pragma unroll 1
    for (int tile = 0; tile < AHEAD; ++tile) load_any(stages + tile * STAGE, tile, 0, 1);
    await_copies<PENDING>();
    math.begin(stages);
    // Most k tiles get a loop without checks of k.
    int steady = a.has_whole_vectors() && b.has_whole_vectors() ? depth / BK - AHEAD : 0;
#pragma unroll 1
    for (; k_tile < steady; ++k_tile) add_k_tile(load_whole);
#pragma unroll 1
    for (; k_tile < k_tiles; ++k_tile) add_k_tile(load_any);

    __syncthreads();
    // Located again, which is cheaper than the registers to keep it in.
    u32 index;
    asm volatile("mov.u32 %0, %%ctaid.x;" : "=r"(index));
    work = locate(p.raster, index);
    finish_tile(p, work, work.tile_m * BM, work.tile_n * BN, math);
}
