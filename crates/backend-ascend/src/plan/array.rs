//! Matrices in device memory as a plan names them, and which layouts the kernels can follow.

use crossgemm_api::backend::{Operand, Role, Spec};
use crossgemm_api::{DType, Layout};

use crate::kernel::{InputLayout, MatrixLayout, SEGMENT, ScaleLayout, type_code};

/// TLOAD's pitch into L1 is a 16-bit count of elements.
pub const MAX_LINE_PITCH: usize = 65535;

/// The pitch of the other transfers has 32 bits.
pub const MAX_ROW_BYTES: usize = i32::MAX as usize;

/// The memory that an address lies in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Base {
    /// The offset is a device address.
    Device,
    /// Those of the 8-bit types, which a device keeps.
    Codebooks,
    /// By its index in [`Plan::scratch`](super::Plan::scratch).
    Scratch(usize),
}

/// A signed number of bytes from the first element of a base.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    pub base: Base,
    pub offset: isize,
}

impl Address {
    pub fn plus(self, bytes: isize) -> Self {
        Self { offset: self.offset.wrapping_add(bytes), ..self }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Array {
    pub address: Address,
    pub dtype: DType,
    pub layout: Layout,
}

impl Array {
    pub fn new(operand: Operand) -> Self {
        let address = Address { base: Base::Device, offset: operand.ptr().addr() as isize };
        Self { address, dtype: operand.dtype(), layout: operand.layout() }
    }

    /// The operand of `role`, if the call has one.
    pub fn of(spec: &Spec, role: Role) -> Option<Self> {
        spec.operand(role).map(Self::new)
    }

    pub fn t(self) -> Self {
        Self { layout: self.layout.t(), ..self }
    }

    pub fn first_item(self) -> Self {
        Self { layout: self.layout.batched(1, 0), ..self }
    }

    /// The elements from one item to the next; 0 if there is only one matrix.
    pub fn item_pitch(self) -> i64 {
        if self.layout.batch() > 1 { self.layout.batch_stride() as i64 } else { 0 }
    }

    /// Each of its matrices once.
    pub fn distinct(self) -> Self {
        if self.item_pitch() == 0 { self.first_item() } else { self }
    }

    pub fn columns(self, start: usize, count: usize) -> Self {
        self.spaced_columns(start, count, 1)
    }

    pub fn every_other_column(self, start: usize) -> Self {
        self.spaced_columns(start, self.layout.cols() / 2, 2)
    }

    fn spaced_columns(self, start: usize, count: usize, step: isize) -> Self {
        let (whole, pitch) = (self.layout, self.layout.col_stride());
        let layout = Layout::strided(whole.rows(), count, whole.row_stride(), pitch * step);
        self.part(
            pitch.wrapping_mul(start as isize),
            layout.batched(whole.batch(), whole.batch_stride()),
        )
    }

    /// The array of `layout` that starts `elements` further on.
    pub fn part(self, elements: isize, layout: Layout) -> Self {
        let address = self.address.plus(elements.wrapping_mul(self.dtype.size() as isize));
        Self { address, layout, ..self }
    }

    fn has_adjacent_columns(self) -> bool {
        self.layout.col_stride() == 1 || self.layout.cols() == 1
    }

    /// How the cube's store and the epilogue see it, if they can follow it.
    pub fn rows(self) -> Option<MatrixLayout> {
        let (layout, most) = (self.layout, MAX_ROW_BYTES / self.dtype.size());
        let pitch = match layout.rows() {
            // One row has no pitch; any that covers a tile's width will do.
            1 => layout.cols().min(most),
            _ => usize::try_from(layout.row_stride()).ok().filter(|&p| p >= layout.cols())?,
        };
        (self.has_adjacent_columns() && pitch <= most).then_some(MatrixLayout {
            dtype: type_code(self.dtype)?,
            row_pitch: pitch as i64,
            batch_pitch: self.item_pitch(),
        })
    }

    /// [`Array::rows`] of an array that the plan has already made row-major.
    pub fn row_major(self) -> MatrixLayout {
        self.rows().expect("the planner passes only row-major arrays")
    }

    /// How TLOAD sees it, if it can follow it. Where both ways work, lines are as long as can be.
    pub fn lines(self) -> Option<InputLayout> {
        let along = |by_columns: bool| {
            let lines = if by_columns { self.t() } else { self };
            let layout = lines.layout;
            let pitch = if layout.rows() == 1 {
                layout.cols().min(SEGMENT) as isize
            } else {
                layout.row_stride()
            };
            let fits = (1..=MAX_LINE_PITCH as isize).contains(&pitch);
            (lines.has_adjacent_columns() && fits).then(|| InputLayout {
                by_columns: by_columns.into(),
                is_nz: 0,
                line_pitch: pitch as i64,
                segment_pitch: SEGMENT as i64,
                batch_pitch: layout.batch_stride() as i64,
            })
        };
        let columns_first = self.layout.cols() == 1;
        along(columns_first).or_else(|| along(!columns_first))
    }
}

/// The f32 scales of the lines of an input: the columns of B, or the rows of A.
#[derive(Clone, Copy, Debug)]
pub struct Scale {
    /// It has a row for each block of k.
    pub array: Array,
    /// As [`Spec::b_scale_columns`].
    pub columns: [usize; 3],
}

impl Scale {
    pub fn new(array: Array, columns: [usize; 3]) -> Self {
        // One scale for all lines is a block that holds them all.
        let is_one = array.layout.col_stride() == 0 || array.layout.cols() == 1;
        Self { array, columns: if is_one { [0, 1, 1 << 60] } else { columns } }
    }

    pub fn varies_along_k(&self) -> bool {
        self.array.layout.rows() > 1 && self.array.layout.row_stride() != 0
    }

    pub fn starting_at(self, line: usize) -> Self {
        let [first, step, block] = self.columns;
        Self { columns: [first + line * step, step, block], ..self }
    }

    pub fn layout(self) -> ScaleLayout {
        let (layout, [first, step, block]) = (self.array.layout, self.columns.map(|it| it as i64));
        let [k_pitch, pitch] = [layout.row_stride(), layout.col_stride()].map(|it| it as i64);
        ScaleLayout { batch_pitch: self.array.item_pitch(), k_pitch, pitch, first, step, block }
    }
}
