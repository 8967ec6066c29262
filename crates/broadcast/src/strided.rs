//! Arrays with any number of axes.

use std::fmt;
use std::ops::Range;

use crossgemm_api::{Error, Layout, Result};
use smallvec::{SmallVec, smallvec};

/// The lengths of an array's axes.
pub type Shape = SmallVec<[usize; 4]>;

/// Prints a shape as Python does: `(2, 3)`, `(2,)` or `()`.
#[derive(Clone, Copy, Debug)]
pub struct Tuple<'a>(pub &'a [usize]);

impl fmt::Display for Tuple<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lengths: Vec<_> = self.0.iter().map(usize::to_string).collect();
        write!(f, "({}{})", lengths.join(", "), if lengths.len() == 1 { "," } else { "" })
    }
}

/// The shape of an array and its signed strides, in elements.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Strided {
    shape: Shape,
    strides: SmallVec<[isize; 4]>,
}

impl Strided {
    /// An array with these axes, each a length and a stride.
    #[inline]
    pub fn new(axes: impl IntoIterator<Item = (usize, isize)>) -> Self {
        let mut array = Self::default();
        array.extend(axes);
        array
    }

    /// Adds axes after the last.
    #[inline]
    pub fn extend(&mut self, axes: impl IntoIterator<Item = (usize, isize)>) {
        for (len, stride) in axes {
            self.shape.push(len);
            self.strides.push(stride);
        }
    }

    /// A dense array whose last axis is the fastest: C order.
    #[inline]
    pub fn row_major(shape: &[usize]) -> Self {
        Self::dense(shape, (0..shape.len()).rev())
    }

    /// A dense array whose first axis is the fastest: Fortran order.
    pub fn col_major(shape: &[usize]) -> Self {
        Self::dense(shape, 0..shape.len())
    }

    #[inline]
    fn dense(shape: &[usize], fastest_first: impl Iterator<Item = usize>) -> Self {
        let (mut strides, mut step) = (smallvec![0; shape.len()], 1isize);
        for axis in fastest_first {
            strides[axis] = step;
            step = step.saturating_mul(shape[axis].try_into().unwrap_or(isize::MAX));
        }
        Self { shape: Shape::from_slice(shape), strides }
    }

    /// The length of each axis.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The stride of each axis.
    #[inline]
    pub fn strides(&self) -> &[isize] {
        &self.strides
    }

    /// The length and stride of each axis.
    #[inline]
    pub fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, isize)> {
        self.shape.iter().copied().zip(self.strides.iter().copied())
    }

    /// The number of elements, or `None` if it overflows `isize`.
    #[inline]
    pub fn count(&self) -> Option<usize> {
        if self.shape.contains(&0) {
            return Some(0);
        }
        let count = self.shape.iter().try_fold(1usize, |count, &len| count.checked_mul(len));
        count.filter(|&count| isize::try_from(count).is_ok())
    }

    /// The smallest range of offsets that holds every element, or `None` if it overflows `isize`.
    #[inline]
    pub fn span(&self) -> Option<Range<isize>> {
        if self.shape.contains(&0) {
            return Some(0..0);
        }
        let span = self.axes().try_fold(0..1isize, |span, (len, stride)| {
            let reach = isize::try_from(len - 1).ok()?.checked_mul(stride)?;
            Some(span.start.checked_add(reach.min(0))?..span.end.checked_add(reach.max(0))?)
        })?;
        span.end.checked_sub(span.start).map(|_| span)
    }

    /// The same elements with the last two axes swapped. A vector stays as it is.
    #[must_use]
    pub fn t(mut self) -> Self {
        if let Some(rows) = self.shape.len().checked_sub(2) {
            self.shape.swap(rows, rows + 1);
            self.strides.swap(rows, rows + 1);
        }
        self
    }

    /// The same elements repeated to fill `shape`, as `numpy.broadcast_to` does.
    pub fn broadcast_to(&self, shape: &[usize]) -> Result<Self> {
        let fits = |(&own, &len): (&usize, &usize)| own == len || own == 1;
        let mut pairs = self.shape.iter().rev().zip(shape.iter().rev());
        if self.shape.len() > shape.len() || !pairs.all(fits) {
            let (own, shape) = (Tuple(&self.shape), Tuple(shape));
            return Err(Error::invalid(format!("the shape {own} does not broadcast to {shape}")));
        }
        let axis = |(axis, &len)| (len, self.stride_from_end(shape.len() - 1 - axis));
        Ok(Self::new(shape.iter().enumerate().map(axis)))
    }

    /// The stride of the axis that has `later` axes after it; 0 if it is absent or of length 1.
    #[inline]
    pub(crate) fn stride_from_end(&self, later: usize) -> isize {
        match self.shape.len().checked_sub(later + 1) {
            Some(axis) if self.shape[axis] != 1 => self.strides[axis],
            _ => 0,
        }
    }
}

impl From<Layout> for Strided {
    /// The three axes of a batch: items, rows and columns.
    fn from(layout: Layout) -> Self {
        Self::new([
            (layout.batch(), layout.batch_stride()),
            (layout.rows(), layout.row_stride()),
            (layout.cols(), layout.col_stride()),
        ])
    }
}
