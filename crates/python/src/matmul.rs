//! `crossgemm.matmul`: from Python's arguments to a call.

use std::str::FromStr;

use crossgemm::{Error, ErrorKind, Precision};
use crossgemm_broadcast::output_shape;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::array::Array;
use crate::call::Call;
use crate::error::exception;
use crate::library::{Library, output_type};
use crate::operands::{Given, Operands};

/// activation(alpha * (a @ b) + beta * out + bias), with the shape rules of `numpy.matmul`.
///
/// The arrays are all NumPy's, all PyTorch's or all CuPy's, with any strides, and the result is of
/// the same kind. On a GPU, the work is queued on that library's current stream.
///
/// a, b: float16, bfloat16, float32, float64 or int8. Different types are promoted to one.
/// out: the array to write and return. It may overlap the inputs.
/// backend: a device such as "cpu" or "cuda:1". By default, where the arrays are if that is a GPU,
///     and otherwise the device that is expected to be fastest.
/// precision: "native" (the default), "tf32" or "reproducible".
/// out_dtype: the result's type, such as float32 from 16-bit inputs. int8 inputs give int32.
/// alpha, beta: scale the product and the old `out`.
/// bias: a vector that is added to each row.
/// activation: "relu", "gelu" or "silu".
/// threads: the most CPU threads to use.
/// kernel: forces one of the device's kernels.
#[pyfunction]
#[pyo3(signature = (
    a, b, out=None, backend=None, precision=None,
    *, out_dtype=None, alpha=1.0, beta=0.0, bias=None, activation=None, threads=None, kernel=None,
))]
#[expect(clippy::too_many_arguments, reason = "they are Python's keyword arguments")]
pub(crate) fn matmul<'py>(
    a: &Bound<'py, PyAny>,
    b: &Bound<'py, PyAny>,
    out: Option<&Bound<'py, PyAny>>,
    backend: Option<&str>,
    precision: Option<&str>,
    out_dtype: Option<&Bound<'py, PyAny>>,
    alpha: f64,
    beta: f64,
    bias: Option<&Bound<'py, PyAny>>,
    activation: Option<&str>,
    threads: Option<isize>,
    kernel: Option<&str>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = a.py();
    let (precision, activation) = (named(precision)?, named(activation)?);
    let threads = usize::try_from(threads.unwrap_or(0))
        .map_err(|_| PyValueError::new_err("threads cannot be negative"))?;
    if out.is_none() && beta != 0.0 {
        return Err(PyValueError::new_err("beta scales the old output, so it needs out"));
    }
    let out_dtype = out_dtype.map(output_type).transpose()?;

    let library = Library::of(a)?;
    let given = Given { a, b, bias, out, out_dtype };
    let mut operands = match Operands::plain(&library, given) {
        Some(operands) => operands,
        None => Operands::prepared(&library, given, precision == Precision::Reproducible)?,
    };
    let (a, b) = (&operands.a.array, &operands.b.array);
    let mut c = match operands.out.take() {
        Some(out) if out.array.is_unique() => out,
        Some(_) => return Err(PyValueError::new_err("the elements of out may overlap each other")),
        None => {
            let shape = output_shape(a.axes.shape(), b.axes.shape()).map_err(exception)?;
            let dtype = operands.dtype.unwrap_or(a.dtype.output());
            library.empty(&operands.a, &shape, dtype, operands.are_plain)?
        }
    };
    operands.check(&c.array)?;

    let bias = operands.bias.as_ref().map(|bias| &bias.array);
    let (kernel, stream) = (kernel.unwrap_or(""), library.stream(a.place)?);
    let call =
        Call { a, b, bias, alpha, beta, activation, precision, threads, backend, kernel, stream };
    // SAFETY: the arrays are held and in one place, the output is writable, and the stream is their
    // library's current one, in whose order it reuses their memory. As with the libraries' own
    // functions, Python's other threads must leave the arrays alone meanwhile.
    let run = |c: &Array| py.detach(|| unsafe { call.run(c) });
    match run(&c.array) {
        Err(error) if error.kind() == ErrorKind::Overlap => {
            c = library.copy(&c.object, "out")?;
            run(&c.array)
        }
        outcome => outcome,
    }
    .map_err(exception)?;

    if let Some(dtype) = operands.rounded {
        c.object = library.convert(&c.object, dtype)?;
    }
    match out {
        Some(out) if out.is(&c.object) => Ok(c.object),
        Some(out) => library.assign(out, &c.object).map(|()| out.clone()),
        // NumPy gives a scalar for two vectors.
        None if library.is_numpy() && c.array.axes.shape().is_empty() => c.object.get_item(()),
        None => Ok(c.object),
    }
}

fn named<T: FromStr<Err = Error> + Default>(name: Option<&str>) -> PyResult<T> {
    name.map_or(Ok(T::default()), str::parse).map_err(exception)
}
