//! The inner loops, written once over the traits of [`crate::simd`].
//!
//! Each is inlined into an entry point of [`crate::kernel_set`]. The CPU must have the instruction
//! set, and the argument must describe memory that is valid as its fields say. Every input may lie
//! at any byte address, so every read of them is an unaligned one.

// Arrays of vectors live in registers only if they are indexed by unrolled counters.
#![allow(clippy::needless_range_loop)]

pub mod activation;
pub mod aligned;
pub mod axpy;
pub mod cached;
pub mod dot;
pub mod epilogue;
pub mod pack;
pub mod scaled;
pub mod shallow;
pub mod short;
pub mod stepped;
pub mod tile;
pub mod underflow;
