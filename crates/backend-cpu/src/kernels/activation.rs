//! The activations on several vectors at once, so that their long dependency chains overlap.
//!
//! The polynomials come from `tools/fit_activations.py`, highest power first.

#![allow(clippy::approx_constant)]

use std::f64::consts::{FRAC_2_SQRT_PI, LOG2_E, SQRT_2};

use crossgemm_api::{Activation, Error, Result};

use crate::simd::Float;

struct Format {
    /// 2^x for |x| <= 1/2.
    exp2: &'static [f64],
    /// log2 of the normal distribution's tail probability, from 0 to `tail_end`.
    log2_tail: &'static [f64],
    tail_end: f64,
    exponent_bias: f64,
    /// Adding this rounds to an integer and leaves it in the lowest bits.
    rounder: f64,
}

const SINGLE: Format = Format {
    exp2: &[
        0.0013264675715964614,
        0.009671516095568924,
        0.055507339142810745,
        0.24022242009993167,
        0.6931469774801621,
        1.0,
    ],
    log2_tail: &[
        -1.1545578955552722e-07,
        2.5432122462599872e-06,
        6.506007223273035e-06,
        -0.0006321034375144667,
        0.0077244858429200945,
        -0.05294167399739648,
        -0.4590740292055268,
        -1.1511180681608288,
        -1.0,
    ],
    // Here the tail is 2^-127, for which `exp2` gives exactly zero.
    tail_end: 13.0,
    exponent_bias: 127.0,
    rounder: (3u64 << 22) as f64,
};

const DOUBLE: Format = Format {
    exp2: &[
        4.434765534611826e-10,
        7.073783766639032e-09,
        1.0178199614029669e-07,
        1.321543527894827e-06,
        1.5252733493013566e-05,
        0.00015403530457119765,
        0.0013333558146774757,
        0.009618129107594114,
        0.055504108664820084,
        0.2402265069591013,
        0.6931471805599453,
        1.0,
    ],
    log2_tail: &[
        -1.4959093647942306e-18,
        8.500090990249164e-17,
        -2.0905773901074095e-15,
        2.7498326463647113e-14,
        -1.619066368199618e-13,
        -8.681583172798645e-13,
        2.924642733911734e-11,
        -3.353798955119133e-10,
        2.4693495992731637e-09,
        -1.2835210859713308e-08,
        4.630624372371542e-08,
        -9.453576312693642e-08,
        -6.814132345647066e-08,
        1.2976406021657764e-06,
        -4.077052742638858e-06,
        -2.355493443596751e-06,
        7.52618045568713e-05,
        -0.00030589222426167086,
        5.3352830376971373e-05,
        0.006899128765873657,
        -0.05242119331512376,
        -0.45922409426395094,
        -1.1511040990721513,
        -1.0,
    ],
    tail_end: 9.0,
    exponent_bias: 1023.0,
    rounder: (3u64 << 51) as f64,
};

#[inline(always)]
const fn format<V: Float>() -> &'static Format {
    if size_of::<V::Lane>() == 4 { &SINGLE } else { &DOUBLE }
}

#[inline(always)]
unsafe fn polynomial<V: Float, const N: usize>(terms: &[f64], x: [V; N]) -> [V; N] {
    // SAFETY: the caller gives the instruction set.
    unsafe {
        // Horner's rule in x², on pairs of terms, which halves the dependency chain.
        let (mut y, mut square, first) = (x, x, 2 - terms.len() % 2);
        let pair = |x: V, at: usize| x.mul_add(V::constant(terms[at]), V::constant(terms[at + 1]));
        for i in 0..N {
            square[i] = x[i].mul(x[i]);
            y[i] = if first == 2 { pair(x[i], 0) } else { V::constant(terms[0]) };
        }
        for step in 0..(terms.len() - first) / 2 {
            for i in 0..N {
                y[i] = y[i].mul_add(square[i], pair(x[i], first + 2 * step));
            }
        }
        y
    }
}

/// 2^x as two factors, for x from -bias (giving zero) to bias + 1 (giving infinity).
#[inline(always)]
unsafe fn exp2<V: Float, const N: usize>(x: [V; N]) -> ([V; N], [V; N]) {
    let format = format::<V>();
    // SAFETY: the caller gives the instruction set.
    unsafe {
        let rounder = V::constant(format.rounder + format.exponent_bias);
        let (mut fraction, mut power) = (x, x);
        for i in 0..N {
            let rounded = x[i].add(rounder);
            fraction[i] = x[i].sub(rounded.sub(rounder));
            power[i] = rounded.shift_into_exponent();
        }
        (polynomial(format.exp2, fraction), power)
    }
}

/// x·Φ(x), as max(x, 0) - |x|·Φ(-|x|), which cancels on neither side.
#[inline(always)]
unsafe fn gelu<V: Float, const N: usize>(x: &mut [V; N]) {
    let format = format::<V>();
    // SAFETY: the caller gives the instruction set.
    unsafe {
        let mut t = *x;
        for i in 0..N {
            t[i] = x[i].abs().at_most(V::constant(format.tail_end));
        }
        let mut exponent = polynomial(format.log2_tail, t);
        if size_of::<V::Lane>() == 8 {
            // Past the fit, where the tail is under 2^-62, let it fall to zero along a tangent.
            for i in 0..N {
                let fallen = t[i].sub(x[i].abs()).mul_add(V::constant(16.0), exponent[i]);
                exponent[i] = fallen.at_least(V::constant(-format.exponent_bias));
            }
        }
        let (fraction, power) = exp2(exponent);
        for i in 0..N {
            let scaled = V::zero().sub(t[i]).mul(power[i]);
            x[i] = scaled.mul_add(fraction[i], x[i].at_least(V::zero()));
        }
    }
}

/// x / (1 + e^-u), where u = `linear`·x + `cubic`·x³.
#[inline(always)]
unsafe fn times_sigmoid<V: Float, const N: usize>(x: &mut [V; N], linear: f64, cubic: f64) {
    let limit = format::<V>().exponent_bias + 1.0;
    // SAFETY: the caller gives the instruction set.
    unsafe {
        let mut exponent = *x;
        for i in 0..N {
            // The floor also makes minus infinity give zero.
            x[i] = x[i].at_least(V::constant(-limit));
            let mut slope = V::constant(-LOG2_E * linear);
            if cubic != 0.0 {
                slope = x[i].mul(x[i]).mul_add(V::constant(-LOG2_E * cubic), slope);
            }
            let scaled = x[i].mul(slope);
            exponent[i] = scaled.at_least(V::constant(1.0 - limit)).at_most(V::constant(limit));
        }
        let (fraction, power) = exp2(exponent);
        for i in 0..N {
            x[i] = x[i].div(fraction[i].mul_add(power[i], V::constant(1.0)));
        }
    }
}

/// Declines an activation that [`Floats`] does not implement.
#[inline]
pub fn known(activation: Activation) -> Result<Activation> {
    match activation {
        Activation::None
        | Activation::Relu
        | Activation::Gelu
        | Activation::Silu
        | Activation::GeluTanh
        | Activation::SwigluOai => Ok(activation),
        _ => Err(Error::unsupported(format!("no kernel applies {activation}"))),
    }
}

/// Vectors that an activation can be applied to.
pub trait Activate<V> {
    unsafe fn apply<const N: usize>(activation: Activation, x: &mut [V; N]);

    /// Prepares the second half of a gated product.
    #[inline(always)]
    unsafe fn apply_to_up<const N: usize>(_: Activation, _: &mut [V; N]) {}
}

/// Where gpt-oss clamps the gate and up.
const OAI_LIMIT: f64 = 7.0;

/// For floating-point lanes.
pub struct Floats;
/// For integer lanes, which take no activation.
pub struct Integers;

impl<V: Float> Activate<V> for Floats {
    #[inline(always)]
    unsafe fn apply<const N: usize>(activation: Activation, x: &mut [V; N]) {
        // SAFETY: the caller gives the instruction set.
        unsafe {
            match activation {
                Activation::Relu => {
                    for i in 0..N {
                        x[i] = x[i].at_least(V::zero());
                    }
                }
                Activation::Gelu => gelu(x),
                Activation::Silu => times_sigmoid(x, 1.0, 0.0),
                Activation::GeluTanh => {
                    // (1 + tanh u)/2 is the sigmoid of 2u, and this is 2·√(2/π).
                    let linear = FRAC_2_SQRT_PI * SQRT_2;
                    times_sigmoid(x, linear, 0.044715 * linear);
                }
                Activation::SwigluOai => {
                    for i in 0..N {
                        x[i] = x[i].at_most(V::constant(OAI_LIMIT));
                    }
                    times_sigmoid(x, 1.702, 0.0);
                }
                Activation::None => {}
                _ => unreachable!("a job has a known activation"),
            }
        }
    }

    #[inline(always)]
    unsafe fn apply_to_up<const N: usize>(activation: Activation, up: &mut [V; N]) {
        if activation == Activation::SwigluOai {
            // SAFETY: the caller gives the instruction set.
            unsafe {
                let (floor, ceiling) = (V::constant(-OAI_LIMIT), V::constant(OAI_LIMIT));
                for i in 0..N {
                    up[i] = up[i].at_least(floor).at_most(ceiling).add(V::constant(1.0));
                }
            }
        }
    }
}

impl<V> Activate<V> for Integers {
    #[inline(always)]
    unsafe fn apply<const N: usize>(_: Activation, _: &mut [V; N]) {}
}
