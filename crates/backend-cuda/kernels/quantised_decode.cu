// Writes some rows of quantised weights out as ELEMENT, for a dense kernel or for the host. A thread
// takes one run, and a warp one step of 8 rows.
#include "quantised_layout.cuh"

// Calls `body` with a number of the type `kind`.
template <class Body> DEVICE void with_scale_type(u32 kind, Body body) {
    if (kind == SCALE_F32) body(float());
    else if (kind == SCALE_F16) body(f16());
    else if (kind == SCALE_BF16) body(bf16());
    else if (kind == SCALE_E8M0) body(E8M0());
    else if (kind == SCALE_E4M3) body(E4M3());
    else if (kind == SCALE_I8) body(i8());
    else body(u8());
}

extern "C" __global__ void __launch_bounds__(256) quantised_decode(const __grid_constant__ DecodeParams p) {
    const Weights& w = p.weights;
    u32 lane = threadIdx.x % 32, warp = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32, steps = (w.k + STEP - 1) / STEP;
    u32 eights = (p.rows + 7) / 8, matrix = min(warp / steps / eights, p.matrices - 1);
    u32 line = (warp / steps - matrix * eights) * 8 + lane / RUNS, step = warp % steps, run = lane % RUNS, row = p.first + min(line, p.rows - 1) * p.step;
    const u8 *tile = w.data + matrix * w.matrix_bytes + row / PANEL * w.panel_bytes + u64(step / 2) * w.tile_bytes, *words = tile + w.codes + step % 2 * STEP_BYTES;
    Places places;
    for (int i = 0; i < 3; ++i) places.at[i] = Places::of(w.numbers[i], row % PANEL, step % 2 * RUNS + run);
    Group group;
    with_scale_type(w.numbers[SCALES].kind, [&](auto type) { group = Group::of<decltype(type)>(w, tile, places, 0); });
    if (w.numbers[SUPER_SCALES].size)
        with_scale_type(w.numbers[SUPER_SCALES].kind, [&](auto type) { group.apply_super_group<decltype(type)>(w, tile, places, w.divides); });
    float zero = !IS_INTEGER ? 0 : w.has_zero_points ? places.read<u8>(tile, ZERO_POINTS) : w.zero;
    auto value = [&](float code) { return multiply_add(multiply_add(code, Codebook::factor(w, run), -zero), group.scale, w.has_offsets ? group.offset : -0.0f); };
    Vector<T, RUN> values;
#pragma unroll
    for (int i = 0; i < RUN; i += 2) {
        auto word = [&](int index) { return *reinterpret_cast<const u32*>(words + code_offset(row % PANEL, i / 2, index)); };
        float2 codes = Codebook{w.table[lane % 16]}.pair(w, word, run, i / 8);
        narrow(values.at[i], value(codes.x)), narrow(values.at[i + 1], value(codes.y));
    }
    // No kernel writes the weights, but the one before may still read what this one overwrites.
    follow_earlier_kernels();
    if (line >= p.rows) return;
    T* to = static_cast<T*>(p.to) + (i64(matrix) * p.rows + line) * steps * STEP;
    u32 column = step * STEP + run * RUN;
    if (!w.order) *reinterpret_cast<Vector<T, RUN>*>(to + column) = values;
#pragma unroll
    for (int i = 0; i < RUN; ++i)
        if (w.order && column + i < w.k) to[w.order[u64(matrix) * w.k + column + i]] = values.at[i];
}
