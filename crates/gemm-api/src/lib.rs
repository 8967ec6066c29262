//! The contract between crossgemm and its back ends.
//!
//! Programs use the `crossgemm` crate, which re-exports the top level of this one. The author of a
//! back end implements the traits in [`backend`] and exports them with [`export_backend!`].

#[doc(hidden)]
pub mod abi;
pub mod backend;
mod dtype;
mod error;
mod facts;
#[doc(hidden)]
pub mod float_mode;
mod fp8;
mod front;
mod layout;
mod matrix;
mod mixture;
#[cfg(feature = "ndarray")]
mod ndarray;
mod options;
mod product;
pub mod quant;
#[doc(hidden)]
pub mod strided;
mod validate;
mod view;

pub use dtype::{DType, Dynamic, Element, c64, c128};
pub use error::{Error, ErrorKind, Result};
pub use facts::{Facts, Value};
pub use fp8::{f8e4m3, f8e5m2};
#[doc(hidden)]
pub use front::activate;
pub use front::{Device, DeviceMatrix, Library, Report, Stream, Weights};
pub use half::{bf16, f16};
pub use layout::Layout;
pub use matrix::Matrix;
pub use mixture::Mixture;
pub use num_complex::Complex;
pub use options::{Activation, Precision};
pub use product::Product;
pub use view::{MatMut, MatRef};
