//! The tensor maps, parameters and launch size of the `wgmma` kernel.

use std::hash::{BuildHasher, RandomState};

use crossgemm_api::Result;

use super::Launcher;
use super::tensor_map::{self, Options, batch_axis, batch_masks};
use crate::call::Call;
use crate::driver::{Geometry, Scratch};
use crate::kernel::{Math, StorePath, Wgmma};
use crate::params::{
    self, Divisor, GATE_LINES, MOST_CLUSTERS, Matrix, Params, StreamK, TensorMap, TmaLoad,
    WgmmaParams,
};
use crate::plan::Tiling;
use crate::shape::Store;

/// The launch, and the scratch memory that it uses.
pub(super) fn prepare<'a>(
    launcher: &Launcher<'a>,
    call: &Call,
    params: &Params,
    store: Store,
    tiling: &Tiling,
    form: &Wgmma,
) -> Result<(Geometry, WgmmaParams, Option<Scratch<'a>>)> {
    let (map_a, load_a) = load(call, store, tiling, 0)?;
    let (map_b, load_b) = load(call, store, tiling, 1)?;
    let step = Wgmma::instruction_step(call.math, tiling.k_major, store.path);
    let (map_addend, store) = staged_store(call, params, store, tiling)?;
    let (cluster, width) = (tiling.cluster_size(), tiling.sides[1]);
    let shared = tiling.stream_k().map_or(0, |[shared, _]| shared);
    let partial_bytes = (shared * cluster) as usize * form.stream_k_bytes(width);
    let partials = (shared > 0).then(|| launcher.scratch(partial_bytes)).transpose()?;
    let stream_k = StreamK {
        partials: partials.as_ref().map_or(0, |partials| partials.address),
        token: partials.as_ref().map_or(0, |_| RandomState::new().hash_one(())),
        tiles: shared,
        head: tiling.head,
    };
    // A cluster that cuts k takes a single work tile; the others are persistent.
    let busy = match (tiling.cluster[2], shared) {
        (1, 0) => tiling.work_tiles.min(tiling.slots),
        (1, _) => tiling.slots,
        _ => tiling.work_tiles,
    };
    let affinity = || launcher.topology().affinity(cluster, tiling.slots, busy);
    let affinity = tiling.affinity.then(affinity).flatten();
    let lines = tiling.staged[0] + tiling.staged[1];
    let size = Geometry {
        blocks: cluster * if affinity.is_some() { tiling.slots } else { busy },
        threads: form.threads(),
        shared_bytes: form.shared_bytes(tiling.stages, lines, tiling.buffers),
        cluster,
    };
    let params = WgmmaParams {
        maps: [map_a, map_b, map_addend],
        epilogue: params.epilogue,
        raster: params.raster,
        loads: [load_a, load_b],
        stream_k,
        store,
        stages: Divisor::new(tiling.stages),
        stage_bytes: lines * Wgmma::LINE,
        width,
        width_index: form.widths(step).take_while(|&other| other < width).count() as u32,
        cluster_log2: [0, 1].map(|axis| tiling.cluster[axis].ilog2()),
        cluster_splits: tiling.cluster[2],
        block_depth: tiling.k_tiles as u32 * tiling.tile.depth(call.math),
        // Blocks that start early take whichever SM is free first, which undoes their affinity. The
        // kernel that adds splits has none.
        allows_next: (affinity.is_none() || tiling.splits > 1).into(),
        has_affinity: affinity.is_some().into(),
        affinity: affinity.unwrap_or([0; MOST_CLUSTERS]),
    };
    Ok((size, params, partials))
}

/// The parameters of a staged store, and the map of its addend.
fn staged_store(
    call: &Call,
    params: &Params,
    store: Store,
    tiling: &Tiling,
) -> Result<(TensorMap, params::Store)> {
    let epilogue = &params.epilogue;
    let is_narrow = epilogue.c.dtype == call.math.dtype() as u32 && call.math.size() == 2;
    let size = if is_narrow { 2 } else { 4 };
    let in_lines = |matrix: Matrix| if store.transposed { matrix.transposed() } else { matrix };
    let addend =
        call.addend().filter(|_| store.addend && store.path != StorePath::General).map(in_lines);
    let map = addend.map(|Matrix { data, batch_strides, row_stride, .. }| {
        let [lines, length] = [store.transposed, !store.transposed]
            .map(|axis| epilogue.sides[usize::from(axis)] as u64);
        let [outer, inner] =
            [0, 1].map(|axis| batch_axis(call.batch[axis], batch_strides[axis], row_stride));
        let options = Options { promotes: true, ..Options::default() };
        tensor_map::encode(size, options, data, length, [(lines, row_stride, 16), inner, outer])
    });
    let store = params::Store {
        pitch: in_lines(epilogue.c).row_stride.wrapping_mul(size as i64),
        transposed: store.transposed.into(),
        swapped: call.swapped.into(),
        is_scaled: epilogue.is_scaled().into(),
        has_addend: addend.is_some().into(),
        has_beta: (epilogue.beta != 0.0).into(),
        addend_masks: batch_masks(addend.unwrap_or_default().batch_strides),
        word_bytes: store.word_bytes.into(),
        buffers: tiling.buffers,
        evict_first: tiling.evicts_output.into(),
    };
    Ok((map.transpose()?.unwrap_or_default(), store))
}

/// Describes input `index` to TMA, with the boxes that `produce` in `wgmma.cu` asks for.
fn load(call: &Call, store: Store, tiling: &Tiling, index: usize) -> Result<(TensorMap, TmaLoad)> {
    let (input, side, k) = (&call.inputs[index], call.sides()[index] as u32, call.k as u64);
    let (k_major, gated, depth) =
        (tiling.k_major[index], call.gated[index], tiling.tile.depth(call.math));
    let (used, sharers) = (tiling.sides[index].min(side), tiling.cluster[1 - index]);
    let group = 2 * GATE_LINES as u32;
    let share_lines = match k_major {
        true => used.div_ceil(sharers).next_multiple_of(if gated { group } else { 1 }),
        false => depth / sharers,
    };
    let boxes = if k_major { 1 } else { used.div_ceil(Wgmma::BOX_WIDTH) };

    // A deep pipeline asks for the rest of a piece soon enough by itself.
    let promotes = !k_major || tiling.stages < 8;
    let encode = |length, axes| {
        let options = Options { to_tf32: call.math == Math::Tf32, promotes, is_narrow: false };
        tensor_map::encode(call.math.size(), options, input.data, length, axes)
    };
    let map = match (k_major, gated) {
        (true, false) => tensor_map::k_major(call, index, share_lines, promotes),
        (true, true) => {
            let eight = (GATE_LINES as u64, input.side_stride, GATE_LINES as u32);
            let groups = (u64::from(side / group), input.stride_16, share_lines / group);
            encode(k, [eight, (2, input.stride_8, 2), groups])
        }
        (false, _) => {
            let [outer, inner] = [0, 1].map(|axis| {
                batch_axis(call.batch[axis], input.batch_strides[axis], input.k_stride)
            });
            encode(side.into(), [(k, input.k_stride, share_lines), inner, outer])
        }
    }?;

    // A tile may start at any line, unless boxes, vectors of C or the gate's groups run along its side.
    let is_gated_side = call.epilogue.gated != 0 && call.swapped == (index == 0);
    let grain = match k_major && store.transposed == (index == 1) {
        _ if is_gated_side => group,
        true => 1,
        false => 8,
    };
    // Blocks are numbered down the cluster first.
    let spacing = if index == 0 { tiling.cluster[0] } else { 1 };
    let load = TmaLoad {
        offset: if index == 0 { 0 } else { tiling.staged[0] * Wgmma::LINE },
        share_lines,
        boxes,
        bytes: boxes * share_lines * sharers * Wgmma::LINE,
        last: side.saturating_sub(tiling.sides[index]).next_multiple_of(grain),
        multicast: if sharers == 1 { 0 } else { (0..sharers).map(|i| 1 << (i * spacing)).sum() },
        batch_masks: batch_masks(input.batch_strides),
        gated: gated.into(),
        read_once: tiling.read_once[index].into(),
        prefetched: tiling.prefetched[index],
    };
    Ok((map, load))
}
