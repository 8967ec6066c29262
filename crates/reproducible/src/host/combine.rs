//! From the sums of slices to elements of C.

use super::elements::Axis;
use super::{ROUNDER, RUN, Work, power_of_two};
use crate::{HAS_INFINITY, HAS_NAN, Lines, Scheme, Sums};

/// The rows of a tile, which is [`RUN`] columns wide. It takes 8 KiB of the stack.
pub(super) const ROWS: usize = 4;

type Tile = [[f64; RUN]; ROWS];

/// Rebuilds dot products from their sums, as [`Scheme`] describes, and rounds each to f64.
///
/// # Safety
///
/// `values.len()` sums can be read at `first`, and again every `plane` elements for each modulus.
#[inline(always)]
unsafe fn rebuild(scheme: &Scheme, first: *const i32, plane: usize, values: &mut [f64]) {
    let (count, moduli) = (values.len().min(RUN), scheme.moduli().iter().enumerate());
    // SAFETY: the caller's promise.
    let sums =
        |index: usize| unsafe { std::slice::from_raw_parts(first.add(index * plane), count) };
    let mut fractions = [0.0; RUN];
    for (index, modulus) in moduli.clone() {
        for (fraction, &sum) in fractions.iter_mut().zip(sums(index)) {
            *fraction += f64::from(sum) * modulus.fraction;
        }
    }
    let ranges =
        |i: usize| (fractions[i] + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()) as i64;
    // A dot product fits the integer type, so the total may wrap on the way to it.
    macro_rules! total {
        ($integer:ty) => {{
            let mut totals: [$integer; RUN] = [0; RUN];
            for (index, modulus) in moduli {
                for (total, &sum) in totals.iter_mut().zip(sums(index)) {
                    let term = <$integer>::from(sum).wrapping_mul(modulus.weight as $integer);
                    *total = total.wrapping_add(term);
                }
            }
            for i in 0..count {
                let excess = <$integer>::from(ranges(i)).wrapping_mul(scheme.range() as $integer);
                values[i] = totals[i].wrapping_sub(excess) as f64;
            }
        }};
    }
    if scheme.width() < 32 { total!(i64) } else { total!(i128) }
}

/// An integer below 2¹²⁴ times 2^`exponent`. The first factor never rounds it.
#[inline(always)]
fn scaled(integer: f64, exponent: i32) -> f64 {
    let first = exponent.clamp(-1000, 890);
    integer * power_of_two(first) * power_of_two(exponent.wrapping_sub(first).clamp(-1022, 1023))
}

impl Work<'_> {
    pub(super) unsafe fn reduce(&self, sums: &Sums, columns: usize) {
        let first = self.scratch.wrapping_add(sums.offset).cast::<i32>();
        for (index, modulus) in self.plan.scheme().moduli().iter().enumerate() {
            for row in (index * sums.plane..).step_by(sums.pitch).take(sums.plane / sums.pitch) {
                // SAFETY: the row has been written by a product.
                let row = unsafe { std::slice::from_raw_parts_mut(first.add(row), columns) };
                row.iter_mut().for_each(|sum| *sum %= modulus.value as i32);
            }
        }
    }

    /// Writes the tile of C at `corner`, which counts from the panel's first item, row and column.
    #[inline(always)]
    pub(super) unsafe fn combine(&self, lines: &[Lines; 2], sums: &Sums, corner: [usize; 3]) {
        let ([item, top, left], epilogue) = (corner, self.plan.epilogue());
        let size = [ROWS.min(lines[0].lines.len() - top), RUN.min(lines[1].lines.len() - left)];
        let start =
            [lines[0].items.start + item, lines[0].lines.start + top, lines[1].lines.start + left];
        let mut tile = [[0.0; RUN]; ROWS];
        if self.plan.k() > 0 {
            // SAFETY: the tile's lines have been measured, and its sums written.
            unsafe {
                let shifts = [0, 1].map(|side| {
                    let item = item.min(lines[side].items.len() - 1);
                    let first = self.shift(&lines[side], item, corner[1 + side]);
                    std::slice::from_raw_parts(first, size[side])
                });
                let first = self.scratch.add(sums.offset).cast::<i32>();
                for (row, (values, &shift)) in tile.iter_mut().zip(shifts[0]).enumerate() {
                    let offset = (item * lines[0].lines.len() + top + row) * sums.pitch + left;
                    let values = &mut values[..size[1]];
                    rebuild(self.plan.scheme(), first.add(offset), sums.plane, values);
                    for (value, &other) in values.iter_mut().zip(shifts[1]) {
                        *value = scaled(*value, shift.wrapping_add(other).wrapping_neg());
                    }
                }
                if shifts.iter().flat_map(|side| *side).any(|&shift| shift >= HAS_INFINITY) {
                    self.add_terms_that_are_not_finite(start, shifts, &mut tile);
                }
            }
        }
        let terms = &mut [0.0; RUN][..size[1]];
        for (row, values) in tile[..size[0]].iter_mut().enumerate() {
            let (values, start) = (&mut values[..size[1]], [start[0], start[1] + row, start[2]]);
            for value in &mut *values {
                *value *= epilogue.alpha;
            }
            let old = (epilogue.beta != 0.0).then_some((epilogue.c, epilogue.beta));
            for (array, factor) in old.into_iter().chain(epilogue.bias.map(|bias| (bias, 1.0))) {
                // SAFETY: the row lies within C, and so within the bias.
                unsafe { array.load(start, Axis::Columns, terms) };
                for (value, term) in values.iter_mut().zip(&*terms) {
                    *value += factor * term;
                }
            }
            if epilogue.relu {
                for value in &mut *values {
                    *value = if *value <= 0.0 { 0.0 } else { *value };
                }
            }
            // SAFETY: the row lies within this task's tile of C.
            unsafe { epilogue.c.store(start, values) };
        }
    }

    /// The slices of a line with an infinity or a NaN are 0, so its elements of the tile are too.
    /// The terms that decide them give the same sum in any order, and even if added twice.
    #[cold]
    unsafe fn add_terms_that_are_not_finite(
        &self,
        [item, top, left]: [usize; 3],
        shifts: [&[i32]; 2],
        tile: &mut Tile,
    ) {
        let (k, first) = (self.plan.k(), [top, left]);
        let (mut values, mut others) = ([0.0; RUN], [0.0; RUN]);
        for (side, other) in [(0, 1), (1, 0)] {
            let others = &mut others[..shifts[other].len()];
            for (line, &shift) in shifts[side].iter().enumerate() {
                let mut add = |factor: f64, others: &[f64]| {
                    for (index, other) in others.iter().enumerate() {
                        let (row, col) = if side == 0 { (line, index) } else { (index, line) };
                        tile[row][col] += factor * other;
                    }
                };
                if shift == HAS_NAN {
                    add(f64::NAN, others);
                }
                for start in (0..if shift == HAS_INFINITY { k } else { 0 }).step_by(RUN) {
                    let values = &mut values[..RUN.min(k - start)];
                    let from = [item, first[side] + line, start];
                    // SAFETY: the run lies within the input.
                    unsafe { self.plan.input(side).load(from, Axis::Columns, values) };
                    for (inner, &value) in
                        values.iter().enumerate().filter(|(_, x)| x.is_infinite())
                    {
                        let from = [item, first[other], start + inner];
                        // SAFETY: the tile's lines lie within the input.
                        unsafe { self.plan.input(other).load(from, Axis::Rows, others) };
                        add(value, others);
                    }
                }
            }
        }
    }
}
