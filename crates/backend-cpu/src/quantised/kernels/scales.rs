//! From the scales and shifts that a block stores to the f32 that the other kernels read.

use crossgemm_api::quant::{ScaleType, Shift};

use super::{NEAR, Panel};
use crate::quantised::layout::{PANEL, TABLE};
use crate::simd::{Bf16, Codes, F16, Float, Source, Vector, prefetch_l2};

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

/// Writes each array of `numbers` to `to`, times or divided by the columns' `factors`.
#[inline(always)]
unsafe fn widen<W: Codes>(
    block: *const u8,
    (start, kind, count): (usize, ScaleType, usize),
    (factors, divides): (&[f32; PANEL], bool),
    to: *mut [f32; PANEL],
) where
    F16<W::Floats>: Source<Vector = W::Floats>,
    Bf16<W::Floats>: Source<Vector = W::Floats>,
{
    // SAFETY: the block has `count` arrays of this type from `start` on, and `to` has room for them.
    unsafe {
        macro_rules! each {
            (|$from:ident| $load:expr) => {
                for array in 0..count {
                    for column in (0..PANEL).step_by(W::LANES) {
                        let $from = block.add(start + (array * PANEL + column) * kind.size());
                        let (value, factor): (W::Floats, _) =
                            ($load, W::Floats::load(factors.as_ptr().add(column).cast()));
                        let value = if divides { value.div(factor) } else { value.mul(factor) };
                        value.store(to.add(array).cast::<f32>().add(column).cast());
                    }
                }
            };
        }
        let least = W::Floats::splat(ScaleType::E8M0.decode(0));
        match kind {
            ScaleType::F32 => each!(|from| W::Floats::load(from)),
            ScaleType::F16 => each!(|from| F16::<W::Floats>::load(from)),
            ScaleType::BF16 => each!(|from| Bf16::<W::Floats>::load(from)),
            ScaleType::E8M0 => {
                each!(|from| W::widen(from).shift_left(23).as_floats().at_least(least))
            }
            ScaleType::E4M3 => each!(|from| fp8(W::widen(from).shift_left(24), 4)),
            ScaleType::I8 => {
                each!(|from| W::widen(from).shift_left(24).shift_right_signed(24).to_floats())
            }
            ScaleType::U8 => each!(|from| W::widen(from).to_floats()),
            _ => unreachable!("every type has an arm"),
        }
    }
}

/// Fills the panel's factors. For the exact kernels, signed codes become unsigned with an offset.
#[inline(always)]
pub unsafe fn load<W: Codes>(panel: &Panel)
where
    F16<W::Floats>: Source<Vector = W::Floats>,
    Bf16<W::Floats>: Source<Vector = W::Floats>,
{
    const ONES: [f32; PANEL] = [1.0; PANEL];
    const _: () = assert!(ScaleType::ALL.len() == 7, "give the new type an arm above");
    let Panel { layout, block, factors, .. } = *panel;
    (0..layout.codes).step_by(64).for_each(|line| prefetch_l2(block.wrapping_add(NEAR + line)));
    let (divides, mut outer) = (layout.scheme.super_groups.is_some_and(|it| it.divides), [ONES; 2]);
    // SAFETY: the module's contract; the factors have room for every group.
    unsafe {
        for level in 0..2 {
            widen::<W>(block, layout.numbers[2 + level], (&ONES, false), &raw mut outer[level]);
        }
        let mut shifts = (layout.numbers[1], false);
        let scale_all = |all: &mut [f32; PANEL], by: f32, divides: bool| {
            let by = if divides { 1.0 / by } else { by };
            all.iter_mut().for_each(|it| *it *= by);
        };
        match layout.integers {
            Some(integers) if panel.is_int8 => {
                scale_all(&mut outer[0], 1.0 / integers.divisor, divides)
            }
            Some(integers) if layout.kind != TABLE && layout.scheme.shift == Shift::None => {
                // The zero is a power of two or 0, so this is exact.
                (outer[1], shifts) = (outer[0], (layout.numbers[0], divides));
                scale_all(&mut outer[1], -integers.zero as f32, divides);
            }
            _ => {}
        }
        let work = [
            ((layout.numbers[0], divides), &raw mut (*factors).scales),
            (shifts, &raw mut (*factors).shifts),
        ];
        for (level, ((numbers, divides), to)) in work.into_iter().enumerate() {
            widen::<W>(block, numbers, (&outer[level], divides), to.cast());
        }
    }
}
