//! The twins of the structures in `kernels/linear_params.cuh`.

use super::{Divisor, Epilogue, Groups, Input, Matrix, Raster, Scales, TensorMap, twins};

twins! {
    #[derive(Default)]
    struct Numbers { start: u32, kind: u32, size: u32, each_log2: u32 }

    #[derive(Default)]
    struct Weights {
        data: usize,
        order: usize,
        panel_bytes: usize,
        matrix_bytes: usize,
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

    struct DecodeParams { weights: Weights, to: usize, first: u32, step: u32, rows: u32, matrices: u32 }

    struct Schedule { work_tiles: u32, shared_tiles: u32, k_tiles_each: Divisor }

    struct LinearParams {
        maps: [TensorMap; 4],
        a: Input,
        panels: [Input; 2],
        weights: Weights,
        scales: Scales,
        groups: Groups,
        epilogue: Epilogue,
        raster: Raster,
        schedule: Schedule,
        counters: usize,
        partials: usize,
        token: u64,
        k_tiles: u32,
        k_span: Divisor,
        cluster_splits: Divisor,
        tiles_n: Divisor,
        least_saving: u32,
        clusters: u32,
        cluster_log2: u32,
        width: u32,
        box_lines: u32,
        panel_lines: [u32; 2],
        batch_masks: [[u32; 2]; 3],
        stages: u32,
        step_bytes: u32,
        panels_bytes: u32,
        has_halves: u32,
        stores_pairs: u32,
        is_staged: u32,
        shares_scales: u32,
        b_scales_vary: u32,
        grouping: u32,
        weights_start: u32,
        staging_start: u32,
        scales_start: u32,
        barriers_start: u32,
        schedule_start: u32,
        scale_bytes: u32,
        read_once: u32,
    }

    struct RowsParams {
        from: Input,
        groups: Groups,
        to: usize,
        scales: usize,
        order: usize,
        slots: usize,
        pitch: usize,
        k: u32,
        rows: u32,
        inner_items: u32,
        top_k: u32,
    }

    struct MixtureParams {
        experts: Matrix,
        weights: Matrix,
        results: Matrix,
        output: Matrix,
        ends: usize,
        slots: usize,
        top_k: Divisor,
        tokens: u32,
        count: u32,
        columns: u32,
    }
}
