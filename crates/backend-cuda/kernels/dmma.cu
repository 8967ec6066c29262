// The f64 Tensor Cores, from sm_80. Where those are as fast as the ordinary cores, they also serve f32,
// which is widened in registers: they need far fewer loads. Configuration: that of `multistage.cuh`.
#include "multistage.cuh"

struct Dmma : Stepped<Dmma> {
    using A = Operand<BM, A_K_MAJOR, A_K_MAJOR>;
    using B = Operand<BN, B_K_MAJOR, B_K_MAJOR>;
    static constexpr int DOWN = WM / 16, ACROSS = WN / 8, K_STEPS = BK / 4;

    double acc[DOWN][ACROSS][4];
    T a[2][2 * DOWN], b[2][ACROSS];
    u32 own_a = opaque(A::offset(warp_row() + threadIdx.x % 32 / 4, threadIdx.x % 4));
    u32 own_b = opaque(B::offset(warp_col() + threadIdx.x % 32 / 4, threadIdx.x % 4));

    DEVICE void read(int slot, const T* stage, int step) {
#pragma unroll
        for (int i = 0; i < 2 * DOWN; ++i) a[slot][i] = (stage + own_a)[A::offset(8 * i, 4 * step)];
#pragma unroll
        for (int j = 0; j < ACROSS; ++j) b[slot][j] = (stage + own_b)[A::SIZE + B::offset(8 * j, 4 * step)];
    }

    // 16 x 8 x 4. Hopper runs the older 8 x 8 x 4 instruction at half its rate.
    static DEVICE void multiply(double (&d)[4], double upper, double lower, double right) {
#if __CUDA_ARCH__ >= 900
        asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
            : "+d"(d[0]), "+d"(d[1]), "+d"(d[2]), "+d"(d[3]) : "d"(upper), "d"(lower), "d"(right));
#else
#pragma unroll
        for (int half = 0; half < 2; ++half)
            asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
                : "+d"(d[2 * half]), "+d"(d[2 * half + 1]) : "d"(half ? lower : upper), "d"(right));
#endif
    }

    DEVICE void multiply(int slot) {
#pragma unroll
        for (int i = 0; i < DOWN; ++i)
#pragma unroll
            for (int j = 0; j < ACROSS; ++j) multiply(acc[i][j], a[slot][2 * i], a[slot][2 * i + 1], b[slot][j]);
    }

    DEVICE void stage(int i, int block_col, T* block) { stage_fragments(acc, i, block_col, block); }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) dmma(const __grid_constant__ Params p) {
    multiply_tile<Dmma>(p);
}
