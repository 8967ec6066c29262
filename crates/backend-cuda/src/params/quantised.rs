//! The twins of the structures in `kernels/quantised_params.cuh`.

use super::{Divisor, Epilogue, Input, Raster, TensorMap, twins};

twins! {
    struct Numbers { start: u32, kind: u32, size: u32, each_log2: u32 }

    struct Weights {
        data: usize,
        order: usize,
        panel_bytes: usize,
        k: u32,
        panels: u32,
        tile_bytes: u32,
        codes: u32,
        numbers: [Numbers; 3],
        offsets: [u32; 2],
        divides: u32,
        has_offsets: f32,
        has_zero_points: f32,
        zero: f32,
        is_e4m3: u32,
        boost: u32,
        table: [f32; 16],
    }

    struct DecodeParams { weights: Weights, to: usize, first: u32, rows: u32 }

    struct QuantisedParams {
        map: TensorMap,
        a: Input,
        weights: Weights,
        epilogue: Epilogue,
        raster: Raster,
        counters: usize,
        partials: usize,
        token: u64,
        k_tiles: Divisor,
        quota: Divisor,
        shared_tiles: u32,
        clusters: u32,
        cluster_log2: u32,
        width: u32,
        width_index: u32,
        share_lines: u32,
        batch_masks: [u32; 2],
        stages: u32,
        step_bytes: u32,
        is_usual: u32,
        weights_start: u32,
        groups_start: u32,
        barriers_start: u32,
        group_bytes: u32,
        read_once: u32,
    }
}
