//! One row of f32 or f64 against a B whose lines, be they columns or rows, are only a few vectors long
//! or less. Lines that follow each other without a gap share a vector. These kernels need
//! [`Vector::SHUFFLES`].

use super::cached::few_rows;
use super::dot::{Dots, store_sum};
use crate::simd::{Lane, MAX_LANES, Plain, Vector, prefetch};

/// The most vectors in a column of [`short_dots`], and in a row of [`short_axpys`].
pub const DOT_VECTORS: usize = 4;
pub const AXPY_VECTORS: usize = 2;

/// An argument of [`Vector::permute`] for each length of line up to half a vector.
type Places = [[u32; MAX_LANES]; MAX_LANES / 2 + 1];

/// What a permutation does, for lines of some length.
#[derive(Clone, Copy)]
enum Shuffle {
    /// Pads each line to a power of two, with the last lane.
    PadLines,
    /// Repeats the first line, padded likewise.
    RepeatLine,
    /// Repeats each element as often as a line is long.
    RepeatElements,
}

const fn places<V: Vector>(kind: Shuffle) -> Places {
    let (mut all, parts) = ([[0; MAX_LANES]; MAX_LANES / 2 + 1], size_of::<V::Lane>() / 4);
    let mut length = 1;
    while length <= V::LANES / 2 {
        let (padded, mut part) = (length.next_power_of_two(), 0);
        while part < V::LANES * parts {
            let lane = part / parts;
            let from = match kind {
                Shuffle::RepeatElements => lane / length,
                _ if lane % padded >= length => V::LANES - 1,
                Shuffle::PadLines => lane / padded * length + lane % padded,
                Shuffle::RepeatLine => lane % padded,
            };
            all[length][part] = (from * parts + part % parts) as u32;
            part += 1;
        }
        length += 1;
    }
    all
}

/// As [`dots`](super::dot::dots), for one row and a depth of at most [`DOT_VECTORS`] vectors. It takes as
/// many columns at a time as a vector has lanes, and one tree of pairwise additions reduces them all.
#[inline(always)]
pub unsafe fn short_dots<V: Vector>(d: &Dots) {
    // A copy stays in registers, whatever is stored.
    let (d, lane) = (&Dots { ..*d }, size_of::<V::Lane>());
    let whole = d.columns / V::LANES * V::LANES;
    let shares = d.b_line == (d.depth * lane) as isize && d.depth <= V::LANES / 2;
    // SAFETY: the columns are among those that `d` describes.
    unsafe {
        match (d.depth, d.depth.div_ceil(V::LANES)) {
            (2, _) if shares => shared_columns::<V, 2>(d, whole),
            (3..=4, _) if shares => shared_columns::<V, 4>(d, whole),
            (5.., _) if shares => shared_columns::<V, 8>(d, whole),
            (_, 1) => separate_columns::<V, 1>(d, whole),
            (_, 2) => separate_columns::<V, 2>(d, whole),
            (_, 3) => separate_columns::<V, 3>(d, whole),
            _ => separate_columns::<V, DOT_VECTORS>(d, whole),
        }
        if whole < d.columns {
            let (b, acc) = (d.b.offset(whole as isize * d.b_line), d.acc.add(whole * lane));
            few_rows::<V, 1>(&Dots { b, acc, columns: d.columns - whole, ..*d });
        }
    }
}

/// The first `columns` columns, each in `PADDED` lanes of a vector.
#[inline(always)]
unsafe fn shared_columns<V: Vector, const PADDED: usize>(d: &Dots, columns: usize) {
    let line = d.depth * size_of::<V::Lane>();
    let bytes = V::LANES / PADDED * line;
    // SAFETY: the columns are the caller's, and no load passes them. Where there is padding, those
    // loads leave the last lane zero.
    unsafe {
        let padding = V::load(const { &places::<V>(Shuffle::PadLines) }[d.depth].as_ptr().cast());
        let repeating =
            V::load(const { &places::<V>(Shuffle::RepeatLine) }[d.depth].as_ptr().cast());
        let words = V::load_bytes(d.a, line).permute(repeating);
        for column in (0..columns).step_by(V::LANES) {
            let mut products = [V::zero(); MAX_LANES];
            for i in 0..PADDED {
                let from = d.b.add(column * line + i * bytes);
                // Masked loads come slowly even from L2 without this.
                prefetch(from.wrapping_add(V::IN_FLIGHT / 2));
                products[i] = V::load_bytes(from, bytes).permute(padding).mul_add(words, V::zero());
            }
            store_sums(d, column, products, PADDED);
        }
    }
}

/// The first `columns` columns, each in `VECTORS` vectors of its own.
#[inline(always)]
unsafe fn separate_columns<V: Vector, const VECTORS: usize>(d: &Dots, columns: usize) {
    let (width, line) = (size_of::<V>(), d.depth * size_of::<V::Lane>());
    let last = line - (VECTORS - 1) * width;
    let ahead = d.b_line.wrapping_mul((V::IN_FLIGHT / (VECTORS * width)) as isize);
    // SAFETY: the columns are the caller's, and no load passes `depth`.
    unsafe {
        macro_rules! load {
            ($line:expr, $v:expr) => {{
                let from = $line.add($v * width);
                if $v + 1 < VECTORS { V::load(from) } else { V::load_bytes(from, last) }
            }};
        }
        let (mut words, mut b) = ([V::zero(); VECTORS], d.b);
        for v in 0..VECTORS {
            words[v] = load!(d.a, v);
        }
        for column in (0..columns).step_by(V::LANES) {
            let mut acc = [V::zero(); MAX_LANES];
            for c in 0..V::LANES {
                for v in 0..VECTORS {
                    if d.in_dram {
                        prefetch(b.wrapping_add(v * width).wrapping_offset(ahead));
                    }
                    acc[c] = load!(b, v).mul_add(words[v], acc[c]);
                }
                b = b.wrapping_offset(d.b_line);
            }
            store_sums(d, column, acc, V::LANES);
        }
    }
}

/// Writes a vector of dot products from `column` on. Each is the sum of `count` consecutive lanes of
/// the first `count` vectors.
#[inline(always)]
unsafe fn store_sums<V: Vector>(d: &Dots, column: usize, mut terms: [V; MAX_LANES], count: usize) {
    // SAFETY: the columns are the caller's.
    unsafe {
        for half in [8, 4, 2, 1] {
            for i in 0..if half < count { half } else { 0 } {
                terms[i] = terms[2 * i].add_pairs(terms[2 * i + 1]);
            }
        }
        let to = d.acc.add(column * size_of::<V::Lane>());
        if d.accumulate { terms[0].add(V::load(to)) } else { terms[0] }.store(to);
    }
}

/// As [`axpys`](super::axpy::axpys), for one row of at most [`AXPY_VECTORS`] vectors. It keeps several
/// accumulators for each column, where a tile would wait for each multiply-add before the next.
#[inline(always)]
pub unsafe fn short_axpys<V: Vector>(d: &Dots) {
    let has_no_gaps = d.b_line == (d.columns * size_of::<V::Lane>()) as isize;
    // SAFETY: the caller's promise.
    unsafe {
        if has_no_gaps && d.columns <= V::LANES / 2 {
            add_rows::<V, true, 1, 8>(d)
        } else if d.columns <= V::LANES {
            add_rows::<V, false, 1, 8>(d)
        } else {
            add_rows::<V, false, AXPY_VECTORS, 4>(d)
        }
    }
}

/// Each step takes `VECTORS` vectors of B: one row, or if they are `SHARED`, as many as fit. Steps go
/// round `WAYS` independent accumulators.
#[inline(always)]
unsafe fn add_rows<V: Vector, const SHARED: bool, const VECTORS: usize, const WAYS: usize>(
    d: &Dots,
) {
    let (width, lane) = (size_of::<V>(), size_of::<V::Lane>());
    let each = if SHARED { V::LANES / d.columns } else { 1 };
    let ahead = d.b_line.wrapping_mul((V::IN_FLIGHT / 2 / VECTORS / width * each) as isize);
    // SAFETY: no load passes `depth` or `columns`, and the vectors hold `each` rows of sums.
    unsafe {
        let repeating =
            const { &places::<V>(Shuffle::RepeatElements) }[if SHARED { d.columns } else { 0 }];
        let repeating = V::load(repeating.as_ptr().cast());
        let mut acc = [[V::zero(); VECTORS]; WAYS];
        macro_rules! step {
            ($way:expr, $row:expr, $rows:expr) => {{
                let (a, b) = (d.a.add($row * lane), d.b.offset($row as isize * d.b_line));
                let factors = match SHARED {
                    true => V::load_bytes(a, $rows * lane).permute(repeating),
                    false => V::splat(a.cast::<V::Lane>().read_unaligned()),
                };
                for v in 0..VECTORS {
                    let (from, left) = (b.add(v * width), $rows * d.columns * lane - v * width);
                    prefetch(from.wrapping_offset(ahead));
                    let terms =
                        if v + 1 < VECTORS { V::load(from) } else { V::load_bytes(from, left) };
                    acc[$way][v] = terms.mul_add(factors, acc[$way][v]);
                }
            }};
        }
        // Memory serves two distant streams faster than one.
        let turn = WAYS / 2 * each;
        let apart = d.depth / 2 / turn * turn;
        for first in (0..apart).step_by(turn) {
            for way in 0..WAYS {
                let row = first + way % 2 * apart + way / 2 * each;
                step!(way, row, each);
            }
        }
        for row in (2 * apart..d.depth).step_by(each) {
            step!(0, row, each.min(d.depth - row));
        }
        for half in [4, 2, 1] {
            for way in 0..if half < WAYS { half } else { 0 } {
                for v in 0..VECTORS {
                    acc[way][v] = acc[way][v].add(acc[way + half][v]);
                }
            }
        }
        let totals = acc[0];
        let sums = (&raw const totals).cast::<V::Lane>();
        for column in 0..d.columns {
            let rows = (0..each).map(|row| sums.add(row * d.columns + column).read());
            store_sum::<Plain<V>>(d, 0, column, rows.fold(V::Lane::default(), Lane::plus));
        }
    }
}
