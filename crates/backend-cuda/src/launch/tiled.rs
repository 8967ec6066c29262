//! Queues a tiled kernel, with the repacks before it and the adding of splits after it.

use crossgemm_api::Result;

use super::{Launcher, wgmma};
use crate::call::Call;
use crate::driver::Geometry;
use crate::kernel::{Family, Variant};
use crate::params::{Divisor, Epilogue, Input, Matrix, Params, Raster};
use crate::plan::Tiling;
use crate::shape::Shape;

impl Launcher<'_> {
    /// # Safety
    ///
    /// The call's memory is valid, and the tiling is for its shape.
    pub(super) unsafe fn tiled(
        &self,
        mut call: Call,
        shape: &Shape,
        tiling: &Tiling,
    ) -> Result<()> {
        let Tiling { tile, k_major, work_tiles, splits, .. } = *tiling;
        let mut copies = [None, None];
        for index in (0..2).filter(|&index| tiling.repacked[index]) {
            // SAFETY: the call's memory is valid.
            copies[index] = Some(unsafe { self.repack(&mut call, index, k_major[index])? });
        }
        let partials = (splits > 1).then(|| self.scratch(tiling.split_bytes(shape))).transpose()?;
        let epilogue =
            partials.as_ref().map(|partials| into_partials(&call, splits, partials.address));
        let mut params = Params {
            inputs: call.inputs,
            epilogue: epilogue.unwrap_or(call.epilogue),
            raster: Raster {
                split_depth: tiling.k_tiles * (tiling.cluster[2] * tile.depth(call.math)) as usize,
                ..Raster::new(&call, tiling.tiles, tiling.group_rows, splits)
            },
            batch: call.batch,
        };
        let variant = tiling.variant(shape);
        // SAFETY: the call's memory is valid, scratch memory is freed in the stream's order, and the
        // planner has kept the sizes within the kernels' limits.
        unsafe {
            match tile.family {
                Family::Wgmma(form) => {
                    let (size, params, _stream_k) =
                        wgmma::prepare(self, &call, &params, tiling.store(shape), tiling, &form)?;
                    self.run(variant, size, &params)?;
                }
                Family::Multistage(form) => {
                    // Blocks that start early take the first places that come free. So that none gets
                    // more than its share of a single wave, an SM is left room for no more.
                    let (chip, needed) = (self.live.chip(), tile.shared_bytes(&form, call.math));
                    let share = work_tiles.div_ceil(chip.sms);
                    let crowding = if share < tiling.blocks {
                        chip.shared_bytes_each(share + 1) + 128
                    } else {
                        0
                    };
                    let shared_bytes = needed.max(crowding);
                    let size =
                        Geometry { shared_bytes, ..Geometry::plain(work_tiles, form.threads()) };
                    self.run(variant, size, &params)?;
                }
            }
            let Some(partials) = &partials else { return Ok(()) };
            params.inputs[0] = Input { data: partials.address, ..params.inputs[0] };
            params.epilogue = call.epilogue;
            let [m, n] = call.epilogue.sides;
            let size =
                Geometry::plain((call.items() * m * n.div_ceil(4)).div_ceil(128) as u32, 128);
            self.run(Variant::Reduce(call.math.dtype().accumulator()), size, &params)
        }
    }
}

/// The epilogue that leaves each split's partial sums at `address`, as `reduce.cu` reads them.
fn into_partials(call: &Call, splits: u32, address: usize) -> Epilogue {
    let ([m, n], dtype) = (call.sides(), call.math.dtype().accumulator());
    let pitch = n.next_multiple_of(4);
    let item_stride = (m * pitch) as i64 * i64::from(splits);
    let c = Matrix {
        data: address,
        batch_strides: [item_stride * call.batch[1] as i64, item_stride],
        row_stride: pitch as i64,
        col_stride: 1,
        dtype: dtype as u32,
    };
    Epilogue {
        c,
        sides: [m, pitch],
        split_stride: (m * pitch) as i64,
        alpha: 1.0,
        ..Epilogue::default()
    }
    .with_shortcuts(dtype.size())
}

impl Raster {
    /// For so many tiles down and across each product, each in so many `splits`.
    pub fn new(call: &Call, [down, across]: [u32; 2], group_rows: u32, splits: u32) -> Self {
        Self {
            sides: call.sides(),
            k: call.k,
            split_depth: call.k,
            work_tiles: call.items() as u32 * splits * down * across,
            tiles_n: across,
            whole_groups: down / group_rows,
            inner_items: Divisor::new(call.batch[1] as u32),
            splits: Divisor::new(splits),
            tiles: Divisor::new(down * across),
            group_tiles: Divisor::new(group_rows * across),
            group_rows: Divisor::new(group_rows),
            last_group_rows: Divisor::new((down % group_rows).max(1)),
        }
    }
}
