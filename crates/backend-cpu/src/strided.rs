//! A strided matrix in memory, with its type erased.

/// The address of element (0, 0) and the strides, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Strided {
    pub origin: *mut u8,
    pub row: isize,
    pub column: isize,
}

impl Strided {
    /// Rows `row` bytes apart, of consecutive elements of `size` bytes.
    #[inline(always)]
    pub fn rows(origin: *mut u8, row: usize, size: usize) -> Self {
        Self { origin, row: row as isize, column: size as isize }
    }

    #[inline(always)]
    pub fn at(self, row: usize, column: usize) -> *mut u8 {
        let (down, across) =
            (self.row.wrapping_mul(row as isize), self.column.wrapping_mul(column as isize));
        self.origin.wrapping_offset(down.wrapping_add(across))
    }

    /// The part that starts at an element.
    #[inline(always)]
    pub fn starting_at(self, row: usize, column: usize) -> Self {
        Self { origin: self.at(row, column), ..self }
    }

    #[inline(always)]
    pub fn shifted(self, bytes: isize) -> Self {
        Self { origin: self.origin.wrapping_offset(bytes), ..self }
    }

    #[inline(always)]
    pub fn transposed(self) -> Self {
        Self { origin: self.origin, row: self.column, column: self.row }
    }
}
