//! The extension module `crossgemm._native`.
//!
//! It views arrays, checks them and multiplies. What differs between NumPy, PyTorch and CuPy is in
//! `python/crossgemm/_libraries`, apart from the paths that a small call cannot spare the time
//! for.

mod array;
mod call;
mod devices;
mod dlpack;
mod error;
mod library;
mod matmul;
mod method;
mod moe;
mod ndarray;
mod openmp;
mod operands;
mod operator;
mod pack;
mod product;
mod scalar;
mod torch;
mod weights;

use pyo3::prelude::*;

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    // The `numpy` crate would panic on its first use if NumPy did not load.
    module.py().import("numpy")?;
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_function(wrap_pyfunction!(devices::devices, module)?)?;
    module.add_function(wrap_pyfunction!(devices::warm, module)?)?;
    module.add_class::<weights::Weights>()?;
    module.add_function(wrap_pyfunction!(pack::load, module)?)?;
    module.add_function(wrap_pyfunction!(pack::pack, module)?)?;
    // These stay out of `__all__`.
    module.setattr("_contents", wrap_pyfunction!(pack::_contents, module)?)?;
    module.setattr("_load_joined", wrap_pyfunction!(pack::_load_joined, module)?)?;
    module.setattr("_share_openmp", wrap_pyfunction!(openmp::_share_openmp, module)?)?;
    module.add_function(wrap_pyfunction!(matmul::linear, module)?)?;
    module.add_function(wrap_pyfunction!(matmul::grouped_linear, module)?)?;
    module.add_function(wrap_pyfunction!(moe::moe, module)?)?;
    module.add_function(wrap_pyfunction!(matmul::matmul, module)?)
}
