//! Dot products of f32 or f64 that lie in a cache, or are short.

use super::dot::{Dots, store_sum};
use crate::simd::{Plain, Vector, prefetch};

/// The dot products of the rows at `a` with the columns at `b`, still to be summed over their lanes.
#[inline(always)]
unsafe fn block<V: Vector, const ROWS: usize, const COLUMNS: usize>(
    a: [*const u8; ROWS],
    b: [*const u8; COLUMNS],
    depth: usize,
) -> [[V; COLUMNS]; ROWS] {
    let (whole, tail) =
        (depth / V::LANES * size_of::<V>(), depth % V::LANES * size_of::<V::Lane>());
    // SAFETY: the caller's lines have `depth` elements, where the partial loads stop.
    unsafe {
        let mut acc = [[V::zero(); COLUMNS]; ROWS];
        macro_rules! step {
            ($offset:expr, $load:path $(, $bytes:expr)?) => {{
                let mut words = [V::zero(); ROWS];
                for r in 0..ROWS {
                    words[r] = $load(a[r].add($offset) $(, $bytes)?);
                }
                for c in 0..COLUMNS {
                    let terms = $load(b[c].add($offset) $(, $bytes)?);
                    for r in 0..ROWS {
                        acc[r][c] = words[r].mul_add(terms, acc[r][c]);
                    }
                }
            }};
        }
        let mut offset = 0;
        while offset < whole {
            step!(offset, V::load);
            offset += size_of::<V>();
        }
        if tail > 0 {
            step!(whole, V::load_bytes, tail);
        }
        acc
    }
}

/// `COUNT` lines that lie `stride` apart, of which only `valid` exist. The last of those is repeated.
#[inline(always)]
pub fn lines<const COUNT: usize>(
    first: *const u8,
    stride: isize,
    valid: usize,
) -> [*const u8; COUNT] {
    let mut lines = [first; COUNT];
    for i in 1..COUNT {
        lines[i] = lines[i - 1].wrapping_offset(if i < valid { stride } else { 0 });
    }
    lines
}

/// As [`dots`](super::dot::dots), for exactly `ROWS` rows.
#[inline(always)]
pub unsafe fn few_rows<V: Vector, const ROWS: usize>(d: &Dots) {
    // A copy stays in registers, whatever is stored.
    let (d, a, mut column) = (&Dots { ..*d }, lines(d.a, d.a_row, ROWS), 0);
    while column + 4 <= d.columns && !d.accumulate {
        // SAFETY: the rows and columns are among those that `d` describes.
        unsafe {
            let b = lines(d.b.offset(column as isize * d.b_line), d.b_line, 4);
            // A short column takes only masked loads, which come from memory three times as slowly
            // without this.
            if ROWS == 1 && d.in_dram {
                b.iter().for_each(|it| prefetch(it.wrapping_offset(d.b_line.wrapping_mul(64))));
            }
            let acc = block::<V, ROWS, 4>(a, b, d.depth);
            for r in 0..ROWS {
                let to = d.acc.add(r * d.acc_row).cast::<V::Lane>().add(column);
                to.cast::<[V::Lane; 4]>().write(V::sum_each(acc[r]));
            }
        }
        column += 4;
    }
    while column < d.columns {
        let count = (d.columns - column).min(4);
        // SAFETY: as above.
        unsafe {
            let b = lines(d.b.offset(column as isize * d.b_line), d.b_line, count);
            let acc = block::<V, ROWS, 4>(a, b, d.depth);
            for r in 0..ROWS {
                let totals = V::sum_each(acc[r]);
                for c in 0..4 {
                    if c < count {
                        store_sum::<Plain<V>>(d, r, column + c, totals[c]);
                    }
                }
            }
        }
        column += 4;
    }
}

/// As [`dots`](super::dot::dots), for exactly `COLUMNS` columns, `ROWS` rows at a time.
#[inline(always)]
pub unsafe fn few_columns<V: Vector, const ROWS: usize, const COLUMNS: usize>(d: &Dots) {
    const { assert!((ROWS * COLUMNS).is_multiple_of(4)) };
    // A copy stays in registers, whatever is stored.
    let (d, mut row) = (&Dots { ..*d }, 0);
    while row < d.rows {
        let count = (d.rows - row).min(ROWS);
        // SAFETY: the rows and columns are among those that `d` describes.
        unsafe {
            let a = lines(d.a.offset(row as isize * d.a_row), d.a_row, count);
            let acc = block::<V, ROWS, COLUMNS>(a, lines(d.b, d.b_line, COLUMNS), d.depth);
            let mut totals = [[V::Lane::default(); COLUMNS]; ROWS];
            let (fours, _) = acc.as_flattened().as_chunks::<4>();
            for i in 0..ROWS * COLUMNS / 4 {
                totals.as_flattened_mut()[4 * i..][..4].copy_from_slice(&V::sum_each(fours[i]));
            }
            for r in 0..ROWS {
                if r < count {
                    for c in 0..COLUMNS {
                        store_sum::<Plain<V>>(d, row + r, c, totals[r][c]);
                    }
                }
            }
        }
        row += ROWS;
    }
}
