//! Dot products along k, for a few rows of A against weights stored n × k, read in place.

use crate::simd::{Lane, Multiply, Source, Vector, prefetch};

/// `acc (+)= A * B`, where rows of A and columns of B are consecutive. Strides are in bytes.
pub struct Dots {
    /// Words; the last one is padded with zeros.
    pub a: *const u8,
    pub a_row: isize,
    /// Elements of the source type.
    pub b: *const u8,
    /// Between the columns of B, or between its rows for [`axpys`](super::axpy::axpys).
    pub b_line: isize,
    /// Between the elements of such a line. Only the [stepped](super::stepped) kernels look at it.
    pub b_step: isize,
    pub acc: *mut u8,
    pub acc_row: usize,
    pub rows: usize,
    pub columns: usize,
    /// Elements along k.
    pub depth: usize,
    /// Add to `acc` instead of overwriting them.
    pub accumulate: bool,
    /// A word per row to add to its accumulators, if [`Multiply::OFFSET_B`].
    pub compensation: *const u8,
    /// Whether B is too large for the caches. Some kernels prefetch it only then.
    pub in_dram: bool,
}

/// Works in blocks of `ROWS` by `COLUMNS` dot products. A block over the edge repeats the last
/// row or column and drops the results.
#[inline(always)]
pub unsafe fn dots<M, S, const ROWS: usize, const COLUMNS: usize>(d: &Dots)
where
    M: Multiply,
    S: Source<Vector = M::Vector>,
{
    const { assert!((ROWS * COLUMNS).is_multiple_of(4)) };
    let width = size_of::<M::Vector>();
    let lane = width / M::Vector::LANES;
    let per_vector = M::Vector::LANES * S::K_GROUP;
    let (steps, tail) = (d.depth / per_vector, d.depth % per_vector);
    // The columns of a block are far apart, so that each stream goes on into the next block.
    let blocks = d.columns.div_ceil(COLUMNS);
    let (bytes, run) = ((per_vector * S::SIZE) as isize, (d.depth * S::SIZE) as isize);
    // Near the end of a column, the prefetches go on to the next.
    let lead = (M::Vector::IN_FLIGHT / if COLUMNS > 4 { 8 } else { 4 } / bytes as usize).min(steps);
    let near = lead as isize * bytes;
    let mut phases = [(steps - lead, near), (steps, d.b_line.wrapping_sub(run).wrapping_add(near))];
    // If several blocks of rows read each column, each prefetches its share of the next column.
    let readers = if ROWS > 2 { d.rows.div_ceil(ROWS) as isize } else { 1 };
    let (share, drift) = (run / readers, (bytes + readers - 1) / readers - bytes);
    for column in 0..blocks {
        for row in (0..d.rows).step_by(ROWS) {
            // SAFETY: rows and columns are clamped to those that `d` describes, and the partial
            // loads stop at `depth`.
            unsafe {
                let (mut a, mut b) = ([d.a; ROWS], [d.b; COLUMNS]);
                for r in 0..ROWS {
                    a[r] = d.a.offset((row + r).min(d.rows - 1) as isize * d.a_row);
                }
                for c in 0..COLUMNS {
                    b[c] = d.b.offset((column + c * blocks).min(d.columns - 1) as isize * d.b_line);
                }
                let mut acc = [[M::Vector::zero(); COLUMNS]; ROWS];
                let mut b_vectors = [M::Vector::zero(); COLUMNS];
                if readers > 1 {
                    phases[0] = (steps, d.b_line.wrapping_add((row / ROWS) as isize * share));
                }
                let mut step = 0;
                // Hidden from the compiler, which would otherwise copy the loop for each phase.
                for &(end, mut ahead) in std::hint::black_box(&phases[..]) {
                    while step < end {
                        for c in 0..COLUMNS {
                            let from = b[c].offset(step as isize * bytes);
                            prefetch(from.wrapping_offset(ahead));
                            b_vectors[c] = M::encode_b(S::load(from));
                        }
                        for r in 0..ROWS {
                            let words = M::Vector::load(a[r].add(step * width));
                            for c in 0..COLUMNS {
                                acc[r][c] = M::accumulate(acc[r][c], words, b_vectors[c]);
                            }
                        }
                        (step, ahead) = (step + 1, ahead.wrapping_add(drift));
                    }
                }
                if tail > 0 {
                    for c in 0..COLUMNS {
                        b_vectors[c] =
                            M::encode_b(S::load_part(b[c].add(steps * per_vector * S::SIZE), tail));
                    }
                    for r in 0..ROWS {
                        let words = M::Vector::load_bytes(
                            a[r].add(steps * width),
                            tail.div_ceil(S::K_GROUP) * lane,
                        );
                        for c in 0..COLUMNS {
                            acc[r][c] = M::accumulate(acc[r][c], words, b_vectors[c]);
                        }
                    }
                }
                let mut totals = [[Default::default(); COLUMNS]; ROWS];
                let (fours, _) = acc.as_flattened().as_chunks::<4>();
                for i in 0..ROWS * COLUMNS / 4 {
                    totals.as_flattened_mut()[4 * i..][..4]
                        .copy_from_slice(&M::Vector::sum_each(fours[i]));
                }
                for r in 0..ROWS.min(d.rows - row) {
                    for c in (0..COLUMNS).take_while(|c| column + c * blocks < d.columns) {
                        store_sum::<M>(d, row + r, column + c * blocks, totals[r][c]);
                    }
                }
            }
        }
    }
}

/// As [`dots`], for one row against long columns. It reads only `COLUMNS` at a time, which
/// memory serves faster than more, with `WAYS` accumulators for each to hide the latency of adding.
#[inline(always)]
pub unsafe fn long_dots<M, S, const COLUMNS: usize, const WAYS: usize>(d: &Dots)
where
    M: Multiply,
    S: Source<Vector = M::Vector>,
{
    let (width, lane) = (size_of::<M::Vector>(), size_of::<<M::Vector as Vector>::Lane>());
    let per_vector = M::Vector::LANES * S::K_GROUP;
    let (bytes, blocks) = (per_vector * S::SIZE, d.columns.div_ceil(COLUMNS));
    let iterations = d.depth / (WAYS * per_vector);
    let lead = (M::Vector::IN_FLIGHT / (COLUMNS * WAYS * bytes)).min(iterations);
    let (near, run) = ((lead * WAYS * bytes) as isize, (d.depth * S::SIZE) as isize);
    let phases = [(iterations - lead, near), (iterations, d.b_line.wrapping_add(near - run))];
    for column in 0..blocks {
        let columns: [_; COLUMNS] =
            std::array::from_fn(|c| (column + c * blocks).min(d.columns - 1));
        // SAFETY: the columns are among those that `d` describes, and no load passes `depth`.
        unsafe {
            let b = columns.map(|column| d.b.offset(column as isize * d.b_line));
            let mut acc = [[M::Vector::zero(); WAYS]; COLUMNS];
            let mut iteration = 0;
            for (end, ahead) in phases {
                while iteration < end {
                    for i in 0..WAYS {
                        let step = iteration * WAYS + i;
                        let words = M::Vector::load(d.a.add(step * width));
                        for c in 0..COLUMNS {
                            let from = b[c].add(step * bytes);
                            if (i * bytes).is_multiple_of(64) {
                                prefetch(from.wrapping_offset(ahead));
                            }
                            acc[c][i] = M::accumulate(acc[c][i], words, M::encode_b(S::load(from)));
                        }
                    }
                    iteration += 1;
                }
            }
            for step in iterations * WAYS..d.depth.div_ceil(per_vector) {
                let count = (d.depth - step * per_vector).min(per_vector);
                let words =
                    M::Vector::load_bytes(d.a.add(step * width), count.div_ceil(S::K_GROUP) * lane);
                for c in 0..COLUMNS {
                    let terms = M::encode_b(S::load_part(b[c].add(step * bytes), count));
                    acc[c][0] = M::accumulate(acc[c][0], words, terms);
                }
            }
            for c in (0..COLUMNS).take_while(|c| column + c * blocks < d.columns) {
                let mut total = acc[c][0];
                for way in 1..WAYS {
                    total = total.add(acc[c][way]);
                }
                store_sum::<M>(d, 0, columns[c], total.sum());
            }
        }
    }
}

/// Writes one dot product, with its row's compensation.
#[inline(always)]
pub unsafe fn store_sum<M: Multiply>(
    d: &Dots,
    row: usize,
    column: usize,
    mut total: <M::Vector as Vector>::Lane,
) {
    // SAFETY: the caller's row and column are among those that `d` describes.
    unsafe {
        let to = d.acc.add(row * d.acc_row).cast::<<M::Vector as Vector>::Lane>().add(column);
        if M::OFFSET_B {
            total = total.plus(*d.compensation.cast::<<M::Vector as Vector>::Lane>().add(row));
        }
        *to = if d.accumulate { total.plus(*to) } else { total };
    }
}
