//! Copying the rows of A into the order and the type that a linear kernel reads.

use crossgemm_api::Result;

use super::weights::RUN;
use crate::call::Call;
use crate::driver::{Geometry, Scratch};
use crate::kernel::{Math, ROW_HELD_BYTES, ROW_THREADS, Variant};
use crate::launch::{Launcher, pitch_of};
use crate::params::linear::RowsParams;
use crate::params::{Input, Matrix};

/// The pitch of rows of `length` elements in scratch memory.
pub(super) fn row_pitch(length: usize, math: Math) -> usize {
    pitch_of(length.next_multiple_of(RUN), math.size())
}

impl RowsParams {
    /// For the rows of one item of the call's A, in order.
    pub(super) fn new(call: &Call, to: usize, pitch: usize) -> Self {
        let (k, rows) = (call.k as u32, call.epilogue.sides[0] as u32);
        let (from, groups) = (call.inputs[0], call.groups);
        Self {
            from,
            groups,
            to,
            scales: 0,
            order: 0,
            slots: 0,
            pitch,
            k,
            rows,
            inner_items: 1,
            top_k: 1,
        }
    }
}

impl<'a> Launcher<'a> {
    /// Queues `rows.cu` for so many `rows`, from one type to another.
    ///
    /// # Safety
    ///
    /// The memory of those rows is valid, and they are fewer than 2³¹.
    pub(super) unsafe fn copy_rows(
        &self,
        maths: [Math; 2],
        rows: usize,
        params: &RowsParams,
    ) -> Result<()> {
        let [from, to] = maths.map(Math::dtype);
        // A thread that only copies gets one vector, so that a few rows wait for memory only once.
        let each = if from == to { 16 } else { ROW_HELD_BYTES };
        let warps =
            (params.k as usize * from.size()).div_ceil(32 * each).clamp(1, ROW_THREADS / 32);
        let geometry = Geometry::plain(rows as u32, 32 * warps as u32);
        // SAFETY: the caller's promise, and the kernel takes a row in each block of so many warps.
        unsafe { self.run(Variant::Rows { from, to }, geometry, params) }
    }

    /// Points the call's A at a copy in `math`, which has scales if that is another type. Unless it is 0,
    /// `order` is the address of the column that each place of a row gets, for each group.
    ///
    /// # Safety
    ///
    /// A's memory and the order are valid, and A has fewer than 2³¹ rows in all.
    pub(super) unsafe fn prepare_rows(
        &self,
        call: &mut Call,
        math: Math,
        order: usize,
    ) -> Result<Scratch<'a>> {
        let ([outer, inner], m, pitch) =
            (call.batch_of(0), call.epilogue.sides[0], row_pitch(call.k, math));
        let (rows, scale_bytes) =
            (outer * inner * m, (4 * outer * inner * m).next_multiple_of(256));
        let copy = self.scratch(scale_bytes + rows * pitch * math.size())?;
        let params = RowsParams {
            scales: copy.address,
            order,
            inner_items: inner as u32,
            ..RowsParams::new(call, copy.address + scale_bytes, pitch)
        };
        // SAFETY: the caller's promise, and the copy has every row in whole runs, and its scale.
        unsafe { self.copy_rows([call.math, math], rows, &params)? };

        let item_strides = |each: usize| {
            [(outer, inner * m), (inner, m)]
                .map(|(items, rows)| if items == 1 { 0 } else { (rows * each) as i64 })
        };
        call.inputs[0] =
            Input { vectors: 1, ..Input::new(params.to, item_strides(pitch), [pitch as i64, 1]) };
        if math != call.math {
            let (data, batch_strides) = (params.scales, item_strides(1));
            call.scales.a = Matrix { data, batch_strides, row_stride: 1, ..Matrix::default() };
            // The codes of a run have changed places.
            (call.math, call.k) = (math, call.k.next_multiple_of(RUN));
        }
        Ok(copy)
    }
}
