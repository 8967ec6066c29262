// Register tiles on the ordinary cores: true f32, and whatever a GPU has no Tensor Cores for.
// Configuration: that of `multistage.cuh`, and UNROLL.
#include "multistage.cuh"

// Both operands are staged along their side, so that one load brings 4 rows or columns. A warp's
// lanes form 4 x 8, and each holds a 4 x 4 patch of every 16 x 32 block.
struct Simt {
    using A = Operand<BM, A_K_MAJOR, false>;
    using B = Operand<BN, B_K_MAJOR, false>;
    static constexpr int ROWS = WM / 4, COLS = WN / 8;

    Accumulator<T> acc[ROWS][COLS], a[2][ROWS], b[2][COLS];

    // Neighbouring lanes share a row or a column pairwise, which lets shared memory serve a
    // 16-byte load to half a warp at once.
    static DEVICE int lane_row() { return (threadIdx.x % 2 + threadIdx.x / 16 % 2 * 2) * 4; }
    static DEVICE int lane_col() { return threadIdx.x / 2 % 8 * 4; }

    template <int SPACING, int N> static DEVICE void read(Accumulator<T> (&values)[N], const T* from) {
#pragma unroll
        for (int patch = 0; patch < N / 4; ++patch) {
            auto four = *reinterpret_cast<const Vector<T, 4>*>(from + patch * SPACING);
#pragma unroll
            for (int i = 0; i < 4; ++i) values[4 * patch + i] = widen(four.at[i]);
        }
    }

    DEVICE void read(int slot, const T* stage, int k) {
        read<BLOCK_ROWS>(a[slot], stage + A::offset(warp_row() + lane_row(), k));
        read<BLOCK_COLS>(b[slot], stage + A::SIZE + B::offset(warp_col() + lane_col(), k));
    }

    // Back and forth, so that each multiply-add reuses an operand of the one before.
    DEVICE void multiply(int slot) {
#pragma unroll
        for (int j = 0; j < COLS; ++j)
#pragma unroll
            for (int step = 0; step < ROWS; ++step) {
                int i = j % 2 ? ROWS - 1 - step : step;
                acc[i][j] += a[slot][i] * b[slot][j];
            }
    }

    DEVICE void begin(const T* stage) { read(0, stage, 0); }

    // The loop's body is UNROLL steps, which must fit the instruction cache.
    template <class Refill, class Advance> DEVICE void add(const T* stage, Refill refill, Advance advance) {
        static_assert(BK % UNROLL == 0 && UNROLL % 2 == 0, "the last round of the loop advances");
        refill(0, 1);
#pragma unroll 1
        for (int first = 0; first < BK; first += UNROLL) {
#pragma unroll
            for (int step = 1; step < UNROLL; ++step) {
                read(step % 2, stage, first + step);
                multiply(1 - step % 2);
            }
            if (first + UNROLL == BK) stage = advance();
            read(0, stage, (first + UNROLL) % BK);
            multiply(1);
        }
    }

    DEVICE void stage(int block_row, int block_col, Accumulator<T>* block) {
        // Single stores: vectors would tie the accumulators to registers whose banks clash with the inputs.
        volatile Accumulator<T>* patch = block + lane_row() * BLOCK_PITCH + lane_col();
#pragma unroll
        for (int i = 0; i < 16; ++i)
            patch[i / 4 * BLOCK_PITCH + i % 4] = acc[4 * block_row + i / 4][4 * block_col + i % 4];
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) simt(const __grid_constant__ Params p) {
    multiply_tile<Simt>(p);
}
