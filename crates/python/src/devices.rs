//! `crossgemm.devices` and `crossgemm.warm`.

use crossgemm::{Device, Registry, Result, Value};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::call::target;
use crate::error::exception;

/// The devices that can be used, the CPU among them.
///
/// Each is a dict with the `name` that `matmul` takes as its `backend`, the name of its `backend`,
/// that back end's `origin` ("built-in" or "plugin"), `facts` such as its model, and its `kernels`.
/// To learn why a device is missing, pass its name to `matmul` and read the error.
#[pyfunction]
pub(crate) fn devices(py: Python<'_>) -> PyResult<Vec<Bound<'_, PyDict>>> {
    let inspect = |device: Device| Ok((device, device.describe()?, device.kernels()?));
    let survey = || Registry::global().devices().into_iter().map(inspect).collect::<Result<_>>();
    let found: Vec<_> = py.detach(survey).map_err(exception)?;

    let mut entries = Vec::new();
    for (device, facts, kernels) in found {
        let (entry, values, library) = (PyDict::new(py), PyDict::new(py), device.library());
        for (key, value) in facts.iter() {
            match value {
                Value::Integer(value) => values.set_item(key, value),
                Value::Real(value) => values.set_item(key, value),
                Value::Flag(value) => values.set_item(key, value),
                other => values.set_item(key, other.to_string()),
            }?;
        }
        entry.set_item("name", device.name())?;
        entry.set_item("backend", library.name())?;
        entry.set_item("origin", if library.path().is_some() { "plugin" } else { "built-in" })?;
        entry.set_item("facts", values)?;
        entry.set_item("kernels", kernels)?;
        entries.push(entry);
    }
    Ok(entries)
}

/// Starts a device and compiles its kernels, so that no later call has to wait for that.
///
/// backend: a device such as "cuda:1". By default, those that a call may choose.
#[pyfunction]
#[pyo3(signature = (backend=None))]
pub(crate) fn warm(py: Python<'_>, backend: Option<&str>) -> PyResult<()> {
    py.detach(|| target(backend, None)?.warm()).map_err(exception)
}
