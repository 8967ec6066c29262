// Tensor Cores through WMMA, from sm_75. Configuration: that of `multistage.cuh`; MMA_TYPE, the PTX
// name of the input type; and STAGED, without which fragments come straight from global memory.
#include "multistage.cuh"

#define TEXT_OF(x) #x
#define TEXT(x) TEXT_OF(x)
#define EIGHT(constraint, r) \
    constraint(r[0]), constraint(r[1]), constraint(r[2]), constraint(r[3]), \
    constraint(r[4]), constraint(r[5]), constraint(r[6]), constraint(r[7])

// What differs between the types: the shape, and the registers of an input fragment.
#define f16_CASE 1
#define bf16_CASE 2
#define tf32_CASE 3
#define s8_CASE 4
#define CASE_OF(type) type##_CASE
#define CASE(type) CASE_OF(type)
#if CASE(MMA_TYPE) == f16_CASE
#define SHAPE "m16n16k16"
#define TYPES "f32.f32"
#define INPUT(constraint, r) EIGHT(constraint, r)
#define LOADED "{%0, %1, %2, %3, %4, %5, %6, %7}, [%8], %9"
#define FACTORS "{%8, %9, %10, %11, %12, %13, %14, %15}, {%16, %17, %18, %19, %20, %21, %22, %23}"
#elif CASE(MMA_TYPE) == s8_CASE
#define SHAPE "m16n16k16"
#define TYPES "s32.s8.s8.s32"
#define INPUT(constraint, r) constraint(r[0]), constraint(r[1])
#define LOADED "{%0, %1}, [%2], %3"
#define FACTORS "{%8, %9}, {%10, %11}"
#else
#if CASE(MMA_TYPE) == tf32_CASE
#define SHAPE "m16n16k8"
#else
#define SHAPE "m16n16k16"
#endif
#define TYPES "f32." TEXT(MMA_TYPE) "." TEXT(MMA_TYPE) ".f32"
#define INPUT(constraint, r) constraint(r[0]), constraint(r[1]), constraint(r[2]), constraint(r[3])
#define LOADED "{%0, %1, %2, %3}, [%4], %5"
#define FACTORS "{%8, %9, %10, %11}, {%12, %13, %14, %15}"
#endif

#if CASE(MMA_TYPE) == s8_CASE
#define SUM_TYPE "s32"
#define SUM "r"
#define SUM_IN_OUT "+r"
#else
#define SUM_TYPE "f32"
#define SUM "f"
#define SUM_IN_OUT "+f"
#endif
#define SUMS "{%0, %1, %2, %3, %4, %5, %6, %7}"

#if A_K_MAJOR
#define A_LAYOUT "row"
#else
#define A_LAYOUT "col"
#endif
#if B_K_MAJOR
#define B_LAYOUT "col"
#else
#define B_LAYOUT "row"
#endif

constexpr int DEPTH = CASE(MMA_TYPE) == tf32_CASE ? 8 : 16;

struct Fragment {
    u32 r[8];

#define LOAD(matrix, layout)                                                                          \
    if (STAGED)                                                                                       \
        asm volatile("wmma.load." matrix ".sync.aligned." layout "." SHAPE ".shared." TEXT(MMA_TYPE)  \
                     " " LOADED ";" : INPUT("=r", r) : "r"(shared_address(from)), "r"(pitch) : "memory"); \
    else                                                                                              \
        asm volatile("wmma.load." matrix ".sync.aligned." layout "." SHAPE "." TEXT(MMA_TYPE)         \
                     " " LOADED ";" : INPUT("=r", r) : "l"(from), "r"(pitch) : "memory")

    template <bool IS_A> DEVICE void load(const T* from, int pitch) {
        if (IS_A) { LOAD("a", A_LAYOUT); } else { LOAD("b", B_LAYOUT); }
#if CASE(MMA_TYPE) == tf32_CASE
        // The Tensor Core would truncate.
#pragma unroll
        for (int i = 0; i < 4; ++i) asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(r[i]) : "f"(__uint_as_float(r[i])));
#endif
    }
};

// With 16 bytes of padding, the 8 lines that one access of a fragment load reads fall into
// different banks.
struct Wmma : Stepped<Wmma> {
    using A = Operand<BM, A_K_MAJOR, A_K_MAJOR>;
    using B = Operand<BN, B_K_MAJOR, B_K_MAJOR>;
    static constexpr int DOWN = WM / 16, ACROSS = WN / 16, K_STEPS = BK / DEPTH;

    Accumulator<T> acc[DOWN][ACROSS][8];
    Fragment a[2][DOWN], b[2][ACROSS];
    u32 own_a = opaque(A::offset(warp_row(), 0)), own_b = opaque(B::offset(warp_col(), 0));

    DEVICE void read(int slot, const T* stage, int step) {
#pragma unroll
        for (int i = 0; i < DOWN; ++i) a[slot][i].load<true>(stage + own_a + A::offset(16 * i, step * DEPTH), A::PITCH);
#pragma unroll
        for (int j = 0; j < ACROSS; ++j)
            b[slot][j].load<false>(stage + own_b + A::SIZE + B::offset(16 * j, step * DEPTH), B::PITCH);
    }

    DEVICE void multiply(int slot) {
#pragma unroll
        for (int i = 0; i < DOWN; ++i)
#pragma unroll
            for (int j = 0; j < ACROSS; ++j)
                asm("wmma.mma.sync.aligned." A_LAYOUT "." B_LAYOUT "." SHAPE "." TYPES " " SUMS ", " FACTORS ", " SUMS ";"
                    : EIGHT(SUM_IN_OUT, acc[i][j]) : INPUT("r", a[slot][i].r), INPUT("r", b[slot][j].r));
    }

    DEVICE void stage(int i, int block_col, Accumulator<T>* block) {
#pragma unroll
        for (int j = 2 * block_col; j < 2 * block_col + 2 && j < ACROSS; ++j)
            asm volatile("wmma.store.d.sync.aligned.row." SHAPE ".shared." SUM_TYPE " [%8], " SUMS ", %9;"
                         :: EIGHT(SUM, acc[i][j]), "r"(shared_address(block + j % 2 * 16)), "r"(BLOCK_PITCH)
                         : "memory");
    }
};

// A fragment from global memory, or through `spare` if it is ragged or not aligned for that.
template <bool IS_A, class Source> DEVICE Fragment fetch(Source& source, int k_left, T* spare) {
    Fragment fragment = {};
    const Input& input = source.input;
    i64 pitch = (IS_A ? A_K_MAJOR : B_K_MAJOR) ? input.side_stride : input.k_stride;
    bool is_even = input.stride_8 == 8 * input.side_stride;
    bool aligned = input.vectors && is_even && u64(source.corner()) % 32 == 0 && pitch % 16 == 0 && pitch < (1 << 24);
    if (aligned && source.side_left == 16 && k_left == BK) {
        fragment.load<IS_A>(source.corner(), int(pitch));
        source.advance();
    } else {
        source.load(spare, k_left);
        __syncwarp();
        fragment.load<IS_A>(spare, Source::PITCH);
        __syncwarp();
    }
    return fragment;
}

// One warp, one fragment of C.
DEVICE void multiply_unstaged(const Params& p) {
    WorkTile work = locate(p.raster, blockIdx.x);
    u32 row = work.tile_m * BM, col = work.tile_n * BN;
    Wmma::A a(p.inputs[0], work, row, p.raster.sides[0]);
    Wmma::B b(p.inputs[1], work, col, p.raster.sides[1]);
    Wmma math = {};
    T* spare = reinterpret_cast<T*>(shared_memory);
    follow_earlier_kernels();
    for (i64 left = work.depth; left > 0; left -= BK) {
        int k_left = int(min(left, i64(BK)));
        math.a[0][0] = fetch<true>(a, k_left, spare);
        math.b[0][0] = fetch<false>(b, k_left, spare);
        math.multiply(0);
    }
    finish_tile(p, work, row, col, math);
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) wmma(const __grid_constant__ Params p) {
#if STAGED
    multiply_tile<Wmma>(p);
#else
    multiply_unstaged(p);
#endif
}
