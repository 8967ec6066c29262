//! Where the scales of 8-bit inputs are, and when they are applied.

use crossgemm_api::DType;
use crossgemm_api::backend::Spec;

use crate::job::{Job, Steps, locate};
use crate::kernels::scaled::{LineScales, SCALE_BLOCK};
use crate::strided::Strided;

/// The most products of i8 whose sum cannot leave an i32.
const MAX_INT8_K: usize = i32::MAX as usize >> 14;

/// Which sums are scaled.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scaling {
    None,
    /// Those over all of a task's k.
    Whole,
    /// Those of each block of k, which are then added in f32.
    ByBlock,
}

impl Scaling {
    /// That of a call with 8-bit inputs and a floating-point output.
    #[inline(never)]
    pub fn of(spec: &Spec) -> Self {
        let varies = matrices(spec).iter().any(|(matrix, _)| matrix.column != 0);
        let may_overflow = spec.a().dtype() == DType::I8 && spec.k() > MAX_INT8_K;
        if (varies && spec.k() > SCALE_BLOCK) || may_overflow { Self::ByBlock } else { Self::Whole }
    }
}

/// The scales of A and of B, each with a column for each block of k; 1 where the call has none.
fn matrices(spec: &Spec) -> [(Strided, Steps); 2] {
    static ONE: f32 = 1.0;
    let ones = (Strided::rows((&raw const ONE).cast_mut().cast(), 0, 0), [0; 2]);
    let [a, b] = [spec.a_scale(), spec.b_scale()]
        .map(|scale| scale.map_or(ones, |it| locate(it, size_of::<f32>())));
    [a, (b.0.transposed(), b.1)]
}

/// The scales of A and of B or up, for one item of the `job` of `spec`. They are no part of a job,
/// since the stack holds many copies of that.
#[inline(never)]
pub fn of(spec: &Spec, job: &Job, item: usize, is_up: bool) -> [LineScales; 2] {
    let [a, b] = matrices(spec).map(|(matrix, steps)| matrix.shifted(job.offset(steps, item)));
    let [first, step, block] = spec.b_scale_columns(is_up);
    // Both halves of packed weights go by the columns of the whole.
    let (first, step) = if job.b_panel.is_some() { (0, 1) } else { (first, step) };
    [
        LineScales { matrix: a, first: 0, step: 1, shift: 0 },
        LineScales { matrix: b, first, step, shift: block.max(1).ilog2() },
    ]
}
