//! The matrices of a call, and the parts that they play.

use std::ops::Range;

use super::Features;
use crate::{DType, Layout, abi};

/// The part that an operand plays in a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Role {
    /// The left input.
    A,
    /// The right input.
    B,
    /// The output.
    C,
    /// The vector that is added to every row.
    Bias,
    /// The matrix that is added last.
    Residual,
    /// The second right input of a gated product.
    Up,
    /// The bias of that second product.
    UpBias,
    /// The scales of an 8-bit A.
    AScale,
    /// The scales of an 8-bit B, and of up.
    BScale,
    /// Where each group of rows ends.
    GroupEnds,
}

/// The length of an operand's rows or columns.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Side {
    M,
    N,
    K,
    /// The blocks of k that have scales of their own.
    KBlocks,
    /// Those of the columns of the whole weights, which a part of the call does not cut.
    ColumnBlocks,
    Groups,
    /// An operand with one row is the same for every item too, unless it is a group's bias.
    One,
}

/// What holds for a role in every call.
pub(crate) struct RoleRow {
    pub name: &'static str,
    pub(super) sides: [Side; 2],
    pub(super) feature: Features,
}

impl Role {
    /// Every role, in the order of `role as usize`.
    pub const ALL: &[Self] = &[
        Self::A,
        Self::B,
        Self::C,
        Self::Bias,
        Self::Residual,
        Self::Up,
        Self::UpBias,
        Self::AScale,
        Self::BScale,
        Self::GroupEnds,
    ];
    /// The number of roles, which later releases raise.
    #[doc(hidden)]
    pub const COUNT: usize = Self::ALL.len();

    #[inline(always)]
    pub(crate) const fn row(self) -> RoleRow {
        use Side::{ColumnBlocks, Groups, K, KBlocks, M, N, One};
        let (name, sides, feature) = match self {
            Self::A => ("A", [M, K], Features::empty()),
            Self::B => ("B", [K, N], Features::empty()),
            Self::C => ("C", [M, N], Features::empty()),
            Self::Bias => ("the bias", [One, N], Features::EPILOGUE),
            Self::Residual => ("the residual", [M, N], Features::RESIDUAL),
            Self::Up => ("B", [K, N], Features::GATED),
            Self::UpBias => ("the bias", [One, N], Features::GATED),
            Self::AScale => ("A's scale", [M, KBlocks], Features::SCALED),
            Self::BScale => ("B's scale", [KBlocks, ColumnBlocks], Features::SCALED),
            Self::GroupEnds => ("the groups' ends", [One, Groups], Features::GROUPED),
        };
        RoleRow { name, sides, feature }
    }
}

crate::options::named_enum! {
    /// Where an operand's elements are.
    Memory, "memory" {
        /// Ordinary memory of this process.
        Host = 0, "host";
        /// Memory of the device that gets the call.
        Device = 1, "device";
        /// What [`Engine::pack`](super::Engine::pack) made; see [`Problem`](super::Problem).
        Packed = 2, "packed";
    }
}

/// The address, type and layout of one matrix of a call. By itself it grants no access.
#[derive(Clone, Copy, Debug)]
pub struct Operand {
    pub(crate) first: *mut u8,
    pub(crate) dtype: DType,
    pub(crate) memory: Memory,
    pub(crate) layout: Layout,
}

// SAFETY: the pointer is only a number here; reading through it takes an `unsafe` block.
unsafe impl Send for Operand {}
// SAFETY: as above.
unsafe impl Sync for Operand {}

impl Operand {
    /// An operand for planning: in device memory, at the fully aligned address 0.
    #[inline]
    pub fn new(dtype: DType, layout: Layout) -> Self {
        Self { first: std::ptr::null_mut(), dtype, memory: Memory::Device, layout }
    }

    /// The same operand with element (0, 0, 0) at `first` in `memory`.
    #[inline]
    #[must_use]
    pub fn at(self, first: *mut u8, memory: Memory) -> Self {
        Self { first, memory, ..self }
    }

    /// The address of element (0, 0, 0). Only C may be written.
    #[inline]
    pub fn ptr(&self) -> *mut u8 {
        self.first
    }

    /// The element type.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Where the elements are.
    #[inline]
    pub fn memory(&self) -> Memory {
        self.memory
    }

    /// The shape and strides.
    #[inline]
    pub fn layout(&self) -> Layout {
        self.layout
    }

    /// The same operand with a length of 1 on each batch axis that repeats one matrix.
    #[doc(hidden)]
    #[must_use]
    pub fn distinct(mut self) -> Self {
        for axis in [0, 1].into_iter().filter(|&axis| self.layout.strides[axis] == 0) {
            self.layout.shape[axis] = self.layout.shape[axis].min(1);
        }
        self
    }

    /// The part in `range` along one of the four axes.
    pub(crate) fn slice(mut self, axis: usize, range: Range<usize>) -> Self {
        let elements = (range.start as isize).wrapping_mul(self.layout.strides[axis]);
        self.first = self.first.wrapping_offset(elements.wrapping_mul(self.dtype.size() as isize));
        self.layout.shape[axis] = range.len();
        self
    }

    /// Whether it has elements in host memory, at addresses that are not multiples of their size.
    #[inline(always)]
    pub(crate) fn is_misaligned(&self) -> bool {
        self.first.addr() & (self.dtype.size() - 1) != 0
            && self.memory == Memory::Host
            && !self.layout.is_empty()
    }

    /// The C structure, and the outer stride that it has no room for.
    #[inline(always)]
    pub(super) fn to_abi(self) -> (abi::Operand, i64) {
        let [outer_stride, batch_stride, row_stride, col_stride] =
            self.layout.canonical().strides.map(|s| s as _);
        let (data, dtype, memory) = (self.first.cast(), self.dtype as u32, self.memory as u32);
        (abi::Operand { data, dtype, memory, batch_stride, row_stride, col_stride }, outer_stride)
    }

    #[inline(always)]
    pub(super) fn from_abi(raw: &abi::Operand, outer_stride: i64, shape: [usize; 4]) -> Self {
        let strides = [outer_stride, raw.batch_stride, raw.row_stride, raw.col_stride];
        Self {
            first: raw.data.cast(),
            // `Spec::from_abi` has refused unknown codes.
            dtype: DType::from_code(raw.dtype).unwrap_or(DType::F32),
            memory: Memory::from_code(raw.memory).unwrap_or(Memory::Host),
            layout: Layout { shape, strides: strides.map(|s| s as isize) },
        }
    }
}
