//! Matrices in device memory as a plan names them, and which layouts the kernels can follow.

use crossgemm_api::backend::{Operand, Role, Spec};
use crossgemm_api::{DType, Layout};

use crate::kernel::{InputLayout, MatrixLayout, SEGMENT, type_code};

/// TLOAD's pitch into L1 is a 16-bit count of elements.
pub const MAX_LINE_PITCH: usize = 65535;

/// The pitch of the other transfers has 32 bits.
pub const MAX_ROW_BYTES: usize = i32::MAX as usize;

/// The memory that an address lies in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Base {
    Operand(Role),
    /// By its index in [`Plan::scratch`](super::Plan::scratch).
    Scratch(usize),
}

/// A signed number of bytes from the first element of a base.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    pub base: Base,
    pub offset: isize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Array {
    pub address: Address,
    pub dtype: DType,
    pub layout: Layout,
}

impl Array {
    pub fn new(operand: Operand, role: Role) -> Self {
        let address = Address { base: Base::Operand(role), offset: 0 };
        Self { address, dtype: operand.dtype(), layout: operand.layout() }
    }

    /// The operand of `role`, if the call uses it.
    pub fn of(spec: &Spec, role: Role) -> Option<Self> {
        let is_used = spec.k() > 0 || !matches!(role, Role::A | Role::B);
        spec.operand(role).filter(|_| is_used).map(|operand| Self::new(operand, role))
    }

    pub fn t(self) -> Self {
        Self { layout: self.layout.t(), ..self }
    }

    pub fn first_item(self) -> Self {
        Self { layout: self.layout.batched(1, 0), ..self }
    }

    /// The array of `layout` that starts `elements` further on.
    pub fn part(self, elements: isize, layout: Layout) -> Self {
        let offset = self.address.offset + elements * self.dtype.size() as isize;
        Self { address: Address { offset, ..self.address }, layout, ..self }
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
            batch_pitch: layout.batch_stride() as i64,
        })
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
                line_pitch: pitch as i64,
                segment_pitch: SEGMENT as i64,
                batch_pitch: layout.batch_stride() as i64,
            })
        };
        let columns_first = self.layout.cols() == 1;
        along(columns_first).or_else(|| along(!columns_first))
    }
}
