//! Products with so few terms that writing C sets the pace. They write it along its rows, and add in
//! the order of the tiles.

use crate::simd::{MAX_LANES, Vector};
use crate::strided::Strided;

/// The most terms.
pub const MAX_DEPTH: usize = 4;

/// `C = alpha * A * B + beta * C`, where C has consecutive columns.
pub struct Shallow {
    pub a: Strided,
    pub b: Strided,
    pub c: Strided,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    pub alpha: f64,
    /// At zero, C is not read.
    pub beta: f64,
}

impl Shallow {
    /// Whether C, with elements of `size` bytes, is more than a core's share of the caches.
    #[inline(always)]
    pub fn is_in_dram(&self, size: usize) -> bool {
        self.rows * self.columns * size > 8 << 20
    }
}

/// Scales `sum`, unless the product is `PLAIN`, and writes its first `bytes` to C.
#[inline(always)]
unsafe fn write<V: Vector, const PLAIN: bool>(s: &Shallow, mut sum: V, to: *mut u8, bytes: usize) {
    let is_whole = bytes == size_of::<V>();
    // SAFETY: the caller's bytes are part of C.
    unsafe {
        if !PLAIN {
            sum = sum.mul(V::constant(s.alpha));
            if s.beta != 0.0 {
                let old = if is_whole { V::load(to) } else { V::load_bytes(to, bytes) };
                sum = old.mul_add(V::constant(s.beta), sum);
            }
        }
        if is_whole { sum.store(to) } else { sum.store_bytes(to, bytes) }
    }
}

/// For one term, and a B with consecutive columns of which at least a vector can be read. The stores
/// are aligned.
#[inline(always)]
pub unsafe fn outer<V: Vector>(s: &Shallow) {
    // SAFETY: the caller's promise.
    unsafe {
        if s.alpha == 1.0 && s.beta == 0.0 {
            outer_of::<V, true>(s)
        } else {
            outer_of::<V, false>(s)
        }
    }
}

#[inline(always)]
unsafe fn outer_of<V: Vector, const PLAIN: bool>(s: &Shallow) {
    // A copy stays in registers, whatever is stored.
    let s = &Shallow { ..*s };
    // Memory takes two distant streams faster than one. Their rows start equally far into a vector.
    let pairs = if s.is_in_dram(size_of::<V::Lane>()) { s.rows / 2 } else { 0 };
    let apart = pairs / V::LANES * V::LANES;
    // SAFETY: the rows are among those that `s` describes.
    unsafe {
        for row in 0..apart {
            outer_rows::<V, PLAIN, 2>(s, [row, row + apart]);
        }
        for row in 2 * apart..s.rows {
            outer_rows::<V, PLAIN, 1>(s, [row]);
        }
    }
}

#[inline(always)]
unsafe fn outer_rows<V: Vector, const PLAIN: bool, const ROWS: usize>(
    s: &Shallow,
    rows: [usize; ROWS],
) {
    let (width, end, b) = (size_of::<V>(), s.columns * size_of::<V::Lane>(), s.b.origin);
    // SAFETY: the rows are the caller's, and no store passes their end.
    unsafe {
        let (c, mut factors) = (rows.map(|row| s.c.at(row, 0)), [V::zero(); ROWS]);
        for r in 0..ROWS {
            factors[r] = V::splat(s.a.at(rows[r], 0).cast::<V::Lane>().read_unaligned());
        }
        macro_rules! step {
            ($terms:expr, $offset:expr, $bytes:expr) => {{
                let terms = $terms;
                for r in 0..ROWS {
                    let product = factors[r].mul_add(terms, V::zero());
                    write::<V, PLAIN>(s, product, c[r].add($offset), $bytes);
                }
            }};
        }
        let mut offset = (c[0].addr().wrapping_neg() % width).min(end);
        if offset > 0 {
            step!(V::load(b), 0, offset);
        }
        // One vector in each turn would leave the loop's own instructions to set the pace.
        for count in [4 / ROWS, 1] {
            while offset + count * width <= end {
                for _ in 0..count {
                    step!(V::load(b.add(offset)), offset, width);
                    offset += width;
                }
            }
        }
        if offset < end {
            step!(V::load_bytes(b.add(offset), end - offset), offset, end - offset);
        }
    }
}

/// For an A and a C without gaps, whose rows are so short that a vector takes several. It needs
/// [`Vector::SHUFFLES`].
#[inline(always)]
pub unsafe fn short_rows<V: Vector>(s: &Shallow) {
    // SAFETY: the caller's promise.
    unsafe {
        match s.depth {
            1 => short_rows_of::<V, 1>(s),
            2 => short_rows_of::<V, 2>(s),
            3 => short_rows_of::<V, 3>(s),
            _ => short_rows_of::<V, MAX_DEPTH>(s),
        }
    }
}

#[inline(always)]
unsafe fn short_rows_of<V: Vector, const DEPTH: usize>(s: &Shallow) {
    let s = &Shallow { ..*s };
    let (width, lane) = (size_of::<V>(), size_of::<V::Lane>());
    let (each, parts) = (V::LANES / s.columns.max(DEPTH), lane / 4);
    // SAFETY: the arrays hold a vector. Whole vectors move only where A and C have them.
    unsafe {
        // For each term, the lane of A and the element of B that each lane of C takes.
        let (mut places, mut terms) = ([V::zero(); DEPTH], [V::zero(); DEPTH]);
        for k in 0..DEPTH {
            let (mut of_a, mut of_b) = ([0u32; MAX_LANES], [V::Lane::default(); MAX_LANES]);
            for (row, column) in (0..each).flat_map(|row| (0..s.columns).map(move |it| (row, it))) {
                let own = row * s.columns + column;
                of_b[own] = s.b.at(k, column).cast::<V::Lane>().read_unaligned();
                for part in 0..parts {
                    of_a[own * parts + part] = ((row * DEPTH + k) * parts + part) as u32;
                }
            }
            (places[k], terms[k]) = (V::load(of_a.as_ptr().cast()), V::load(of_b.as_ptr().cast()));
        }
        let (a_row, c_row, mut row) = (DEPTH * lane, s.columns * lane, 0);
        macro_rules! step {
            ($bytes:expr, $load:path $(, $count:expr)?) => {{
                let (words, mut sum) = ($load(s.a.origin.add(row * a_row) $(, $count)?), V::zero());
                for k in 0..DEPTH {
                    sum = words.permute(places[k]).mul_add(terms[k], sum);
                }
                write::<V, false>(s, sum, s.c.origin.add(row * c_row), $bytes);
                row += each;
            }};
        }
        // The lanes beyond a step's rows are stored too, and the next step writes over them.
        let spanned = width.div_ceil(a_row.min(c_row));
        while s.beta == 0.0 && row + spanned <= s.rows {
            step!(width, V::load);
        }
        while row < s.rows {
            let rows = each.min(s.rows - row);
            step!(rows * c_row, V::load_bytes, rows * a_row);
        }
    }
}
