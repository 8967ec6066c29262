// Activation functions. The f32 forms are within a few units in the last place of |x|.
#pragma once
#include "common.cuh"

DEVICE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Written as a comparison, since `max` would drop a NaN.
template <class T> DEVICE T relu(T x) { return x < T(0) ? T(0) : x; }
#if __CUDA_ARCH__ >= 800
DEVICE float relu(float x) {
    asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));
    return x;
}
#endif

// relu(x) - t Q(t) with t = |x|, where Q is the normal tail probability. The polynomial is a
// minimax fit to log2 Q, weighted so that Q is within 2e-7; at the clamp, Q is 0.
DEVICE float gelu(float x) {
    float t = fminf(fabsf(x), 15.f);
    float p = fmaf(2.56547974e-5f, t, -6.96532661e-4f);
    p = fmaf(p, t, 7.83022214e-3f);
    p = fmaf(p, t, -5.30256145e-2f);
    p = fmaf(p, t, -0.459045142f);
    p = fmaf(p, t, -1.15112114f);
    p = fmaf(p, t, -1.f);
    return fmaf(-t, fast_exp2(p), relu(x));
}

// Calls, since inlining these many times over is slow to compile.
__device__ __noinline__ double gelu(double x) { return 0.5 * x * erfc(x * -0.7071067811865476); }
__device__ __noinline__ double times_sigmoid(double x, double y) { return x / (1.0 + exp(-y)); }

// x sigmoid(x (linear + cubic x^2)). That is SiLU, gpt-oss's steeper one, or GELU's tanh form:
// (1 + tanh u) / 2 is sigmoid(2u), and u = sqrt(2 / pi) (x + 0.044715 x^3).
template <class S> struct SigmoidUnit {
    // f32 works in powers of 2.
    static constexpr double BASE = IS_SAME<S, float> ? 1.4426950408889634 : 1.0;
    S linear, cubic;

    DEVICE SigmoidUnit(u32 activation)
        : linear(activation == SILU ? S(BASE) : activation == GELU_TANH ? S(1.5957691216057308 * BASE) : S(1.702 * BASE)),
          cubic(activation == GELU_TANH ? S(0.07135481627260025 * BASE) : 0) {}

    // The clamps keep 0 from meeting an infinity.
    DEVICE double operator()(double x) const { return times_sigmoid(x, x * fma(fmin(x * x, 1e30), cubic, linear)); }
    DEVICE float operator()(float x) const {
        float share = 1.f + fast_exp2(-x * fmaf(fminf(x * x, 1e30f), cubic, linear));
        asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(share));
        return x * share;
    }
};

// The clamps of gpt-oss, on the gate and on up. They keep a NaN.
template <class S> DEVICE S clamp_gate(S x) { return x > S(7) ? S(7) : x; }
template <class S> DEVICE S clamp_up(S x) { return (x < S(-7) ? S(-7) : clamp_gate(x)) + S(1); }

// Applies those to the first N values of a product, and of up.
template <int N, class S> DEVICE void clamp_for(u32 activation, S* values, S* ups, bool is_gated) {
    #pragma unroll
    for (int i = 0; i < N && !IS_SAME<S, int> && activation == SWIGLU_OAI; ++i) {
        values[i] = clamp_gate(values[i]);
        if (is_gated) ups[i] = clamp_up(ups[i]);
    }
}

// Applies an activation, but for its clamps, to the first N values.
template <int N, class S> DEVICE void activate(u32 activation, S* values) {
    auto apply = [&](auto function) {
#pragma unroll
        for (int i = 0; i < N; ++i) values[i] = function(values[i]);
    };
    // Integer products have none.
    if constexpr (IS_SAME<S, int>) return;
    else if (activation == NONE) return;
    else if (activation == GELU) apply([](S x) { return gelu(x); });
    else if (activation == RELU) apply([](S x) { return relu(x); });
    else apply(SigmoidUnit<S>(activation));
}
