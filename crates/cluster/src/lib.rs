//! Matrix products across the GPUs, NPUs and CPUs of a cluster, on MPI.
//!
//! Each rank holds some rows of A and gets the same rows of C. B stays on the ranks' devices from
//! call to call, so a product moves no elements over the network, and k is never split.
//!
//! ```no_run
#![doc = include_str!("../examples/sharded.rs")]
//! ```

mod cluster;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod command;
mod group;
mod launcher;
mod placement;
mod sample;
mod shares;
mod transfer;

pub use cluster::{Builder, Cluster};
pub use launcher::initialize;
pub use {crossgemm, mpi};
