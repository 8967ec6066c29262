// Finds the shift of each line: one pass for its largest element, and one for its norm.
//
// If the other input has only a few lines, their integers are written out in a third pass. The DOTS
// form then multiplies by those in its own third pass, which is far less work than slicing.
// Configuration: ELEMENT and DOTS.
#include "reproducible.cuh"

using S = Accumulator<T>;
constexpr int COARSE_BITS = 8, MOST_THREADS = 1024, MOST_LINES = 256, EACH = sizeof(T) == 8 ? 8 : 16;

// Orders finite values by magnitude, below infinity and then NaN.
DEVICE u32 size_of(float x) { return __float_as_uint(x) & ~0u >> 1; }
DEVICE u64 size_of(double x) { return u64(__double_as_longlong(x)) & ~0ull >> 1; }
using Size = decltype(size_of(S()));
constexpr Size INFINITE = sizeof(S) == 8 ? Size(0x7ffull << 52) : Size(0xffu << 23);

// The least e with the size below 2^e.
DEVICE int exponent_of(u32 size) { return size >> 23 ? int(size >> 23) - 126 : -117 - __clz(size); }
DEVICE int exponent_of(u64 size) { return size >> 52 ? int(size >> 52) - 1022 : -1010 - __clzll(size); }

// Left to itself, the compiler widens both factors first.
DEVICE void add_product(i64& total, int x, int y) { asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(total) : "r"(x), "r"(y)); }

// Loads the elements that this thread has of one turn. Those past the end are 0.
DEVICE void load(T (&held)[EACH], const T* first, i64 step, i64 count, i64 turn) {
    const T* from = first + turn * EACH * step;
    int left = int(min(count - turn * EACH, i64(EACH)));
#pragma unroll
    for (int i = 0; i < EACH; ++i, from += step) held[i] = i < left ? *from : T();
}

extern "C" __global__ void __launch_bounds__(MOST_THREADS, 1) reproducible_measure(const __grid_constant__ Measure p) {
    __shared__ Size largest_of[MOST_LINES];
    __shared__ u64 squares_of[MOST_LINES];
    u32 lines = 1 << p.lines_log2, depth = 1 << p.depth_log2;
    u32 slot = p.k_major ? threadIdx.x >> p.depth_log2 : threadIdx.x & (lines - 1);
    u32 place = p.k_major ? threadIdx.x & (depth - 1) : threadIdx.x >> p.lines_log2;
    // The bits of a lane's number that tell the threads of one line apart.
    u32 siblings = (p.k_major ? depth - 1 : ~(lines - 1)) & 31;
    bool leader = (threadIdx.x & siblings) == 0;
    u32 index = blockIdx.x * lines + slot, item = index / p.input.lines, line = index - item * p.input.lines;
    bool real = item < p.input.items;

    const T* first = static_cast<const T*>(p.input.data) + item * p.input.item_stride + line * p.input.line_stride + place * p.input.k_stride;
    i64 step = p.input.k_stride * depth, count = real ? (p.k - place + depth - 1) >> p.depth_log2 : 0;
    i64 turns = (count + EACH - 1) / EACH;
    if (threadIdx.x < lines) largest_of[threadIdx.x] = squares_of[threadIdx.x] = 0;
#if DOTS
    constexpr int MOST_PARTNERS = 8;
    __shared__ u64 totals_of[MOST_LINES * MOST_PARTNERS];
    for (u32 i = threadIdx.x; i < lines * MOST_PARTNERS; i += blockDim.x) totals_of[i] = 0;
#endif
    __syncthreads();
    follow_earlier_kernels();

    T held[EACH];
    Size largest = 0;
    for (i64 turn = 0; turn < turns; ++turn) {
        load(held, first, step, count, turn);
#pragma unroll
        for (int i = 0; i < EACH; ++i) largest = max(largest, size_of(widen(held[i])));
    }
    for (u32 bit = 1; bit < 32; bit *= 2)
        if (siblings & bit) largest = max(largest, __shfl_xor_sync(~0u, largest, bit));
    if (leader) atomicMax(&largest_of[slot], largest);
    __syncthreads();
    largest = largest_of[slot];

    // Backwards, since the last turn is still in registers and those before it may be in a cache.
    int exponent = exponent_of(largest);
    Scale<S> coarsen(COARSE_BITS - exponent);
    u64 squares = 0;
    for (i64 turn = turns - 1; turn >= 0; --turn) {
        if (turn != turns - 1) load(held, first, step, count, turn);
        u32 some = 0;
#pragma unroll
        for (int i = 0; i < EACH; ++i) {
            S x = widen(held[i]);
            u32 coarse = u32(coarsen(fabs(x))) + (x != S(0));
            some += coarse * coarse;
        }
        squares += some;
    }
    auto add_up = [&](u64* total, u64 part) {
        for (u32 bit = 1; bit < 32; bit *= 2)
            if (siblings & bit) part += __shfl_xor_sync(~0u, part, bit);
        if (leader) atomicAdd(total, part);
    };
    add_up(&squares_of[slot], squares);
    __syncthreads();

    int room = p.width - (65 - __clzll(squares_of[slot])) / 2;
    int shift = largest == 0 ? 0 : COARSE_BITS - exponent + room - (room < 0);
    if (real && place == 0) p.input.shifts[index] = largest < INFINITE ? shift : largest == INFINITE ? HAS_INFINITY : HAS_NAN;

    // The integers of a line that is not finite mean nothing, and neither do its sums.
    Scale<S> scale(shift);
    const Partners& partners = p.partners;
#if DOTS
    i64 totals[MOST_PARTNERS] = {};
    auto* fours = reinterpret_cast<const Vector<int, 4>*>(partners.integers + item * partners.item_stride) + place;
#pragma unroll 1
    for (i64 turn = 0; turn < turns; ++turn, fours += EACH / 4 * depth) {
#pragma unroll
        for (int group = 0; group < EACH / 4; ++group) {
            int integers[4];
#pragma unroll
            for (int i = 0; i < 4; ++i) integers[i] = __float2int_rn(scale(widen(held[4 * group + i])));
            auto* next = fours + group * depth;
#pragma unroll
            for (int partner = 0; partner < MOST_PARTNERS; ++partner, next += partners.pitch / 4) {
                if (partner == partners.count) break;
                Vector<int, 4> four = *next;
#pragma unroll
                for (int i = 0; i < 4; ++i) add_product(totals[partner], integers[i], four.at[i]);
            }
        }
        load(held, first, step, count, turn + 1);
    }
#pragma unroll
    for (int partner = 0; partner < MOST_PARTNERS; ++partner) {
        if (partner == partners.count) break;
        add_up(&totals_of[slot * MOST_PARTNERS + partner], totals[partner]);
    }
    __syncthreads();
    const Dots& out = p.dots;
    for (u32 task = place; real && task < partners.count * out.count; task += depth) {
        u32 partner = task / out.count, modulus = task - partner * out.count;
        u32 offset = modulus * out.plane + item * out.item_stride + line * out.line_stride + partner * out.partner_stride;
        out.sums[offset] = int(i64(totals_of[slot * MOST_PARTNERS + partner]) % i64(out.moduli[modulus]));
    }
#else
    if (!partners.integers) return;
    for (i64 turn = 0; turn < turns; ++turn) {
        if (turn != 0) load(held, first, step, count, turn);
#pragma unroll
        for (int i = 0; i < EACH; ++i) {
            u32 inner = place + u32(turn * EACH + i) * depth, nth = inner >> partners.depth_log2;
            u32 four = (nth / 4 << partners.depth_log2) + inner - (nth << partners.depth_log2);
            if (inner < p.k) partners.integers[index * partners.pitch + 4 * four + nth % 4] = __float2int_rn(scale(widen(held[i])));
        }
    }
#endif
}
