//! The main micro-kernel: a tile of C from broadcast words of A and vectors of B.

use crate::simd::{Multiply, Source, Vector, prefetch, prefetch_l2};
use crate::strided::Strided;

/// `C = alpha * A * B + beta * C` on one tile. All three have consecutive columns; the strides
/// between rows are in bytes.
// Alpha and beta lie apart. Side by side they are copied as one vector, whose load cannot be
// forwarded from the caller's two stores and stalls a tiny product.
#[repr(C)]
pub struct Tile {
    pub alpha: f64,
    pub a: *const u8,
    pub a_row: isize,
    pub b: *const u8,
    pub b_row: isize,
    pub c: *mut u8,
    pub c_row: isize,
    /// Words along k, at least one.
    pub depth: usize,
    /// Lanes of the last vector that belong to C.
    pub last_lanes: usize,
    /// At zero, C is not read.
    pub beta: f64,
    /// A word per row to start its accumulators from, if [`Multiply::OFFSET_B`].
    pub compensation: *const u8,
    /// If B streams from memory, how many bytes ahead of each read to prefetch it; else zero.
    pub stream: isize,
    /// What to prefetch for later tiles. If it is null, not even this tile's C is prefetched.
    pub ahead: *mut Prefetch,
    /// Where a [`PACKING`] kernel leaves its panel of B, and an [`INTERLEAVING`] one its strip of A.
    pub copy: *mut u8,
    /// The tiles side by side that a [`REPEATED`] kernel computes, and the bytes between their B.
    pub repeat: (usize, usize),
}

impl Tile {
    /// Moves down by `rows` rows.
    #[inline(always)]
    pub fn descend(&mut self, rows: usize) {
        self.a = self.a.wrapping_offset(self.a_row.wrapping_mul(rows as isize));
        self.c = self.c.wrapping_offset(self.c_row.wrapping_mul(rows as isize));
        self.compensation = self.compensation.wrapping_add(rows * size_of::<i32>());
    }

    /// The first tile of a product, still without its B.
    #[inline(always)]
    pub fn new(a: Strided, c: Strided, depth: usize, alpha: f64, beta: f64) -> Self {
        let (b, compensation, ahead) = (std::ptr::null(), std::ptr::null(), std::ptr::null_mut());
        Self {
            a: a.origin,
            a_row: a.row,
            b,
            b_row: 0,
            c: c.origin,
            c_row: c.row,
            depth,
            last_lanes: 0,
            alpha,
            beta,
            compensation,
            stream: 0,
            ahead,
            copy: std::ptr::null_mut(),
            repeat: (0, 0),
        }
    }
}

/// Runs of cache lines to prefetch, spread over a tile's loop so that they hide behind it.
#[derive(Clone, Copy)]
pub struct Prefetch {
    /// The next line.
    pub line: *const u8,
    /// Lines left in this run, and in each later one.
    pub left: usize,
    pub run: usize,
    /// From the end of a run to the start of the next, in bytes.
    pub gap: isize,
    /// Runs left, this one included.
    pub runs: usize,
    /// Lines in each step, and words of k between steps.
    pub burst: usize,
    pub pause: usize,
}

/// A tile kernel for any use.
pub const FULL: u8 = 0;
/// One that stops reading B inside its last vector, and never prefetches.
pub const MASKED: u8 = 1;
/// One for exactly its own width that never prefetches, which makes its start and end short.
#[cfg(target_arch = "x86_64")]
pub const EXACT: u8 = 2;
/// One for exactly its own width that also packs the B that it reads, behind its arithmetic.
pub const PACKING: u8 = 3;
/// One for a row of shallow tiles of exactly its own width, where calls would cost much.
pub const REPEATED: u8 = 4;
/// One for exactly its own width that also copies the A that it reads: each word of k for all its
/// rows, then the next.
pub const INTERLEAVING: u8 = 5;
/// One for exactly its own width that reads such a copy, as a single stream.
pub const INTERLEAVED: u8 = 6;
/// [`MASKED`], on the half-width vectors of an instruction set that has fast masked stores.
pub const HALF: u8 = 7;

const UNROLL: usize = 4;

impl Prefetch {
    pub const NOTHING: Self =
        Self { line: std::ptr::null(), left: 0, run: 0, gap: 0, runs: 0, burst: 0, pause: 0 };

    /// Prefetches some lines, and returns the words to multiply before the next step.
    #[inline(always)]
    fn step(&mut self) -> usize {
        let Self { mut line, mut left, mut runs, .. } = *self;
        for _ in 0..self.burst {
            if runs == 0 {
                break;
            }
            prefetch_l2(line);
            (line, left) = (line.wrapping_add(64), left - 1);
            if left == 0 {
                (line, left, runs) = (line.wrapping_offset(self.gap), self.run, runs - 1);
            }
        }
        (self.line, self.left, self.runs) = (line, left, runs);
        if runs == 0 { usize::MAX } else { self.pause }
    }
}

/// Computes `ROWS` rows by `VECTORS` vectors. B is read as `S`.
#[inline(always)]
pub unsafe fn tile<M, S, const ROWS: usize, const VECTORS: usize, const FORM: u8>(t: &mut Tile)
where
    M: Multiply,
    S: Source<Vector = M::Vector>,
{
    let (count, step) = if FORM == REPEATED { t.repeat } else { (1, 0) };
    for index in 0..count {
        let c = t.c.wrapping_add(index * VECTORS * size_of::<M::Vector>());
        // SAFETY: `t` describes each of these tiles.
        unsafe { one::<M, S, ROWS, VECTORS, FORM>(t, t.b.wrapping_add(index * step), c) };
    }
}

#[inline(always)]
unsafe fn one<M, S, const ROWS: usize, const VECTORS: usize, const FORM: u8>(
    t: &Tile,
    mut b: *const u8,
    c: *mut u8,
) where
    M: Multiply,
    S: Source<Vector = M::Vector>,
{
    let lanes = M::Vector::LANES;
    let width = size_of::<M::Vector>();
    let masked = matches!(FORM, MASKED | HALF);
    let interleaves = matches!(FORM, INTERLEAVING | INTERLEAVED);
    // SAFETY: `t` describes `ROWS` rows of `depth` words of A, `depth` rows of B and the tile of
    // C. Lanes past `last_lanes` are never touched in C, nor in a `MASKED` B.
    unsafe {
        let mut acc = [[M::Vector::zero(); VECTORS]; ROWS];
        let mut a = [t.a.cast::<<M::Vector as Vector>::Lane>(); ROWS];
        for r in 0..ROWS {
            a[r] = a[r].byte_offset(r as isize * t.a_row);
            if M::OFFSET_B {
                acc[r] = [M::Vector::splat(
                    *t.compensation.cast::<<M::Vector as Vector>::Lane>().add(r),
                ); VECTORS];
            }
        }
        let copy = t.copy;
        let (b_row, depth, last_lanes) = (t.b_row, t.depth, t.last_lanes);
        macro_rules! step {
            ($k:expr) => {{
                let mut b_vectors = [M::Vector::zero(); VECTORS];
                for v in 0..VECTORS {
                    let from = b.add(v * lanes * S::K_GROUP * S::SIZE);
                    b_vectors[v] = if masked && v + 1 == VECTORS {
                        S::load_part(from, last_lanes)
                    } else {
                        S::load(from)
                    };
                    if FORM == PACKING {
                        b_vectors[v].store(copy.add(($k * VECTORS + v) * width));
                    }
                }
                for r in 0..ROWS {
                    let place = $k * ROWS + r;
                    let word = if FORM == INTERLEAVED { a[0].add(place) } else { a[r].add($k) };
                    let word = word.read_unaligned();
                    if FORM == INTERLEAVING {
                        copy.cast::<<M::Vector as Vector>::Lane>().add(place).write(word);
                    }
                    let word = M::Vector::splat(word);
                    for v in 0..VECTORS {
                        acc[r][v] = M::accumulate(acc[r][v], word, b_vectors[v]);
                    }
                }
                b = b.wrapping_offset(b_row);
            }};
        }

        // Tiles that only ever lie on an edge are not worth long code.
        let long = !matches!(FORM, PACKING | REPEATED) && (VECTORS == 1 || !masked);
        let ahead = if FORM == FULL || interleaves { t.ahead } else { std::ptr::null_mut() };
        if !ahead.is_null() && depth >= 32 {
            for r in 0..ROWS {
                let row = c.offset(r as isize * t.c_row);
                for line in 0..(VECTORS * width).div_ceil(64) {
                    prefetch(row.wrapping_add(64 * line));
                }
                prefetch(row.wrapping_add(VECTORS * width - 1));
            }
        }
        let stream = if masked || interleaves || VECTORS == 1 { 0 } else { t.stream };
        let (mut k, whole) = (0, if long && stream == 0 { depth / UNROLL * UNROLL } else { 0 });
        while k < whole {
            // The arithmetic has a loop of its own. In one body with the branches of the prefetch,
            // the compiler moves it away from its loads and spills the accumulators.
            let end =
                if ahead.is_null() { whole } else { whole.min(k.saturating_add((*ahead).step())) };
            while k < end {
                step!(k);
                if M::UNROLLS {
                    step!(k + 1);
                    step!(k + 2);
                    step!(k + 3);
                }
                k += if M::UNROLLS { UNROLL } else { 1 };
            }
        }
        let lines = (VECTORS * lanes * S::K_GROUP * S::SIZE).div_ceil(64);
        while FORM == PACKING && stream != 0 && k < depth {
            for line in 0..lines {
                prefetch(b.wrapping_offset(b_row.wrapping_mul(4)).wrapping_add(64 * line));
                prefetch_l2(b.wrapping_offset(stream).wrapping_add(64 * line));
            }
            step!(k);
            k += 1;
        }
        while k < depth {
            if FORM == FULL && VECTORS > 1 {
                for line in 0..lines {
                    prefetch(b.wrapping_offset(stream).wrapping_add(64 * line));
                }
            }
            step!(k);
            k += 1;
        }

        let c_row = t.c_row;
        let last_bytes = last_lanes * (width / lanes);
        let whole = !masked && (FORM != FULL || last_lanes == lanes);
        if t.alpha != 1.0 {
            let alpha = M::Vector::constant(t.alpha);
            for r in 0..ROWS {
                for v in 0..VECTORS {
                    acc[r][v] = acc[r][v].mul(alpha);
                }
            }
        }
        let (reads_c, beta) = (t.beta != 0.0, M::Vector::constant(t.beta));
        let place = |r: usize, v: usize| c.offset(r as isize * c_row).add(v * width);
        macro_rules! write_whole {
            ($vectors:expr) => {
                if reads_c {
                    for r in 0..ROWS {
                        for v in $vectors {
                            acc[r][v] = M::Vector::load(place(r, v)).mul_add(beta, acc[r][v]);
                        }
                    }
                }
                for r in 0..ROWS {
                    for v in $vectors {
                        acc[r][v].store(place(r, v));
                    }
                }
            };
        }
        if whole {
            write_whole!(0..VECTORS);
            return;
        }
        write_whole!(0..VECTORS - 1);
        // Partial moves can be too long to unroll. Done on `acc` itself, that would put the whole
        // array in memory.
        let mut last = [M::Vector::zero(); ROWS];
        for r in 0..ROWS {
            last[r] = acc[r][VECTORS - 1];
        }
        if reads_c {
            for r in 0..ROWS {
                last[r] =
                    M::Vector::load_bytes(place(r, VECTORS - 1), last_bytes).mul_add(beta, last[r]);
            }
        }
        for r in 0..ROWS {
            match FORM {
                HALF => last[r].store_masked(place(r, VECTORS - 1), last_bytes),
                _ => last[r].store_bytes(place(r, VECTORS - 1), last_bytes),
            }
        }
    }
}
