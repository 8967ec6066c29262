//! From the scales and shifts that a block stores to the f32 that the other kernels read.

use crossgemm_api::quant::{ScaleType, Shift};

use super::{Panel, prefetch_ahead};
use crate::quantised::layout::{PANEL, TABLE};
use crate::simd::{Bf16, Codes, F16, Float, Source, Vector};

/// The value of FP8 in the top byte of each lane, with so many bits of exponent, unless it is special.
#[inline(always)]
pub unsafe fn fp8<W: Codes>(top: W, exponent_bits: u32) -> W::Floats {
    // SAFETY: the module's contract.
    unsafe {
        let (gap, bias) = (8 - exponent_bits, (1 << (exponent_bits - 1)) - 1);
        let bits = top.shift_right_signed(gap).and(W::splat(i32::MIN | 0x7f00_0000 >> gap));
        bits.as_floats().mul(W::Floats::splat(f32::from_bits((254 - bias) << 23)))
    }
}

/// Runs `$take` with the index of each array of `$numbers`, and a vector of its values from `$column` on.
/// A closure would not have the caller's instruction set.
macro_rules! widen {
    ($block:expr, $numbers:expr, $column:expr, |$array:pat_param, $value:ident| $take:expr) => {{
        const _: () = assert!(ScaleType::ALL.len() == 7, "give the new type an arm below");
        let (start, kind, count): (usize, ScaleType, usize) = $numbers;
        macro_rules! each {
            ($size:literal, |$from:ident| $load:expr) => {
                for array in 0..count {
                    let $from = $block.add(start + (array * PANEL + $column) * $size);
                    let ($array, $value): (usize, W::Floats) = (array, $load);
                    $take;
                }
            };
        }
        let least = W::Floats::splat(ScaleType::E8M0.decode(0));
        match kind {
            _ if count == 0 => {}
            ScaleType::F32 => each!(4, |from| W::Floats::load(from)),
            ScaleType::F16 => each!(2, |from| F16::<W::Floats>::load(from)),
            ScaleType::BF16 => each!(2, |from| Bf16::<W::Floats>::load(from)),
            ScaleType::E8M0 => {
                each!(1, |from| W::widen(from).shift_left(23).as_floats().at_least(least))
            }
            ScaleType::E4M3 => each!(1, |from| fp8(W::widen(from).shift_left(24), 4)),
            ScaleType::I8 => {
                each!(1, |from| W::widen(from).shift_left(24).shift_right_signed(24).to_floats())
            }
            _ => each!(1, |from| W::widen(from).to_floats()),
        }
    }};
}

/// Fills the panel's factors. For the exact kernels, signed codes become unsigned with an offset.
#[inline(always)]
pub unsafe fn load<W: Codes>(panel: &Panel)
where
    F16<W::Floats>: Source<Vector = W::Floats>,
    Bf16<W::Floats>: Source<Vector = W::Floats>,
{
    let Panel { layout, block, factors, .. } = *panel;
    let [scales, shifts, super_scales, super_offsets] = layout.numbers;
    for line in (0..layout.codes).step_by(64) {
        prefetch_ahead::<W>(block.wrapping_add(line), panel.is_int8);
    }
    let divides = layout.scheme.super_groups.is_some_and(|it| it.divides);
    // Both are powers of two, or the zero is 0, so what they multiply stays exact.
    let (unit, zero) = match layout.integers {
        Some(integers) if panel.is_int8 => (1.0 / integers.divisor, None),
        Some(integers) if layout.kind != TABLE && layout.scheme.shift == Shift::None => {
            (1.0, Some(-integers.zero as f32))
        }
        _ => (1.0, None),
    };
    // SAFETY: the module's contract; the block has these numbers, and the factors room for every group.
    unsafe {
        for column in (0..PANEL).step_by(W::LANES) {
            let at = |arrays: *mut [f32; PANEL], array| {
                arrays.add(array).cast::<f32>().add(column).cast()
            };
            let (to_scales, to_shifts) =
                ((&raw mut (*factors).scales).cast(), (&raw mut (*factors).shifts).cast());
            let (unit, mut outer) = (W::Floats::splat(unit), [W::Floats::splat(1.0); 2]);
            widen!(block, super_scales, column, |_, value| outer[0] = value);
            widen!(block, super_offsets, column, |_, value| outer[1] = value);
            if divides {
                widen!(block, scales, column, |array, value| {
                    value.div(outer[0]).mul(unit).store(at(to_scales, array))
                });
            } else {
                let factor = outer[0].mul(unit);
                widen!(block, scales, column, |array, value| {
                    value.mul(factor).store(at(to_scales, array))
                });
            }
            widen!(block, shifts, column, |array, value| {
                value.mul(outer[1]).store(at(to_shifts, array))
            });
            if let Some(zero) = zero {
                for array in 0..scales.2 {
                    let scale = W::Floats::load(at(to_scales, array));
                    scale.mul(W::Floats::splat(zero)).store(at(to_shifts, array));
                }
            }
        }
    }
}
