//! Copies of A and B in the order and the word form that the tile kernel reads.

use std::mem::MaybeUninit;

use crate::simd::{Lane, MAX_LANES, Multiply, Source, Vector, prefetch};
use crate::strided::Strided;

/// A block to copy. A *line* is a row of A or a column of B.
pub struct Pack {
    /// One line to a row, k along the columns.
    pub from: Strided,
    pub lines: usize,
    /// Elements along k.
    pub depth: usize,
    pub to: *mut u8,
    /// Bytes between the rows of the copy, a multiple of the vector size.
    pub to_row: usize,
    /// For B, the bytes between panels. A panel is `to_row` bytes wide.
    pub to_panel: usize,
    /// For A, where to write the compensation if [`Multiply::OFFSET_B`].
    pub compensation: *mut u8,
}

impl Pack {
    /// A block that makes one panel, and needs no compensation.
    #[inline(always)]
    pub fn panel(from: Strided, lines: usize, depth: usize, to: *mut u8, to_row: usize) -> Self {
        Self { from, lines, depth, to, to_row, to_panel: 0, compensation: std::ptr::null_mut() }
    }
}

/// Reads `words` words of `K_GROUP` elements, one element at a time. `word_stride` is between
/// words and `stride` within one; of the last (or, if `each`, of every) word only `valid`
/// elements exist.
#[inline(always)]
pub unsafe fn gather<S: Source>(
    from: *const u8,
    word_stride: isize,
    stride: isize,
    words: usize,
    valid: usize,
    each: bool,
) -> S::Vector {
    // SAFETY: only the caller's elements are read, and a vector's bytes hold any source's load.
    unsafe {
        if S::K_GROUP == 1 && words == S::Vector::LANES {
            return S::gather(from, word_stride);
        }
        let mut raw = MaybeUninit::<S::Vector>::zeroed();
        let elements = raw.as_mut_ptr().cast::<S::Element>();
        for word in 0..words {
            let count =
                if S::K_GROUP > 1 && (each || word + 1 == words) { valid } else { S::K_GROUP };
            for i in 0..count {
                let element = from.offset(word as isize * word_stride + i as isize * stride);
                elements
                    .add(word * S::K_GROUP + i)
                    .write(element.cast::<S::Element>().read_unaligned());
            }
        }
        S::load(raw.as_ptr().cast())
    }
}

/// Consecutive words of one line, from element `k` on, padded with zeros.
#[inline(always)]
unsafe fn along<S: Source>(p: &Pack, line: usize, k: usize) -> S::Vector {
    let count = (p.depth - k).min(S::Vector::LANES * S::K_GROUP);
    let (from, stride) = (p.from.at(line, k), p.from.column);
    // SAFETY: `count` elements of the line remain.
    unsafe {
        if stride == S::SIZE as isize {
            S::load_part(from, count)
        } else {
            let words = count.div_ceil(S::K_GROUP);
            gather::<S>(
                from,
                stride * S::K_GROUP as isize,
                stride,
                words,
                count - (words - 1) * S::K_GROUP,
                false,
            )
        }
    }
}

/// The word at element `k` of consecutive lines, padded with zeros.
#[inline(always)]
unsafe fn across<S: Source>(p: &Pack, line: usize, k: usize) -> S::Vector {
    let (lines, valid) = ((p.lines - line).min(S::Vector::LANES), (p.depth - k).min(S::K_GROUP));
    let from = p.from.at(line, k);
    // SAFETY: `lines` lines remain, with `valid` elements in each.
    unsafe {
        if p.from.row == S::SIZE as isize && S::K_GROUP == 1 {
            S::load_part(from, lines)
        } else {
            gather::<S>(from, p.from.row, p.from.column, lines, valid, true)
        }
    }
}

/// Copies a block of B into panels, each a row per word of k. The last vector is padded.
#[inline(always)]
pub unsafe fn pack_b<M: Multiply, S: Source<Vector = M::Vector>>(p: &Pack) {
    let (lanes, width) = (M::Vector::LANES, size_of::<M::Vector>());
    let (from, to_row) = (p.from, p.to_row);
    let words = p.depth.div_ceil(S::K_GROUP);

    // SAFETY: whole vectors are read only where the block has them. The copy has `words` rows in
    // as many panels as the lines need.
    unsafe {
        // A few words of each line are gathered faster than a square is transposed.
        let shallow = S::K_GROUP == 1 && 2 * words < lanes && p.lines >= lanes;
        if from.column == S::SIZE as isize && from.row != S::SIZE as isize && !shallow {
            let per_square = lanes * S::K_GROUP;
            let (mut panel, mut offset) = (p.to, 0);
            for line in (0..p.lines).step_by(lanes) {
                if offset == to_row {
                    (panel, offset) = (panel.add(p.to_panel), 0);
                }
                let to = panel.add(offset);
                offset += width;
                let lines = (p.lines - line).min(lanes);
                let mut square = [M::Vector::zero(); MAX_LANES];
                let mut k = 0;
                while lines == lanes && k + per_square <= p.depth {
                    let mut source = from.at(line, k).cast_const();
                    for i in 0..lanes {
                        prefetch(source.wrapping_add(512));
                        square[i] = M::encode_b(S::load(source));
                        source = source.wrapping_offset(from.row);
                    }
                    M::Vector::transpose(&mut square);
                    for i in 0..lanes {
                        square[i].store(to.add((k / S::K_GROUP + i) * to_row));
                    }
                    k += per_square;
                }
                while k < p.depth {
                    // Past the last line, that line is repeated.
                    let (count, mut source) = ((p.depth - k).min(per_square), from.at(line, k));
                    for i in 0..lanes {
                        square[i] = M::encode_b(S::load_part(source, count));
                        source = source.wrapping_offset(if i + 1 < lines { from.row } else { 0 });
                    }
                    M::Vector::transpose(&mut square);
                    for i in 0..lanes {
                        if i * S::K_GROUP < count {
                            square[i].store(to.add((k / S::K_GROUP + i) * to_row));
                        }
                    }
                    k += per_square;
                }
            }
            return;
        }
        let ahead = from.column.wrapping_mul(8 * S::K_GROUP as isize);
        for word in 0..words {
            let k = word * S::K_GROUP;
            let whole =
                if from.row == S::SIZE as isize && k + S::K_GROUP <= p.depth { p.lines } else { 0 };
            let (mut panel, mut offset) = (p.to.add(word * to_row), 0);
            let mut source = from.at(0, k).cast_const();
            let mut line = 0;
            while line < p.lines {
                let vector = if line + lanes <= whole {
                    for i in 0..S::K_GROUP as isize {
                        prefetch(source.wrapping_offset(ahead + i * from.column));
                    }
                    S::load_across(source, from.column)
                } else {
                    across::<S>(p, line, k)
                };
                M::encode_b(vector).store(panel.add(offset));
                (line, source, offset) =
                    (line + lanes, source.wrapping_add(lanes * S::SIZE), offset + width);
                if offset == to_row {
                    (panel, offset) = (panel.wrapping_add(p.to_panel), 0);
                }
            }
        }
    }
}

/// Copies a block of A into rows of words, each padded with zeros to whole vectors.
#[inline(always)]
pub unsafe fn pack_a<M: Multiply, S: Source<Vector = M::Vector>>(p: &Pack) {
    let (lanes, width) = (M::Vector::LANES, size_of::<M::Vector>());
    let (from, to_row) = (p.from, p.to_row);
    let per_vector = lanes * S::K_GROUP;
    let vectors = p.depth.div_ceil(per_vector);
    // SAFETY: whole vectors are read only where the block has them. The copy has `lines` rows of
    // `vectors` vectors, and a compensation for each.
    unsafe {
        if from.row == S::SIZE as isize && from.column != S::SIZE as isize {
            for v in 0..vectors {
                for line in (0..p.lines).step_by(lanes) {
                    let k = v * per_vector;
                    let to = p.to.add(line * to_row + v * width);
                    if line + lanes <= p.lines && k + per_vector <= p.depth {
                        let mut square = [M::Vector::zero(); MAX_LANES];
                        for i in 0..lanes {
                            let source = from.at(line, k + i * S::K_GROUP);
                            prefetch(source.wrapping_offset(from.column * per_vector as isize));
                            square[i] = S::load_across(source, from.column);
                        }
                        M::Vector::transpose(&mut square);
                        for i in 0..lanes {
                            square[i].store(to.add(i * to_row));
                        }
                    } else {
                        let mut edge = [M::Vector::zero(); MAX_LANES];
                        for i in 0..(p.depth - k).div_ceil(S::K_GROUP).min(lanes) {
                            edge[i] = across::<S>(p, line, k + i * S::K_GROUP);
                        }
                        M::Vector::transpose(&mut edge);
                        for i in 0..(p.lines - line).min(lanes) {
                            edge[i].store(to.add(i * to_row));
                        }
                    }
                }
            }
        } else {
            let whole = if from.column == S::SIZE as isize { p.depth / per_vector } else { 0 };
            for line in 0..p.lines {
                let (source, to) = (from.at(line, 0), p.to.add(line * to_row));
                for v in 0..whole {
                    S::load(source.add(v * per_vector * S::SIZE)).store(to.add(v * width));
                }
                for v in whole..vectors {
                    along::<S>(p, line, v * per_vector).store(to.add(v * width));
                }
            }
        }
        if M::OFFSET_B {
            let offset = M::encode_b(M::Vector::zero());
            for line in 0..p.lines {
                let mut excess = M::Vector::zero();
                for v in 0..vectors {
                    excess = M::accumulate(
                        excess,
                        M::Vector::load(p.to.add(line * to_row + v * width)),
                        offset,
                    );
                }
                let compensation = excess.mul(M::Vector::splat(Lane::from_f64(-1.0))).sum();
                p.compensation.cast::<<M::Vector as Vector>::Lane>().add(line).write(compensation);
            }
        }
    }
}
