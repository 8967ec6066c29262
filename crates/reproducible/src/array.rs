//! The addresses of an operand's elements.

use crossgemm_api::DType;
use crossgemm_api::backend::Operand;

/// A batch of matrices, addressed by item, row and column. By itself it grants no access.
#[derive(Clone, Copy, Debug)]
pub struct Array {
    first: *mut u8,
    dtype: DType,
    strides: [isize; 3],
    /// Items count through both batch axes: the length of the inner one, and the outer stride.
    outer: (usize, isize),
    /// If the rows lie in groups: the rows in each, and the elements from one to the next.
    groups: Option<(usize, isize)>,
}

// SAFETY: the pointer is only a number here; reading through it takes an `unsafe` block.
unsafe impl Send for Array {}
// SAFETY: as above.
unsafe impl Sync for Array {}

impl Array {
    pub(crate) fn of(operand: Operand) -> Self {
        let layout = operand.layout();
        let strides = [layout.batch_stride(), layout.row_stride(), layout.col_stride()];
        Self {
            first: operand.ptr(),
            dtype: operand.dtype(),
            strides,
            outer: (usize::MAX, layout.outer_stride()),
            groups: None,
        }
    }

    /// Bᵀ, of a B that is packed at `first` in panels of `width` columns. Each panel is row-major,
    /// and the panels of all the items follow each other, `item_stride` elements to an item.
    pub fn packed(
        first: *mut u8,
        dtype: DType,
        k: usize,
        width: usize,
        item_stride: isize,
    ) -> Self {
        let groups = Some((width, (k * width) as isize));
        Self {
            first,
            dtype,
            strides: [item_stride, 1, width as isize],
            outer: (usize::MAX, 0),
            groups,
        }
    }

    pub(crate) fn with_inner_batch(self, length: usize) -> Self {
        Self { outer: (length.max(1), self.outer.1), ..self }
    }

    /// Whether every item is the same matrix.
    pub(crate) fn is_shared(&self) -> bool {
        self.strides[0] == 0 && self.outer.1 == 0
    }

    pub(crate) fn transposed(mut self) -> Self {
        self.strides.swap(1, 2);
        self
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The elements from one item, row and column to the next. The items of a panel in device
    /// memory are evenly spaced.
    pub fn strides(&self) -> [isize; 3] {
        self.strides
    }

    /// Whether the columns of a row are closer together than the rows.
    pub fn is_by_rows(&self) -> bool {
        let [_, row, col] = self.strides.map(isize::unsigned_abs);
        col <= row || row == 0
    }

    /// The address of an element.
    #[inline]
    pub fn at(&self, [item, row, col]: [usize; 3]) -> *mut u8 {
        let (group, row, group_stride) = match self.groups {
            Some((rows, stride)) => (row / rows, row % rows, stride),
            None => (0, row, 0),
        };
        let ([item_stride, row_stride, col_stride], (batch, outer_stride)) =
            (self.strides, self.outer);
        let (outer, item) = if item < batch { (0, item) } else { (item / batch, item % batch) };
        let offset = [
            (outer, outer_stride),
            (item, item_stride),
            (group, group_stride),
            (row, row_stride),
            (col, col_stride),
        ]
        .map(|(index, stride)| stride.wrapping_mul(index as isize))
        .into_iter()
        .fold(0, isize::wrapping_add);
        self.first.wrapping_offset(offset.wrapping_mul(self.dtype.size() as isize))
    }

    /// How many rows from this one on are evenly spaced.
    #[inline]
    pub(crate) fn even_rows(&self, row: usize) -> usize {
        self.groups.map_or(usize::MAX, |(rows, _)| rows - row % rows)
    }
}
