//! Cutting a call into parts, and folding its batch axes. Both go by the list of operands.

use std::ops::Range;

use super::operand::Side;
use super::{Memory, Operand, Role, Spec};

/// The axes of [`Spec::extent`]. An operand that varies along one has it in the same place.
const OUTER: usize = 0;
const BATCH: usize = 1;
const ROWS: usize = 2;
const COLS: usize = 3;

impl Spec<'_> {
    /// For each axis of [`Spec::extent`], whether a step along it meets other elements of `role`.
    pub fn varies(&self, role: Role) -> [bool; 4] {
        let Some(operand) = self.operand(role) else { return [false; 4] };
        let ([rows, cols], strides) = (role.row().sides, operand.layout.strides);
        [strides[OUTER] != 0, strides[BATCH] != 0, rows == Side::M, cols == Side::N]
    }

    /// The call that computes one box of C, given as a range on each axis of [`Spec::extent`]. It
    /// has the matching part of every operand, all of k, and every option.
    ///
    /// # Panics
    ///
    /// If the box is not within C, or would cut packed weights.
    #[must_use]
    pub fn part(&self, ranges: [Range<usize>; 4]) -> Self {
        let whole = self.extent();
        let within =
            |(range, len): (&Range<usize>, usize)| range.start <= range.end && range.end <= len;
        assert!(ranges.iter().zip(whole).all(within), "{ranges:?} is not within {whole:?}");
        self.reshaped(ranges.each_ref().map(Range::len), |role, operand| {
            let varies = self.varies(role);
            for axis in (0..4).filter(|&axis| varies[axis] && ranges[axis].len() < whole[axis]) {
                assert!(operand.memory != Memory::Packed, "packed weights cannot be cut");
                let step = operand.layout.strides[axis].wrapping_mul(operand.dtype.size() as isize);
                let bytes = step.wrapping_mul(ranges[axis].start as isize);
                operand.first = operand.first.wrapping_offset(bytes);
            }
        })
    }

    /// The same call with as few batch axes as the strides allow, if that is another call. A batch
    /// that shares B joins m, one that shares A joins n, and the outer batch joins the inner one.
    #[inline]
    pub(crate) fn folded(&self) -> Option<Self> {
        if self.is_empty() || (self.outer_batch() == 1 && self.batch() == 1) {
            return None;
        }
        // Once one batch axis has joined a side, the other may follow it.
        let into = |side| [(BATCH, side), (OUTER, side), (BATCH, side)];
        let joins = into(ROWS).into_iter().chain(into(COLS)).chain([(OUTER, BATCH)]);
        joins.fold(None, |spec: Option<Self>, (from, into)| {
            spec.as_ref().unwrap_or(self).joined(from, into).or(spec)
        })
    }

    /// The call with the batch axis `from` made part of `into`, if every operand is evenly spaced
    /// along the two.
    fn joined(&self, from: usize, into: usize) -> Option<Self> {
        let mut extent = self.extent();
        let (outside, inside) = (extent[from], extent[into]);
        let is_even = |(role, operand): (Role, Operand)| {
            let (varies, strides) = (self.varies(role), operand.layout.strides);
            if operand.memory == Memory::Packed && (varies[from] || varies[into]) {
                false
            } else if into == BATCH || varies[into] {
                inside == 1 || strides[into].checked_mul(inside as isize) == Some(strides[from])
            } else {
                !varies[from]
            }
        };
        // A row's bits may depend on n.
        let alters_bits = into == COLS && self.batch_invariant();
        if outside == 1 || alters_bits || !self.operands().all(is_even) {
            return None;
        }
        (extent[from], extent[into]) = (1, outside.checked_mul(inside)?);
        Some(self.reshaped(extent, |role, operand| {
            if inside == 1 && (into == BATCH || self.varies(role)[into]) {
                operand.layout.strides[into] = operand.layout.strides[from];
            }
        }))
    }

    /// The same call with the shorter batch axis outside, where that is possible.
    pub(crate) fn shorter_axis_outside(&self) -> Self {
        let [outer, batch, m, n] = self.extent();
        if outer <= batch || self.b().memory == Memory::Packed {
            return *self;
        }
        self.reshaped([batch, outer, m, n], |_, operand| operand.layout.strides.swap(OUTER, BATCH))
    }

    /// The call with another extent, and each operand's address and strides as `adjust` leaves them.
    fn reshaped(&self, extent: [usize; 4], adjust: impl Fn(Role, &mut Operand)) -> Self {
        self.operands().fold(self.with_extent(extent), |spec, (role, mut operand)| {
            adjust(role, &mut operand);
            operand.layout.shape = spec.shape(role);
            spec.with_operand(role, operand)
        })
    }
}
