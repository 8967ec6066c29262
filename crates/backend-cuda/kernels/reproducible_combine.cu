// Rebuilds exact dot products from the sums of their slices, and finishes C with them.
// Configuration: MODULI; and ELEMENT, which is the widest type that such a product reads.
#include "reproducible.cuh"

constexpr int THREADS = 256, RUN = 4;

// A total that wraps on its way to a dot product, which it is wide enough for.
#if MODULI <= 8
struct Total {
    u64 low = 0;
    DEVICE void add(i64 count, const u64 (&weight)[2]) { low += u64(count) * weight[0]; }
    DEVICE double rounded() const { return __ll2double_rn(i64(low)); }
};
#else
struct Total {
    u64 low = 0, high = 0;
    DEVICE void add(i64 count, const u64 (&weight)[2]) {
        u64 term = u64(count) * weight[0];
        low += term;
        high += __umul64hi(count, weight[0]) + u64(count) * weight[1] - (count < 0 ? weight[0] : 0) + (low < term);
    }
    // The top 64 bits, with a last bit that tells of any below them, round as the whole would.
    DEVICE double rounded() const {
        bool negative = i64(high) < 0;
        u64 below = negative ? -low : low, above = negative ? ~high + (low == 0) : high;
        int extra = 64 - __clzll(above);
        u64 top = extra == 0 ? below : above << (64 - extra) | below >> extra | (below << (64 - extra) != 0);
        double size = times(__ull2double_rn(top), power_of_two(0.0, extra));
        return negative ? -size : size;
    }
};
#endif

// An integer below 2^124 times 2^exponent. The first factor never rounds it.
DEVICE double scaled(double integer, int exponent) {
    int first = max(-1000, min(exponent, 890)), second = max(-1022, min(exponent - first, 1023));
    return times(times(integer, power_of_two(0.0, first)), power_of_two(0.0, second));
}

// The sum of those terms of a dot product that have an infinite factor.
__device__ __noinline__ double infinite_terms(const Combine& p, u32 item, u32 row, u32 col) {
    T sum = 0;
    with_type(T(), p.input_type, [&](auto zero) {
        const Lines &a = p.inputs[0], &b = p.inputs[1];
        auto* left = static_cast<const decltype(zero)*>(a.data) + item * a.item_stride + row * a.line_stride;
        auto* right = static_cast<const decltype(zero)*>(b.data) + item * b.item_stride + col * b.line_stride;
        for (i64 inner = 0; inner < p.k && sum == sum; ++inner) {
            T x = widen(left[inner * a.k_stride]), y = widen(right[inner * b.k_stride]);
            if (isinf(x) || isinf(y)) sum += x * y;
        }
    });
    return sum;
}

// Cuts to f32 and marks an inexact result in its last bit. Rounding that to a 16-bit type gives
// what rounding `x` itself would.
DEVICE float round_to_odd(double x) {
    float cut = __double2float_rz(x);
    return __uint_as_float(__float_as_uint(cut) | (double(cut) != x));
}

// Every NaN becomes the positive quiet one with no payload.
DEVICE void round_once(double& out, double x) { out = x != x ? __longlong_as_double(0x7ff8ll << 48) : x; }
DEVICE void round_once(float& out, double x) { out = x != x ? __uint_as_float(0x7fc0u << 16) : __double2float_rn(x); }
DEVICE void round_once(f16& out, double x) {
    narrow(out, round_to_odd(x));
    if (x != x) out.bits = 0x7e00;
}
DEVICE void round_once(bf16& out, double x) {
    narrow(out, round_to_odd(x));
    if (x != x) out.bits = 0x7fc0;
}

extern "C" __global__ void __launch_bounds__(THREADS) reproducible_combine(const __grid_constant__ Combine p) {
    u32 index = blockIdx.x * THREADS + threadIdx.x;
    follow_earlier_kernels();
    if (index >= p.plane / RUN) return;
    auto sums_of = [&](int modulus) { return reinterpret_cast<Vector<int, RUN>*>(p.sums + modulus * p.plane) + index; };
    if (p.reduces) {
        for (int modulus = 0; modulus < MODULI; ++modulus)
            for (int& sum : sums_of(modulus)->at) sum %= p.moduli[modulus].value;
        return;
    }

    u32 line = index / p.groups, col = (index - line * p.groups) * RUN;
    u32 item = line / p.inputs[0].lines, row = line - item * p.inputs[0].lines;
    int count = min(p.inputs[1].lines - col, RUN);
    double values[RUN] = {};
    if (p.k > 0) {
        Vector<int, RUN> sums[MODULI];
#pragma unroll
        for (int modulus = 0; modulus < MODULI; ++modulus) sums[modulus] = *sums_of(modulus);
        int shift = p.inputs[0].shifts[line], others[RUN];
        const int* shifts = p.inputs[1].shifts + min(item, p.inputs[1].items - 1) * p.inputs[1].lines + col;
#pragma unroll
        for (int i = 0; i < RUN; ++i) others[i] = i < count ? shifts[i] : 0;
#pragma unroll
        for (int i = 0; i < RUN; ++i) {
            Total total;
            double fraction = 0;
#pragma unroll
            for (int modulus = 0; modulus < MODULI; ++modulus) {
                total.add(sums[modulus].at[i], p.moduli[modulus].weight);
                fraction = fma(double(sums[modulus].at[i]), p.moduli[modulus].fraction, fraction);
            }
            total.add(-__double2ll_rn(fraction), p.range);
            values[i] = scaled(total.rounded(), int(0u - u32(shift) - u32(others[i])));
        }
#pragma unroll
        for (int i = 0; i < RUN; ++i) {
            int worst = max(shift, others[i]);
            if (worst >= HAS_INFINITY && i < count)
                values[i] = worst == HAS_NAN ? __longlong_as_double(-1) : infinite_terms(p, item, row, col + i);
        }
    }

    const Epilogue& e = p.epilogue;
    Run run = {{0, item}, row, col, false, 0, count};
    T terms[RUN];
#pragma unroll
    for (int i = 0; i < RUN; ++i) values[i] = times(e.alpha, values[i]);
    if (e.beta != 0.0) {
        gather(terms, e.c, run);
#pragma unroll
        for (int i = 0; i < RUN; ++i) values[i] = plus(values[i], times(e.beta, double(terms[i])));
    }
    if (e.biases[0].data) {
        gather(terms, e.biases[0], run);
#pragma unroll
        for (int i = 0; i < RUN; ++i) values[i] = plus(values[i], double(terms[i]));
    }
    with_type(T(), e.c.dtype, [&](auto zero) {
        Vector<decltype(zero), RUN> stored;
#pragma unroll
        for (int i = 0; i < RUN; ++i) round_once(stored.at[i], e.activation == RELU && values[i] <= 0.0 ? 0.0 : values[i]);
        scatter(stored, e.c, run);
    });
}
