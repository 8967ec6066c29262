//! The tensor maps, relay and launch size of the `wgmma` kernel.

use std::hash::{BuildHasher, RandomState};
use std::mem::MaybeUninit;

use crossgemm_api::Result;

use super::Launcher;
use super::params::{Divisor, Feed, HopperParams, Params, Relay, TensorMap};
use super::topology::SEATS;
use crate::driver::{Geometry, Scratch, check, sys};
use crate::kernel::{Hopper, Math};
use crate::plan::Tiling;

/// The launch, and the scratch memory that it uses.
pub(super) fn prepare<'a>(
    launcher: &Launcher<'a>,
    params: &Params,
    math: Math,
    tiling: &Tiling,
    form: &Hopper,
) -> Result<(Geometry, HopperParams, Option<Scratch<'a>>)> {
    let (map_a, feed_a) = feed(params, math, tiling, 0)?;
    let (map_b, feed_b) = feed(params, math, tiling, 1)?;
    let cluster = tiling.cluster_size();
    let [relayed, helpers] = tiling.relay().unwrap_or_default();
    let baton_bytes = (relayed * cluster) as usize * form.baton_bytes();
    let batons = (relayed > 0).then(|| launcher.scratch(baton_bytes)).transpose()?;
    // Heads put a helper out of step, so that it no longer shares its loads. They come late, but with
    // a wave to spare if each is too short to cover the passing of the last.
    let (first, lead) = (tiling.units - relayed, if relayed > 2 * helpers { 2 } else { 1 });
    let relay = Relay {
        batons: batons.as_ref().map_or(0, |batons| batons.address),
        token: batons.as_ref().map_or(0, |_| RandomState::new().hash_one(())),
        first,
        due: first.saturating_sub(lead * tiling.slots),
        helpers,
        head: tiling.head,
    };
    let seating =
        || launcher.live.topology(launcher).seating(cluster, tiling.slots, tiling.units, helpers);
    let seats = tiling.seated.then(seating).flatten();
    let size = Geometry {
        blocks: cluster
            * if seats.is_some() { tiling.slots } else { tiling.units.min(tiling.slots) },
        threads: form.threads(),
        shared_bytes: form.shared_bytes(tiling.stages, tiling.staged[0] + tiling.staged[1]),
        cluster,
    };
    let params = HopperParams {
        maps: [map_a, map_b],
        output: params.output,
        grid: params.grid,
        feeds: [feed_a, feed_b],
        seated: seats.is_some().into(),
        // Blocks that start early take whichever SM is free first, which undoes a seating. The
        // kernel that adds splits needs none.
        hands_over_early: (seats.is_none() || tiling.splits > 1).into(),
        streams_output: tiling.streams_output.into(),
        seats: seats.unwrap_or([0; SEATS]),
        relay,
        stages: Divisor::new(tiling.stages),
        cluster_log2: tiling.cluster.map(u32::ilog2),
    };
    Ok((size, params, batons))
}

/// Describes input `index` as lines × length × batch, with the boxes of `Staged` in `wgmma.cu`.
fn feed(params: &Params, math: Math, tiling: &Tiling, index: usize) -> Result<(TensorMap, Feed)> {
    use sys::CUtensorMapDataType::*;
    use sys::CUtensorMapL2promotion::*;
    use sys::CUtensorMapSwizzle::*;
    let (input, size) = (&params.inputs[index], math.size() as u64);
    let (side, k) = (params.grid.sides[index] as u64, params.grid.k as u64);
    let (staged, depth) = (tiling.staged[index], tiling.tile.depth(math));
    let (used, sharers) = (staged.min(side as u32), tiling.cluster[1 - index]);
    let (length, lines, pitch, width, box_lines) = if tiling.along_k[index] {
        (k, side, input.side_stride, depth, used)
    } else {
        (side, k, input.k_stride, Hopper::box_width(staged), depth)
    };
    let share_lines = box_lines.div_ceil(sharers);
    let boxes = if tiling.along_k[index] { 1 } else { used.div_ceil(width) };
    // Boxes start on 16 bytes, and so should the rows of C.
    let grain = if index == 0 && tiling.along_k[0] { 1 } else { 8 };
    let last = (side as u32).saturating_sub(tiling.tile.sides[index]).next_multiple_of(grain);
    let batched = input.batch_stride != 0;
    let dimensions = [length, lines, if batched { params.batch as u64 } else { 1 }];
    let strides =
        [pitch, if batched { input.batch_stride } else { pitch }].map(|s| s as u64 * size);
    let dtype = match math {
        Math::I8 => CU_TENSOR_MAP_DATA_TYPE_UINT8,
        // The copy then rounds, where the Tensor Core would truncate.
        Math::Tf32 => CU_TENSOR_MAP_DATA_TYPE_TFLOAT32,
        _ => CU_TENSOR_MAP_DATA_TYPE_UINT16,
    };
    let wide = u64::from(width) * size == u64::from(Hopper::LINE);
    // Memory is faster in pieces of 256 bytes, unless lines straddle them.
    let promotion = match strides[0].is_multiple_of(128) {
        true => CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        false => CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
    };
    let mut map = MaybeUninit::<sys::CUtensorMap>::zeroed();
    // SAFETY: the arrays have the rank's lengths, and the call only fills in the map, which is
    // 16 plain words.
    let map = unsafe {
        let status = sys::cuTensorMapEncodeTiled(
            map.as_mut_ptr(),
            dtype,
            3,
            input.data as _,
            dimensions.as_ptr(),
            strides.as_ptr(),
            [width, share_lines, 1].as_ptr(),
            [1, 1, 1].as_ptr(),
            sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
            if wide { CU_TENSOR_MAP_SWIZZLE_128B } else { CU_TENSOR_MAP_SWIZZLE_64B },
            promotion,
            sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        );
        check(status, "describe an input to the copy engine")?;
        TensorMap(map.assume_init().opaque)
    };
    // Blocks are numbered down the cluster first.
    let spacing = if index == 0 { tiling.cluster[0] } else { 1 };
    let feed = Feed {
        side: staged,
        share_lines,
        boxes,
        bytes: boxes * share_lines * sharers * width * size as u32,
        last,
        sharers: if sharers == 1 { 0 } else { (0..sharers).map(|i| 1 << (i * spacing)).sum() },
        batched: batched.into(),
        read_once: tiling.read_once[index].into(),
    };
    Ok((map, feed))
}
