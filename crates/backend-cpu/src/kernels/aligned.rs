//! One row of f32 or f64 against a B in a cache, which is read in aligned vectors: a load across two
//! cache lines counts twice. Where B lies changes no bit of the result.

use super::cached::{few_rows, lines};
use super::dot::{Dots, store_sum};
use crate::simd::{Plain, Vector};

/// The places of the 32-bit parts of two vectors.
static COUNTING: [u32; 32] = [
    0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25,
    26, 27, 28, 29, 30, 31,
];

/// The greatest distance, of at most `most` lines of B, at which lines start equally far into a vector.
#[inline(always)]
fn in_step<V>(d: &Dots, most: usize) -> usize {
    let period = size_of::<V>() >> (d.b_line as usize | size_of::<V>()).trailing_zeros();
    most & !(period - 1)
}

/// The bytes, in whole lanes, by which `address` lies into a vector. Without masks it is left there.
#[inline(always)]
fn skew<V: Vector>(address: *const u8) -> usize {
    if V::SHUFFLES { address.addr() & (size_of::<V>() - size_of::<V::Lane>()) } else { 0 }
}

/// As [`axpys`](super::axpy::axpys).
#[inline(always)]
pub unsafe fn aligned_axpys<V: Vector>(d: &Dots) {
    // SAFETY: every row of B is below `depth`. The first call of `add_rows` starts at row 0.
    unsafe {
        let mut done = 0;
        macro_rules! add_groups {
            ($($streams:literal)+) => {$(
                let apart = in_step::<V>(d, (d.depth - done) / $streams);
                for first in done..done + apart {
                    add_rows::<V, $streams>(d, first, apart);
                }
                done += apart * $streams;
            )+};
        }
        add_groups!(8 4);
        // The rest are out of step, so only the first of each four is aligned.
        while done + 4 <= d.depth {
            add_rows::<V, 4>(d, done, 1);
            done += 4;
        }
        match d.depth - done {
            3 => add_rows::<V, 3>(d, done, 1),
            2 => add_rows::<V, 2>(d, done, 1),
            1 => add_rows::<V, 1>(d, done, 1),
            _ => {}
        }
    }
}

/// Adds the terms of `STREAMS` rows of B, `apart` rows apart from row `first` on.
#[inline(always)]
unsafe fn add_rows<V: Vector, const STREAMS: usize>(d: &Dots, first: usize, apart: usize) {
    let (width, end, acc) = (size_of::<V>(), d.columns * size_of::<V::Lane>(), d.acc);
    let adds = d.accumulate || first > 0;
    // SAFETY: the rows are the caller's, and no load or store passes `columns`.
    unsafe {
        let b = lines::<STREAMS>(
            d.b.offset(first as isize * d.b_line),
            d.b_line.wrapping_mul(apart as isize),
            STREAMS,
        );
        let mut factors = [V::zero(); STREAMS];
        for s in 0..STREAMS {
            factors[s] = V::splat(d.a.cast::<V::Lane>().add(first + s * apart).read_unaligned());
        }
        macro_rules! step {
            ($offset:expr, $load:path, $store:path $(, $bytes:expr)?) => {{
                let mut total = if adds { $load(acc.add($offset) $(, $bytes)?) } else { V::zero() };
                for s in 0..STREAMS {
                    total = factors[s].mul_add($load(b[s].add($offset) $(, $bytes)?), total);
                }
                $store(total, acc.add($offset) $(, $bytes)?);
            }};
        }
        let mut offset = ((width - skew::<V>(b[0])) % width).min(end);
        if offset > 0 {
            step!(0, V::load_bytes, V::store_bytes, offset);
        }
        while offset + width <= end {
            step!(offset, V::load, V::store);
            offset += width;
        }
        if offset < end {
            step!(offset, V::load_bytes, V::store_bytes, end - offset);
        }
    }
}

/// As [`dots`](super::dot::dots).
#[inline(always)]
pub unsafe fn aligned_dots<V: Vector>(d: &Dots) {
    let apart = in_step::<V>(d, d.columns / 4);
    // SAFETY: the columns are among those that `d` describes.
    unsafe {
        // The last block along k may be shorter than the first vector.
        if d.depth < V::LANES {
            return few_rows::<V, 1>(d);
        }
        for column in 0..apart {
            aligned_block::<V, 4, 2>(d, column, apart);
        }
        for column in 4 * apart..d.columns {
            aligned_block::<V, 1, 8>(d, column, 0);
        }
    }
}

/// `COLUMNS` columns that lie `apart` from column `first` on, each in `WAYS` accumulators.
///
/// Their lanes form a ring, and the terms go round it in order. The address decides only where they
/// start, and the ring is summed half onto half, so the address changes no bit.
#[inline(always)]
unsafe fn aligned_block<V: Vector, const COLUMNS: usize, const WAYS: usize>(
    d: &Dots,
    first: usize,
    apart: usize,
) {
    let (width, lane) = (size_of::<V>(), size_of::<V::Lane>());
    // SAFETY: the columns are the caller's. No load reads the bytes before them, or passes `depth`.
    unsafe {
        let start = d.b.offset(first as isize * d.b_line);
        let skew = skew::<V>(start);
        let b = lines::<COLUMNS>(
            start.wrapping_sub(skew),
            d.b_line.wrapping_mul(apart as isize),
            COLUMNS,
        );
        let (a, end) = (d.a.wrapping_sub(skew), skew + d.depth * lane);
        let mut acc = [[V::zero(); WAYS]; COLUMNS];
        macro_rules! step {
            ($way:expr, $offset:expr, $load:path $(, $bytes:expr)?) => {{
                let words = $load(a.wrapping_add($offset) $(, $bytes)?);
                for c in 0..COLUMNS {
                    let terms = $load(b[c].wrapping_add($offset) $(, $bytes)?);
                    acc[c][$way] = words.mul_add(terms, acc[c][$way]);
                }
            }};
        }
        step!(WAYS - 1, 0, V::load_after, skew);
        let mut offset = width;
        // Against a single column, the loads of A count as much. So it is put together from aligned
        // vectors too, the first of which is cut off where this loop's part of A starts.
        let lag = a.addr() % width;
        if COLUMNS == 1
            && V::JOINS
            && lag != 0
            && lag.is_multiple_of(4)
            && offset + (WAYS + 1) * width <= end
        {
            let (from, places) =
                (a.wrapping_sub(lag), V::load(COUNTING.as_ptr().add(lag / 4).cast()));
            let mut low = V::load_after(from.wrapping_add(offset), lag);
            while offset + (WAYS + 1) * width <= end {
                for way in 0..WAYS {
                    let high = V::load(from.wrapping_add(offset + width));
                    let terms = V::load(b[0].wrapping_add(offset));
                    acc[0][way] = low.join(high, places).mul_add(terms, acc[0][way]);
                    (low, offset) = (high, offset + width);
                }
            }
        }
        while offset + WAYS * width <= end {
            for way in 0..WAYS {
                step!(way, offset + way * width, V::load);
            }
            offset += WAYS * width;
        }
        // The whole ring turns after each of the last vectors, so that they all meet its first way.
        while offset < end {
            step!(0, offset, V::load_bytes, (end - offset).min(width));
            for c in 0..COLUMNS {
                acc[c] = std::array::from_fn(|way| acc[c][(way + 1) % WAYS]);
            }
            offset += width;
        }
        for c in 0..COLUMNS {
            for half in [4, 2, 1] {
                for way in 0..if half < WAYS { half } else { 0 } {
                    acc[c][way] = acc[c][way].add(acc[c][way + half]);
                }
            }
            store_sum::<Plain<V>>(d, 0, first + c * apart, acc[c][0].sum());
        }
    }
}
