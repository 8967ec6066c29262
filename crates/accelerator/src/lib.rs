//! What the CUDA and Ascend back ends share. It is an internal part of crossgemm.

pub mod compile;
mod process;

pub use process::{ForkGuard, Inside, lock, with_large_stack};
