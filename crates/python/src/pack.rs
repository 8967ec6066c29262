//! `crossgemm.load` and `crossgemm.pack`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use crossgemm::formats::{Checkpoint, Listing, Tensor, Weight};
use crossgemm::{DType, Device, Layout, MatRef, Registry, Result};
use crossgemm_api::strided::Strides;
use crossgemm_broadcast::Tuple;
use numpy::PyReadonlyArray1;
use pyo3::exceptions::{PyFileNotFoundError, PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyMapping;

use crate::array::{Array, npu_backend};
use crate::call::target;
use crate::error::exception;
use crate::library::{Library, Object, held};
use crate::weights::Weights;

/// The device that is named, or else `home`, or else the CPU.
fn device_of(name: Option<&Object<'_>>, home: Option<Device>) -> PyResult<Device> {
    // `str` also names a `torch.device`.
    match name.map(|name| name.str()).transpose()? {
        Some(name) => {
            let (py, name) = (name.py(), name.to_str()?);
            let name = match name.strip_prefix("npu") {
                Some(rest) if rest.is_empty() || rest.starts_with(':') => {
                    format!("{}{rest}", npu_backend())
                }
                _ => name.to_owned(),
            };
            if name.trim().to_ascii_lowercase().starts_with("ascend") {
                py.import("crossgemm._libraries.npu")?.call_method0("start")?;
            }
            target(Some(&name), home).and_then(|it| it.device())
        }
        None => home.map_or_else(|| Registry::global().device("cpu"), Ok),
    }
    .map_err(exception)
}

/// Reads one weight of a model, in the format that it was published in, onto a device.
///
/// path: a .gguf or .safetensors file, an index of shards or a model's folder. Or a mapping from names
///     to the arrays of a checkpoint, such as a state dict.
/// name: the weight's name in the unquantised model, or the GGUF tensor's. With `[i]` at its end, it
///     is one of a stack of experts. `experts.gate_up_proj` and `experts.down_proj`, or a `*` for the
///     number, stack experts that are stored apart.
/// device: such as "cpu" or "cuda:1".
/// config: with a mapping, the model's quantization_config.
#[pyfunction]
#[pyo3(signature = (path, name, device=None, *, config=None))]
#[pyo3(text_signature = "(path, name, device='cpu', *, config=None)")]
pub(crate) fn load(
    path: &Object<'_>,
    name: &str,
    device: Option<&Object<'_>>,
    config: Option<&Object<'_>>,
) -> PyResult<Weights> {
    let (py, device) = (path.py(), device_of(device, None)?);
    let pack = |checkpoint: Result<Checkpoint>| Weights::new(&checkpoint?.weight(name)?, device);
    if path.cast::<PyMapping>().is_ok() {
        type Stored<'py> = (String, String, Vec<usize>, PyReadonlyArray1<'py, u8>);
        let layer = py
            .import("crossgemm._libraries.stored")?
            .call_method1("layer", (path, name, config))?;
        let (parts, config): (Vec<Stored>, String) = layer.extract()?;
        let tensors = parts.iter().map(|(name, dtype, shape, bytes)| {
            Tensor::new(name, dtype, shape, bytes.as_slice()?).map_err(exception)
        });
        let tensors = tensors.collect::<PyResult<Vec<_>>>()?;
        return py
            .detach(|| pack(Checkpoint::from_tensors(tensors, Some(&config))))
            .map_err(exception);
    }
    let path: PathBuf = path.extract()?;
    if config.is_some() {
        return Err(PyValueError::new_err(
            "config is for a mapping of tensors; a file's is beside it",
        ));
    }
    if path.try_exists().is_ok_and(|exists| !exists) {
        return Err(PyFileNotFoundError::new_err(format!("{} does not exist", path.display())));
    }
    // SAFETY: as with any mapped file in Python, nobody may change it during the call.
    py.detach(|| pack(unsafe { Checkpoint::open(path) })).map_err(exception)
}

/// The format and the shape of each quantised weight of a model, by name, and the names of the tensors
/// that are no part of one. It is for `crossgemm.torch`, and fails if any weight cannot be read.
#[pyfunction]
#[allow(clippy::type_complexity)]
pub(crate) fn _contents(
    py: Python<'_>,
    path: PathBuf,
) -> PyResult<(BTreeMap<String, (String, Vec<usize>)>, Vec<String>)> {
    let list = || {
        // SAFETY: as in `load`.
        let checkpoint = unsafe { Checkpoint::open(path) }?;
        let (mut quantised, mut others) = (BTreeMap::new(), Vec::new());
        for Listing { name, format, shape, problem, .. } in checkpoint.list()? {
            problem.map_or(Ok(()), Err)?;
            match checkpoint.quantised(&name)? {
                Some(_) => _ = quantised.insert(name, (format, shape)),
                None => others.push(name),
            }
        }
        Ok((quantised, others))
    };
    py.detach(list).map_err(exception)
}

/// `load` for `crossgemm.torch`: one weight with the rows of all the `parts`, each of which is a name
/// and perhaps another order for its rows.
#[pyfunction]
pub(crate) fn _load_joined(
    path: PathBuf,
    parts: Vec<(String, Option<Vec<usize>>)>,
    device: &Object<'_>,
) -> PyResult<Weights> {
    let (py, device) = (device.py(), device_of(Some(device), None)?);
    let join = || {
        // SAFETY: as in `load`.
        let checkpoint = unsafe { Checkpoint::open(path) }?;
        let read = |(name, order): &(String, Option<Vec<usize>>)| match order {
            Some(order) => checkpoint.weight(name)?.rows(order),
            None => checkpoint.weight(name),
        };
        match &parts.iter().map(read).collect::<Result<Vec<_>>>()?[..] {
            [only] => Weights::new(only, device),
            several => Weights::new(&Weight::stack(&[several.to_vec()])?.expert(0)?, device),
        }
    };
    py.detach(join).map_err(exception)
}

/// Copies an n×k weight into the form that `linear` multiplies fastest.
///
/// weight: an array of any library, as `torch.nn.Linear` stores it; or experts×n×k, for
///     `grouped_linear` and `moe`.
/// format: "int4", "int8", "fp8", "fp8-block" or "mxfp4" to quantise it to the nearest values. By
///     default it keeps its type.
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
    let format = format.filter(|&format| format != dtype.name());
    let shape = array.axes.shape().to_vec();
    if !(2..=3).contains(&shape.len()) {
        let shape = Tuple(&shape);
        return Err(PyValueError::new_err(format!(
            "weight must be an n×k matrix or a stack of them, not {shape}"
        )));
    }
    if dtype == DType::I32 {
        return Err(PyTypeError::new_err("weight holds int32, which crossgemm cannot multiply"));
    }
    if dtype.is_complex() {
        return Err(PyTypeError::new_err(
            "a complex64 or complex128 weight has no packed form; pass it to linear as it is",
        ));
    }
    let device = device_of(device, home)?;
    if home.is_some() {
        let copy = library.ask(intern!(py, "to_host"), (&held(&slot).object,))?;
        Library::of(&copy)?.hold(&mut slot, &copy, "weight")?;
    }

    let array = &held(&slot).array;
    let layout = array.layout();
    // SAFETY: the array is held and in host memory, and the layout is its own.
    py.detach(|| unsafe {
        let view = MatRef::from_raw_unaligned(array.at(0), dtype, layout)?;
        match format {
            Some(format) => quantise(array, layout, format, device),
            None => device.pack(view.t()).map(|packed| Weights::dense(packed, &shape, device)),
        }
    })
    .map_err(exception)
}

/// # Safety
///
/// The array is in host memory and alive, and `layout` is its own, of a size that a view may have.
unsafe fn quantise(array: &Array, layout: Layout, format: &str, device: Device) -> Result<Weights> {
    let (dense, size) = (
        Layout::row_major(layout.rows(), layout.cols()).stacked(layout.batch()),
        array.dtype.size(),
    );
    let (walk, mut copy) = (Strides::between(layout, dense), None);
    let (mut first, len) = (array.at(0).cast::<u8>().cast_const(), walk.all().len() * size);
    // SAFETY: the caller's promise. The bytes are the array's one run, or a copy that has room for all.
    let bytes = unsafe {
        if len == 0 || walk.runs(walk.all()).nth(1).is_some() {
            let to = copy
                .insert(crossgemm::Matrix::<i8>::zeros(1, len)?)
                .as_mut_slice()
                .as_mut_ptr()
                .cast();
            walk.copy(size, walk.all(), first, to);
            first = to;
        }
        std::slice::from_raw_parts(first, len)
    };
    Weights::new(
        &Weight::from_bytes(bytes, array.dtype, array.axes.shape())?.quantise(format)?,
        device,
    )
}
