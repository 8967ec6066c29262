//! `Precision::Reproducible` for back ends that have an exact int8 product.
//!
//! `docs/reproducible.md` specifies the bits. Each row of A and column of B is scaled by a power of two
//! and rounded to integers, and their dot products are taken exactly. This crate takes them by the
//! Chinese remainder theorem: a *slice* of an integer is its residue to a modulus of at most 256,
//! and one int8 product per modulus gives the residues of every dot product.
//!
//! A [`Plan`] cuts a call into panels that fit a budget of scratch memory. [`Plan::run_on_host`]
//! slices and combines them on the CPU. A device that can do so itself implements [`Stages`] and
//! calls [`Plan::run`].

mod array;
mod host;
mod plan;
mod scheme;
mod stages;

pub use array::Array;
pub use host::Host;
pub use plan::{Plan, applies};
pub use scheme::{HAS_INFINITY, HAS_NAN, Modulus, Scheme};
pub use stages::{Epilogue, Lines, Partners, Slices, Stages, Sums};
