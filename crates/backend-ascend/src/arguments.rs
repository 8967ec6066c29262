//! The twins of the structs of the same names in `kernels/`, which describe the fields.

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct MatrixLayout {
    pub dtype: i64,
    pub row_pitch: i64,
    pub batch_pitch: i64,
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Groups {
    pub ends_pitch: i64,
    pub first_slot: i64,
    pub slots: i64,
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct ScaleLayout {
    pub batch_pitch: i64,
    pub k_pitch: i64,
    pub pitch: i64,
    pub first: i64,
    pub step: i64,
    pub block: i64,
}

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct InputLayout {
    pub by_columns: i64,
    pub is_nz: i64,
    pub line_pitch: i64,
    pub segment_pitch: i64,
    pub batch_pitch: i64,
}

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct GemmArgs {
    pub batch: i64,
    pub m: i64,
    pub n: i64,
    pub k: i64,
    pub a: InputLayout,
    pub b: InputLayout,
    pub c: MatrixLayout,
    pub has_bias: i64,
    pub bias_pitch: i64,
    pub relu: i64,
    pub groups: Groups,
    pub b_by_slot: i64,
    pub splits: i64,
    pub split_depth: i64,
    pub split_pitch: i64,
    pub step_k: i64,
    pub cores: i64,
    pub group_m: i64,
    pub grid_m: i64,
    pub core_tiles_m: i64,
    pub core_tiles_n: i64,
}

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct FactorLayout {
    pub sums: MatrixLayout,
    pub bias: MatrixLayout,
    pub scale: ScaleLayout,
}

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct EpilogueArgs {
    pub batch: i64,
    pub m: i64,
    pub n: i64,
    pub groups: Groups,
    pub gate: FactorLayout,
    pub up: FactorLayout,
    pub splits: i64,
    pub split_bytes: i64,
    pub row_scale: ScaleLayout,
    pub old: MatrixLayout,
    pub residual: MatrixLayout,
    pub out: MatrixLayout,
    pub activation: i64,
    pub is_gated: i64,
    pub blocks: i64,
    pub alpha: f32,
    pub beta: f32,
}

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct RepackArgs {
    pub extent: [i64; 3],
    pub source_pitch: [i64; 3],
    pub target_pitch: [i64; 3],
    pub width: i64,
    pub burst: i64,
    pub blocks: i64,
}

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct WidenArgs {
    pub batch: i64,
    pub k: i64,
    pub lines: i64,
    pub groups: Groups,
    pub m: i64,
    pub codes: MatrixLayout,
    pub out: MatrixLayout,
    pub scale: ScaleLayout,
    pub k_runs_across: i64,
    pub codes_per_byte: i64,
    pub scale_length: i64,
    pub blocks: i64,
}

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct RouteArgs {
    pub tokens: i64,
    pub top_k: i64,
    pub experts: i64,
    pub token_pitch: i64,
    pub pair_pitch: i64,
}

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct GatherArgs {
    pub m: i64,
    pub n: i64,
    pub terms: i64,
    pub source: MatrixLayout,
    pub out: MatrixLayout,
    pub blocks: i64,
}

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct ReorderArgs {
    pub batch: i64,
    pub m: i64,
    pub k: i64,
    pub span: i64,
    pub groups: Groups,
    pub source: MatrixLayout,
    pub picks: MatrixLayout,
    pub out: MatrixLayout,
    pub adds: i64,
    pub blocks: i64,
}
