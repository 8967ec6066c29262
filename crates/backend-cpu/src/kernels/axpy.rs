//! Multiples of the rows of B added to a few rows of accumulators, for weights stored k × n, read
//! in place.

use super::dot::Dots;
use crate::simd::{Source, Vector, prefetch};

/// As [`dots`](super::dot::dots), for exactly `ROWS` rows and a B whose rows are consecutive. The
/// rows of `acc` are padded to whole vectors.
///
/// It reads `STREAMS` rows of B at a time. They lie far apart, so that each stream goes on into the
/// next row.
#[inline(always)]
pub unsafe fn axpys<S: Source, const ROWS: usize, const STREAMS: usize>(d: &Dots) {
    let each = d.depth / STREAMS;
    // SAFETY: the accumulators have whole vectors, and every row of B is below `depth`.
    unsafe {
        for row in (0..ROWS).filter(|_| !d.accumulate) {
            for v in 0..d.columns.div_ceil(S::Vector::LANES) {
                S::Vector::zero().store(d.acc.add(row * d.acc_row + v * size_of::<S::Vector>()));
            }
        }
        for k in 0..each {
            add_rows::<S, ROWS, STREAMS>(d, k, each);
        }
        for k in each * STREAMS..d.depth {
            add_rows::<S, ROWS, 1>(d, k, 0);
        }
    }
}

/// Adds the terms of `STREAMS` rows of B, `apart` rows apart from row `first` on.
#[inline(always)]
unsafe fn add_rows<S: Source, const ROWS: usize, const STREAMS: usize>(
    d: &Dots,
    first: usize,
    apart: usize,
) {
    let Dots { a, a_row, b_line, acc, acc_row, columns, .. } = *d;
    let (lanes, width) = (S::Vector::LANES, size_of::<S::Vector>());
    let (bytes, run) = (lanes * S::SIZE, columns * S::SIZE);
    // SAFETY: the rows are the caller's, and no load of B passes `columns`.
    unsafe {
        let mut factors = [[S::Vector::zero(); STREAMS]; ROWS];
        let mut b = [d.b; STREAMS];
        for s in 0..STREAMS {
            let k = first + s * apart;
            b[s] = d.b.offset(k as isize * b_line);
            for r in 0..ROWS {
                let words = a.offset(r as isize * a_row).cast::<<S::Vector as Vector>::Lane>();
                factors[r][s] = S::Vector::splat(words.add(k).read_unaligned());
            }
        }
        macro_rules! step {
            ($v:expr, $load:path $(, $count:expr)?) => {{
                let place = |r: usize| acc.add(r * acc_row + $v * width);
                let mut totals = [S::Vector::zero(); ROWS];
                for r in 0..ROWS {
                    totals[r] = S::Vector::load(place(r));
                }
                for s in 0..STREAMS {
                    let terms = $load(b[s].add($v * bytes) $(, $count)?);
                    for r in 0..ROWS {
                        totals[r] = factors[r][s].mul_add(terms, totals[r]);
                    }
                }
                for r in 0..ROWS {
                    totals[r].store(place(r));
                }
            }};
        }

        // Near the end of a row, the prefetches go on to the next.
        let (per_line, lines) = (64 / bytes, run / 64);
        let lead = (S::Vector::IN_FLIGHT / STREAMS / 64).min(lines);
        let near = 64 * lead as isize;
        let phases = [(lines - lead, near), (lines, b_line.wrapping_add(near - run as isize))];
        let mut line = 0;
        for (end, ahead) in phases {
            while d.in_dram && line < end {
                for s in 0..STREAMS {
                    prefetch(b[s].wrapping_add(64 * line).wrapping_offset(ahead));
                }
                for v in 0..per_line {
                    step!(line * per_line + v, S::load);
                }
                line += 1;
            }
        }
        for v in line * per_line..columns / lanes {
            step!(v, S::load);
        }
        if columns % lanes > 0 {
            step!(columns / lanes, S::load_part, columns % lanes);
        }
    }
}
