//! Launches of the `epilogue` kernel.

use crossgemm_api::DType;

use super::array::{Array, Scale};
use super::cube::{Slots, Sums};
use super::{Plan, model};
use crate::kernel::{Call, EPILOGUE_TILE, EpilogueArgs, FactorLayout};

/// The gate of a product, or up.
#[derive(Clone, Copy, Default)]
pub(super) struct Factor {
    pub sums: Option<Sums>,
    pub scale: Option<Scale>,
    pub bias: Option<Array>,
}

/// The terms of the formula in `epilogue.cpp`. The arrays are row-major.
#[derive(Clone, Copy, Default)]
pub(super) struct Epilogue {
    pub gate: Factor,
    pub up: Option<Factor>,
    pub alpha: f32,
    pub row_scale: Option<Scale>,
    /// Beta and the old C.
    pub old: Option<(f32, Array)>,
    pub activation: i64,
    pub residual: Option<Array>,
    pub ends: Option<Array>,
}

impl Plan {
    /// A row-major array as f32: itself, or else a dense copy.
    pub(super) fn in_f32(&mut self, array: Array) -> Array {
        if array.dtype == DType::F32 {
            return array;
        }
        let (array, wide) = (array.distinct(), self.dense(DType::F32, array.layout));
        self.finish(Epilogue { old: Some((1.0, array)), ..Epilogue::default() }, wide.distinct());
        wide
    }

    pub(super) fn finish(&mut self, epilogue: Epilogue, out: Array) {
        let Epilogue { alpha, row_scale, activation, residual, ends, .. } = epilogue;
        let (batch, m, n) = (out.layout.batch(), out.layout.rows(), out.layout.cols());
        let [gate, up] = [epilogue.gate, epilogue.up.unwrap_or_default()].map(|factor| Factor {
            scale: factor.scale.map(|scale| self.for_columns(scale, n)),
            ..factor
        });
        let old = epilogue.old.map(|(_, array)| array);
        let sums = |factor: Factor| factor.sums.map(|sums| sums.first);
        let rows = |array: Option<Array>| array.map(Array::row_major).unwrap_or_default();
        let scale = |scale: Option<Scale>| scale.map(Scale::layout).unwrap_or_default();
        let layout =
            |it| FactorLayout { sums: rows(sums(it)), bias: rows(it.bias), scale: scale(it.scale) };

        let slots = Slots::all(out.layout);
        let (items, height) =
            if ends.is_some() { (slots.count, m.div_ceil(slots.count)) } else { (batch, m) };
        let tiles = items * height.div_ceil(EPILOGUE_TILE[0]) * n.div_ceil(EPILOGUE_TILE[1]);
        let blocks = self.target.chip.cores.min(tiles);
        let (splits, split_bytes) = gate.sums.map_or((1, 0), |it| (it.splits, it.pitch * 4));
        let args = EpilogueArgs {
            batch: batch as i64,
            m: m as i64,
            n: n as i64,
            groups: slots.with(ends),
            gate: layout(gate),
            up: layout(up),
            splits: splits as i64,
            split_bytes: split_bytes as i64,
            row_scale: scale(row_scale),
            old: rows(old),
            residual: rows(residual),
            out: out.row_major(),
            activation,
            is_gated: epilogue.up.is_some().into(),
            blocks: blocks as i64,
            alpha,
            beta: epilogue.old.map_or(0.0, |(beta, _)| beta),
        };

        let parts = splits * [gate, up].iter().filter(|it| it.sums.is_some()).count();
        let others =
            Vec::from_iter([old, residual, Some(out)].into_iter().flatten().map(|it| it.dtype));
        let seconds =
            model::epilogue_seconds(items * height * n, tiles, parts, &others, &self.target.chip);
        let scales = |scale: Option<Scale>| scale.map(|it| it.array);
        let factors = [gate, up].into_iter().flat_map(|it| [sums(it), it.bias, scales(it.scale)]);
        let arrays = factors.chain([scales(row_scale), old, residual, ends, Some(out)]);
        self.push(Call::Epilogue(args), arrays.map(|it| it.map(|it| it.address)), seconds);
    }
}
