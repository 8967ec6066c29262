//! NumPy's arrays, through its C API. DLPack would be slower, and NumPy's lacks bfloat16.

use std::ffi::c_int;

use crossgemm::DType;
use numpy::npyffi::{_PyArray_GET_ITEM_DATA, NPY_ARRAY_WRITEABLE, NPY_TYPES};
use numpy::{PY_ARRAY_API, PyArrayDescr, PyArrayDescrMethods};
use numpy::{PyUntypedArray, PyUntypedArrayMethods};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::array::{Array, Unfit};

/// Whether `object` is an `ndarray` or a `memmap`, and of no other subclass.
#[inline]
pub(crate) fn is_plain(object: &Bound<'_, PyAny>) -> bool {
    static MEMMAP: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    object.is_exact_instance_of::<PyUntypedArray>()
        || MEMMAP.import(object.py(), "numpy", "memmap").is_ok_and(|it| object.get_type().is(it))
}

/// Describes `array` in `view`, which is blank.
#[inline]
pub(crate) fn view(array: &Bound<'_, PyUntypedArray>, view: &mut Array) -> Result<(), Unfit> {
    let descr = array.dtype();
    let dtype = element_type(&descr).ok_or(Unfit::Type)?;
    // SAFETY: the object is a live NumPy array.
    let first = unsafe { (*_PyArray_GET_ITEM_DATA(array.as_array_ptr())).data }.expose_provenance();
    let axes = || array.shape().iter().copied().zip(array.strides().iter().copied());
    let steps = axes().filter(|&(len, _)| len > 1).map(|(_, stride)| stride as usize);
    let are_whole = steps.fold(0, |bits, step| bits | step) & (dtype.size() - 1) == 0;
    if !are_whole || descr.is_native_byteorder() == Some(false) {
        return Err(Unfit::Storage);
    }
    let shift = dtype.size().trailing_zeros();
    view.axes.extend(axes().map(|(len, stride)| (len, stride >> shift)));
    (view.first, view.dtype) = (first, dtype);
    Ok(())
}

#[inline]
fn element_type(descr: &Bound<'_, PyArrayDescr>) -> Option<DType> {
    let is_named = |wanted: &str| descr.typeobj().name().is_ok_and(|name| name == wanted);
    let is_built_in = descr.num() < NPY_TYPES::NPY_USERDEF as c_int;
    match (is_built_in, descr.kind(), descr.itemsize()) {
        (true, b'f', 2) => Some(DType::F16),
        (true, b'f', 4) => Some(DType::F32),
        (true, b'f', 8) => Some(DType::F64),
        (true, b'c', 8) => Some(DType::C64),
        (true, b'c', 16) => Some(DType::C128),
        (true, b'i', 1) => Some(DType::I8),
        (true, b'i', 4) => Some(DType::I32),
        (false, _, 2) if is_named("bfloat16") => Some(DType::BF16),
        (false, _, 1) if is_named("float8_e4m3fn") => Some(DType::F8E4M3),
        (false, _, 1) if is_named("float8_e5m2") => Some(DType::F8E5M2),
        _ => None,
    }
}

#[inline]
pub(crate) fn is_writable(array: &Bound<'_, PyUntypedArray>) -> bool {
    // SAFETY: the object is a live NumPy array.
    unsafe { (*_PyArray_GET_ITEM_DATA(array.as_array_ptr())).flags & NPY_ARRAY_WRITEABLE != 0 }
}

/// A new row-major array with the element type of `like`.
#[inline]
pub(crate) fn empty<'py>(
    like: &Bound<'py, PyUntypedArray>,
    shape: &[usize],
) -> PyResult<Bound<'py, PyAny>> {
    let (py, axes, lengths) = (like.py(), shape.len() as c_int, shape.as_ptr().cast_mut().cast());
    // SAFETY: the lengths come from other arrays, so they fit `npy_intp`, and are only read. NumPy
    // takes over the reference to the type, and returns a new one or null.
    unsafe {
        let array = PY_ARRAY_API.PyArray_Empty(py, axes, lengths, like.dtype().into_dtype_ptr(), 0);
        Bound::from_owned_ptr_or_err(py, array)
    }
}
