//! Queues a linear kernel if the call can have one, after what prepares its inputs.

use std::hash::{BuildHasher, RandomState};

use crossgemm_api::backend::{Problem, Spec};
use crossgemm_api::{Error, ErrorKind, Result};

use super::plan::direct_kernel;
use super::weights::{Layout, PANEL};
use super::{Tiling, Weights, Work, panels};
use crate::call::Call;
use crate::driver::{Geometry, Scratch};
use crate::kernel::{Decoder, Form, Variant, Wgmma};
use crate::launch::Launcher;
use crate::launch::tensor_map::{self, Options, batch_axis, batch_masks};
use crate::params::linear::{self as params, LinearParams, Schedule};
use crate::params::{Divisor, Input, Raster, TensorMap};

/// The weights as the kernel finds them: packed, or else the gate and up, or twice the whole.
struct Source {
    packed: params::Weights,
    halves: Option<[Input; 2]>,
}

/// What each of a tile's two panels comes from, and how many lines that has.
struct Panels {
    inputs: [Input; 2],
    lines: [usize; 2],
}

fn later(input: Input, elements: i64, call: &Call) -> Input {
    let bytes = elements as isize * call.math.size() as isize;
    Input { data: input.data.wrapping_add_signed(bytes), ..input }
}

impl Panels {
    /// Unless they are gated or the tile is tall, the first has the even rows and the second the odd ones.
    fn new(call: &Call, source: &Source, form: &Form) -> Self {
        let n = call.epilogue.sides[1];
        match source.halves {
            None => Self { inputs: [call.inputs[1]; 2], lines: [0; 2] },
            Some(inputs) if call.gated[1] || form.is_tall => Self { inputs, lines: [n; 2] },
            Some([whole, _]) => {
                let even = Input { side_stride: 2 * whole.side_stride, ..whole };
                // A single row stands in for the odd one too.
                let odd = later(even, if n > 1 { whole.side_stride } else { 0 }, call);
                Self { inputs: [even, odd], lines: [n.div_ceil(2), (n / 2).max(1)] }
            }
        }
    }
}

/// The layout of the call's quantised weights, from its first matrix on.
///
/// # Safety
///
/// All that a `Problem` proves holds for `spec`.
unsafe fn layout_of(spec: &Spec) -> Result<Option<Layout>> {
    let Some(scheme) = spec.b_scheme() else { return Ok(None) };
    // SAFETY: the caller's promise.
    let problem = unsafe { Problem::new(*spec) };
    let fits = |it: &Layout| {
        it.n == (1 + spec.up().iter().len()) * spec.n()
            && [0, it.params.k as usize].contains(&spec.k())
            && it.scheme == scheme
    };
    let weights = problem.packed_b().and_then(|packed| packed.downcast_ref::<Weights>());
    let layout = weights
        .and_then(|weights| weights.layout.part(spec.b_item(), panels::matrices(spec)))
        .filter(fits);
    layout.map(Some).ok_or_else(|| Error::invalid("the weights are not this GPU's pack of B"))
}

fn has_vectors_along_k(input: &Input) -> bool {
    input.vectors != 0 && input.k_stride == 1
}

impl<'a> Launcher<'a> {
    /// # Safety
    ///
    /// As for [`Launcher::multiply`].
    pub(crate) unsafe fn multiply_linear(&self, spec: &Spec) -> Result<&'static str> {
        // SAFETY: the caller's promise.
        let (layout, mut call) = (unsafe { layout_of(spec) }?, Call::new(spec)?);
        let Some(mut work) = Work::new(self.live.chip(), spec, &call, layout.as_ref())? else {
            // SAFETY: the caller's promise, and the weights are the call's.
            return unsafe {
                match layout {
                    Some(layout) => self.multiply_by_panels(spec, &layout),
                    None => direct_kernel(self.live.chip(), spec)
                        .and_then(|name| self.direct(&call).map(|()| name)),
                }
            };
        };
        let planner = self.live.planner(self.current)?;
        let mut tiling = planner.linear(&work, spec.kernel())?;

        let (packed, mut copies) = (layout.map(|it| it.params).unwrap_or_default(), Vec::new());
        let mut source = Source { packed, halves: None };
        // SAFETY: the call's memory is valid, the order is the weights' own, and `Work` bounds the rows.
        unsafe {
            if work.math != call.math || packed.order != 0 {
                copies.push(self.prepare_rows(&mut call, work.math, packed.order)?);
            } else if !has_vectors_along_k(&call.inputs[0]) {
                copies.push(self.repack(&mut call, 0, true)?);
            }
            if layout.is_none() {
                source.halves = Some(self.strided_halves(&call, &mut copies)?);
            }
        }
        // SAFETY: the call's memory is valid, and each tiling is for its work.
        while let Err(error) = unsafe { self.linear(&call, &source, &work, &tiling) } {
            match error.kind() {
                ErrorKind::OutOfMemory if work.scratch => work.scratch = false,
                ErrorKind::Device if tiling.cluster_blocks() > 1 => work.clusters = false,
                _ => return Err(error),
            }
            tiling = planner.linear(&work, spec.kernel()).map_err(|_| error)?;
        }
        Ok(tiling.name)
    }

    /// They are in `copies` if they were not contiguous along k. The call's memory is valid.
    unsafe fn strided_halves(
        &self,
        call: &Call,
        copies: &mut Vec<Scratch<'a>>,
    ) -> Result<[Input; 2]> {
        let mut readable = |input: Input| {
            let mut half = *call;
            (half.inputs[1], half.gated[1]) = (input, false);
            if !has_vectors_along_k(&input) {
                // SAFETY: the caller's promise covers each half.
                copies.push(unsafe { self.repack(&mut half, 1, true)? });
            }
            Ok::<_, Error>(half.inputs[1])
        };
        let whole = call.inputs[1];
        let first = readable(whole)?;
        Ok([
            first,
            if call.gated[1] { readable(later(whole, whole.stride_8, call))? } else { first },
        ])
    }

    /// The call's memory is valid, TMA can read its inputs, and the rest is for this call.
    unsafe fn linear(
        &self,
        call: &Call,
        source: &Source,
        work: &Work,
        tiling: &Tiling,
    ) -> Result<()> {
        let Tiling { form, width, cluster, stages, clusters, tiles, least_saving, .. } = *tiling;
        let (a, scales, mut epilogue) = (call.inputs[0], call.scales, call.epilogue);
        if tiling.decoder == Decoder::Mxfp4 {
            epilogue.alpha *= f64::from(1 << source.packed.boost);
        }
        // TMA is slow to fill lines outside the matrix, and a group may have few rows.
        let lines = width.min(epilogue.sides[0] as u32).div_ceil(cluster);
        let box_lines = if work.groups > 0 { lines.min((width / 4).clamp(16, 32)) } else { lines };

        // A counter for each warp of a shared tile, and a slot of sums for each warp of a segment.
        let shared_tiles =
            if least_saving < work.k_tiles { clusters / 2 } else { tiling.shared_tiles };
        let warps = (cluster * Form::CONSUMER_WARPS) as usize;
        let counter_bytes = 8 * warps * shared_tiles as usize;
        let partial_bytes =
            (clusters + shared_tiles) as usize * warps * Form::warp_sum_bytes(width) as usize;
        let is_stream_k = shared_tiles > 0 && tiling.cluster_splits == 1;
        let scratch = is_stream_k.then(|| self.scratch(counter_bytes + partial_bytes));
        let scratch = scratch.transpose()?;
        let partials = scratch.as_ref().map_or(0, |scratch| scratch.address);

        let (memory, panels) = (work.shared_memory(tiling), Panels::new(call, source, form));
        let params = LinearParams {
            maps: maps(call, &panels, form, box_lines, work.is_staged(tiling))?,
            a,
            panels: panels.inputs,
            weights: params::Weights { tile_bytes: work.tile_bytes, ..source.packed },
            scales,
            groups: call.groups,
            epilogue,
            raster: Raster::new(call, [tiles[0], tiles[1]], form.raster_rows.min(tiles[0]), 1),
            schedule: Schedule {
                work_tiles: tiles[2],
                shared_tiles,
                k_tiles_each: Divisor::new(tiling.k_tiles_each),
            },
            counters: partials + partial_bytes,
            partials,
            token: scratch.as_ref().map_or(0, |_| RandomState::new().hash_one(())),
            k_tiles: work.k_tiles,
            k_span: Divisor::new(work.k_tiles.max(tiling.cluster_splits * tiling.k_tiles_each)),
            cluster_splits: Divisor::new(tiling.cluster_splits),
            tiles_n: Divisor::new(tiles[1]),
            least_saving,
            clusters,
            cluster_log2: cluster.ilog2(),
            width,
            box_lines,
            panel_lines: panels.lines.map(|lines| lines as u32),
            batch_masks: [
                a.batch_strides,
                panels.inputs[0].batch_strides,
                epilogue.c.batch_strides,
            ]
            .map(batch_masks),
            stages,
            step_bytes: width * Wgmma::LINE,
            panels_bytes: memory.panels_bytes,
            has_halves: work.has_halves.into(),
            stores_pairs: work.stores_pairs.into(),
            is_staged: work.is_staged(tiling).into(),
            shares_scales: work.shares_scales.into(),
            b_scales_vary: work.b_scales_vary.into(),
            grouping: work.grouping.unwrap_or(0),
            weights_start: memory.weights,
            staging_start: memory.staging,
            scales_start: memory.scales,
            barriers_start: memory.barriers,
            schedule_start: memory.schedule,
            scale_bytes: memory.scale_bytes,
            read_once: (f64::from(tiles[0]) * (work.items as f64) < 1.2 * work.likely_groups())
                .into(),
        };
        let (blocks, threads) = (clusters * cluster, form.threads());
        let size = Geometry {
            blocks,
            threads,
            shared_bytes: memory.end,
            cluster: tiling.cluster_blocks(),
        };
        let variant = Variant::Linear { form, math: call.math, decoder: tiling.decoder };
        // SAFETY: the caller's promise, and scratch memory is freed in the stream's order.
        unsafe { self.run(variant, size, &params) }
    }
}

/// Those of A, both panels and C that the kernel uses.
fn maps(
    call: &Call,
    panels: &Panels,
    form: &Form,
    box_lines: u32,
    is_staged: bool,
) -> Result<[TensorMap; 4]> {
    let mut maps = [TensorMap::default(); 4];
    let axes = |lines: usize, pitch: i64, in_box: usize, batch_strides: [i64; 2]| {
        let [outer, inner] =
            [0, 1].map(|axis| batch_axis(call.batch[axis], batch_strides[axis], pitch));
        [(lines as u64, pitch, in_box as u32), inner, outer]
    };
    if form.is_hopper {
        maps[0] = tensor_map::k_major(call, 0, box_lines, false)?;
    }
    for index in (0..2).filter(|&index| form.is_hopper && panels.lines[index] > 0) {
        let (panel, options) =
            (panels.inputs[index], Options { promotes: true, ..Options::default() });
        let axes = axes(panels.lines[index], panel.side_stride, PANEL, panel.batch_strides);
        maps[1 + index] =
            tensor_map::encode(call.math.size(), options, panel.data, call.k as u64, axes)?;
    }
    if is_staged {
        let (c, [m, n]) = (call.epilogue.c, call.epilogue.sides);
        let is_narrow = call.epilogue.gated != 0 && !form.is_tall;
        let options = Options { is_narrow, ..Options::default() };
        let axes = axes(m, c.row_stride, form.box_rows as usize, c.batch_strides);
        maps[3] = tensor_map::encode(2, options, c.data, n as u64, axes)?;
    }
    Ok(maps)
}
