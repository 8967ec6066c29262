// One thread per element of C, straight from global memory: for products smaller than any tile,
// for k = 0, and for whatever no tiled kernel takes. Configuration: ELEMENT, and SCALED for bytes of any type.
#include "epilogue.cuh"

DEVICE float widen_byte(i8 bits, u32 dtype) { return dtype == I8 ? bits : dtype == F8E4M3 ? widen(f8e4m3{u8(bits)}) : widen(f8e5m2{u8(bits)}); }

extern "C" __global__ void __launch_bounds__(256) direct(const __grid_constant__ DirectParams all) {
    const Params& p = all.product;
    const Input &a = p.inputs[0], &b = p.inputs[1];
    i64 m = p.epilogue.sides[0], n = p.epilogue.sides[1], elements = p.batch[0] * p.batch[1] * m * n;
    follow_earlier_kernels();
    for (i64 index = blockIdx.x * i64(blockDim.x) + threadIdx.x; index < elements; index += gridDim.x * i64(blockDim.x)) {
        i64 line = index / n, item = line / m, outer = item / p.batch[1];
        Run run = {{outer, item - outer * p.batch[1]}, line - item * m, index - line * n, false, 0, 1};
        if (all.groups.count && (run.item.inner = group_of(all.groups, run.row)) == all.groups.count) continue;
        const T* row = static_cast<const T*>(a.data) + run.item.offset(a.batch_strides) + run.row * a.side_stride;
        const T* col = static_cast<const T*>(b.data) + run.item.offset(b.batch_strides) + run.col * b.side_stride;
#if SCALED
        finish<float, 1>(p.epilogue, run, 0, [&](float (&sum)[1], int is_up) {
            sum[0] = 0;
            for (i64 block = 0; block * SCALE_BLOCK < p.raster.k; ++block) {
                float part = 0;
                for (i64 k = block * SCALE_BLOCK; k < min((block + 1) * SCALE_BLOCK, p.raster.k); ++k)
                    part += widen_byte(row[k * a.k_stride], all.dtypes[0]) * widen_byte(col[k * b.k_stride + is_up * b.stride_8], all.dtypes[1]);
                sum[0] += part * (*scale_at(all.scales.a, run.item, run.row, block) * *b_scale_at(all.scales, run.item, block, run.col, is_up));
            }
        });
#else
        finish<Accumulator<T>, 1>(p.epilogue, run, 0, [&](Accumulator<T> (&sum)[1], int is_up) {
            sum[0] = 0;
#pragma unroll 8
            for (i64 k = 0; k < p.raster.k; ++k) sum[0] += widen(row[k * a.k_stride]) * widen(col[k * b.k_stride + is_up * b.stride_8]);
        });
#endif
    }
}
