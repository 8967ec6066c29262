//! Launches of the `reorder` kernel.

use crossgemm_api::{DType, Layout};

use super::array::{Array, MAX_LINE_PITCH};
use super::cube::Slots;
use super::epilogue::Epilogue;
use super::{Plan, model};
use crate::kernel::{Call, REORDER_SPAN, REORDER_TILE, ReorderArgs};
use crate::weights::quantised::Packing;

/// The picks of the weights `b` from matrix `first` on, if their columns are reordered.
pub(super) fn picks(packing: Packing, b: Array, first: usize) -> Option<Array> {
    let pitch = if b.item_pitch() == 0 { 0 } else { packing.matrix_bytes / DType::I32.size() };
    let layout = Layout::row_major(packing.k.div_ceil(REORDER_SPAN), packing.k);
    Some(Array {
        address: b.address.plus((packing.start_of(first) + packing.picks?) as isize),
        dtype: DType::I32,
        layout: layout.batched(b.layout.batch(), pitch as isize),
    })
}

impl Plan {
    /// A copy of `a` with the columns of each item, or of each group of rows, in its weights' order.
    pub(super) fn reordered(&mut self, a: Array, picks: Array, ends: Option<Array>) -> Array {
        let (a, chip) = (self.by_rows(a), self.target.chip);
        let (batch, m, k) = (a.layout.batch(), a.layout.rows(), a.layout.cols());
        let is_one_matrix = ends.is_some() || (a.item_pitch() == 0 && picks.item_pitch() == 0);
        let (items, like) = match is_one_matrix {
            true => (1, Layout::row_major(m, k).batched(batch, 0)),
            false => (batch, Layout::row_major(m, k).stacked(batch)),
        };
        let out = self.dense(a.dtype, like);
        if ends.is_some() && k > MAX_LINE_PITCH {
            // `repack` will cut it into segments, and also read the rows after the last group.
            self.finish(Epilogue::default(), out.first_item());
        }

        let (rows, blocks) = (items * m, chip.cores.min(items * m));
        for (index, start) in (0..k).step_by(REORDER_SPAN).enumerate() {
            let (span, adds) = (REORDER_SPAN.min(k - start), index > 0);
            let args = ReorderArgs {
                batch: if ends.is_some() { batch } else { items } as i64,
                m: m as i64,
                k: k as i64,
                span: span as i64,
                groups: Slots::all(like).with(ends),
                source: a.row_major(),
                picks: picks.row_major(),
                out: out.row_major(),
                adds: adds.into(),
                blocks: blocks as i64,
            };
            let (source, picks) =
                (a.columns(start, span), picks.part((index * k) as isize, picks.layout));
            let addresses = [Some(source), Some(picks), ends, Some(out)];

            // A row loads its span and its picks, perhaps loads its output, and stores that.
            let outputs = 1 + usize::from(adds);
            let bytes = (span + outputs * k) * a.dtype.size() + k * picks.dtype.size();
            let tiles = |len: usize| len.div_ceil(REORDER_TILE[1]);
            let transfers = tiles(span) + (1 + outputs) * tiles(k);
            let seconds =
                model::vector_seconds(rows as f64 * bytes as f64, rows * transfers, blocks, &chip);
            self.push(Call::Reorder(args), addresses.map(|it| it.map(|it| it.address)), seconds);
        }
        out
    }
}
