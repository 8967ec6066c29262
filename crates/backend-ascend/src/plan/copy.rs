//! Scratch arrays, and launches of the `repack` kernel.

use crossgemm_api::{DType, Layout};

use super::array::{Address, Array, Base, MAX_ROW_BYTES, Scale};
use super::{Plan, model};
use crate::kernel::{Call, RepackArgs};

impl Plan {
    pub(super) fn allocate(&mut self, dtype: DType, elements: usize, layout: Layout) -> Array {
        let address = Address { base: Base::Scratch(self.scratch.len()), offset: 0 };
        self.scratch.push(elements * dtype.size());
        Array { address, dtype, layout }
    }

    /// A dense row-major scratch array in the shape of `like`. Its items are one matrix if those are.
    pub(super) fn dense(&mut self, dtype: DType, like: Layout) -> Array {
        let (one, batch) = (Layout::row_major(like.rows(), like.cols()), like.batch());
        let (items, layout) = match like.batch_stride() {
            0 => (1, one.batched(batch, 0)),
            _ => (batch, one.stacked(batch)),
        };
        self.allocate(dtype, items * like.rows() * like.cols(), layout)
    }

    pub(super) fn dense_copy(&mut self, array: Array) -> Array {
        let copy = self.dense(array.dtype, array.layout);
        self.copy(array, copy);
        copy
    }

    /// An array as the vector kernels can follow it: itself, or else a copy.
    pub(super) fn by_rows(&mut self, array: Array) -> Array {
        if array.rows().is_some() { array } else { self.dense_copy(array) }
    }

    /// The scales of `lines` as a kernel can apply them to a tile's columns: adjacent, or in blocks.
    pub(super) fn for_columns(&mut self, scale: Scale, lines: usize) -> Scale {
        let Scale { array, columns: [first, step, block] } = scale;
        let (from, pitch) = (array.layout, array.layout.col_stride());
        if block > 1 || (pitch, step) == (1, 1) {
            return scale;
        }
        let rows = if scale.varies_along_k() { from.rows() } else { 1 };
        let own = Layout::strided(rows, lines, from.row_stride(), pitch * step as isize);
        let own =
            array.part(first as isize * pitch, own.batched(from.batch(), from.batch_stride()));
        Scale::new(self.dense_copy(own), [0, 1, 1])
    }

    /// Copies between two arrays of one shape and type.
    pub(super) fn copy(&mut self, source: Array, target: Array) {
        let own = |array: Array| if target.item_pitch() == 0 { array.first_item() } else { array };
        let (from, to, size) = (own(source).layout, own(target).layout, source.dtype.size() as i64);
        let axis = |len: usize, from: isize, to: isize| match len {
            1 => [1, 0, 0],
            _ => [len as i64, from as i64 * size, to as i64 * size],
        };
        let mut axes = [
            axis(from.batch(), from.batch_stride(), to.batch_stride()),
            axis(from.rows(), from.row_stride(), to.row_stride()),
            axis(from.cols(), from.col_stride(), to.col_stride()),
        ];
        let mut width = size;
        if let Some(adjacent) = axes.iter_mut().find(|[_, from, to]| *from == size && *to == size) {
            width *= std::mem::replace(adjacent, [1, 0, 0])[0];
        }
        // One transfer steps along the last axis, so that is the longest whose gaps it can hold.
        let steps = |&[_, from, to]: &[i64; 3]| {
            [from, to].iter().all(|pitch| (width..=MAX_ROW_BYTES as i64).contains(pitch))
        };
        axes.sort_by_key(|axis| (steps(axis), axis[0]));
        let burst = steps(&axes[2]);

        let runs = axes.iter().map(|axis| axis[0] as usize).product::<usize>();
        let slot = if width <= 32 { 32 } else { 2048 };
        let last = axes[2][0] as usize;
        let down = if burst { last.div_ceil((64 << 10) / slot) } else { last };
        let pieces = runs / last * down * (width as usize).div_ceil(slot);
        let blocks = self.target.chip.cores.min(pieces);
        let args = RepackArgs {
            extent: axes.map(|axis| axis[0]),
            source_pitch: axes.map(|axis| axis[1]),
            target_pitch: axes.map(|axis| axis[2]),
            width,
            burst: burst.into(),
            blocks: blocks as i64,
        };
        // Every run moves whole 32-byte blocks.
        let bytes = 2.0 * runs as f64 * (width as usize).next_multiple_of(32) as f64;
        let seconds = model::vector_seconds(bytes, 2 * pieces, blocks, &self.target.chip);
        self.push(Call::Repack(args), [Some(source.address), Some(target.address)], seconds);
    }
}
