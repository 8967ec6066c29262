// Rounds scaled lines to integers, and writes their residues as int8, contiguous along k.
// Configuration: ELEMENT.
#include "reproducible.cuh"

using S = Accumulator<T>;

// The nearest integer, with its sign bit flipped so that every byte counts upwards.
DEVICE u32 quantise(float x) { return __float2int_rn(x) ^ 1u << 31; }
DEVICE u64 quantise(double x) { return __double2ll_rn(x) ^ 1ull << 63; }
using Integer = decltype(quantise(S()));

// `__dp4a`, which NVRTC lacks before 12.3.
DEVICE u32 dot_bytes(u32 x, u32 y, u32 sum) {
    asm("dp4a.u32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(x), "r"(y));
    return sum;
}

DEVICE u32 fold(u32 x, const Residue& r) { return dot_bytes(x, r.places[0], r.offset); }
DEVICE u32 fold(u64 x, const Residue& r) { return dot_bytes(u32(x >> 32), r.places[1], fold(u32(x), r)); }

DEVICE u32 low_bytes(const u32 (&x)[4]) {
    return __byte_perm(__byte_perm(x[0], x[1], 0x40), __byte_perm(x[2], x[3], 0x40), 0x5410);
}

// The tile of one block, as in `src/launch/reproducible/mod.rs`.
constexpr int LINES = 32, DEPTH = 128, THREADS = 256, WARPS = THREADS / 32;
constexpr int EACH = LINES * DEPTH / THREADS, ROWS = LINES / WARPS;
constexpr int MODULI = sizeof(T) == 8 ? 16 : 8;
using Four = Vector<Integer, 4>;

extern "C" __global__ void __launch_bounds__(THREADS) reproducible_slice(const __grid_constant__ Slice p) {
    __shared__ Four tile[LINES][DEPTH / 4 + 1];
    // Neighbouring blocks read neighbouring memory.
    u32 tiles = p.tiles_down * p.tiles_along, item = blockIdx.x / tiles, rest = blockIdx.x - item * tiles;
    u32 faster = p.k_major ? p.tiles_along : p.tiles_down, slow = rest / faster, fast = rest - slow * faster;
    u32 top = (p.k_major ? slow : fast) * LINES, left = (p.k_major ? fast : slow) * DEPTH;
    int lines = min(p.input.lines - top, LINES), depth = min(p.depth - left, DEPTH);
    int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const T* from = static_cast<const T*>(p.input.data) + item * p.input.item_stride + top * p.input.line_stride + left * p.input.k_stride;
    const int* shifts = p.input.shifts + item * p.input.lines + top;
    follow_earlier_kernels();

    // A line that is not finite becomes zeros.
    T held[EACH];
    if (p.k_major) {
        int shift[ROWS];
#pragma unroll
        for (int row = 0; row < ROWS; ++row) {
            int line = warp * ROWS + row;
            shift[row] = line < lines ? shifts[line] : HAS_NAN;
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                int at = lane + 32 * i;
                held[4 * row + i] = line < lines && at < depth ? from[line * p.input.line_stride + at * p.input.k_stride] : T();
            }
        }
#pragma unroll
        for (int row = 0; row < ROWS; ++row) {
            Scale<S> scale(shift[row]);
            Four* to = &tile[warp * ROWS + row][lane / 4];
#pragma unroll
            for (int i = 0; i < 4; ++i)
                to[8 * i].at[lane % 4] = quantise(shift[row] < HAS_INFINITY ? scale(widen(held[4 * row + i])) : S(0));
        }
    } else {
        int shift = lane < lines ? shifts[lane] : HAS_NAN, count = lane < lines ? depth - warp * EACH : 0;
        from += lane * p.input.line_stride + warp * EACH * p.input.k_stride;
#pragma unroll
        for (int i = 0; i < EACH; ++i) held[i] = i < count ? from[i * p.input.k_stride] : T();
        Scale<S> scale(shift);
#pragma unroll
        for (int group = 0; group < EACH / 4; ++group) {
            Four four;
#pragma unroll
            for (int i = 0; i < 4; ++i) four.at[i] = quantise(shift < HAS_INFINITY ? scale(widen(held[4 * group + i])) : S(0));
            tile[lane][warp * EACH / 4 + group] = four;
        }
    }
    __syncthreads();

    if (4 * lane >= depth) return;
    u8* to = p.slices + item * p.item_stride + (top + warp * ROWS) * p.pitch + left + 4 * lane;
    Four fours[ROWS];
#pragma unroll
    for (int row = 0; row < ROWS; ++row) fours[row] = tile[warp * ROWS + row][lane];
#pragma unroll
    for (int index = 0; index < MODULI; ++index) {
        if (index == p.count) break;
        const Residue& r = p.residues[index];
#pragma unroll
        for (int row = 0; row < ROWS; ++row) {
            u32 bytes[4];
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                u32 small = fold(fours[row].at[i], r);
                bytes[i] = index == 0 ? u32(fours[row].at[i]) : small - __umulhi(small, r.reciprocal) * r.modulus;
            }
            // The first modulus is 256. For the others, take the 128 away again.
            u32 word = low_bytes(bytes) ^ (index == 0 ? 0 : 0x80808080);
            if (warp * ROWS + row < lines) *reinterpret_cast<u32*>(to + (index * p.plane + row * p.pitch)) = word;
        }
    }
}
