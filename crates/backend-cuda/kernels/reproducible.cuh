// What the kernels of a reproducible product share. `docs/reproducible.md` specifies their results.
#pragma once
#include "epilogue.cuh"
#include "reproducible_params.cuh"

// These stand in for the shift of a line that is not finite.
constexpr int HAS_INFINITY = 0x7ffffffe, HAS_NAN = 0x7fffffff;

// 2 to a power that is normal in the type.
DEVICE float power_of_two(float, int exponent) { return __int_as_float((exponent + 127) << 23); }
DEVICE double power_of_two(double, int exponent) { return __hiloint2double((exponent + 1023) << 20, 0); }

// Multiplies by 2^shift, in two steps since the type need not hold that. It is exact unless tiny.
template <class S> struct Scale {
    S first, second;
    DEVICE Scale(int shift) : first(power_of_two(S(), shift >> 1)), second(power_of_two(S(), shift - (shift >> 1))) {}
    DEVICE S operator()(S x) const { return times(times(x, first), second); }
};
