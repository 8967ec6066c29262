//! Tensors that come through DLPack.

use std::cell::Cell;

use crossgemm::DType;
use crossgemm_broadcast::{Shape, Strided};
use dlpark::TensorRef;
use dlpark::ffi::{DLDataType, DLDataTypeCode, DLDeviceType};
use dlpark::python::consumer::exchange::ExchangeApi;
use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::prelude::*;

use crate::array::{Array, Place, Unfit};
use crate::error::exception;

/// Views `tensor` through its library's C table, and notes the library's `current_stream`. That is `None`
/// on an extension device, of which the table does not tell enough.
#[inline(always)]
pub(crate) fn exchange(
    api: &ExchangeApi,
    tensor: &Bound<'_, PyAny>,
    current_stream: &Cell<Option<usize>>,
    array: &mut Array,
) -> PyResult<Option<Result<(), Unfit>>> {
    api.with_tensor_view_no_sync(tensor.as_borrowed(), |raw, stream| {
        // SAFETY: the library keeps the description valid during this callback.
        let description = unsafe { TensorRef::from_raw(raw) }.map_err(malformed)?;
        if description.device().device_type == DLDeviceType::EXTDEV {
            return Ok(None);
        }
        current_stream.set(Some(stream.expose_provenance()));
        view(&description, false, array).map(Some)
    })
    .map_err(|error| not_exported(&error.value(tensor.py()).to_string()))?
}

/// PyTorch follows its reason with a backtrace of C++.
#[cold]
fn not_exported(message: &str) -> PyErr {
    let reason = message.lines().next().unwrap_or_default();
    PyBufferError::new_err(format!("a tensor must be dense and have memory of its own: {reason}"))
}

/// Views the tensor in a capsule. Its memory must have another owner, as the capsule is released.
/// `takes_npu` says that an extension device is known to be an NPU.
pub(crate) fn unpack(
    capsule: &Bound<'_, PyAny>,
    takes_npu: bool,
    array: &mut Array,
) -> PyResult<Result<(), Unfit>> {
    let tensor = dlpark::python::from_dlpack(capsule.as_borrowed(), None, None)?;
    view(&tensor.validate().map_err(malformed)?, takes_npu, array)
}

fn malformed(error: dlpark::tensor::Error) -> PyErr {
    PyBufferError::new_err(format!("the DLPack tensor is malformed: {error}"))
}

/// Describes `tensor` in `array`, which is blank.
#[inline(always)]
fn view(tensor: &TensorRef, takes_npu: bool, array: &mut Array) -> PyResult<Result<(), Unfit>> {
    let device = tensor.device();
    let place = match device.device_type {
        DLDeviceType::CPU | DLDeviceType::CUDAHOST => Place::Host,
        // DLPack gives all managed memory the id 0, whichever GPU it was allocated for.
        DLDeviceType::CUDAMANAGED if !tensor.data_ptr().is_null() => {
            let ordinal = crossgemm_cuda::device_of(tensor.data_ptr().addr());
            Place::Cuda(ordinal.map_err(exception)? as usize)
        }
        DLDeviceType::CUDA | DLDeviceType::CUDAMANAGED => Place::Cuda(device.device_id as usize),
        DLDeviceType::EXTDEV if takes_npu => Place::Npu(device.device_id as usize),
        DLDeviceType(other) => {
            return Err(PyTypeError::new_err(format!(
                "tensors must be on the CPU, a CUDA device or torch_npu's, not on DLPack's device type {other}"
            )));
        }
    };
    let Some(dtype) = element_type(tensor.dtype()) else { return Ok(Err(Unfit::Type)) };
    let first = tensor.data_ptr().expose_provenance().wrapping_add(tensor.byte_offset() as usize);
    if place != Place::Host && first & (dtype.real().size() - 1) != 0 {
        return Ok(Err(Unfit::Storage));
    }
    // CuPy divides a negative stride in bytes by the element's size as if it were unsigned. Going
    // back to bytes restores the sign, and leaves every sound stride as it is.
    let shift = dtype.size().trailing_zeros();
    let signed = |&stride: &i64| (stride << shift >> shift) as isize;
    let shape = tensor.shape().iter().map(|&len| len as usize);
    match tensor.strides() {
        Some(strides) => array.axes.extend(shape.zip(strides.iter().map(signed))),
        None => array.axes = Strided::row_major(&shape.collect::<Shape>()),
    }
    (array.first, array.dtype, array.place) = (first, dtype, place);
    Ok(Ok(()))
}

fn element_type(DLDataType { code, bits, lanes }: DLDataType) -> Option<DType> {
    match (code, bits, lanes) {
        (DLDataTypeCode::FLOAT, 16, 1) => Some(DType::F16),
        (DLDataTypeCode::BFLOAT, 16, 1) => Some(DType::BF16),
        (DLDataTypeCode::FLOAT, 32, 1) => Some(DType::F32),
        (DLDataTypeCode::FLOAT, 64, 1) => Some(DType::F64),
        (DLDataTypeCode::COMPLEX, 64, 1) => Some(DType::C64),
        (DLDataTypeCode::COMPLEX, 128, 1) => Some(DType::C128),
        (DLDataTypeCode::INT, 8, 1) => Some(DType::I8),
        (DLDataTypeCode::INT, 32, 1) => Some(DType::I32),
        (DLDataTypeCode::FLOAT8_E4M3FN, 8, 1) => Some(DType::F8E4M3),
        (DLDataTypeCode::FLOAT8_E5M2, 8, 1) => Some(DType::F8E5M2),
        _ => None,
    }
}
