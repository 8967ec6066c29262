//! The form that an operand takes in a copy: dense lines along its faster axis.

use std::ops::Range;

use crossgemm_api::Layout;
use crossgemm_api::backend::{Memory, Operand};
use crossgemm_api::strided::{Strides, dense};

/// The elements from one line to the next, given a line's length and an element's size.
pub type Pitch = fn(usize, usize) -> usize;

/// The pitch of lines that follow each other.
pub const UNPADDED: Pitch = |length, _| length;

/// Lines shorter than this many bytes are never padded, which would multiply their size.
const PADDED_FROM: usize = 16;

/// An operand, and the layout of its copy. A broadcast matrix is copied once.
#[derive(Clone, Copy, Debug)]
pub struct Staging {
    original: Operand,
    /// From the original to the copy, with the lines along the last axis.
    strides: Strides<4>,
    by_column: bool,
}

impl Staging {
    /// The copy of `operand` whose lines are `pitch` apart.
    pub fn of(operand: Operand, pitch: Pitch) -> Self {
        let layout = operand.layout();
        let [down, across] = [layout.row_stride(), layout.col_stride()].map(isize::unsigned_abs);
        let by_column = layout.rows() > 1 && (layout.cols() == 1 || (down < across && down != 0));
        let (layout, size) = (operand.distinct().layout(), operand.dtype().size());
        let lines = if by_column { layout.t() } else { layout };
        let shape @ [.., length] = [lines.outer_batch(), lines.batch(), lines.rows(), lines.cols()];
        let from =
            [lines.outer_stride(), lines.batch_stride(), lines.row_stride(), lines.col_stride()];
        let padded = shape[..3] != [1; 3] && length.saturating_mul(size) >= PADDED_FROM;
        let pitch = if padded { pitch(length, size) } else { length };
        let to = dense([shape[0], shape[1], shape[2], pitch]);
        Self { original: operand, strides: Strides { shape, from, to }, by_column }
    }

    /// The size of the copy.
    pub fn bytes(&self) -> usize {
        let factors = [self.strides.shape[0], self.strides.to[0] as usize];
        factors.into_iter().fold(self.original.dtype().size(), usize::saturating_mul)
    }

    /// The operand that the copy is, once it lies at `first`.
    pub fn at(&self, first: *mut u8, memory: Memory) -> Operand {
        let Strides { shape, to, .. } = self.strides;
        let lines = Layout::strided(shape[2], shape[3], to[2], 1);
        let lines = lines.batched(shape[1], to[1]).outer_batched(shape[0], to[0]);
        let layout = if self.by_column { lines.t() } else { lines };
        Operand::new(self.original.dtype(), layout).at(first, memory)
    }

    /// Each run of elements that are adjacent on both sides: its address in the original, its byte
    /// offset in the copy, and its bytes.
    pub fn runs(&self) -> impl Iterator<Item = (*mut u8, usize, usize)> + use<> {
        let (first, size) = (self.original.ptr(), self.original.dtype().size());
        self.strides.runs(self.strides.all()).map(move |(from, to, len)| {
            (first.wrapping_offset(from * size as isize), to as usize * size, len * size)
        })
    }

    /// Fills `piece`, which holds the `bytes` of the copy, from the original. Padding is skipped.
    ///
    /// # Safety
    ///
    /// `bytes` are whole elements of the copy. The original can be read, and the piece written.
    pub unsafe fn gather(&self, bytes: Range<usize>, piece: *mut u8) {
        let (size, copy) = (self.original.dtype().size(), piece.wrapping_sub(bytes.start));
        // SAFETY: the caller's promise.
        unsafe { self.strides.copy(size, self.elements(bytes), self.original.ptr(), copy) }
    }

    /// The reverse of [`Staging::gather`].
    ///
    /// # Safety
    ///
    /// `bytes` are whole elements of the copy. The piece can be read, and the original written.
    pub unsafe fn scatter(&self, bytes: Range<usize>, piece: *const u8) {
        let (size, copy) = (self.original.dtype().size(), piece.wrapping_sub(bytes.start));
        let back = Strides { from: self.strides.to, to: self.strides.from, ..self.strides };
        // SAFETY: the caller's promise.
        unsafe { back.copy(size, self.elements(bytes), copy, self.original.ptr()) }
    }

    /// The numbers of the elements that lie within `bytes` of the copy.
    fn elements(&self, bytes: Range<usize>) -> Range<usize> {
        let (length, pitch) = (self.strides.shape[3], self.strides.to[2] as usize);
        let before = |byte: usize| {
            let place = byte / self.original.dtype().size();
            place / pitch * length + length.min(place % pitch)
        };
        before(bytes.start)..before(bytes.end)
    }
}
