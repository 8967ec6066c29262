//! Cutting a rank's rows into panels that fit its memory. k is never cut.

use std::ops::Range;

use anyhow::{Result, ensure};
use crossgemm::{DType, Layout};
use crossgemm_broadcast::Matmul;
use crossgemm_command::blocks::Block;
use crossgemm_tensor_files::Bytes;

/// Beside a B that stays in memory, larger panels of A and C would gain nothing.
const ENOUGH: usize = 256 << 20;

/// The most items, rows and columns in one product.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Panels {
    items: usize,
    rows: usize,
    cols: usize,
    /// Whether B fits twice, as it must for a moment to be packed.
    pub may_pack: bool,
}

/// Some rows of A, with the B and C that go with them.
#[derive(Clone, Copy, Debug)]
pub struct Strip {
    pub a: Block,
    b: Block,
    c: Block,
}

impl Panels {
    pub fn fit([a, b, c]: [Layout; 3], dtype: DType, out: usize, budget: usize) -> Result<Self> {
        let (m, n) = (c.rows().max(1), c.cols().max(1));
        // A row of A and a column of B are equally long.
        let line = a.cols().saturating_mul(dtype.size());
        let row = |cols: usize| line.saturating_add(cols.saturating_mul(out));
        let whole = line.saturating_mul(n);
        if whole <= budget / 4 * 3 && row(n) <= budget - whole {
            let room = (budget - whole).min(ENOUGH);
            let item = m.saturating_mul(row(n));
            let item = item.saturating_add(if b.batch_stride() == 0 { 0 } else { whole });
            let (items, rows) = ((room / item).max(1), (room / row(n)).max(1));
            return Ok(Self { items, rows, cols: n, may_pack: whole <= budget / 2 });
        }
        // All of B is read again for each strip of A, so they get half each.
        ensure!(
            row(1) <= budget / 2,
            "a row of A and a column of B need {}, but the memory budget is {}, and k is never \
             split; raise --memory",
            Bytes((row(1) as u64).saturating_mul(2)),
            Bytes(budget as u64)
        );
        let cols = evenly(n, budget / 2 / row(1));
        Ok(Self { items: 1, rows: (budget - cols * line) / row(cols), cols, may_pack: false })
    }

    /// The strips that cover `rows`, which count through every matrix of the output.
    pub fn strips(self, matmul: &Matmul, rows: Range<usize>) -> impl Iterator<Item = Strip> {
        let layouts @ [.., c] = matmul.layouts();
        let (m, per_call) = (c.rows(), (c.batch() * c.rows()).max(1));
        let calls = matmul.offsets().enumerate();
        let calls = calls.take(rows.end.div_ceil(per_call)).skip(rows.start / per_call);
        calls.flat_map(move |(call, offsets)| {
            let mut next = rows.start.saturating_sub(call * per_call);
            let end = per_call.min(rows.end - call * per_call);
            std::iter::from_fn(move || {
                let left = Some(end - next).filter(|&left| left > 0)?;
                let (item, top) = (next / m, next % m);
                let (items, height) = if top == 0 && m <= left.min(self.rows) {
                    (evenly(left / m, self.items), m)
                } else {
                    (1, evenly(left.min(m - top), self.rows))
                };
                next += items * height;
                let block = |operand: usize, top: usize, height: usize| {
                    let it = layouts[operand];
                    let within = item as isize * it.batch_stride() + top as isize * it.row_stride();
                    // An operand that is broadcast is read once.
                    let items = if operand < 2 && it.batch_stride() == 0 { 1 } else { items };
                    let layout =
                        Layout::strided(height, it.cols(), it.row_stride(), it.col_stride());
                    ((offsets[operand] + within) as usize, layout.batched(items, it.batch_stride()))
                };
                let b = block(1, 0, layouts[1].rows());
                Some(Strip { a: block(0, top, height), b, c: block(2, top, height) })
            })
        })
    }

    /// The panels of a strip: their first column, and their B and C.
    pub fn across(self, strip: Strip) -> impl Iterator<Item = (usize, Block, Block)> {
        let n = strip.c.1.cols();
        (0..n).step_by(self.cols).map(move |first| {
            let cut = |(offset, it): Block| {
                let cols = self.cols.min(n - first);
                let layout = Layout::strided(it.rows(), cols, it.row_stride(), it.col_stride());
                let offset = offset + first * it.col_stride() as usize;
                (offset, layout.batched(it.batch(), it.batch_stride()))
            };
            (first, cut(strip.b), cut(strip.c))
        })
    }
}

/// The length of the fewest equal parts of `len` that are at most `limit` long.
fn evenly(len: usize, limit: usize) -> usize {
    len.div_ceil(len.div_ceil(limit))
}

#[cfg(test)]
mod tests {
    use crossgemm_broadcast::{Strided, output_shape};

    use super::*;

    fn offsets((offset, it): Block) -> Vec<usize> {
        let at = |i: usize| {
            let (item, row, col) =
                (i / it.cols() / it.rows(), i / it.cols() % it.rows(), i % it.cols());
            let strides = [it.batch_stride(), it.row_stride(), it.col_stride()].map(|s| s as usize);
            offset + item * strides[0] + row * strides[1] + col * strides[2]
        };
        (0..it.batch() * it.rows() * it.cols()).map(at).collect()
    }

    #[test]
    fn panels_keep_to_the_budget_and_cover_the_output_once() {
        let shapes: [[&[usize]; 2]; 6] = [
            [&[37, 5], &[5, 23]],
            [&[9, 4, 5], &[9, 5, 6]],
            [&[9, 4, 5], &[5, 6]],
            [&[3, 1, 4, 5], &[7, 5, 2]],
            [&[5], &[6, 5, 40]],
            [&[11, 1], &[1, 300]],
        ];
        for [a, b] in shapes {
            let c = Strided::row_major(&output_shape(a, b).unwrap());
            let matmul = Matmul::new(&Strided::row_major(a), &Strided::col_major(b), &c).unwrap();
            let count = c.count().unwrap();
            let rows = count / matmul.layouts()[2].cols();
            for budget in [48, 100, 333, 700, 1500, 1 << 20] {
                let panels = Panels::fit(matmul.layouts(), DType::F32, 4, budget).unwrap();
                let mut written = Vec::new();
                for piece in [0..1, 1..rows / 2, rows / 2..rows] {
                    for strip in panels.strips(&matmul, piece) {
                        for (_, b, c) in panels.across(strip) {
                            let held: usize =
                                [strip.a, b, c].map(|it| offsets(it).len()).iter().sum();
                            assert!(4 * held <= budget, "{a:?}: {panels:?} in {budget}");
                            written.extend(offsets(c));
                        }
                    }
                }
                written.sort_unstable();
                assert_eq!(written, Vec::from_iter(0..count), "{a:?} by {b:?} in {budget}");
            }
        }
    }
}
