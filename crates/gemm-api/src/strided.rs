//! Copying between two strided arrays of one shape. It is an internal part of crossgemm.

use std::cmp::Reverse;
use std::ops::Range;

use crate::Layout;

/// A shape with its strides in a source and in a target, in elements. The last axis is walked
/// fastest, and elements are numbered in that order.
#[derive(Clone, Copy, Debug)]
pub struct Strides<const N: usize> {
    /// The length of each axis.
    pub shape: [usize; N],
    /// The source's strides.
    pub from: [isize; N],
    /// The target's strides.
    pub to: [isize; N],
}

/// The strides of a dense array whose last axis is the fastest.
pub fn dense<const N: usize>(shape: [usize; N]) -> [isize; N] {
    let step = |step: isize, &len: &usize| step.saturating_mul(len as isize);
    std::array::from_fn(|axis| shape[axis + 1..].iter().fold(1, step))
}

/// The lengths and strides of a layout's outer batch, batch, rows and columns.
pub fn axes(layout: Layout) -> ([usize; 4], [isize; 4]) {
    (layout.shape, layout.strides)
}

/// The layout with these [`axes`].
pub fn layout(shape: [usize; 4], strides: [isize; 4]) -> Layout {
    Layout { shape, strides }
}

impl Strides<4> {
    /// From one layout to another of the same shape.
    pub fn between(from: Layout, to: Layout) -> Self {
        Self { shape: from.shape, from: from.strides, to: to.strides }
    }

    /// The copy that closes the gaps of `layout`, and the layout that results. The order of the
    /// axes is kept, and what is broadcast is copied once.
    pub fn compacting(layout: Layout) -> (Self, Layout) {
        let Layout { shape, strides } = layout;
        let once = |axis: usize| if strides[axis] == 0 { shape[axis].min(1) } else { shape[axis] };
        let (order, mut compact) = (source_order(strides), layout);
        let to = dense(order.map(once));
        for (axis, stride) in order.into_iter().zip(to).filter(|&(axis, _)| strides[axis] != 0) {
            compact.strides[axis] = stride;
        }
        (Self { shape: order.map(once), from: order.map(|axis| strides[axis]), to }, compact)
    }
}

/// The axes from the slowest to the fastest. One that is broadcast counts as slow.
fn source_order<const N: usize>(strides: [isize; N]) -> [usize; N] {
    let mut order = std::array::from_fn(|axis| axis);
    order.sort_by_key(|&axis| (strides[axis] != 0, Reverse(strides[axis].unsigned_abs())));
    order
}

impl<const N: usize> Strides<N> {
    /// The same copy, walked in the order in which the source lies in memory.
    #[must_use]
    pub fn in_source_order(&self) -> Self {
        let order = source_order(self.from);
        let [from, to] = [self.from, self.to].map(|strides| order.map(|axis| strides[axis]));
        Self { shape: order.map(|axis| self.shape[axis]), from, to }
    }

    /// The numbers of all its elements.
    pub fn all(&self) -> Range<usize> {
        0..if self.shape.contains(&0) { 0 } else { self.shape.iter().product() }
    }

    /// The same walk in the fewest axes, which are the last ones.
    #[must_use]
    pub fn merged(&self) -> Self {
        let (mut merged, mut last) = (Self { shape: [1; N], from: [1; N], to: [1; N] }, N - 1);
        for axis in (0..N).rev().filter(|&axis| self.shape[axis] != 1) {
            let steps = [self.from[axis], self.to[axis]];
            let len = merged.shape[last] as isize;
            if len != 1
                && steps == [merged.from[last], merged.to[last]].map(|s| s.wrapping_mul(len))
            {
                merged.shape[last] *= self.shape[axis];
                continue;
            }
            last -= usize::from(len != 1);
            (merged.shape[last], merged.from[last], merged.to[last]) =
                (self.shape[axis], steps[0], steps[1]);
        }
        merged
    }

    /// The `elements` as stretches along the last axis: for each its offset in the source, its
    /// offset in the target, and its length.
    pub fn lines(self, elements: Range<usize>) -> impl Iterator<Item = (isize, isize, usize)> {
        let mut next = elements.start;
        std::iter::from_fn(move || {
            let left = elements.end.checked_sub(next).filter(|&left| left > 0)?;
            let (mut rest, mut from, mut to) = (next, 0, 0);
            for axis in (0..N).rev().filter(|&axis| self.shape[axis] > 1) {
                let index = (rest % self.shape[axis]) as isize;
                (from, to) = (from + index * self.from[axis], to + index * self.to[axis]);
                rest /= self.shape[axis];
            }
            let len = left.min(self.shape[N - 1] - next % self.shape[N - 1]);
            next += len;
            Some((from, to, len))
        })
    }

    /// As [`lines`](Self::lines), but the longest stretches that are adjacent on both sides.
    pub fn runs(
        &self,
        elements: Range<usize>,
    ) -> impl Iterator<Item = (isize, isize, usize)> + use<N> {
        let merged = self.merged();
        let (from_step, to_step) = (merged.from[N - 1], merged.to[N - 1]);
        merged.lines(elements).flat_map(move |(from, to, len)| {
            let (runs, run) = if (from_step, to_step) == (1, 1) { (1, len) } else { (len, 1) };
            (0..runs as isize).map(move |at| (from + at * from_step, to + at * to_step, run))
        })
    }

    /// Copies the `elements`, of `size` bytes each, which need not be aligned.
    ///
    /// # Safety
    ///
    /// `from` and `to` are where element 0 is or would be. The `elements` can be read in the source
    /// and written in the target, and the two do not overlap.
    pub unsafe fn copy(&self, size: usize, elements: Range<usize>, from: *const u8, to: *mut u8) {
        let merged = self.merged();
        let bytes = |offset: isize| offset.wrapping_mul(size as isize);
        let steps = [merged.from[N - 1], merged.to[N - 1]].map(bytes);
        for (source, target, len) in merged.lines(elements) {
            let (from, to) =
                (from.wrapping_offset(bytes(source)), to.wrapping_offset(bytes(target)));
            // SAFETY: a line is `len` of the elements on each side.
            unsafe {
                // With a constant size, each copy is one move.
                match size {
                    _ if steps == [size as isize; 2] => from.copy_to_nonoverlapping(to, len * size),
                    1 => copy_line(1, len, from, to, steps),
                    2 => copy_line(2, len, from, to, steps),
                    4 => copy_line(4, len, from, to, steps),
                    8 => copy_line(8, len, from, to, steps),
                    _ => copy_line(size, len, from, to, steps),
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn copy_line(size: usize, len: usize, from: *const u8, to: *mut u8, steps: [isize; 2]) {
    for at in 0..len as isize {
        // SAFETY: the caller vouches for `len` elements on each side, `steps` bytes apart.
        unsafe {
            from.offset(at * steps[0]).copy_to_nonoverlapping(to.offset(at * steps[1]), size)
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_range_of_any_strides_is_copied() {
        let source: Vec<u16> = (0..999).collect();
        for (shape, from, runs) in [
            ([2, 3, 4], [12, 4, 1], 1),
            ([2, 3, 4], [-20, 4, 1], 2),
            ([2, 3, 4], [0, 5, 1], 6),
            ([2, 3, 4], [-24, -8, -2], 24),
            ([4, 1, 3], [1, 77, 4], 12),
            ([1, 5, 1], [9, 1, 9], 1),
            ([1, 1, 1], [9, 9, 9], 1),
            ([2, 0, 3], [1, 1, 1], 0),
        ] {
            let strides = Strides { shape, from, to: dense(shape) };
            let count = strides.all().end;
            let value = |at: usize| {
                let place = [at / shape[2] / shape[1], at / shape[2] % shape[1], at % shape[2]];
                (500 + (0..3).map(|axis| place[axis] as isize * from[axis]).sum::<isize>()) as u16
            };
            assert_eq!(strides.runs(0..count).count(), runs, "{strides:?}");
            for (start, end) in
                (0..count).flat_map(|start| (start..=count).map(move |end| (start, end)))
            {
                let wanted = Vec::from_iter((start..end).map(value));
                let mut piece = vec![0u16; end - start];
                let (first, to) =
                    (source.as_ptr().wrapping_add(500), piece.as_mut_ptr().wrapping_sub(start));
                // SAFETY: the strides stay within the source, and the piece holds the range.
                unsafe { strides.copy(2, start..end, first.cast(), to.cast()) };
                let listed = strides
                    .runs(start..end)
                    .flat_map(|(from, _, len)| &source[(500 + from) as usize..][..len]);
                assert_eq!(
                    (&piece, &Vec::from_iter(listed.copied())),
                    (&wanted, &wanted),
                    "{strides:?}"
                );
            }
        }
    }
}
