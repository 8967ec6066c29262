//! Lends PyTorch's OpenMP threads to the CPU back end.

use std::path::PathBuf;
use std::sync::OnceLock;

use crossgemm_cpu::OpenMp;
use libloading::Library;
use pyo3::prelude::*;

/// Tells whether PyTorch has an OpenMP runtime, on which the CPU's products then run.
#[pyfunction]
pub(crate) fn _share_openmp(py: Python<'_>) -> PyResult<bool> {
    static FOUND: OnceLock<Option<(OpenMp, Library)>> = OnceLock::new();
    let path: PathBuf = py.import("torch._C")?.getattr("__file__")?.extract()?;
    // SAFETY: Python has loaded this module already, so no code of it runs. A search from it finds the
    // runtime that PyTorch is linked to, whose functions have these signatures and stay loaded.
    unsafe {
        let find = || {
            let library = Library::new(&path).ok()?;
            let parallel = *library.get(b"GOMP_parallel").ok()?;
            let max_threads = *library.get(b"omp_get_max_threads").ok()?;
            Some((OpenMp { parallel, max_threads }, library))
        };
        Ok(FOUND.get_or_init(find).as_ref().map(|(runtime, _)| runtime.share()).is_some())
    }
}
