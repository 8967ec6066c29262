//! The scales of 8-bit inputs. Codes are multiplied as they are, and their sums are scaled in f32.

use crossgemm_api::backend::Spec;

use super::activation::{Floats, Integers};
use super::dot::Dots;
use crate::simd::{Codes, Multiply, Source, Vector, prefetch};
use crate::strided::Strided;

/// The elements along k that share a scale, if a line has several.
pub const SCALE_BLOCK: usize = Spec::SCALE_BLOCK;

/// The scales of the rows of A, or of the columns of B.
#[derive(Clone, Copy)]
pub struct LineScales {
    /// f32 at any address, with a column for each block of k.
    pub matrix: Strided,
    /// Line i has its scales in row (`first` + i·`step`) >> `shift`.
    pub first: usize,
    pub step: usize,
    pub shift: u32,
}

impl LineScales {
    /// Those from a line on, and from the block that holds element `k`.
    pub fn starting_at(self, line: usize, k: usize) -> Self {
        let matrix = self.matrix.starting_at(0, k / SCALE_BLOCK);
        Self { matrix, first: self.first + line * self.step, ..self }
    }

    #[inline(always)]
    unsafe fn at(&self, line: usize, block: usize) -> f32 {
        let place = self.matrix.at((self.first + line * self.step) >> self.shift, block);
        // SAFETY: the caller's line has that block.
        unsafe { place.cast::<f32>().read_unaligned() }
    }
}

/// Turns a vector of sums into f32.
pub trait ToFloats<V> {
    type Floats: Vector<Lane = f32>;
    unsafe fn convert(sums: V) -> Self::Floats;
}

impl<V: Vector<Lane = f32>> ToFloats<V> for Floats {
    type Floats = V;
    #[inline(always)]
    unsafe fn convert(sums: V) -> V {
        sums
    }
}

impl<V: Codes> ToFloats<V> for Integers {
    type Floats = V::Floats;
    #[inline(always)]
    unsafe fn convert(sums: V) -> V::Floats {
        // SAFETY: the caller gives the instruction set.
        unsafe { sums.to_floats() }
    }
}

/// `acc (+)= sums`, each times the scales of its row and column. The two may be the same memory.
pub struct Rescale {
    pub sums: Strided,
    pub acc: Strided,
    pub rows: usize,
    pub columns: usize,
    /// Add to `acc` instead of overwriting them.
    pub accumulate: bool,
    /// Of A and of B.
    pub scales: [LineScales; 2],
}

#[inline(always)]
pub unsafe fn rescale<V: Vector, T: ToFloats<V>>(r: &Rescale) {
    /// The columns whose scales are gathered at a time.
    const WIDTH: usize = 64;
    let Rescale { sums, acc, rows, columns, accumulate, scales: [of_a, of_b] } = *r;
    let mut gathered = [0f32; WIDTH];
    for left in (0..columns).step_by(WIDTH) {
        let width = WIDTH.min(columns - left);
        // SAFETY: only the rows and columns that `r` describes are touched, and `gathered` holds
        // whole vectors.
        unsafe {
            for column in 0..width {
                gathered[column] = of_b.at(left + column, 0);
            }
            for row in 0..rows {
                let of_row = T::Floats::splat(of_a.at(row, 0));
                let (from, to) = (sums.at(row, left), acc.at(row, left));
                macro_rules! step {
                    ($at:expr, $load:ident, $store:ident $(, $bytes:expr)?) => {{
                        let scale = T::Floats::load(gathered.as_ptr().byte_add($at).cast()).mul(of_row);
                        let sum = T::convert(V::$load(from.add($at) $(, $bytes)?));
                        let new = match accumulate {
                            true => sum.mul_add(scale, T::Floats::$load(to.add($at) $(, $bytes)?)),
                            false => sum.mul(scale),
                        };
                        new.$store(to.add($at) $(, $bytes)?);
                    }};
                }
                let (whole, left_over) = (width / V::LANES, width % V::LANES);
                for v in 0..whole {
                    step!(v * size_of::<V>(), load, store);
                }
                if left_over > 0 {
                    step!(whole * size_of::<V>(), load_bytes, store_bytes, 4 * left_over);
                }
            }
        }
    }
}

/// Dot products whose scales change along k. They start at a block, A's rows are padded to whole
/// vectors, and the accumulators are f32.
pub struct ScaledDots {
    pub dots: Dots,
    /// Of A and of B.
    pub scales: [LineScales; 2],
}

/// As [`dots`](super::dot::dots). Each block's lanes are scaled and added to totals, whose own lanes
/// are added only at the end.
#[inline(always)]
pub unsafe fn scaled_dots<M, S, T, const ROWS: usize, const COLUMNS: usize>(scaled: &ScaledDots)
where
    M: Multiply,
    S: Source<Vector = M::Vector>,
    T: ToFloats<M::Vector>,
{
    let ScaledDots { dots: ref d, scales: [of_a, of_b] } = *scaled;
    let (width, per_vector) = (size_of::<M::Vector>(), M::Vector::LANES * S::K_GROUP);
    // The columns of a block are far apart, so that each stream goes on into the next block.
    let (blocks, lead) = (d.columns.div_ceil(COLUMNS), d.depth.min(2048));
    for column in 0..blocks {
        for row in (0..d.rows).step_by(ROWS) {
            let own_row = |r: usize| (row + r).min(d.rows - 1);
            let own_column = |c: usize| (column + c * blocks).min(d.columns - 1);
            // SAFETY: rows and columns are clamped to those that `d` describes, and the partial loads
            // stop at `depth`. An element of B is a byte.
            unsafe {
                let (mut a, mut b) = ([d.a; ROWS], [d.b; COLUMNS]);
                for r in 0..ROWS {
                    a[r] = d.a.offset(own_row(r) as isize * d.a_row);
                }
                for c in 0..COLUMNS {
                    b[c] = d.b.offset(own_column(c) as isize * d.b_line);
                }
                let mut totals = [[T::Floats::zero(); COLUMNS]; ROWS];
                for start in (0..d.depth).step_by(SCALE_BLOCK) {
                    let past_end = (start + lead >= d.depth).then(|| d.b_line - d.depth as isize);
                    for c in 0..COLUMNS {
                        let ahead =
                            b[c].wrapping_add(start + lead).wrapping_offset(past_end.unwrap_or(0));
                        prefetch(ahead);
                        prefetch(ahead.wrapping_add(64));
                    }
                    let mut acc = [[M::Vector::zero(); COLUMNS]; ROWS];
                    // What the offset of B adds to each of a row's sums.
                    let mut excess = [M::Vector::zero(); ROWS];
                    macro_rules! step {
                        ($step:expr, $load:path $(, $count:expr)?) => {{
                            let mut codes = [M::Vector::zero(); COLUMNS];
                            for c in 0..COLUMNS {
                                codes[c] = M::encode_b($load(b[c].add($step * per_vector) $(, $count)?));
                            }
                            for r in 0..ROWS {
                                let words = M::Vector::load(a[r].add($step * width));
                                for c in 0..COLUMNS {
                                    acc[r][c] = M::accumulate(acc[r][c], words, codes[c]);
                                }
                                if M::OFFSET_B {
                                    let offset = M::encode_b(M::Vector::zero());
                                    excess[r] = M::accumulate(excess[r], words, offset);
                                }
                            }
                        }};
                    }
                    let end = d.depth.min(start + SCALE_BLOCK);
                    for step in start / per_vector..end / per_vector {
                        step!(step, S::load);
                    }
                    if end % per_vector > 0 {
                        step!(end / per_vector, S::load_part, end % per_vector);
                    }

                    let mut of_column = [T::Floats::zero(); COLUMNS];
                    for c in 0..COLUMNS {
                        of_column[c] =
                            T::Floats::splat(of_b.at(own_column(c), start / SCALE_BLOCK));
                    }
                    for r in 0..ROWS {
                        let of_row = T::Floats::splat(of_a.at(own_row(r), start / SCALE_BLOCK));
                        for c in 0..COLUMNS {
                            if M::OFFSET_B {
                                acc[r][c] = excess[r].mul_add(M::Vector::constant(-1.0), acc[r][c]);
                            }
                            let scale = of_row.mul(of_column[c]);
                            totals[r][c] = T::convert(acc[r][c]).mul_add(scale, totals[r][c]);
                        }
                    }
                }
                for r in 0..ROWS.min(d.rows - row) {
                    for c in (0..COLUMNS).take_while(|c| column + c * blocks < d.columns) {
                        let to = d.acc.add((row + r) * d.acc_row).cast::<f32>().add(own_column(c));
                        *to = totals[r][c].sum() + if d.accumulate { *to } else { 0.0 };
                    }
                }
            }
        }
    }
}
