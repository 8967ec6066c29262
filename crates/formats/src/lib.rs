//! A model's weights, in the format that they were published in.
//!
//! A [`Checkpoint`] is a file, a folder, or tensors in memory. It finds the tensors that make up a
//! [`Weight`], which a device then packs without expanding it.

// Each format is an adapter, from its tensors to the one description in `crossgemm_api::quant`.
mod adapters;
mod checkpoint;
mod codes;
mod experts;
mod named;
mod quantise;
mod stack;
mod tensor;
mod weight;

pub use checkpoint::{Checkpoint, Listing};
pub use named::scheme;
pub use tensor::Tensor;
pub use weight::Weight;
