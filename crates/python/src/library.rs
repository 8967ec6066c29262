//! The array library of one call: the Rust side of `Library` in `_libraries/base.py`.

use std::cell::Cell;

use crossgemm::DType;
use crossgemm_api::float_mode;
use numpy::PyUntypedArray;
use pyo3::call::PyCallArgs;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyString, PyTuple};

use crate::array::{Array, Place, Unfit};
use crate::error::exception;
use crate::torch::{Torch, uncompiled};
use crate::{dlpack, ndarray};

const MODULE: &str = "crossgemm._libraries";

pub(crate) type Object<'py> = Bound<'py, PyAny>;

/// An array, and the object that keeps its elements alive.
pub(crate) struct Held<'py> {
    pub object: Object<'py>,
    pub array: Array,
}

/// Where an array is held. It is filled in place, since moving it costs a small call too much.
pub(crate) type Slot<'py> = Option<Held<'py>>;

/// What a slot holds once it has been filled.
#[inline]
pub(crate) fn held<'s, 'py>(slot: &'s Slot<'py>) -> &'s Held<'py> {
    slot.as_ref().expect("the slot is filled")
}

pub(crate) struct Library<'py> {
    adapter: Object<'py>,
    short_cuts: ShortCuts<'py>,
    /// The current stream, once DLPack's C table has told it.
    stream: Cell<Option<usize>>,
}

/// What can be done without asking the adapter.
enum ShortCuts<'py> {
    NumPy,
    Torch(&'static Torch),
    /// Only that an array of exactly this type is plain.
    Type(Object<'py>),
}

impl<'py> Library<'py> {
    /// The library of `array`.
    #[inline]
    pub fn of(array: &Object<'py>) -> PyResult<Self> {
        static LIBRARY_OF: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        static NUMPY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let py = array.py();
        let library_of = |kind| LIBRARY_OF.import(py, MODULE, "library_of")?.call1((kind,));
        let numpy = NUMPY
            .get_or_try_init(py, || library_of(py.get_type::<PyUntypedArray>()).map(Bound::unbind))?
            .bind(py);
        let (adapter, short_cuts) = if let Some(torch) = Torch::of(array) {
            (torch.adapter.bind(py).clone(), ShortCuts::Torch(torch))
        } else if array.is_instance_of::<PyUntypedArray>() {
            (numpy.clone(), ShortCuts::NumPy)
        } else {
            let adapter = library_of(array.get_type())?;
            let short_cuts = if adapter.is(numpy) {
                ShortCuts::NumPy
            } else if adapter.getattr(intern!(py, "name"))?.eq(intern!(py, "torch.Tensor"))? {
                ShortCuts::Torch(Torch::load(&adapter, array)?)
            } else {
                ShortCuts::Type(adapter.getattr(intern!(py, "array_type"))?)
            };
            (adapter, short_cuts)
        };
        Ok(Self { adapter, short_cuts, stream: Cell::new(None) })
    }

    pub fn is_numpy(&self) -> bool {
        matches!(self.short_cuts, ShortCuts::NumPy)
    }

    /// Calls a method of the adapter. It converts elements, which must not flush or round otherwise.
    pub fn ask(
        &self,
        method: &Bound<'py, PyString>,
        arguments: impl PyCallArgs<'py>,
    ) -> PyResult<Object<'py>> {
        let call = || float_mode::with_default(|| self.adapter.call_method1(method, arguments));
        match self.short_cuts {
            ShortCuts::Torch(_) => uncompiled(method.py(), call),
            _ => call(),
        }
    }

    /// Whether something may be recording or changing the library's operations.
    #[inline]
    pub fn is_watched(&self) -> bool {
        let py = self.adapter.py();
        matches!(self.short_cuts, ShortCuts::Torch(torch) if torch.is_watched(py).unwrap_or(true))
    }

    /// Holds `object` if it is no more than the numbers in its memory, and usable where it is.
    /// Errors count as no, since the adapter meets them again and words them better.
    #[inline]
    pub fn hold_plain(&self, slot: &mut Slot<'py>, object: &Object<'py>, is_output: bool) -> bool {
        let is_plain = match &self.short_cuts {
            ShortCuts::NumPy => ndarray::is_plain(object),
            ShortCuts::Torch(torch) => torch.is_plain(object).unwrap_or(false),
            ShortCuts::Type(kind) => object.get_type().is(kind),
        };
        let Some(Ok(Ok(array))) = is_plain.then(|| self.view(slot, object.clone(), "an array"))
        else {
            return false;
        };
        (!is_output || array.is_aligned())
            && match self.short_cuts {
                ShortCuts::NumPy => !is_output || object.cast().is_ok_and(ndarray::is_writable),
                ShortCuts::Torch(torch) => {
                    torch.is_stored(object, array).unwrap_or(false)
                        && !(array.dtype.is_complex() && torch.is_conj(object).unwrap_or(true))
                        && (!is_output || torch.touch(object).is_ok())
                }
                ShortCuts::Type(_) => true,
            }
    }

    /// Views an array that is plain, or that the adapter has prepared or made.
    #[inline(always)]
    fn view<'s>(
        &self,
        slot: &'s mut Slot<'py>,
        object: Object<'py>,
        role: &str,
    ) -> PyResult<Result<&'s Array, Unfit>> {
        let blank =
            Array { first: 0, dtype: DType::F32, axes: Default::default(), place: Place::Host };
        let Held { object, array } = slot.insert(Held { object, array: blank });
        let viewed = match self.short_cuts {
            ShortCuts::NumPy => Some(ndarray::view(object.cast()?, array)),
            ShortCuts::Torch(Torch { table: Some(table), .. }) => {
                dlpack::exchange(&table.0, object, &self.stream, array)?
            }
            _ => None,
        };
        let outcome = match viewed {
            Some(outcome) => outcome,
            None => {
                // PyTorch's adapter exports no extension device but an NPU.
                let capsule = self.ask(intern!(object.py(), "export"), (&*object, role))?;
                dlpack::unpack(&capsule, matches!(self.short_cuts, ShortCuts::Torch(_)), array)?
            }
        };
        Ok(outcome.map(|()| &*array))
    }

    /// Holds an array, or a copy of it if its elements cannot be used where they are.
    #[inline]
    pub fn hold(&self, slot: &mut Slot<'py>, object: &Object<'py>, role: &str) -> PyResult<()> {
        match self.view(slot, object.clone(), role)? {
            Ok(array) if role != "out" || array.is_aligned() => Ok(()),
            Ok(_) | Err(Unfit::Storage) => self.hold_copy(slot, object, role),
            Err(Unfit::Type) => Err(unknown_type(object, role)),
        }
    }

    /// Holds an input that is never promoted. The adapter's method `adopt` gets one that is not plain.
    pub fn input(&self, object: &Object<'py>, role: &str) -> PyResult<Held<'py>> {
        let mut slot = None;
        if self.is_watched() || !self.hold_plain(&mut slot, object, false) {
            self.hold(&mut slot, &self.ask(intern!(object.py(), "adopt"), (object, role))?, role)?;
        }
        Ok(slot.expect("the slot is filled"))
    }

    /// Holds scales, or with `DType::I32` indices, for a call whose first array is `like`. They are in
    /// its place or on the host, and may also be Python's numbers.
    pub fn numbers(
        &self,
        object: &Object<'py>,
        role: &str,
        like: &Held<'py>,
        dtype: DType,
    ) -> PyResult<Held<'py>> {
        let mut slot = None;
        if self.is_watched()
            || !self.hold_plain(&mut slot, object, false)
            || held(&slot).array.dtype != dtype
        {
            let arguments = (object, role, &like.object, dtype.name());
            let converted = self.ask(intern!(object.py(), "numbers"), arguments)?;
            let own = Self::of(&converted)?;
            own.hold(&mut slot, &converted, role)?;
        }
        let own = slot.expect("the slot is filled");
        let places = [own.array.place, like.array.place];
        match places[0] == Place::Host || places[0] == places[1] {
            true => Ok(own),
            false => Err(PyValueError::new_err(format!(
                "{role} is on {}, but the inputs are on {}",
                places[0], places[1]
            ))),
        }
    }

    #[cold]
    pub fn hold_copy(
        &self,
        slot: &mut Slot<'py>,
        object: &Object<'py>,
        role: &str,
    ) -> PyResult<()> {
        let copy = self.ask(intern!(object.py(), "copy"), (object,))?;
        self.view(slot, copy, role)?.map(drop).map_err(|_| unknown_type(object, role))
    }

    #[cold]
    pub fn assign(&self, out: &Object<'py>, result: &Object<'py>) -> PyResult<()> {
        self.ask(intern!(self.adapter.py(), "assign"), (out, result)).map(drop)
    }

    #[cold]
    pub fn convert(&self, array: &Object<'py>, dtype: DType) -> PyResult<Object<'py>> {
        self.ask(intern!(self.adapter.py(), "convert"), (array, dtype.name()))
    }

    /// A new array in the same place as `like`, for a call that `is_plain` or not.
    #[inline]
    pub fn empty(
        &self,
        like: &Held<'py>,
        shape: &[usize],
        dtype: DType,
        is_plain: bool,
    ) -> PyResult<Object<'py>> {
        let py = like.object.py();
        let other = (dtype != like.array.dtype).then(|| dtype.name());
        match (&self.short_cuts, other) {
            (ShortCuts::NumPy, None) => ndarray::empty(like.object.cast()?, shape),
            (ShortCuts::Torch(torch), None) if is_plain => {
                torch.empty(&like.object, like.array.place, shape)
            }
            _ => self.ask(intern!(py, "empty"), (&like.object, PyTuple::new(py, shape)?, other)),
        }
    }

    /// The stream on which the library would queue work on the arrays of this call. Ask for it after the
    /// library's last operation: on an NPU, this also launches those that torch_npu has put off.
    #[inline]
    pub fn stream(&self, place: Place) -> PyResult<usize> {
        match (place, self.stream.get()) {
            (Place::Host, _) => Ok(0),
            (Place::Npu(ordinal), _) => {
                self.ask(intern!(self.adapter.py(), "npu_stream"), (ordinal,))?.extract()
            }
            (_, Some(stream)) => Ok(stream),
            (Place::Cuda(ordinal), None) => {
                let stream = intern!(self.adapter.py(), "stream");
                self.ask(stream, (ordinal,))?.extract()
            }
        }
    }
}

/// The type that an `out_dtype` of any library names.
pub(crate) fn output_type(dtype: &Object<'_>) -> PyResult<DType> {
    static OUTPUT_TYPE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let name = OUTPUT_TYPE.import(dtype.py(), MODULE, "output_type")?.call1((dtype,))?;
    name.extract::<&str>()?.parse().map_err(exception)
}

#[cold]
fn unknown_type(object: &Object<'_>, role: &str) -> PyErr {
    match object.getattr("dtype") {
        Ok(dtype) => PyTypeError::new_err(format!("{role} holds {dtype}, which crossgemm lacks")),
        Err(error) => error,
    }
}
