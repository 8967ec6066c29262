//! Recognises plain PyTorch calls without running Python, as `torch.matmul` takes only a microsecond.
//!
//! Anything unusual goes to `_libraries/for_torch.py`, which takes it or says why not.

use crossgemm_broadcast::Strided;
use dlpark::python::consumer::exchange::ExchangeApi;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyTuple;

use crate::array::{Array, Place};
use crate::method::Method;

/// What is looked up once in PyTorch.
pub(crate) struct Torch {
    pub adapter: Py<PyAny>,
    /// DLPack's table of C functions, from PyTorch 2.10 on.
    pub table: Option<Table>,
    /// `Tensor` and `Parameter`.
    plain_types: [Py<PyAny>; 2],
    /// `torch._C`, and those of its functions that tell whether something watches this thread.
    native: Py<PyAny>,
    watchers: [Method; 4],
    is_grad_enabled: Method,
    forward_ad: Py<PyAny>,
    /// The methods that tell whether a tensor has more to it than DLPack describes.
    extras: Vec<Method>,
    untyped_storage: Method,
    storage_offset: Method,
    increment_version: Py<PyAny>,
    /// Whether that takes a sequence of tensors. In older releases it takes one.
    takes_sequence: bool,
    new_empty: Py<PyAny>,
    /// The allocator of `torch.compile`'s own code, which takes half as long as `new_empty`.
    empty_on_cpu: Option<Py<PyAny>>,
}

pub(crate) struct Table(pub ExchangeApi);

// SAFETY: DLPack requires the table to be constant and to last as long as the process.
unsafe impl Send for Table {}
// SAFETY: as above.
unsafe impl Sync for Table {}

static TORCH: PyOnceLock<Torch> = PyOnceLock::new();

impl Torch {
    /// The short cuts, if they are loaded and `object` is a tensor of no other subclass.
    #[inline]
    pub fn of(object: &Bound<'_, PyAny>) -> Option<&'static Self> {
        TORCH.get(object.py()).filter(|torch| torch.has_plain_type(object))
    }

    /// The short cuts for `tensor`, which is PyTorch's and is handled by `adapter`.
    pub fn load(adapter: &Bound<'_, PyAny>, tensor: &Bound<'_, PyAny>) -> PyResult<&'static Self> {
        TORCH.get_or_try_init(tensor.py(), || {
            let torch = tensor.py().import("torch")?.into_any();
            let find = |path| find(tensor.py(), path);
            let (native, tensor_type) = (torch.getattr("_C")?, torch.getattr("Tensor")?);
            let table = ExchangeApi::from_object(tensor.as_borrowed())?.map(Table);
            let function = |name| Method::new(&native.getattr(name)?, &native);
            let method = |name| {
                Method::new(&tensor_type.getattr(name)?.call_method1("__get__", (tensor,))?, tensor)
            };
            Ok(Self {
                adapter: adapter.clone().unbind(),
                table,
                plain_types: [find("Tensor")?, find("nn.Parameter")?],
                watchers: [
                    function("_len_torch_dispatch_stack")?,
                    function("_is_torch_function_mode_enabled")?,
                    function("_is_tracing")?,
                    function("_is_any_autocast_enabled")?,
                ],
                is_grad_enabled: function("is_grad_enabled")?,
                native: native.clone().unbind(),
                forward_ad: find("autograd.forward_ad")?,
                // Named tensors are a prototype, which a later PyTorch may lack.
                extras: [method("is_neg")?].into_iter().chain(method("has_names")).collect(),
                untyped_storage: method("untyped_storage")?,
                storage_offset: method("storage_offset")?,
                increment_version: find("_C._increment_version")?,
                takes_sequence: native
                    .call_method1("_increment_version", (PyTuple::empty(tensor.py()),))
                    .is_ok(),
                new_empty: find("Tensor.new_empty")?,
                empty_on_cpu: find("_C._dynamo.guards._empty_strided_cpu").ok(),
            })
        })
    }

    #[inline]
    fn has_plain_type(&self, object: &Bound<'_, PyAny>) -> bool {
        self.plain_types.iter().any(|kind| object.get_type_ptr().cast() == kind.as_ptr())
    }

    /// Whether a mode, a tracer, autocast or forward-mode differentiation is active.
    #[inline]
    pub fn is_watched(&self, py: Python<'_>) -> PyResult<bool> {
        for watcher in &self.watchers {
            // SAFETY: it is a function of that module.
            if unsafe { watcher.is_true(self.native.bind(py)) }? {
                return Ok(true);
            }
        }
        Ok(self.forward_ad.bind(py).getattr(intern!(py, "_current_level"))?.extract::<isize>()?
            >= 0)
    }

    /// Whether `object` is a tensor that needs no gradient, and of which DLPack tells everything.
    #[inline]
    pub fn is_plain(&self, object: &Bound<'_, PyAny>) -> PyResult<bool> {
        let py = object.py();
        if !self.has_plain_type(object) {
            return Ok(false);
        }
        for extra in &self.extras {
            // SAFETY: the object is a tensor.
            if unsafe { extra.is_true(object) }? {
                return Ok(false);
            }
        }
        Ok(!(object.getattr(intern!(py, "requires_grad"))?.extract::<bool>()?
            // SAFETY: it is a function of that module.
            && unsafe { self.is_grad_enabled.is_true(self.native.bind(py)) }?))
    }

    /// Whether the storage of `tensor` holds all of `array`, its view. A storage can be freed or
    /// shrunk under its tensors, and some wrappers have one that is only a size.
    #[inline]
    pub fn is_stored(&self, tensor: &Bound<'_, PyAny>, array: &Array) -> PyResult<bool> {
        if !self.has_plain_type(tensor) {
            return Ok(false);
        }
        // SAFETY: the object is a tensor.
        let (storage, offset) =
            unsafe { (self.untyped_storage.call(tensor)?, self.storage_offset.call(tensor)?) };
        let (bytes, offset, size) =
            (storage.len()?, offset.extract::<usize>()?, array.dtype.size());
        let end = array.axes.span().and_then(|span| offset.checked_add_signed(span.end));
        Ok(end.is_some_and(|end| end <= bytes / size) && array.first > offset * size)
    }

    /// Whether `tensor` stands for the conjugates of its elements, which DLPack does not tell.
    pub fn is_conj(&self, tensor: &Bound<'_, PyAny>) -> PyResult<bool> {
        tensor.call_method0(intern!(tensor.py(), "is_conj"))?.extract()
    }

    /// Tells autograd that `tensor` changes.
    #[inline]
    pub fn touch(&self, tensor: &Bound<'_, PyAny>) -> PyResult<()> {
        let increment = self.increment_version.bind(tensor.py());
        match self.takes_sequence {
            true => increment.call1(((tensor,),)).map(drop),
            false => increment.call1((tensor,)).map(drop),
        }
    }

    /// A new tensor with the element type of `like`, which is plain and in `place`.
    #[inline]
    pub fn empty<'py>(
        &self,
        like: &Bound<'py, PyAny>,
        place: Place,
        shape: &[usize],
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = like.py();
        if let (Some(empty), Place::Host) = (&self.empty_on_cpu, place) {
            let strides = PyTuple::new(py, Strided::row_major(shape).strides())?;
            let dtype = like.getattr(intern!(py, "dtype"))?;
            return empty.bind(py).call1((PyTuple::new(py, shape)?, strides, dtype));
        }
        let new_empty = self.new_empty.bind(py);
        // PyTorch reads separate lengths a third of a microsecond sooner than a tuple of them.
        match *shape {
            [len] => new_empty.call1((like, len)),
            [rows, cols] => new_empty.call1((like, rows, cols)),
            [batch, rows, cols] => new_empty.call1((like, batch, rows, cols)),
            _ => new_empty.call1((like, PyTuple::new(py, shape)?)),
        }
    }
}

/// Runs `body` out of sight of `torch.compile`, which compiles each Python function that is
/// entered below a compiled one. `torch.compiler.disable` would take a second to import.
pub(crate) fn uncompiled<T>(py: Python<'_>, body: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
    static SET_EVAL_FRAME: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let find = || find(py, "_C._dynamo.eval_frame.set_eval_frame");
    let set_eval_frame = SET_EVAL_FRAME.get_or_try_init(py, find)?.bind(py);
    let compiler = set_eval_frame.call1((py.None(),))?;
    let outcome = body();
    set_eval_frame.call1((compiler,))?;
    outcome
}

/// What `torch.<path>` is.
fn find(py: Python<'_>, path: &str) -> PyResult<Py<PyAny>> {
    let torch = py.import("torch")?.into_any();
    path.split('.').try_fold(torch, |at, name| at.getattr(name)).map(Bound::unbind)
}
