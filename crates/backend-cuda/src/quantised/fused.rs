//! Queues the kernel that decodes in registers, if the call can have it.

use std::hash::{BuildHasher, RandomState};

use crossgemm_api::backend::{Problem, Spec};
use crossgemm_api::{Error, ErrorKind, Result};

use super::weights::{Layout, STEP};
use super::{Tiling, Weights, Work};
use crate::call::Call;
use crate::driver::Geometry;
use crate::kernel::{Decoder, Form, Variant};
use crate::launch::{Launcher, tensor_map};
use crate::params::quantised::QuantisedParams;
use crate::params::{Divisor, Matrix, Raster};

/// The rows of tiles that go across the weights together. A tile's activations outweigh its weights.
const GROUP_ROWS: u32 = 4;

/// Whether `UsualStore` in `quantised_store.cuh` can do the call's epilogue.
fn is_usual(call: &Call) -> bool {
    let e = &call.epilogue;
    let has_pairs = |matrix: Matrix| {
        let is_aligned = e.gated != 0
            || (matrix.col_stride == 1
                && (matrix.address_bits(2) | (2 * e.sides[1])).is_multiple_of(4));
        matrix.dtype == call.math.dtype() as u32 && is_aligned && matrix.row_stride.abs() < 1 << 30
    };
    e.beta == 0.0 && has_pairs(e.c) && (e.residual.dtype == 0 || has_pairs(e.residual))
}

impl Launcher<'_> {
    /// # Safety
    ///
    /// As for [`Launcher::multiply`], and B is quantised.
    pub(crate) unsafe fn multiply_quantised(&self, spec: &Spec) -> Result<&'static str> {
        // SAFETY: the caller's promise.
        let problem = unsafe { Problem::new(*spec) };
        let fits = |it: &&Layout| {
            it.n == (1 + spec.up().iter().len()) * spec.n()
                && [0, it.params.k as usize].contains(&spec.k())
                && Some(it.scheme) == spec.b_scheme()
        };
        let weights = problem.packed_b().and_then(|packed| packed.downcast_ref::<Weights>());
        let layout = weights.map(|weights| &weights.layout).filter(fits);
        let layout =
            layout.ok_or_else(|| Error::invalid("the weights are not this GPU's pack of B"))?;
        let Some(mut work) = Work::new(self.live.chip(), spec, layout)? else {
            // SAFETY: the caller's promise, and the weights are the call's.
            return unsafe { self.multiply_by_panels(spec, layout) };
        };

        let (mut call, order) = (Call::new(spec)?, layout.params.order);
        let a = call.inputs[0];
        let _copy = match a.vectors != 0 && a.k_stride == 1 && order == 0 {
            true => None,
            // SAFETY: the call's memory is valid, and the order is one of its k columns.
            false => Some(unsafe { self.repack(&mut call, 0, true, order)? }),
        };
        let planner = self.live.planner(self.current)?;
        let mut tiling = planner.quantised(&work, spec.kernel())?;
        // SAFETY: the call's memory is valid, and each tiling is for its work.
        while let Err(error) = unsafe { self.fused(&call, layout, &work, &tiling) } {
            match error.kind() {
                ErrorKind::OutOfMemory if tiling.shared_tiles > 0 => work.scratch = false,
                ErrorKind::Device if tiling.cluster > 1 => work.clusters = false,
                _ => return Err(error),
            }
            tiling = planner.quantised(&work, spec.kernel()).map_err(|_| error)?;
        }
        Ok(tiling.name)
    }

    /// The call's memory is valid, TMA can read A, and the rest is for this call.
    unsafe fn fused(
        &self,
        call: &Call,
        layout: &Layout,
        work: &Work,
        tiling: &Tiling,
    ) -> Result<()> {
        let Tiling { form, width, cluster, stages, clusters, shared_tiles, tiles, .. } = *tiling;
        let (a, mut epilogue) = (call.inputs[0], call.epilogue);
        if tiling.decoder == Decoder::Mxfp4 {
            epilogue.alpha *= f64::from(1 << layout.params.boost);
        }
        // TMA is slow to fill lines outside the matrix.
        let share_lines = width.min(epilogue.sides[0] as u32).div_ceil(cluster);
        let map =
            form.is_hopper.then(|| tensor_map::k_major(call, 0, share_lines, false)).transpose()?;

        // A counter for each warp of a shared tile, then a slot of sums for each warp of a segment.
        let warps = (cluster * Form::CONSUMER_WARPS) as usize;
        let counter_bytes = 8 * warps * shared_tiles as usize;
        let partial_bytes = (clusters + shared_tiles) as usize * warps * 64 * width as usize;
        let scratch = (shared_tiles > 0).then(|| self.scratch(counter_bytes + partial_bytes));
        let scratch = scratch.transpose()?;
        let counters = scratch.as_ref().map_or(0, |scratch| scratch.address);

        let step_bytes = width * 2 * STEP as u32;
        let weights_start = stages * 2 * step_bytes;
        let groups_start = weights_start + stages * 2 * layout.params.tile_bytes;
        let params = QuantisedParams {
            map: map.unwrap_or_default(),
            a,
            weights: layout.params,
            epilogue,
            raster: Raster::new(call, [tiles[0], tiles[1]], GROUP_ROWS.min(tiles[0]), 1),
            counters: counters + partial_bytes,
            partials: counters,
            token: scratch.as_ref().map_or(0, |_| RandomState::new().hash_one(())),
            k_tiles: Divisor::new(work.k_tiles),
            quota: Divisor::new(tiling.quota),
            shared_tiles,
            clusters,
            cluster_log2: cluster.ilog2(),
            width,
            width_index: form.widths().take_while(|&other| other < width).count() as u32,
            share_lines,
            batch_masks: tensor_map::batch_masks(a.batch_strides),
            stages,
            step_bytes,
            is_usual: is_usual(call).into(),
            weights_start,
            groups_start,
            barriers_start: groups_start + Form::CONSUMER_WARPS * work.group_bytes + 16,
            group_bytes: work.group_bytes,
            read_once: (tiles[2] == tiles[1]).into(),
        };
        let size = Geometry {
            blocks: clusters * cluster,
            threads: form.threads(),
            shared_bytes: work.shared_bytes(width, stages),
            cluster,
        };
        let variant = Variant::Quantised { form, math: call.math, decoder: tiling.decoder };
        // SAFETY: the caller's promise, and scratch memory is freed in the stream's order.
        unsafe { self.run(variant, size, &params) }
    }
}
