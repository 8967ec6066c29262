// One thread per element of C, straight from global memory: for products smaller than any tile,
// for k = 0, and for sizes past the limits of the tiled kernels. Configuration: ELEMENT.
#include "epilogue.cuh"

extern "C" __global__ void __launch_bounds__(256) direct(const __grid_constant__ Params p) {
    const Input &a = p.inputs[0], &b = p.inputs[1];
    i64 m = p.epilogue.sides[0], n = p.epilogue.sides[1], elements = p.batch[0] * p.batch[1] * m * n;
    follow_earlier_kernels();
    for (i64 index = blockIdx.x * i64(blockDim.x) + threadIdx.x; index < elements; index += gridDim.x * i64(blockDim.x)) {
        i64 line = index / n, item = line / m, outer = item / p.batch[1];
        Run run = {{outer, item - outer * p.batch[1]}, line - item * m, index - line * n, false, 0, 1};
        const T* row = static_cast<const T*>(a.data) + run.item.offset(a.batch_strides) + run.row * a.side_stride;
        const T* col = static_cast<const T*>(b.data) + run.item.offset(b.batch_strides) + run.col * b.side_stride;
        finish<Accumulator<T>, 1>(p.epilogue, run, 0, [&](Accumulator<T> (&sum)[1], int is_up) {
            sum[0] = 0;
#pragma unroll 8
            for (i64 k = 0; k < p.raster.k; ++k) sum[0] += widen(row[k * a.k_stride]) * widen(col[k * b.k_stride + is_up * b.stride_8]);
        });
    }
}
