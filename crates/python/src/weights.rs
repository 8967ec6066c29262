//! `crossgemm.Weights`.

use std::sync::{Arc, OnceLock};

use crossgemm::formats::Weight;
use crossgemm::{DType, Device, MatRef, Result};
use crossgemm_broadcast::Strided;
use numpy::{PyArray1, PyReadwriteArray1};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyTuple;

use crate::array::Array;
use crate::error::exception;
use crate::library::Object;
use crate::torch::uncompiled;

/// The types that a quantised or a loaded weight multiplies.
const ACTIVATIONS: [DType; 3] = [DType::F16, DType::BF16, DType::F32];

/// An n×k weight, or a stack of them, on one device, in the form that multiplies fastest there.
/// `load` and `pack` make it.
#[pyclass(frozen, module = "crossgemm")]
pub(crate) struct Weights {
    packed: Arc<crossgemm::Weights>,
    shape: Vec<usize>,
    /// The name of the format or of the elements' type, such as "Q4_K" or "bf16".
    #[pyo3(get)]
    format: String,
    device: Device,
    kind: Kind,
    handle: PyOnceLock<Py<PyAny>>,
}

#[derive(Clone)]
enum Kind {
    Quantised,
    /// It multiplies its own type alone.
    Packed,
    /// A checkpoint mixes dense weights with quantised ones, so it too takes each of the
    /// [`ACTIVATIONS`], through a copy in that type.
    Loaded(Arc<[OnceLock<crossgemm::Weights>; 3]>),
}

impl Weights {
    /// The caller's own n×k array, which is `packed`.
    pub fn dense(packed: crossgemm::Weights, shape: &[usize], device: Device) -> Self {
        let format = MatRef::from(&packed).dtype().to_string();
        Self::from_parts(Arc::new(packed), shape, &format, device, Kind::Packed)
    }

    pub fn new(weight: &Weight, device: Device) -> Result<Self> {
        let packed = weight.pack_as(device, weight.dtype().unwrap_or(DType::F32))?;
        let kind = weight.dtype().map_or(Kind::Quantised, |_| Kind::Loaded(Arc::default()));
        Ok(Self::from_parts(Arc::new(packed), weight.shape(), weight.format(), device, kind))
    }

    fn from_parts(
        packed: Arc<crossgemm::Weights>,
        shape: &[usize],
        format: &str,
        device: Device,
        kind: Kind,
    ) -> Self {
        let (shape, format) = (shape.to_vec(), format.to_owned());
        Self { packed, shape, format, device, kind, handle: PyOnceLock::new() }
    }

    /// The pack that multiplies `x`, and its shape and type as those of an array that is never read.
    #[inline]
    pub fn beside(&self, py: Python<'_>, x: &Array) -> PyResult<(&crossgemm::Weights, Array)> {
        let own = MatRef::from(&*self.packed).dtype();
        let packed = match (&self.kind, ACTIVATIONS.iter().position(|&it| it == x.dtype)) {
            (Kind::Quantised, Some(_)) => &*self.packed,
            (Kind::Packed | Kind::Loaded(_), _) if own == x.dtype => &self.packed,
            (Kind::Loaded(copies), Some(index)) => match copies[index].get() {
                Some(copy) => copy,
                None => {
                    let convert = || {
                        Weight::dense(self.packed.decode()?.as_slice(), &self.shape)?
                            .pack_as(self.device, x.dtype)
                    };
                    let copy = py.detach(convert).map_err(exception)?;
                    copies[index].get_or_init(|| copy)
                }
            },
            (kind, _) => {
                let remedy = if let Kind::Packed = kind {
                    "x, or pack w in its type"
                } else {
                    "x to float16, bfloat16 or float32"
                };
                let (dtype, format) = (x.dtype, &self.format);
                return Err(PyTypeError::new_err(format!(
                    "x holds {dtype}, but w is packed as {format}; convert {remedy}"
                )));
            }
        };
        Ok((
            packed,
            Array { first: 0, axes: Strided::new(self.shape.iter().map(|&len| (len, 0))), ..*x },
        ))
    }
}

#[pymethods]
impl Weights {
    /// (n, k), or (experts, n, k).
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, &self.shape)
    }

    /// The device's name, such as "cuda:0".
    #[getter]
    fn device(&self) -> &'static str {
        self.device.name()
    }

    /// The bytes that a quantised weight takes on its device, or those of a dense one's elements.
    #[getter]
    fn nbytes(&self) -> usize {
        self.packed.bytes()
    }

    /// The values as a NumPy array of float32.
    fn dequantize<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        let values = py.detach(|| self.packed.decode()).map_err(exception)?;
        PyArray1::from_vec(py, values.into_vec()).call_method1("reshape", (self.shape(py)?,))
    }

    /// Writes whole rows of `dequantize()` into a vector, from row `first` of the whole stack on.
    fn _decode_rows(&self, first: usize, mut values: PyReadwriteArray1<f32>) -> PyResult<()> {
        let (py, values) = (values.py(), values.as_slice_mut()?);
        py.detach(|| self.packed.decode_rows(first, values)).map_err(exception)
    }

    /// The only type that it multiplies, if there is only one.
    #[getter]
    fn _dtype(&self) -> Option<&str> {
        matches!(self.kind, Kind::Packed).then_some(&self.format)
    }

    /// The tensor that stands for it in PyTorch's operators; see `_operators/handles.py`.
    #[getter]
    fn _handle(&self, py: Python<'_>) -> PyResult<&Py<PyAny>> {
        self.handle.get_or_try_init(py, || {
            // The handle keeps the weights alive. If it held this object, neither would be freed.
            let Self { packed, shape, format, device, kind, .. } = self;
            let twin = Self::from_parts(packed.clone(), shape, format, *device, kind.clone());
            let create =
                || py.import("crossgemm._operators.handles")?.call_method1("create", (twin,));
            uncompiled(py, create).map(Bound::unbind)
        })
    }

    fn __repr__(&self) -> String {
        let shape = Vec::from_iter(self.shape.iter().map(usize::to_string)).join("×");
        format!("<crossgemm.Weights {shape} {} on {}>", self.format, self.device)
    }
}
