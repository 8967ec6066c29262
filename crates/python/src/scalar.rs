//! `alpha` and `beta`.

use crossgemm::c128;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

/// Any real or complex number of Python's. It goes back as a `float` if it is real.
#[derive(Clone, Copy)]
pub(crate) struct Scalar(pub c128);

impl<'py> FromPyObject<'_, 'py> for Scalar {
    type Error = PyErr;

    fn extract(number: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        number.extract().map(Self)
    }
}

impl<'py> IntoPyObject<'py> for Scalar {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        match self.0 {
            c128 { re, im: 0.0 } => re.into_bound_py_any(py),
            complex => complex.into_bound_py_any(py),
        }
    }
}
