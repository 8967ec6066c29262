//! What the CUDA and Ascend back ends share. It is an internal part of crossgemm.

pub mod compile;
mod output;
mod process;

pub use output::Output;
pub use process::{ForkGuard, Inside, lock, with_large_stack};
