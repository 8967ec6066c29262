// Writes some rows of quantised weights out as ELEMENT, for a dense kernel or for the host. A warp
// takes one step of one strip.
#include "quantised.cuh"

extern "C" __global__ void __launch_bounds__(256) quantised_decode(const __grid_constant__ DecodeParams p) {
    const Weights& w = p.weights;
    u32 lane = threadIdx.x % 32, warp = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
    u32 strip = p.first / STRIP + warp / w.steps, step = warp % w.steps, column = step * STEP + lane % 4 * 16;
    if (strip * STRIP >= p.first + p.rows) return follow_earlier_kernels();
    const u8* const strips[1] = {w.data + strip * w.strip_bytes};
    Codes codes;
    codes.load(strips[0], step, lane);
    Decoder<1> decoder(w, strips, step, lane);
    decoder.prepare(w);
    // No kernel writes the weights, but the one before may still read what this one overwrites.
    follow_earlier_kernels();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        Vector<T, 16> values;
#pragma unroll
        for (int index = 0; index < 4; ++index) {
            float quad[4];
            decoder.quad(w, w.table[lane % 16], codes, 0, half, index, quad);
#pragma unroll
            for (int i = 0; i < 4; ++i) narrow(values.at[4 * index + i], quad[i]);
        }
        // One before the first wraps around.
        u32 row = strip * STRIP + lane / 4 + 8 * half - p.first;
        if (row >= p.rows) continue;
        T* line = static_cast<T*>(p.to) + i64(row) * w.steps * STEP;
        if (!w.order) *reinterpret_cast<Vector<T, 16>*>(line + column) = values;
#pragma unroll
        for (int i = 0; i < 16; ++i)
            if (w.order && column + i < w.k) line[w.order[column + i]] = values.at[i];
    }
}
