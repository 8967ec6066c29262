//! Copying an input into a form that TMA and vector loads can address.

use crossgemm_api::{Error, ErrorKind, Result};

use super::Launcher;
use crate::call::Call;
use crate::driver::{Geometry, Scratch};
use crate::kernel::Variant;
use crate::params::{Input, Repack};

/// The pitch that suits lines of `length` elements: 16 bytes for TMA, or a whole line of the cache
/// where that wastes little.
pub(crate) fn pitch_of(length: usize, size: usize) -> usize {
    length.next_multiple_of(if length > 512 / size { 128 } else { 16 } / size)
}

impl<'a> Launcher<'a> {
    /// Points input `index` of the call at a dense copy, whose lines run along k or across it.
    /// The lines of a gated input, which must run along k, are interleaved there.
    ///
    /// # Safety
    ///
    /// The input's memory is valid.
    pub(crate) unsafe fn repack(
        &self,
        call: &mut Call,
        index: usize,
        k_major: bool,
    ) -> Result<Scratch<'a>> {
        let (input, size, gated) = (call.inputs[index], call.math.size(), call.gated[index]);
        let (side, k) = ((call.epilogue.sides[index], input.side_stride), (call.k, input.k_stride));
        let ((lines, line_stride), (length, step)) = if k_major { (side, k) } else { (k, side) };
        let (pitch, batch) = (pitch_of(length, size), call.batch_of(index));
        let item_stride = pitch.saturating_mul(if gated { call.sides()[index] } else { lines });

        let transposed = k_major != input.is_k_major();
        let tile = if transposed { [64, 64] } else { [32, 512 / size] };
        let [down, along] = [lines.div_ceil(tile[0]), length.div_ceil(tile[1])];
        let of_batch =
            |factors: [usize; 2]| factors.into_iter().chain(batch).fold(1, usize::saturating_mul);
        let blocks = i32::try_from(of_batch([down, along])).map_err(|_| {
            Error::new(ErrorKind::OutOfMemory, "a repacked input would not fit in device memory")
        })?;
        let copy = self.scratch(of_batch([item_stride, size]))?;

        let strides = if k_major { [pitch as i64, 1] } else { [1, pitch as i64] };
        let batch_strides = [(batch[0], batch[1] * item_stride), (batch[1], item_stride)];
        let batch_strides =
            batch_strides.map(|(items, stride)| if items == 1 { 0 } else { stride as i64 });
        let dense = Input { vectors: 1, ..Input::new(copy.address, batch_strides, strides) };
        // The gate, then up.
        for half in 0..=isize::from(gated) {
            let start = |input: Input| {
                input.data.wrapping_add_signed(
                    (input.stride_8 as isize).wrapping_mul(half * size as isize),
                )
            };
            let params = Repack {
                from: start(input),
                to: start(dense),
                batch_strides: input.batch_strides,
                line_stride,
                step,
                lines,
                length,
                item_stride,
                pitch,
                inner_items: batch[1] as u32,
                tiles_down: down as u32,
                tiles_along: along as u32,
                gated: gated.into(),
            };
            let grid = Geometry::plain(blocks as u32, 256);
            // SAFETY: the source is valid, the copy holds every padded line, and the grid is the tiles'.
            unsafe { self.run(Variant::Repack { size, transposed }, grid, &params)? };
        }
        (call.inputs[index], call.gated[index]) = (dense, false);
        Ok(copy)
    }
}
