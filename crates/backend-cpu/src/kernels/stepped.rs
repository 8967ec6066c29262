//! A few rows of A against a B that has no consecutive elements, such as every second column of a
//! matrix. B is gathered straight into registers, along its denser axis.

use super::dot::{Dots, store_sum};
use super::pack::gather;
use crate::simd::{Plain, Source, Vector, prefetch};

/// Lines of B that are read side by side.
const WAYS: usize = 4;
/// Stands for a step that is known only at run time.
const ANY: isize = 0;

/// As [`dots`](super::dot::dots) if `ALONG_K`, else as [`axpys`](super::axpy::axpys), for any rows
/// and any `b_step`.
#[inline(always)]
pub unsafe fn stepped<S: Source, const ALONG_K: bool>(d: &Dots) {
    // A copy stays in registers, whatever is stored.
    let d = &Dots { ..*d };
    // SAFETY: the caller's promise.
    unsafe {
        match (ALONG_K, d.b_step / S::SIZE as isize) {
            (true, 2) => dots::<S, 2>(d),
            (true, -1) => dots::<S, -1>(d),
            (true, _) => dots::<S, ANY>(d),
            (false, 2) => axpys::<S, 2>(d),
            (false, -1) => axpys::<S, -1>(d),
            (false, _) => axpys::<S, ANY>(d),
        }
    }
}

/// Vector `index` of a line whose elements lie `STEP` elements apart, or else `bytes` bytes.
#[inline(always)]
unsafe fn load<S: Source, const STEP: isize>(
    line: *const u8,
    bytes: isize,
    index: usize,
) -> S::Vector {
    let bytes = if STEP == ANY { bytes } else { STEP * S::SIZE as isize };
    // SAFETY: the caller's line has the whole vector.
    unsafe {
        let from = line.offset((index * S::Vector::LANES) as isize * bytes);
        match STEP {
            2 => S::every_second(from),
            _ => S::gather(from, bytes),
        }
    }
}

/// The last `count` elements of a line, which follow `whole` vectors.
#[inline(always)]
unsafe fn load_last<S: Source>(d: &Dots, line: *const u8, whole: usize, count: usize) -> S::Vector {
    let from = line.wrapping_offset((whole * S::Vector::LANES) as isize * d.b_step);
    // SAFETY: the caller's line has these elements.
    unsafe { gather::<S>(from, d.b_step, 0, count, 1, true) }
}

/// If B comes from memory, asks for what lies well beyond vector `index` of a line.
#[inline(always)]
fn fetch<S: Source, const STEP: isize>(d: &Dots, line: *const u8, index: usize) {
    let ahead = (S::Vector::IN_FLIGHT / WAYS) as isize;
    let bytes = STEP * (S::Vector::LANES * S::SIZE) as isize;
    for part in 0..if d.in_dram { bytes.unsigned_abs().div_ceil(64) } else { 0 } {
        prefetch(
            line.wrapping_offset(
                index as isize * bytes + STEP.signum() * ahead + 64 * part as isize,
            ),
        );
    }
}

/// The columns of a block are far apart, so that each stream goes on into the next block. Over the edge,
/// the last is repeated.
#[inline(always)]
unsafe fn dots<S: Source, const STEP: isize>(d: &Dots) {
    let (width, step, blocks) = (size_of::<S::Vector>(), d.b_step, d.columns.div_ceil(WAYS));
    let (whole, tail) = (d.depth / S::Vector::LANES, d.depth % S::Vector::LANES);
    for first in 0..blocks {
        for row in 0..d.rows {
            // SAFETY: the row and columns are among those that `d` describes, and no load passes
            // `depth`.
            unsafe {
                let a = d.a.offset(row as isize * d.a_row);
                let (mut b, mut acc) = ([d.b; WAYS], [S::Vector::zero(); WAYS]);
                for c in 0..WAYS {
                    b[c] = d.b.offset((first + c * blocks).min(d.columns - 1) as isize * d.b_line);
                }
                for v in 0..whole {
                    let words = S::Vector::load(a.add(v * width));
                    for c in 0..WAYS {
                        fetch::<S, STEP>(d, b[c], v);
                        acc[c] = words.mul_add(load::<S, STEP>(b[c], step, v), acc[c]);
                    }
                }
                if tail > 0 {
                    let words = S::Vector::load_bytes(
                        a.add(whole * width),
                        tail * width / S::Vector::LANES,
                    );
                    let mut last = [S::Vector::zero(); WAYS];
                    for c in 0..WAYS {
                        last[c] = load_last::<S>(d, b[c], whole, tail);
                    }
                    for c in 0..WAYS {
                        acc[c] = words.mul_add(last[c], acc[c]);
                    }
                }
                let totals = S::Vector::sum_each(acc);
                for c in (0..WAYS).take_while(|c| first + c * blocks < d.columns) {
                    store_sum::<Plain<S::Vector>>(d, row, first + c * blocks, totals[c]);
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn axpys<S: Source, const STEP: isize>(d: &Dots) {
    let (vectors, each) = (d.columns.div_ceil(S::Vector::LANES), d.depth / WAYS);
    // SAFETY: the accumulators have whole vectors, and every row of B is below `depth`.
    unsafe {
        for row in (0..d.rows).filter(|_| !d.accumulate) {
            d.acc.add(row * d.acc_row).cast::<S::Vector>().write_bytes(0, vectors);
        }
        for k in 0..each {
            for row in 0..d.rows {
                add_rows::<S, STEP, WAYS>(d, row, k, each);
            }
        }
        for k in each * WAYS..d.depth {
            for row in 0..d.rows {
                add_rows::<S, ANY, 1>(d, row, k, 0);
            }
        }
    }
}

/// Adds to one row the terms of `STREAMS` rows of B, `apart` rows apart from row `first` on.
#[inline(always)]
unsafe fn add_rows<S: Source, const STEP: isize, const STREAMS: usize>(
    d: &Dots,
    row: usize,
    first: usize,
    apart: usize,
) {
    let (width, step) = (size_of::<S::Vector>(), d.b_step);
    let (whole, tail) = (d.columns / S::Vector::LANES, d.columns % S::Vector::LANES);
    // SAFETY: the rows are the caller's, and no load of B passes `columns`.
    unsafe {
        let a = d.a.offset(row as isize * d.a_row).cast::<<S::Vector as Vector>::Lane>();
        let acc = d.acc.add(row * d.acc_row);
        let (mut factors, mut b) = ([S::Vector::zero(); STREAMS], [d.b; STREAMS]);
        for s in 0..STREAMS {
            factors[s] = S::Vector::splat(a.add(first + s * apart).read_unaligned());
            b[s] = d.b.offset((first + s * apart) as isize * d.b_line);
        }
        for v in 0..whole {
            let mut total = S::Vector::load(acc.add(v * width));
            for s in 0..STREAMS {
                fetch::<S, STEP>(d, b[s], v);
                total = factors[s].mul_add(load::<S, STEP>(b[s], step, v), total);
            }
            total.store(acc.add(v * width));
        }
        for s in (0..STREAMS).filter(|_| tail > 0) {
            let (terms, place) = (load_last::<S>(d, b[s], whole, tail), acc.add(whole * width));
            factors[s].mul_add(terms, S::Vector::load(place)).store(place);
        }
    }
}
