//! Products with quantised weights. 16-bit activations meet them in a kernel that decodes in
//! registers. For any other call, a panel at a time is decoded for a dense kernel.

mod fused;
mod panels;
mod plan;
mod weights;

pub(crate) use plan::{Tiling, Work, describe, kernel_names};
pub(crate) use weights::Weights;
