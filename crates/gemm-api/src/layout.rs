//! Shapes and strides.

use std::fmt;
use std::ops::Range;

/// The shape of a matrix, or of a batch of them, and its signed strides in elements.
///
/// Element `(item, row, col)` lies `item·batch_stride + row·row_stride + col·col_stride` elements
/// from element `(0, 0, 0)`. [`Layout::outer_batched`] puts a second batch axis in front.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    /// The outer batch, the batch, the rows and the columns.
    pub(crate) shape: [usize; 4],
    pub(crate) strides: [isize; 4],
}

impl Layout {
    /// One matrix with any strides.
    #[inline]
    pub const fn strided(rows: usize, cols: usize, row_stride: isize, col_stride: isize) -> Self {
        Self { shape: [1, 1, rows, cols], strides: [0, 0, row_stride, col_stride] }
    }

    /// One dense matrix, stored row after row.
    #[inline]
    pub const fn row_major(rows: usize, cols: usize) -> Self {
        Self::strided(rows, cols, clamped(cols), 1)
    }

    /// One dense matrix, stored column after column.
    #[inline]
    pub const fn col_major(rows: usize, cols: usize) -> Self {
        Self::row_major(cols, rows).t()
    }

    /// `count` such matrices, `stride` elements apart. A stride of 0 repeats one matrix. This
    /// replaces the batch that the layout had.
    #[inline]
    #[must_use]
    pub const fn batched(mut self, count: usize, stride: isize) -> Self {
        self.shape[1] = count;
        self.strides[1] = stride;
        self
    }

    /// `count` such matrices, `rows·cols` elements apart; or `count` such batches, end to end.
    #[inline]
    #[must_use]
    pub const fn stacked(self, count: usize) -> Self {
        match self.batch() {
            1 => self.batched(count, clamped(self.rows().saturating_mul(self.cols()))),
            batch => self.batched(count.saturating_mul(batch), self.batch_stride()),
        }
    }

    /// `count` such batches, `stride` elements apart: a second batch axis, such as the sequences
    /// around attention's heads. Each of the two axes is broadcast by itself.
    #[inline]
    #[must_use]
    pub const fn outer_batched(mut self, count: usize, stride: isize) -> Self {
        self.shape[0] = count;
        self.strides[0] = stride;
        self
    }

    /// The transpose of each matrix.
    #[inline]
    #[must_use]
    pub const fn t(self) -> Self {
        let Self { shape: [o, b, r, c], strides: [os, bs, rs, cs] } = self;
        Self { shape: [o, b, c, r], strides: [os, bs, cs, rs] }
    }

    /// The number of batches.
    #[inline]
    pub const fn outer_batch(&self) -> usize {
        self.shape[0]
    }

    /// Elements from one batch to the next.
    #[inline]
    pub const fn outer_stride(&self) -> isize {
        self.strides[0]
    }

    /// The number of matrices in a batch.
    #[inline]
    pub const fn batch(&self) -> usize {
        self.shape[1]
    }

    /// Rows of each matrix.
    #[inline]
    pub const fn rows(&self) -> usize {
        self.shape[2]
    }

    /// Columns of each matrix.
    #[inline]
    pub const fn cols(&self) -> usize {
        self.shape[3]
    }

    /// Elements from one matrix to the next.
    #[inline]
    pub const fn batch_stride(&self) -> isize {
        self.strides[1]
    }

    /// Elements from one row to the next.
    #[inline]
    pub const fn row_stride(&self) -> isize {
        self.strides[2]
    }

    /// Elements from one column to the next.
    #[inline]
    pub const fn col_stride(&self) -> isize {
        self.strides[3]
    }

    /// Whether there are no elements.
    #[inline]
    pub const fn is_empty(&self) -> bool {
        self.outer_batch() == 0 || self.batch() == 0 || self.rows() == 0 || self.cols() == 0
    }

    /// The smallest range of offsets that holds every element, or `None` if it overflows `isize`.
    #[inline(always)]
    pub fn span(&self) -> Option<Range<isize>> {
        if self.is_empty() {
            return Some(0..0);
        }
        let (mut low, mut high) = (0isize, 1isize);
        for axis in 0..4 {
            let last = isize::try_from(self.shape[axis] - 1).ok()?;
            let reach = last.checked_mul(self.strides[axis])?;
            low = low.checked_add(reach.min(0))?;
            high = high.checked_add(reach.max(0))?;
        }
        high.checked_sub(low).map(|_| low..high)
    }

    /// The dense row-major layout of this matrix times `right`, if their shapes fit.
    pub fn product(self, right: Self) -> crate::Result<Self> {
        let [outer, batch] = [0, 1]
            .map(|axis| if self.shape[axis] == 1 { right.shape[axis] } else { self.shape[axis] });
        let product = Self::dense([outer, batch, self.rows(), right.cols()]);
        crate::validate::shapes(&self, &right, &product).map(|()| product)
    }

    /// Dense row-major matrices, one after another.
    #[inline]
    pub(crate) fn dense([outer, batch, rows, cols]: [usize; 4]) -> Self {
        let one = Self::row_major(rows, cols).stacked(batch);
        let stride = one.batch_stride().saturating_mul(clamped(batch));
        one.outer_batched(outer, if outer == 1 { 0 } else { stride })
    }

    /// The number of elements, or `None` if it overflows.
    #[inline(always)]
    pub(crate) fn len(&self) -> Option<usize> {
        if self.is_empty() {
            return Some(0);
        }
        let [outer, batch, rows, cols] = self.shape;
        outer.checked_mul(batch)?.checked_mul(rows)?.checked_mul(cols)
    }

    /// The strides for a message, which leaves out an outer batch of 1.
    pub(crate) fn shown_strides(&self) -> &[isize] {
        &self.strides[usize::from(self.outer_batch() == 1)..]
    }

    /// Whether each axis steps over all the faster ones, which proves that no element repeats.
    #[inline(always)]
    pub(crate) fn is_unique(&self) -> bool {
        let steps = self.strides.map(isize::unsigned_abs);
        for axis in 0..4 {
            let mut reach = 0usize;
            for other in 0..4 {
                if self.shape[other] > 1 && (steps[other], other) < (steps[axis], axis) {
                    reach =
                        reach.saturating_add(steps[other].saturating_mul(self.shape[other] - 1));
                }
            }
            if self.shape[axis] > 1 && steps[axis] <= reach {
                return self.is_empty();
            }
        }
        true
    }

    /// The same elements, with the free stride of each length-1 axis set as in a dense matrix.
    #[inline]
    pub(crate) fn canonical(mut self) -> Self {
        let [outer, batch, rows, cols] = self.shape;
        if outer <= 1 {
            self.strides[0] = 0;
        }
        if batch <= 1 {
            self.strides[1] = 0;
        }
        if cols <= 1 {
            self.strides[3] = 1;
        }
        if rows <= 1 {
            self.strides[2] = if self.strides[3] == 1 { clamped(cols) } else { 1 };
        }
        self
    }
}

/// `length` as a stride. One that does not fit makes [`Layout::span`] overflow if it is ever used.
#[inline]
const fn clamped(length: usize) -> isize {
    if length > isize::MAX as usize { isize::MAX } else { length as isize }
}

impl fmt::Display for Layout {
    /// Prints the shape: `2×3`, or `5×2×3` for a batch.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.outer_batch() != 1 {
            write!(f, "{}×{}×", self.outer_batch(), self.batch())?;
        } else if self.batch() != 1 {
            write!(f, "{}×", self.batch())?;
        }
        write!(f, "{}×{}", self.rows(), self.cols())
    }
}
