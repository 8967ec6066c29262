//! Hands a call to its PyTorch operator, if PyTorch must see it to differentiate, trace or cast it.
//!
//! The adapter finds that out while it checks the tensors, and raises `NeedsOperator`. A plain call
//! therefore pays nothing for the operators.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::library::{Library, Object};

pyo3::import_exception!(crossgemm._libraries.base, NeedsOperator);

/// The `outcome` of a function, or else that of its operator, which gets all its arguments by name.
macro_rules! or_operator {
    ($outcome:expr, $function:ident($first:ident $(, $argument:ident)* $(,)?)) => {
        $outcome.or_else(|error| {
            $crate::operator::retry(error, stringify!($function), $first, &|arguments| {
                $(arguments.set_item(pyo3::intern!($first.py(), stringify!($argument)), $argument)?;)*
                Ok(())
            })
        })
    };
}
pub(crate) use or_operator;

#[cold]
pub(crate) fn retry<'py>(
    error: PyErr,
    function: &str,
    first: &Object<'py>,
    add_others: &dyn Fn(&Bound<'py, PyDict>) -> PyResult<()>,
) -> PyResult<Object<'py>> {
    let py = first.py();
    if !error.is_instance_of::<NeedsOperator>(py) {
        return Err(error);
    }
    let others = PyDict::new(py);
    add_others(&others)?;
    Library::of(first)?.ask(intern!(py, "call_operator"), (function, first, others, error))
}
