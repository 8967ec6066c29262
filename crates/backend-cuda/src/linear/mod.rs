//! Quantised, scaled and grouped products, and the mixture of experts. The linear kernels take most of
//! them. Other quantised weights are decoded a panel at a time, and the rest goes to `direct`.

mod cost;
mod launch;
mod mixture;
mod panels;
mod plan;
mod rows;
mod weights;
mod work;

use crossgemm_api::backend::Spec;
pub(crate) use plan::{Tiling, describe, kernel_names};
pub(crate) use weights::Weights;
pub(crate) use work::Work;

/// Whether the call is for this module.
#[inline]
pub(crate) fn applies(spec: &Spec) -> bool {
    spec.b_scheme().is_some() || spec.is_scaled() || spec.group_ends().is_some()
}
