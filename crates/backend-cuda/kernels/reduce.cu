// The second kernel of split-K: adds the splits in their order, so that the bits do not depend on
// timing, and applies the epilogue. The first input holds batch x splits x m rows of partial sums,
// each padded to 4. Configuration: ELEMENT, their type.
#include "epilogue.cuh"

// Adds the next splits RUN at a time, with all their loads in flight together.
template <int RUN> DEVICE void add_in_runs(T (&sums)[4], const Vector<T, 4>*& partial, i64 step, u32& left) {
#pragma unroll 1
    for (; left >= RUN; left -= RUN) {
        Vector<T, 4> parts[RUN];
#pragma unroll
        for (int i = 0; i < RUN; ++i, partial += step) parts[i] = *partial;
#pragma unroll
        for (int i = 0; i < 4 * RUN; ++i) sums[i % 4] += parts[i / 4].at[i % 4];
    }
}

extern "C" __global__ void __launch_bounds__(128, 4) reduce(const __grid_constant__ Params p) {
    const Epilogue& e = p.epilogue;
    u32 index = blockIdx.x * blockDim.x + threadIdx.x, m = u32(e.sides[0]), fours = u32((e.sides[1] + 3) / 4);
    u32 line = index / fours, col = (index - line * fours) * 4, item = line / m, row = line - item * m;
    u32 outer = quotient(item, p.raster.inner_items), splits = p.raster.splits.value;
    i64 pitch = (p.raster.sides[1] + 3) / 4;
    auto* partials = static_cast<const Vector<T, 4>*>(p.inputs[0].data) + (i64(item) * splits * m + row) * pitch;
    follow_earlier_kernels();
    if (outer >= p.batch[0]) return;

    Run run = {{outer, item - outer * p.batch[1]}, row, col, false, 0, int(e.sides[1] - col)};
    finish<T, 4>(e, run, 0, [&](T (&sums)[4], int is_up) {
        const Vector<T, 4>* partial = partials + (e.gated ? gate_line(col) + is_up * GATE_LINES : col) / 4;
        u32 left = splits;
        for (T& sum : sums) sum = 0;
        add_in_runs<16>(sums, partial, m * pitch, left);
        add_in_runs<4>(sums, partial, m * pitch, left);
        add_in_runs<1>(sums, partial, m * pitch, left);
    });
}
