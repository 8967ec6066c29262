//! What the CUDA and Ascend back ends share: the way from a kernel's source to its loaded code,
//! and the panels in which host operands pass through a device. It is an internal part of crossgemm.

pub mod compile;
mod output;
mod panels;
mod process;
mod staging;

pub use output::Output;
pub use panels::{Panel, Panels, Streaming, Transfer};
pub use process::{ForkGuard, Inside, lock, with_large_stack};
pub use staging::{Pitch, Staging, UNPADDED};
