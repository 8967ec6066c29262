//! Fast matrix multiplication on whatever the node has: an NVIDIA GPU, an Ascend NPU or the CPU.
//!
//! ```
//! use crossgemm::{Gemm, Matrix};
//!
//! let a = Matrix::from_vec(2, 3, vec![1f32, 2., 3., 4., 5., 6.])?;
//! let b = Matrix::from_vec(3, 1, vec![1f32, 1., 1.])?;
//! let c = Gemm::auto().run(&a, &b)?;
//! assert_eq!(c.as_slice(), [6., 15.]);
//! # Ok::<(), crossgemm::Error>(())
//! ```
//!
//! [`Product`] describes the general call, C = activation(alpha·A·B + beta·C + bias) + residual, on
//! views with any strides. [`Device`] keeps matrices resident and makes streams. [`Registry`] tells
//! which back ends were found.
//!
//! With the `ndarray` feature, that crate's arrays and views convert to and from [`MatRef`],
//! [`MatMut`] and [`Matrix`].

mod choice;
mod discovery;
mod gemm;
mod registry;
#[cfg(feature = "cpu")]
mod tiny;

pub use choice::Verdict;
pub use crossgemm_api::{
    Activation, Complex, DType, Device, DeviceMatrix, Dynamic, Element, Error, ErrorKind, Facts,
    Layout, Library, MatMut, MatRef, Matrix, Mixture, Precision, Product, Report, Result, Stream,
    Value, Weights, backend, bf16, c64, c128, f8e4m3, f8e5m2, f16, quant,
};
#[cfg(feature = "formats")]
pub use crossgemm_formats as formats;
pub use gemm::Gemm;
pub use registry::{Registry, Rejection};

/// The examples of the manual run as doc tests.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../README.md")]
    mod readme {}
    #[doc = include_str!("../docs/api.md")]
    mod api {}
    #[doc = include_str!("../docs/backends.md")]
    mod backends {}
    #[doc = include_str!("../docs/complex.md")]
    mod complex {}
    #[doc = include_str!("../docs/conformance.md")]
    mod conformance {}
    #[doc = include_str!("../docs/devices.md")]
    mod devices {}
    #[doc = include_str!("../docs/formats.md")]
    mod formats {}
    #[cfg(feature = "ndarray")]
    #[doc = include_str!("../docs/ndarray.md")]
    mod ndarray {}
}
