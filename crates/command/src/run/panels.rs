//! Cutting a product into panels, which bound its memory and mark its progress.

use std::array::from_fn;
use std::ops::Range;

use crossgemm_api::{Layout, strided};
use crossgemm_broadcast::Matmul;

use super::Block;

/// Lengths or positions along the outer batch, the batch, m, n and k.
pub type Sides = [usize; 5];

/// The axes of A, B and C among the [`Sides`].
const AXES: [[usize; 4]; 3] = [[0, 1, 2, 4], [0, 1, 4, 3], [0, 1, 2, 3]];

/// The size of the panels of a [`Matmul`]. Most products stay one panel.
#[derive(Clone, Copy)]
pub struct Panels<'a> {
    matmul: &'a Matmul,
    /// Whether B has a second half, which is cut as the first is.
    pub gated: bool,
    pub whole: Sides,
    /// The most along each axis.
    pub size: Sides,
}

/// A part of A, B and C. An input has one item along a batch axis that it is broadcast along.
pub struct Panel {
    pub a: Block,
    pub b: Block,
    pub c: Block,
    pub first_col: usize,
    /// Whether it has the first terms of its elements' sums.
    pub starts_sum: bool,
    /// Whether it has the last.
    pub ends_sum: bool,
}

impl<'a> Panels<'a> {
    /// Cuts at multiples of this keep the kernels' tiles whole.
    pub const GRAIN: usize = 256;

    pub fn whole(matmul: &'a Matmul, gated: bool) -> Self {
        let [a, _, c] = matmul.layouts();
        let whole = [c.outer_batch(), c.batch(), c.rows(), c.cols(), a.cols()];
        Self { matmul, gated, whole, size: whole }
    }

    /// The number of rows in all the matrices of the output.
    pub fn rows(&self) -> usize {
        self.whole[..3].iter().product::<usize>() * self.matmul.offsets().len()
    }

    /// Shrinks the panels until their part of A, B or C, as `operand` is 0, 1 or 2, has at most
    /// `limit` elements, or is one line. k stays as it is.
    pub fn fit(&mut self, operand: usize, limit: usize) {
        let (_, strides) = strided::axes(self.matmul.layouts()[operand]);
        let mut room = if operand < 2 { limit / self.size[4].max(1) } else { limit };
        room /= 1 + usize::from(self.gated && operand == 1);
        for axis in AXES[operand].into_iter().rev().filter(|&axis| axis < 4) {
            if axis >= 2 || strides[axis] != 0 {
                self.size[axis] = evenly(self.size[axis], room);
                room /= self.size[axis].max(1);
            }
        }
    }

    /// The panel of `size` at `start`, in the call whose A, B and C lie at `offsets`.
    pub fn at(&self, offsets: [isize; 3], start: Sides, size: Sides) -> Panel {
        let [a, b, c] = from_fn(|operand| {
            let (axes, (_, strides)) =
                (AXES[operand], strided::axes(self.matmul.layouts()[operand]));
            let is_broadcast = |axis: usize| operand < 2 && axis < 2 && strides[axis] == 0;
            let most = |axis: usize| if is_broadcast(axis) { 1 } else { usize::MAX };
            let shape = from_fn(|axis| size[axes[axis]].min(most(axis)));
            let within: isize = (0..4).map(|axis| start[axes[axis]] as isize * strides[axis]).sum();
            Block {
                offset: (offsets[operand] + within) as usize,
                layout: strided::layout(shape, strides),
                gap: 0,
            }
        });
        let b = if self.gated { b.with_up(self.whole[3]) } else { b };
        let (starts_sum, ends_sum) = (start[4] == 0, start[4] + size[4] == self.whole[4]);
        Panel { a, b, c, first_col: start[3], starts_sum, ends_sum }
    }

    /// Every panel. An empty output is one.
    pub fn all(self) -> impl Iterator<Item = Panel> + use<'a> {
        let is_empty = self.whole[..4].contains(&0);
        let empty = is_empty.then(|| self.at([0; 3], [0; 5], self.whole));
        self.of_rows(0..if is_empty { 0 } else { self.rows() }).chain(empty)
    }

    /// The panels that cover `rows`, which count through every matrix of the output.
    pub fn of_rows(self, rows: Range<usize>) -> impl Iterator<Item = Panel> + use<'a> {
        let [outer, batch, m, ..] = self.whole;
        // The rows in one step along each axis.
        let (steps, per_call) = ([batch * m, m, 1], (outer * batch * m).max(1));
        let calls = self.matmul.offsets().enumerate();
        let calls = calls.take(rows.end.div_ceil(per_call)).skip(rows.start / per_call);
        calls.flat_map(move |(call, offsets)| {
            let mut next = rows.start.saturating_sub(call * per_call);
            let end = per_call.min(rows.end - call * per_call);
            // Each box runs along the slowest axis that has a whole step left at `next`.
            let boxes = std::iter::from_fn(move || {
                let axis =
                    (0..3).find(|&axis| next % steps[axis] == 0 && next + steps[axis] <= end)?;
                let start = [next / steps[0], next / m % batch, next % m, 0, 0];
                let mut size = self.whole;
                size[..axis].fill(1);
                size[axis] = ((end - next) / steps[axis]).min(size[axis] - start[axis]);
                next += size[axis] * steps[axis];
                Some((start, size))
            });
            boxes.flat_map(move |(start, size)| self.tile(offsets, start, size))
        })
    }

    /// Cuts a box into panels of about one size. k changes fastest, then n.
    fn tile(
        self,
        offsets: [isize; 3],
        start: Sides,
        size: Sides,
    ) -> impl Iterator<Item = Panel> + use<'a> {
        let step: Sides = from_fn(|axis| {
            evenly(size[axis], self.size[axis])
                .next_multiple_of(Self::GRAIN)
                .min(self.size[axis])
                .max(1)
        });
        // A k of 0 still makes a panel.
        let counts: Sides =
            from_fn(|axis| size[axis].div_ceil(step[axis]).max(usize::from(axis == 4)));
        (0..counts.iter().product()).map(move |index: usize| {
            let faster = |axis: usize| counts[axis + 1..].iter().product::<usize>();
            let first: Sides = from_fn(|axis| index / faster(axis) % counts[axis] * step[axis]);
            let size = from_fn(|axis| step[axis].min(size[axis] - first[axis]));
            self.at(offsets, from_fn(|axis| start[axis] + first[axis]), size)
        })
    }
}

impl Panel {
    /// The layouts of A, B and C.
    pub fn layouts(&self) -> [Layout; 3] {
        [self.a, self.b, self.c].map(|block| block.layout)
    }
}

/// The length of the fewest equal parts of `len` that are at most `limit` long, or 1.
fn evenly(len: usize, limit: usize) -> usize {
    len.div_ceil(len.div_ceil(limit.max(1)).max(1))
}

#[cfg(test)]
mod tests {
    use crossgemm_broadcast::{Strided, output_shape};

    use super::*;

    fn matmul(a: &[usize], b: &[usize]) -> Matmul {
        let c = Strided::row_major(&output_shape(a, b).unwrap());
        Matmul::new(&Strided::row_major(a), &Strided::col_major(b), &c).unwrap()
    }

    /// The offsets in A, B and C of every term, sorted.
    fn terms(panels: impl Iterator<Item = Panel>) -> Vec<[usize; 3]> {
        let mut terms = Vec::new();
        for Panel { a, b, c, .. } in panels {
            let [outer, batch, m, n] = strided::axes(c.layout).0;
            let size = [outer, batch, m, n, a.layout.cols()];
            for index in 0..size.iter().product() {
                let place: Sides =
                    from_fn(|axis| index / size[..axis].iter().product::<usize>() % size[axis]);
                terms.push(from_fn(|operand| {
                    let (block, axes) = ([a, b, c][operand], AXES[operand]);
                    let (_, strides) = strided::axes(block.layout);
                    (0..4).fold(block.offset, |at, axis| {
                        at + place[axes[axis]] * strides[axis] as usize
                    })
                }));
            }
        }
        terms.sort_unstable();
        terms
    }

    #[test]
    fn any_panels_of_any_rows_make_every_term_once() {
        let shapes: [[&[usize]; 2]; 6] = [
            [&[37, 5], &[5, 23]],
            [&[9, 4, 5], &[9, 5, 6]],
            [&[9, 4, 5], &[5, 6]],
            [&[3, 1, 4, 5], &[7, 5, 2]],
            [&[2, 1, 3, 2, 3], &[4, 1, 3, 2]],
            [&[5], &[6, 5, 40]],
        ];
        for [a, b] in shapes {
            let matmul = matmul(a, b);
            let whole = Panels::whole(&matmul, false);
            let (wanted, rows) = (terms(whole.all()), whole.rows());
            assert_eq!(wanted.len(), rows * whole.whole[3] * whole.whole[4]);
            for size in [[1; 5], [2, 2, 3, 4, 2], [99; 5]] {
                let pieces = [0..1, 1..rows / 2 + 1, rows / 2 + 1..rows].into_iter();
                let panels = pieces.flat_map(|rows| Panels { size, ..whole }.of_rows(rows));
                assert_eq!(terms(panels), wanted, "{a:?} by {b:?} in {size:?}");
            }
        }
    }

    #[test]
    fn an_operand_keeps_to_its_limit() {
        let matmul = matmul(&[8, 100, 100], &[100, 30]);
        for (operand, limit, size) in [
            (0, 35_000, [1, 3, 100, 30, 100]),
            (0, 9999, [1, 1, 50, 30, 100]),
            (1, 80, [1, 8, 100, 1, 100]),
            (2, 700, [1, 1, 20, 30, 100]),
        ] {
            let mut panels = Panels::whole(&matmul, false);
            panels.fit(operand, limit);
            assert_eq!(panels.size, size);
        }
    }
}
