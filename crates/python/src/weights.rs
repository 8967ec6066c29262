//! `crossgemm.pack` and its `Weights`.

use crossgemm::{DType, Device, Element, Layout, MatMut, MatRef, Product, Result, bf16, f16};
use crossgemm_broadcast::{Strided, Tuple};
use numpy::PyArray1;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;

use crate::array::{Array, Place};
use crate::call::target;
use crate::error::exception;
use crate::library::{Library, Object, held};

/// An n×k weight on one device, in the form that multiplies fastest there. `pack` makes it.
#[pyclass(frozen, module = "crossgemm")]
pub(crate) struct Weights {
    pub packed: crossgemm::Weights,
    /// (n, k).
    #[pyo3(get)]
    shape: (usize, usize),
    dtype: DType,
    device: Device,
}

/// Copies an n×k weight into the form that `linear` multiplies fastest.
///
/// weight: an array of any library, as `torch.nn.Linear` stores it.
/// format: None, or the name of the weight's own type.
/// device: such as "cpu" or "cuda:1". By default, where the weight is.
#[pyfunction]
#[pyo3(signature = (weight, format=None, device=None))]
pub(crate) fn pack(
    weight: &Object<'_>,
    format: Option<&str>,
    device: Option<&Object<'_>>,
) -> PyResult<Weights> {
    let (py, library) = (weight.py(), Library::of(weight)?);
    let mut slot = None;
    library.hold(&mut slot, &library.ask(intern!(py, "adopt_weight"), (weight,))?, "weight")?;
    let array = &held(&slot).array;
    let (dtype, home) = (array.dtype, array.place.device().map_err(exception)?);
    let &[n, k] = array.axes.shape() else {
        let shape = Tuple(array.axes.shape());
        return Err(PyValueError::new_err(format!("weight must be an n×k matrix, not {shape}")));
    };
    if dtype == DType::I32 {
        return Err(PyTypeError::new_err("weight holds int32, which crossgemm cannot multiply"));
    }
    if let Some(format) = format.filter(|&format| format != dtype.name()) {
        let message = format!("cannot pack {dtype} as `{format}`; a weight keeps its own type");
        return Err(PyValueError::new_err(message));
    }
    // `str` also names a `torch.device`.
    let device = match device.map(|name| name.str()).transpose()? {
        Some(name) => target(Some(name.to_str()?), home).and_then(|it| it.device()),
        None => home.map_or_else(|| crossgemm::Registry::global().device("cpu"), Ok),
    };
    let device = device.map_err(exception)?;
    if home.is_some() {
        let copy = library.ask(intern!(py, "to_host"), (&held(&slot).object,))?;
        Library::of(&copy)?.hold(&mut slot, &copy, "weight")?;
    }

    let array = &held(&slot).array;
    let layout = Layout::strided(n, k, array.axes.strides()[0], array.axes.strides()[1]).t();
    // SAFETY: the array is held and in host memory, and the layout is its own.
    let packed = py
        .detach(|| device.pack(unsafe { MatRef::from_raw_unaligned(array.at(0), dtype, layout) }?));
    Ok(Weights { packed: packed.map_err(exception)?, shape: (n, k), dtype, device })
}

#[pymethods]
impl Weights {
    /// The name of the elements' type, such as "bf16".
    #[getter]
    fn format(&self) -> &'static str {
        self.dtype.name()
    }

    /// The device's name, such as "cuda:0".
    #[getter]
    fn device(&self) -> &'static str {
        self.device.name()
    }

    /// The size of the elements, without any padding of the device's.
    #[getter]
    fn nbytes(&self) -> usize {
        self.shape.0 * self.shape.1 * self.dtype.size()
    }

    /// The values as an n×k NumPy array of float32. It takes as long as a product with k rows.
    fn dequantize<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        let values = py.detach(|| match self.dtype {
            DType::F16 => self.read::<_, f32>(f16::ONE, |it| it),
            DType::BF16 => self.read::<_, f32>(bf16::ONE, |it| it),
            DType::F32 => self.read::<_, f32>(1f32, |it| it),
            DType::F64 => self.read::<_, f64>(1f64, |it| it as f32),
            DType::I8 => self.read::<_, i32>(1i8, |it| it as f32),
            other => Err(crossgemm::Error::unsupported(format!("cannot read weights of {other}"))),
        });
        let values = values.map_err(exception)?;
        if values.iter().any(|value| value.is_nan()) {
            return Err(PyValueError::new_err(
                "weights with an infinity or a NaN cannot be read back",
            ));
        }
        PyArray1::from_vec(py, values).call_method1("reshape", (self.shape,))
    }

    fn __repr__(&self) -> String {
        let Self { shape: (n, k), dtype, device, .. } = self;
        format!("<crossgemm.Weights {n}×{k} {dtype} on {device}>")
    }
}

impl Weights {
    /// The shape and type, as those of an array in `place` whose elements are never read.
    pub fn describe(&self, place: Place) -> Array {
        let axes = Strided::new([(self.shape.0, 0), (self.shape.1, 0)]);
        Array { first: 0, dtype: self.dtype, axes, place }
    }

    /// Only the device knows the packed form, so this multiplies it by the identity, in bands of
    /// rows. A finite value comes out exact; any other spoils its row of the weight.
    fn read<T: Element, Sum: Element>(&self, one: T, narrow: fn(Sum) -> f32) -> Result<Vec<f32>> {
        const BAND: usize = 256;
        let (n, k) = self.shape;
        let mut sums = crossgemm::Matrix::<Sum>::zeros(n, k)?.into_vec();
        for first in (0..k).step_by(BAND).filter(|_| n > 0) {
            let rows = BAND.min(k - first);
            let mut band = crossgemm::Matrix::<T>::zeros(rows, k)?;
            band.as_mut_slice()[first..].iter_mut().step_by(k + 1).for_each(|it| *it = one);
            let columns =
                MatMut::at_offset(&mut sums, first, Layout::strided(rows, n, 1, k as isize))?;
            self.device.execute(Product::new(&band, &self.packed, columns))?;
        }
        Ok(sums.into_iter().map(narrow).collect())
    }
}
