//! Cutting a complex call into panels whose scratch memory is bounded.

use std::ops::Range;

use super::{Call, Device};

/// The fewest rows that a panel is cut to, so that its B is still packed for many.
pub(super) const LEAST_ROWS: usize = 256;

/// The most complex elements that one scratch matrix stands for. A device with memory of its own
/// needs large panels, since each costs it transfers or a wave of launches.
pub(super) fn budget(device: Device) -> usize {
    if device.has_memory() { 1 << 23 } else { 1 << 18 }
}

/// Sides no longer than `sides` whose product is within `budget`, as near as may be to the
/// proportion of 1 to `aspect`. They cut `sides` into nearly equal parts.
pub(super) fn fit(mut sides: [usize; 2], aspect: usize, budget: usize) -> [usize; 2] {
    while sides[0].saturating_mul(sides[1]) > budget {
        let longer = usize::from(sides[0] == 1 || sides[0].saturating_mul(aspect) <= sides[1]);
        sides[longer] = sides[longer].div_ceil(2);
    }
    sides
}

/// `0..len` in steps of `step`.
pub(super) fn cuts(len: usize, step: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(step).map(move |at| at..len.min(at.saturating_add(step)))
}

impl Call {
    /// The parts of the call with one batch axis, of up to `items` matrices.
    pub(super) fn batches(&self, items: usize) -> impl Iterator<Item = Self> {
        let [outers, batch, ..] = self.c.layout.shape;
        cuts(outers, 1).flat_map(move |outer| {
            cuts(batch, items).map(move |items| self.slice(0, outer.clone()).slice(1, items))
        })
    }
}
