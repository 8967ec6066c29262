//! Products with quantised weights. A few rows of 16-bit activations meet them in a kernel that
//! decodes in registers. For any other call, a panel at a time is decoded for a dense kernel.

mod launch;
mod plan;
mod weights;

pub(crate) use plan::{FUSED, Plan};
pub(crate) use weights::Weights;
