//! Which calls a linear kernel takes, and the part of one that its planner sees.

use crossgemm_api::backend::Spec;
use crossgemm_api::{Activation, Precision, Result};

use super::plan::{Tiling, cannot_run, forms_named};
use super::weights::{K_TILE, Layout, PANEL};
use crate::call::{Call, suits_tma};
use crate::chip::{Arch, Chip};
use crate::kernel::{Codes, Decoder, FORMS, Form, Math, Wgmma};
use crate::params::Matrix;
use crate::plan::LIMIT;

/// With more rows, a decoded panel is faster than `mma.sync` in tiles that decode for every 64, and
/// likewise than such tiles of `wgmma`, which the general epilogue needs, and than wide ones with
/// codes of 6 bits or from a table.
const MOST_MMA_ROWS: usize = 256;
const MOST_GENERAL_ROWS: usize = 512;
const MOST_INT6_ROWS: usize = 1800;
const MOST_TABLE_ROWS: usize = 3000;
/// Each block keeps 8 bytes of shared memory for a group.
const MOST_GROUPS: u32 = 2048;

/// What the plan depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Work {
    pub(super) decoder: Decoder,
    /// The type of A as the kernel reads it.
    pub(super) math: Math,
    pub(super) items: usize,
    pub(super) groups: u32,
    pub(super) m: usize,
    /// The pairs of panels, their k tiles, and the bytes of one panel's.
    pub(super) across: usize,
    pub(super) k_tiles: u32,
    pub(super) tile_bytes: u32,
    /// The groups of a quantised k tile, counting long ones as several of 32.
    pub(super) tile_groups: u32,
    /// Whether a tile's panels come from the two halves of packed weights.
    pub(super) has_halves: bool,
    /// Whether `PairStore` in `linear_store.cuh` can do the epilogue, and `store_staged`.
    pub(super) stores_pairs: bool,
    pub(super) may_stage: bool,
    /// Whether the rows of a panel have the same scales, and whether those change along k.
    pub(super) shares_scales: bool,
    pub(super) b_scales_vary: bool,
    /// Whether `linear_tall.cu` can do the call.
    pub(super) may_be_tall: bool,
    /// Which of its main loops `quantised_skinny.cu` would use, if it can do the call.
    pub(super) grouping: Option<u32>,
    pub(super) batch_invariant: bool,
    /// Whether it may use scratch memory for partial sums, and clusters.
    pub(super) scratch: bool,
    pub(super) clusters: bool,
}

/// How a block divides its shared memory; see `Pipeline` in `linear_pipeline.cuh`.
pub(super) struct SharedMemory {
    pub weights: u32,
    pub staging: u32,
    pub scales: u32,
    pub barriers: u32,
    pub schedule: u32,
    pub end: u32,
    pub scale_bytes: u32,
    pub panels_bytes: u32,
}

/// Whether the rows of each of a tile's panels have the same scales, for weights that are not packed.
fn shares_scales(call: &Call) -> bool {
    // A tile has a panel of the gate and one of up, or else two of the weights.
    let (scales, gated) = (&call.scales, call.epilogue.gated as usize);
    let (block, span) = (1 << scales.block_log2, (PANEL * scales.step as usize) << (1 - gated));
    let in_one_block = |&first: &usize| block % span == 0 && first % span < scales.step as usize;
    scales.b.col_stride == 0 || scales.firsts[..=gated].iter().all(in_one_block)
}

/// Whether `PairStore` can do the epilogue of a kernel that reads A in `math`.
fn stores_pairs(spec: &Spec, call: &Call, math: Math) -> bool {
    let (e, output) = (&call.epilogue, spec.c().dtype());
    let has_pairs = |matrix: Matrix| {
        let bits = matrix.address_bits(2) | (2 * e.sides[1]);
        let is_aligned = e.gated != 0 || (matrix.col_stride == 1 && bits.is_multiple_of(4));
        matrix.dtype == e.c.dtype && is_aligned && matrix.row_stride.abs() < 1 << 30
    };
    (output == math.dtype() || math.size() == 1)
        && output.size() == 2
        && e.beta == 0.0
        && has_pairs(e.c)
        && (e.residual.dtype == 0 || has_pairs(e.residual))
}

/// The type that the kernel reads A in, and how it reads the weights.
fn inputs(
    chip: &Chip,
    spec: &Spec,
    call: &Call,
    layout: Option<&Layout>,
) -> Option<(Math, Decoder)> {
    let Some(layout) = layout else {
        let decoder = Decoder::Strided(call.scaled.unwrap_or(call.math));
        return (call.scaled.is_some() || call.math.size() == 2).then_some((call.math, decoder));
    };
    match (spec.precision(), layout.undecoded()) {
        (Precision::Int8, Some(Math::I8)) => Some((Math::I8, Decoder::Packed(Math::I8))),
        (Precision::Fp8, Some(codes @ (Math::E4M3 | Math::E5M2))) if chip.arch >= Arch::ADA => {
            Some((Math::E4M3, Decoder::Packed(codes)))
        }
        _ if call.math.size() == 2 => {
            Some(call.math).zip(layout.decoder(call.math, spec.batch_invariant()))
        }
        _ => None,
    }
}

impl Work {
    /// `None` for a call that goes another way. `layout` is that of quantised weights.
    pub(super) fn new(
        chip: &Chip,
        spec: &Spec,
        call: &Call,
        layout: Option<&Layout>,
    ) -> Result<Option<Self>> {
        let ([m, n], e, groups) = (call.epilogue.sides, &call.epilogue, call.groups.count);
        let has_halves = layout.is_some() && e.gated != 0 && !spec.is_interleaved();
        let inputs = inputs(chip, spec, call, layout).filter(|_| {
            [call.items().saturating_mul(m), n, call.k]
                .iter()
                .all(|size| (1..LIMIT / 2).contains(size))
                && groups <= MOST_GROUPS
                && (!has_halves || n.is_multiple_of(PANEL))
        });
        let is_wanted = |(math, decoder): &(Math, Decoder)| {
            let has_few = |most| m <= most || groups > 0 || spec.batch_invariant();
            FORMS.iter().filter(|form| form.is_chosen(chip)).any(|form| match decoder {
                Decoder::Strided(_) | Decoder::Packed(_) => true,
                _ if !form.is_hopper => has_few(MOST_MMA_ROWS),
                _ if !stores_pairs(spec, call, *math) => has_few(MOST_GENERAL_ROWS),
                Decoder::Widening(Codes::Int6) => has_few(MOST_INT6_ROWS),
                Decoder::Widening(Codes::Table) => has_few(MOST_TABLE_ROWS),
                _ => true,
            })
        };
        let inputs = match spec.kernel() {
            Some(name) if forms_named(name).next().is_none() => None,
            Some(name) => Some(inputs.ok_or_else(|| cannot_run(chip, Some(name)))?),
            None => inputs.filter(is_wanted),
        };
        let Some((math, decoder)) = inputs else { return Ok(None) };

        let weights = layout.map(|layout| &layout.params);
        let depth = weights.map_or(Wgmma::LINE as usize / math.size(), |_| K_TILE);
        let stores_pairs = stores_pairs(spec, call, math);
        let has_its_activation = match spec.activation() {
            Activation::Silu | Activation::GeluTanh | Activation::SwigluOai => e.gated != 0,
            other => other == Activation::None && e.gated == 0,
        };
        // TMA stores whole vectors, even past the end of a row.
        let is_mapped = e.vectors != 0
            && n.is_multiple_of(8)
            && suits_tma(e.c.row_stride, 2)
            && e.c.batch_strides.iter().all(|&stride| stride == 0 || suits_tma(stride, 2));
        let may_stage = stores_pairs && has_its_activation && is_mapped && e.residual.dtype == 0;
        let shares_scales = layout.map_or_else(|| shares_scales(call), |it| it.shares_scales);
        let b_scales_vary =
            layout.map_or(call.scales.b.row_stride != 0, |it| it.scheme.group < call.k);
        let suits_tall = match decoder {
            Decoder::Strided(weights) => weights.size() == 1,
            Decoder::Packed(weights) => weights != Math::I8 && has_halves == (e.gated != 0),
            _ => false,
        };
        Ok(Some(Self {
            decoder,
            math,
            items: call.items(),
            groups,
            m,
            across: (n << e.gated).div_ceil(2 * PANEL),
            k_tiles: call.k.div_ceil(depth) as u32,
            tile_bytes: weights.map_or(PANEL as u32 * Wgmma::LINE, |it| it.tile_bytes),
            tile_groups: weights.map_or(0, |it| 1 << it.numbers[0].each_log2.max(2)),
            has_halves,
            stores_pairs,
            may_stage,
            shares_scales,
            b_scales_vary,
            // These two round in other steps than the kernels for other numbers of rows.
            grouping: layout
                .filter(|_| !spec.batch_invariant())
                .and_then(|it| it.grouping(decoder)),
            may_be_tall: suits_tall
                && may_stage
                && (shares_scales || !b_scales_vary)
                && !spec.batch_invariant(),
            batch_invariant: spec.batch_invariant(),
            scratch: true,
            clusters: true,
        }))
    }

    /// Whether kernels of this form can do it.
    pub(super) fn suits(&self, form: &Form) -> bool {
        form.reads(self.decoder, self.math)
            && (self.stores_pairs || form.stores_any(self.decoder.in_form(form, self.math)))
            && (self.may_be_tall || !form.is_tall)
            && (self.grouping.is_some() || !form.is_skinny())
    }

    /// Whether C goes through shared memory.
    pub(super) fn is_staged(&self, tiling: &Tiling) -> bool {
        self.may_stage && tiling.form.stages_stores(self.decoder) && tiling.cluster_splits == 1
    }

    pub(super) fn shared_memory(&self, tiling: &Tiling) -> SharedMemory {
        let Tiling { form, width, stages, cluster_splits, .. } = *tiling;
        let weights = stages * self.decoder.steps() * width * Wgmma::LINE;
        let panels_bytes = (2 * self.tile_bytes).next_multiple_of(form.stage_alignment);
        let (mut staging, mut staging_bytes) = (weights + stages * panels_bytes, 0);
        if self.is_staged(tiling) {
            let lines = form.boxes * form.box_rows;
            (staging, staging_bytes) = (staging.next_multiple_of(1024), lines * Wgmma::LINE);
        } else if cluster_splits > 1 {
            let slots = Form::CONSUMER_WARPS.div_ceil(cluster_splits) * (cluster_splits - 1);
            staging_bytes = 8 * Form::CONSUMER_WARPS + slots * Form::warp_sum_bytes(width);
        }
        let (scale_bytes, count) = match self.math.size() {
            1 => (4 * (form.max_width() + 2 * PANEL as u32), stages),
            _ => (self.tile_groups * tiling.decoder.group_bytes(form), Form::CONSUMER_WARPS),
        };
        let scales = staging + staging_bytes;
        let barriers = scales + count * scale_bytes + 16;
        let schedule = barriers + 16 * stages;
        let end = schedule + 32 + 8 * (self.groups + 1);
        SharedMemory {
            weights,
            staging,
            scales,
            barriers,
            schedule,
            end,
            scale_bytes,
            panels_bytes,
        }
    }
}
