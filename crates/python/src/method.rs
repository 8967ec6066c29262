//! Calls to C methods that skip Python's dispatch, which costs more than a getter's own work.

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyCFunction, PyString};

/// A method that takes no arguments.
pub(crate) struct Method {
    name: Py<PyString>,
    /// Its C function, if it has one of the simplest convention.
    function: Option<ffi::PyCFunction>,
}

impl Method {
    /// The method that `bound` is of `object`, which may be a module.
    pub fn new(bound: &Bound<'_, PyAny>, object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let function = bound.cast_exact::<PyCFunction>().ok().and_then(|it| {
            let it = it.as_ptr();
            // SAFETY: it is a live built-in function.
            unsafe {
                let fits = ffi::PyCFunction_GetFlags(it) == ffi::METH_NOARGS
                    && ffi::PyCFunction_GetSelf(it) == object.as_ptr();
                ffi::PyCFunction_GetFunction(it).filter(|_| fits)
            }
        });
        Ok(Self { name: bound.getattr("__name__")?.cast_into()?.unbind(), function })
    }

    /// # Safety
    ///
    /// `object` is the module, or an instance of the class, that defines the method.
    #[inline(always)]
    pub unsafe fn call<'py>(&self, object: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let py = object.py();
        match self.function {
            // SAFETY: the caller's promise; this is how Python calls a `METH_NOARGS` function.
            Some(function) => unsafe {
                Bound::from_owned_ptr_or_err(py, function(object.as_ptr(), std::ptr::null_mut()))
            },
            None => object.call_method0(self.name.bind(py)),
        }
    }

    /// Whether the method's result is true.
    ///
    /// # Safety
    ///
    /// As for [`Method::call`].
    #[inline]
    pub unsafe fn is_true(&self, object: &Bound<'_, PyAny>) -> PyResult<bool> {
        // SAFETY: the caller's promise.
        let result = unsafe { self.call(object) }?;
        Ok(!result.is(PyBool::new(object.py(), false)) && result.is_truthy()?)
    }
}
