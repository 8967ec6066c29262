//! Products with activations that are rounded to int8.
//!
//! They go along k in *steps* over which neither side's scale changes. A step's sum is exact, and is
//! then scaled and added to an accumulator in f32.

use crossgemm_api::quant::Shift;

use super::{ACC_ROW, Panel, prefetch_unit, quad};
use crate::quantised::layout::*;
use crate::simd::{ByteDot, Codes, Vector};

/// A block's activations of one row, with three numbers for each step.
#[repr(C, align(64))]
pub struct Activations {
    codes: [i8; BLOCK],
    scales: [f32; BLOCK / UNIT],
    /// What the step's sum starts from, to make up for the byte that stands for a weight of 0.
    starts: [i32; BLOCK / UNIT],
    /// What multiplies a group's zero point or offset.
    shift_factors: [f32; BLOCK / UNIT],
}

/// The kind that the kernels have for a layout's.
pub fn kind(layout: &Layout) -> Kind {
    match layout.kind {
        ZERO_POINT4 => INT4,
        ZERO_POINT8 => INT8,
        other => other,
    }
}

/// The bits of the bytes that codes become.
const fn bits(kind: Kind) -> u32 {
    match kind {
        INT4 => 4,
        INT6 => 6,
        _ => 8,
    }
}

/// Rounds a block's `values`. A group that is not finite gets NaN for a scale.
#[inline(always)]
pub fn quantise<D: ByteDot>(layout: &Layout, values: &[f32], to: &mut Activations) {
    /// Added to a small number, it leaves the nearest integer in the last bits.
    const ROUNDER: f32 = (3 << 22) as f32;
    let is_signed = D::SIGNED && bits(kind(layout)) == 8;
    let zero = layout.integers.map_or(0, |it| it.zero) - if is_signed { 128 } else { 0 };
    let groups =
        values.as_chunks::<INT8_GROUP>().0.iter().zip(to.codes.as_chunks_mut::<INT8_GROUP>().0);
    for (group, (values, codes)) in groups.enumerate() {
        // The bits of magnitudes are ordered as they are, with infinity and NaN last.
        let most = f32::from_bits(values.iter().fold(0, |most, it| it.abs().to_bits().max(most)));
        let scale = if most.is_finite() { (most / 127.0).max(f32::MIN_POSITIVE) } else { f32::NAN };
        let (inverse, mut sums) = (1.0 / scale, [0; 2]);
        for (code, value) in codes.iter_mut().zip(values) {
            *code = (value * inverse + ROUNDER).to_bits() as i8;
        }
        for half in 0..2 {
            sums[half] = codes[half * UNIT..][..UNIT].iter().map(|&code| i32::from(code)).sum();
        }
        let (sums, steps) =
            if layout.group == UNIT { (sums, 2) } else { ([sums[0] + sums[1]; 2], 1) };
        // A scale that small only makes the arithmetic on it slow.
        let scale = if most == 0.0 { 0.0 } else { scale };
        for (step, sum) in (group * steps..).zip(sums).take(steps) {
            (to.scales[step], to.starts[step]) = (scale, -zero * sum);
            to.shift_factors[step] =
                sum as f32 * if layout.scheme.shift == Shift::Offset { scale } else { -1.0 };
        }
    }
}

/// Adds the block's product with `ROWS` rows to the accumulators, `VECTORS` vectors at a time.
#[inline(always)]
pub unsafe fn multiply<D: ByteDot, const KIND: Kind, const ROWS: usize, const VECTORS: usize>(
    panel: &Panel,
) {
    type Floats<D> = <<D as ByteDot>::Words as Codes>::Floats;
    let Panel { layout, factors, .. } = *panel;
    let (lanes, table) = (D::Words::LANES, layout.integers.map_or([0; 16], |it| it.bytes));
    let (length, shift) = (layout.group.min(INT8_GROUP), layout.scheme.shift);
    let (a, group_log2) = (panel.a.cast::<Activations>(), layout.group.trailing_zeros());
    // SAFETY: the module's contract; there are `ROWS` rows of activations and of accumulators, and
    // the block has these steps.
    unsafe {
        for step in 0..panel.depth >> length.trailing_zeros() {
            let (group, end) = ((step * length) >> group_log2, (step + 1) * length);
            let first =
                panel.block.add(layout.codes + step * length / UNIT * lines(KIND) * LINE_BYTES);
            for left in (0..PANEL).step_by(VECTORS * lanes) {
                let (mut unit, mut place) = (first.add(4 * left), step * length);
                let start = |r: usize| *(*a.add(r)).starts.as_ptr().add(step);
                let mut sums = [[D::Words::zero(); VECTORS]; ROWS];
                for r in 0..ROWS {
                    sums[r] = [D::start(bits(KIND), D::Words::splat(start(r))); VECTORS];
                }
                loop {
                    prefetch_unit::<D::Words, KIND, VECTORS>(unit, true);
                    macro_rules! pair {
                        ($first:literal) => {
                            let mut codes = [[D::Words::zero(); 2]; VECTORS];
                            for v in 0..VECTORS {
                                for i in 0..2 {
                                    let own =
                                        quad::<D::Words, KIND>(unit.add(4 * v * lanes), $first + i);
                                    codes[v][i] =
                                        if KIND == TABLE { own.look_up_bytes(&table) } else { own };
                                }
                            }
                            for r in 0..ROWS {
                                let words =
                                    (*a.add(r)).codes.as_ptr().add(place).cast::<i32>().add($first);
                                let words =
                                    [D::Words::splat(*words), D::Words::splat(*words.add(1))];
                                for v in 0..VECTORS {
                                    sums[r][v] =
                                        D::accumulate(bits(KIND), sums[r][v], codes[v], words);
                                }
                            }
                        };
                    }
                    pair!(0);
                    pair!(2);
                    (unit, place) = (unit.add(lines(KIND) * LINE_BYTES), place + UNIT);
                    if place == end {
                        break;
                    }
                }

                let [scales, shifts] = [&raw const (*factors).scales, &raw const (*factors).shifts]
                    .map(|arrays| arrays.cast::<f32>().add(group * PANEL + left));
                macro_rules! finish {
                    ($shift:expr) => {
                        for r in 0..ROWS {
                            let own_scale =
                                Floats::<D>::splat(*(*a.add(r)).scales.as_ptr().add(step));
                            let factor =
                                Floats::<D>::splat(*(*a.add(r)).shift_factors.as_ptr().add(step));
                            for v in 0..VECTORS {
                                let to = panel.acc.add(r * ACC_ROW + 4 * (left + v * lanes));
                                let mut sum =
                                    D::finish(bits(KIND), sums[r][v], D::Words::splat(start(r)))
                                        .to_floats();
                                let mut acc = Floats::<D>::load(to);
                                match $shift {
                                    Shift::ZeroPoint => {
                                        sum = Floats::<D>::load(shifts.add(v * lanes).cast())
                                            .mul_add(factor, sum)
                                    }
                                    Shift::Offset => {
                                        acc = Floats::<D>::load(shifts.add(v * lanes).cast())
                                            .mul_add(factor, acc)
                                    }
                                    _ => {}
                                }
                                let scale =
                                    Floats::<D>::load(scales.add(v * lanes).cast()).mul(own_scale);
                                sum.mul_add(scale, acc).store(to);
                            }
                        }
                    };
                }
                match shift {
                    Shift::ZeroPoint if matches!(KIND, INT4 | INT8) => finish!(Shift::ZeroPoint),
                    Shift::Offset if KIND != TABLE => finish!(Shift::Offset),
                    _ => finish!(Shift::None),
                }
            }
        }
    }
}
