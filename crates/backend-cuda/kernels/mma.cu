// Tensor Cores through `mma.sync` and `ldmatrix`, from sm_80. Configuration: that of `multistage.cuh`,
// with SWIZZLED; and MMA, the instruction's name.
#include "multistage.cuh"

// Each type's instruction is 16 x 8, and 32 bytes deep. `ldmatrix` loads four 8 x 8 matrices of 16-bit
// values, or lines of 16 bytes of any type that is contiguous along k.
constexpr int PIECE = 16 / sizeof(T), STEP_DEPTH = 2 * PIECE;

// Loads fragments of 16 lines of the side by one step of k.
template <int SIDE, bool K_MAJOR> struct Fragments : Operand<SIDE, K_MAJOR, K_MAJOR> {
    using Staged = Operand<SIDE, K_MAJOR, K_MAJOR>;
    using Staged::Staged;

    // The byte of the line that this lane points to. A's matrices run down the side first, and B's along k.
    template <bool IS_A> static DEVICE u32 own_offset(int side) {
        int lane = threadIdx.x % 32, down = IS_A ? lane / 8 % 2 : lane / 16, along = IS_A ? lane / 16 : lane / 8 % 2;
        return sizeof(T) * Staged::offset(side + 8 * down + (K_MAJOR ? lane % 8 : 0), PIECE * along + (K_MAJOR ? 0 : lane % 8));
    }

    // The swizzle is an exclusive or, so a known offset applies to the low bits alone.
    static DEVICE void read(u32 (&r)[4], const T* stage, u32 own, int side, int step) {
        u32 known = sizeof(T) * Staged::offset(side, step * STEP_DEPTH), from = shared_address(stage) + (own ^ known % 128) + known / 128 * 128;
#define LDMATRIX(order)                                                                       \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" order ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(from) : "memory")
        if (K_MAJOR) LDMATRIX("");
        else LDMATRIX(".trans");
        // The Tensor Core would truncate.
        if constexpr (IS_SAME<T, float>)
            for (u32& bits : r) asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
    }
};

#define INSTRUCTION(constraint)                                                           \
    asm(MMA " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"            \
        : constraint(d[0]), constraint(d[1]), constraint(d[2]), constraint(d[3])          \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
DEVICE void instruction(float (&d)[4], const u32* a, const u32* b) { INSTRUCTION("+f"); }
DEVICE void instruction(int (&d)[4], const u32* a, const u32* b) { INSTRUCTION("+r"); }

struct Mma : Stepped<Mma> {
    using A = Fragments<BM, A_K_MAJOR>;
    using B = Fragments<BN, B_K_MAJOR>;
    static constexpr int DOWN = WM / 16, ACROSS = WN / 8, K_STEPS = BK / STEP_DEPTH;

    Accumulator<T> acc[DOWN][ACROSS][4];
    u32 a[2][DOWN][4], b[2][ACROSS / 2][4];
    u32 own_a = opaque(A::own_offset<true>(warp_row())), own_b = opaque(B::own_offset<false>(warp_col()));

    DEVICE void read(int slot, const T* stage, int step) {
#pragma unroll
        for (int i = 0; i < DOWN; ++i) A::read(a[slot][i], stage, own_a, 16 * i, step);
#pragma unroll
        for (int j = 0; j < ACROSS / 2; ++j) B::read(b[slot][j], stage + A::SIZE, own_b, 16 * j, step);
    }

    // Back and forth, so that each instruction reuses an operand of the one before.
    DEVICE void multiply(int slot) {
#pragma unroll
        for (int i = 0; i < DOWN; ++i)
#pragma unroll
            for (int step = 0; step < ACROSS; ++step) {
                int j = i % 2 ? ACROSS - 1 - step : step;
                instruction(acc[i][j], a[slot][i], b[slot][j / 2] + j % 2 * 2);
            }
    }

    DEVICE void stage(int i, int block_col, Accumulator<T>* block) { stage_fragments(acc, i, block_col, block); }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) mma(const __grid_constant__ Params p) {
    multiply_tile<Mma>(p);
}
