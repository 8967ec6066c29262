//! One description that holds every format of quantised weights without loss.
//!
//! A weight matrix is n×k, as in `nn.Linear`. Each row is cut along k into *groups*, which may lie
//! within longer *super-groups*; the last of either may be short. A weight's value is, in f32:
//!
//! ```text
//! (codebook[code] − zero_point) · (scale · super_scale) + offset · super_offset
//! ```
//!
//! A term that a [`Scheme`] lacks is left out, and the last product and the sum are rounded together.
//! A checkpoint's tensors become a [`Source`], from which a back end's [`Reader`] takes a few rows
//! at a time, to pack them into a layout of its own.

pub(crate) mod bridge;
mod compact;
mod scheme;
mod source;
mod stack;
mod words;

pub(crate) use compact::Compact;
pub use scheme::{Codebook, ScaleType, Scheme, Shift, SuperGroups};
pub use source::{Reader, Rows, Source};
#[doc(hidden)]
pub use stack::each_matrix;
#[doc(hidden)]
pub use words::words;
