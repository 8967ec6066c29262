//! Weights whose rows come from several tensors, and one matrix of such a stack.

use std::sync::Arc;

use crossgemm_api::quant::{Rows, Scheme, Source};
use crossgemm_api::{Error, Result};

use crate::weight::Floats;

/// Each of the `parts`, which end at `ends`, that has some of `count` things from `first` on: its index,
/// and the start and the number of those within it.
fn overlaps(ends: &[usize], first: usize, count: usize) -> impl Iterator<Item = [usize; 3]> {
    let part = move |index: usize| {
        let start = if index == 0 { 0 } else { ends[index - 1] };
        let (from, to) = (first.max(start), (first + count).min(ends[index]));
        (from < to).then(|| [index, from - start, to - from])
    };
    (ends.partition_point(|&end| end <= first)..ends.len()).map_while(part)
}

fn running_sums(lengths: impl Iterator<Item = usize>) -> Vec<usize> {
    let add = |sum: &mut usize, length| {
        *sum += length;
        Some(*sum)
    };
    lengths.scan(0, add).collect()
}

/// Dense tensors, one after another.
pub(crate) struct Pieces<'a> {
    pieces: Vec<Floats<'a>>,
    ends: Vec<usize>,
}

impl<'a> Pieces<'a> {
    pub fn new(pieces: &[Floats<'a>]) -> Self {
        let ends =
            running_sums(pieces.iter().map(|Floats(dtype, bytes)| bytes.len() / dtype.size()));
        Self { pieces: pieces.to_vec(), ends }
    }

    /// The pieces that make `count` elements from `first` on.
    pub fn part(&self, first: usize, count: usize) -> impl Iterator<Item = Floats<'a>> {
        overlaps(&self.ends, first, count).map(|[index, start, count]| {
            let Floats(dtype, bytes) = self.pieces[index];
            Floats(dtype, &bytes[start * dtype.size()..][..count * dtype.size()])
        })
    }

    /// Fills `values` from element `first` on.
    pub fn read(&self, first: usize, mut values: &mut [f32]) {
        for [index, start, count] in overlaps(&self.ends, first, values.len()) {
            let own;
            (own, values) = values.split_at_mut(count);
            self.pieces[index].read(start, own);
        }
    }
}

/// Quantised sources of one k, one after another, as so many equal matrices.
pub(crate) struct Stack<'a> {
    parts: Vec<Arc<dyn Source + 'a>>,
    ends: Vec<usize>,
    matrices: usize,
    column_order: Option<Vec<u32>>,
}

impl<'a> Stack<'a> {
    pub fn new(parts: Vec<Arc<dyn Source + 'a>>, matrices: usize) -> Result<Self> {
        let (ends, k) =
            (running_sums(parts.iter().map(|part| part.shape()[0])), parts[0].shape()[1]);
        if parts.iter().any(|part| part.scheme() != parts[0].scheme()) {
            return Err(Error::unsupported(
                "cannot stack weights whose groups or scales differ in kind",
            ));
        }
        let (n, mut column_order) = (ends[ends.len() - 1] / matrices.max(1), None);
        if parts.iter().any(|part| part.column_order().is_some()) {
            let (all, in_order) = (column_order.insert(Vec::new()), Vec::from_iter(0..k as u32));
            for matrix in 0..matrices {
                let order =
                    |[index, ..]: [usize; 3]| parts[index].column_order().unwrap_or(&in_order);
                let orders = Vec::from_iter(overlaps(&ends, matrix * n, n).map(order));
                if orders.windows(2).any(|pair| pair[0] != pair[1]) {
                    let why =
                        "cannot join weights whose columns are in different orders (act-order)";
                    return Err(Error::unsupported(why));
                }
                all.extend(orders.into_iter().take(1).flatten());
            }
        }
        Ok(Self { parts, ends, matrices, column_order })
    }
}

impl Source for Stack<'_> {
    fn shape(&self) -> [usize; 2] {
        [self.ends[self.ends.len() - 1], self.parts[0].shape()[1]]
    }

    fn matrices(&self) -> usize {
        self.matrices
    }

    fn scheme(&self) -> Scheme {
        self.parts[0].scheme()
    }

    fn column_order(&self) -> Option<&[u32]> {
        self.column_order.as_deref()
    }

    fn read(&self, first: usize, mut rows: Rows) -> Result<()> {
        for [index, start, count] in overlaps(&self.ends, first, rows.count) {
            self.parts[index].read(start, rows.split_off(count))?;
        }
        Ok(())
    }
}

/// Matrix `index` of a stack whose matrices have `n` rows.
pub(crate) struct Expert<'a> {
    pub stack: Arc<dyn Source + 'a>,
    pub index: usize,
    pub n: usize,
}

impl Source for Expert<'_> {
    fn shape(&self) -> [usize; 2] {
        [self.n, self.stack.shape()[1]]
    }

    fn scheme(&self) -> Scheme {
        self.stack.scheme()
    }

    fn column_order(&self) -> Option<&[u32]> {
        self.stack.column_order()?.chunks(self.shape()[1]).nth(self.index)
    }

    fn read(&self, first: usize, rows: Rows) -> Result<()> {
        self.stack.read(self.index * self.n + first, rows)
    }
}

/// A matrix whose row i is row `order[i]` of another.
pub(crate) struct Reordered<'a> {
    pub matrix: Arc<dyn Source + 'a>,
    pub order: Vec<usize>,
}

impl Source for Reordered<'_> {
    fn shape(&self) -> [usize; 2] {
        [self.order.len(), self.matrix.shape()[1]]
    }

    fn scheme(&self) -> Scheme {
        self.matrix.scheme()
    }

    fn column_order(&self) -> Option<&[u32]> {
        self.matrix.column_order()
    }

    fn read(&self, first: usize, mut rows: Rows) -> Result<()> {
        let wanted = &self.order[first..][..rows.count];
        wanted.iter().try_for_each(|&row| self.matrix.read(row, rows.split_off(1)))
    }
}
