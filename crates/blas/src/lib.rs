//! The matrix products of BLAS and CBLAS, computed by [`crossgemm::Gemm::auto`].
//!
//! The library exports no other routine, so that it can stand in front of a full BLAS. An entry point
//! in `exports` decodes its `arguments`; `gemm`, `gemv` or `syrk` checks them and makes
//! `call`s of them; and what goes wrong is reported by `failure`.

mod arguments;
mod call;
mod exports;
mod failure;
mod gemm;
mod gemv;
mod number;
mod syrk;
