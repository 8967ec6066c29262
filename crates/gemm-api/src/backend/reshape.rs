//! Cutting a call into parts, and folding its batch axes. Both go by the list of operands.

use std::ops::Range;

use super::operand::Side;
use super::{Memory, Operand, Role, Spec};

/// The axes of [`Spec::extent`]. An operand that varies along one has it in the same place.
const OUTER: usize = 0;
const BATCH: usize = 1;
const ROWS: usize = 2;
const COLS: usize = 3;

impl Operand {
    #[inline]
    fn varies(&self, role: Role) -> [bool; 4] {
        let ([rows, cols], strides) = (role.row().sides, self.layout.strides);
        [strides[OUTER] != 0, strides[BATCH] != 0, rows == Side::M, cols == Side::N]
    }
}

impl Spec<'_> {
    /// For each axis of [`Spec::extent`], whether a step along it meets other elements of `role`.
    #[doc(hidden)]
    pub fn varies(&self, role: Role) -> [bool; 4] {
        self.operand(role).map_or([false; 4], |operand| operand.varies(role))
    }

    /// The call that computes one box of C, given as a range on each axis of [`Spec::extent`]. It
    /// has the matching part of every operand, all of k, and every option.
    ///
    /// # Panics
    ///
    /// If the box is not within C, or would cut the columns of packed weights.
    #[must_use]
    pub fn part(&self, ranges: [Range<usize>; 4]) -> Self {
        let whole = self.extent();
        let within =
            |(range, len): (&Range<usize>, usize)| range.start <= range.end && range.end <= len;
        assert!(ranges.iter().zip(whole).all(within), "{ranges:?} is not within {whole:?}");
        let mut spec = *self;
        if self.b().memory == Memory::Packed && self.varies(Role::B)[BATCH] {
            spec.0.b_item += ranges[BATCH].start as u64;
        }
        let columns = (ranges[COLS].start * self.b_scale_columns(false)[1]) as u64;
        (spec.0.b_column, spec.0.up_column) =
            (spec.0.b_column + columns, spec.0.up_column + columns);
        spec.reshaped(ranges.each_ref().map(Range::len), |role, operand| {
            let mut varies = operand.varies(role);
            varies[BATCH] &= operand.memory != Memory::Packed;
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
        let shares_an_input =
            || self.a().layout.batch_stride() == 0 || self.b().layout.batch_stride() == 0;
        let may_fold = self.outer_batch() > 1 || (self.batch() > 1 && shares_an_input());
        if may_fold { self.fold() } else { None }
    }

    #[inline(never)]
    fn fold(&self) -> Option<Self> {
        if self.is_empty() || self.has(Role::GroupEnds) {
            return None;
        }
        let (mut spec, mut changed) = (*self, false);
        // Once one batch axis has joined a side, the other may follow it.
        for side in [ROWS, COLS] {
            changed |= spec.join(BATCH, side) | spec.join(OUTER, side) | spec.join(BATCH, side);
        }
        (spec.join(OUTER, BATCH) || changed).then_some(spec)
    }

    /// Makes the batch axis `from` part of `into` if every operand is evenly spaced along the two,
    /// and tells whether it did.
    fn join(&mut self, from: usize, into: usize) -> bool {
        let mut extent = self.extent();
        let (outside, inside) = (extent[from], extent[into]);
        let is_even = |(role, operand): (Role, Operand)| {
            let (varies, strides) = (operand.varies(role), operand.layout.strides);
            if operand.memory == Memory::Packed && (varies[from] || varies[into]) {
                false
            } else if into == BATCH || varies[into] {
                inside == 1 || strides[into].checked_mul(inside as isize) == Some(strides[from])
            } else {
                !varies[from]
            }
        };
        // A row's bits may depend on n, and B's scales go by its columns.
        let keeps_n = into == COLS && (self.batch_invariant() || self.has(Role::BScale));
        let Some(both) = outside.checked_mul(inside).filter(|_| outside > 1 && !keeps_n) else {
            return false;
        };
        if !self.operands().all(is_even) {
            return false;
        }
        (extent[from], extent[into]) = (1, both);
        *self = self.reshaped(extent, |role, operand| {
            if inside == 1 && (into == BATCH || operand.varies(role)[into]) {
                operand.layout.strides[into] = operand.layout.strides[from];
            }
        });
        true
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
        let mut spec = *self;
        spec.set_extent(extent);
        for (role, mut operand) in self.operands() {
            adjust(role, &mut operand);
            operand.layout.shape = spec.shape(role);
            spec.set(role, operand);
        }
        spec
    }
}
