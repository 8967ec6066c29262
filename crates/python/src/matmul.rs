//! `crossgemm.matmul`, `linear` and `grouped_linear`: Python's arguments.

use std::str::FromStr;

use crossgemm::{Error, c128};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::call::Options;
use crate::error::exception;
use crate::library::{Object, output_type};
use crate::operands::{Given, Right};
use crate::operator::or_operator;
use crate::product::multiply;
use crate::scalar::Scalar;
use crate::weights::Weights;

/// activation(alpha * (a @ b) + beta * out + bias) + residual, with the shape rules of `numpy.matmul`.
///
/// The arrays are all NumPy's, all PyTorch's or all CuPy's, with any strides, and the result is of
/// the same kind. On a GPU, the work is queued on that library's current stream.
///
/// a, b: float16, bfloat16, float32, float64, complex64, complex128, int8 or FP8. Different types are
///     promoted to one.
/// a_scale, b_scale: float32 factors of int8 or FP8 inputs. Their shapes tell what shares one: all, a
///     row of a, a column of b, or blocks of 128 along k and for b along n too.
/// out: the array to write and return. It may overlap the inputs.
/// backend: a device such as "cpu" or "cuda:1". By default, where the arrays are if that is a GPU,
///     and otherwise the device that is expected to be fastest.
/// precision: "native" (the default), "tf32" or "reproducible". "int8" and "fp8" let `linear`
///     round x to 8 bits if w is quantised.
/// out_dtype: the result's type, such as float32 from 16-bit inputs. int8 inputs give int32, and
///     scaled ones float32.
/// alpha, beta: scale the product and the old `out`. They may be complex if the arrays are.
/// bias: a vector that is added to each row.
/// activation: "relu", "gelu", "gelu_tanh", "silu" or gpt-oss's "swiglu_oai".
/// residual: is added after the activation. It is broadcast to the result's shape, and may be `out`.
/// batch_invariant: a row's bits then depend on that row and on b, not on the other rows or threads.
/// threads: the most CPU threads to use.
/// kernel: forces one of the device's kernels.
#[pyfunction]
#[pyo3(signature = (
    a, b, out=None, backend=None, precision=None,
    *, out_dtype=None, alpha=Scalar(c128::ONE), beta=Scalar(c128::ZERO),
    bias=None, activation=None, residual=None,
    batch_invariant=false, threads=None, kernel=None, a_scale=None, b_scale=None,
))]
#[pyo3(text_signature = "(a, b, out=None, backend=None, precision=None, *, out_dtype=None, \
    alpha=1.0, beta=0.0, bias=None, activation=None, residual=None, batch_invariant=False, \
    threads=None, kernel=None, a_scale=None, b_scale=None)")]
#[expect(clippy::too_many_arguments, reason = "they are Python's keyword arguments")]
pub(crate) fn matmul<'py>(
    a: &Object<'py>,
    b: &Object<'py>,
    out: Option<&Object<'py>>,
    backend: Option<&str>,
    precision: Option<&str>,
    out_dtype: Option<&Object<'py>>,
    alpha: Scalar,
    beta: Scalar,
    bias: Option<&Object<'py>>,
    activation: Option<&str>,
    residual: Option<&Object<'py>>,
    batch_invariant: bool,
    threads: Option<isize>,
    kernel: Option<&str>,
    a_scale: Option<&Object<'py>>,
    b_scale: Option<&Object<'py>>,
) -> PyResult<Object<'py>> {
    let options = Options {
        alpha: alpha.0,
        beta: beta.0,
        precision: named(precision)?,
        activation: named(activation)?,
        gated: false,
        interleaved: false,
        batch_invariant,
        threads: thread_count(threads)?,
        backend,
        kernel: kernel.unwrap_or(""),
    };
    if out.is_none() && beta.0 != c128::ZERO {
        return Err(PyValueError::new_err("beta scales the old output, so it needs out"));
    }
    let given = Given {
        a,
        b: Right::Matrix(b),
        bias,
        residual,
        out,
        out_dtype: out_dtype.map(output_type).transpose()?,
        scales: [a_scale, b_scale],
        offsets: None,
    };
    or_operator! { multiply(&given, &options), matmul(
        a, b, out, backend, precision, out_dtype, alpha, beta, bias, activation, residual,
        batch_invariant, threads, kernel, a_scale, b_scale,
    )}
}

/// Defines a layer's function. Its weights may have `offsets` beside them.
macro_rules! layer {
    ($(#[$doc:meta])* fn $name:ident($($offsets:ident)?)) => {
        $(#[$doc])*
        #[pyfunction]
        #[pyo3(signature = (
            x, w, $($offsets,)? bias=None,
            *, activation=None, gated=false, residual=None, precision=None, batch_invariant=false,
            out=None, out_dtype=None, backend=None, threads=None, interleaved=false, a_scale=None,
            b_scale=None,
        ))]
        #[expect(clippy::too_many_arguments, reason = "they are Python's keyword arguments")]
        pub(crate) fn $name<'py>(
            x: &Object<'py>,
            w: &Object<'py>,
            $($offsets: &Object<'py>,)?
            bias: Option<&Object<'py>>,
            activation: Option<&str>,
            gated: bool,
            residual: Option<&Object<'py>>,
            precision: Option<&str>,
            batch_invariant: bool,
            out: Option<&Object<'py>>,
            out_dtype: Option<&Object<'py>>,
            backend: Option<&str>,
            threads: Option<isize>,
            interleaved: bool,
            a_scale: Option<&Object<'py>>,
            b_scale: Option<&Object<'py>>,
        ) -> PyResult<Object<'py>> {
            let options = Options {
                alpha: c128::ONE,
                beta: c128::ZERO,
                precision: named(precision)?,
                activation: named(activation)?,
                gated: gated || interleaved,
                interleaved,
                batch_invariant,
                threads: thread_count(threads)?,
                backend,
                kernel: "",
            };
            let given = Given {
                a: x,
                b: w.cast_exact::<Weights>().map_or(Right::Weight(w), |it| Right::Packed(it.get())),
                bias,
                residual,
                out,
                out_dtype: out_dtype.map(output_type).transpose()?,
                scales: [a_scale, b_scale],
                offsets: None$(.or(Some($offsets)))?,
            };
            or_operator! { multiply(&given, &options), $name(
                x, w, $($offsets,)? bias, activation, gated, residual, precision, batch_invariant,
                out, out_dtype, backend, threads, interleaved, a_scale, b_scale,
            )}
        }
    };
}

layer! {
    /// activation(x @ w.T + bias) + residual: a layer of a model, rounded once.
    ///
    /// x: has k elements on its last axis.
    /// w: an n×k array as `torch.nn.Linear` stores it, or the `Weights` from `load` or `pack`.
    /// gated: the first n/2 rows of w and of the bias are the gate, and the rest are up. The result is
    ///     activation(gate) * up + residual, with n/2 columns: SwiGLU for "silu", GeGLU for "gelu".
    /// interleaved: it is gated, and the rows of the gate and of up alternate.
    /// b_scale: has its axes in the order of w's.
    ///
    /// The other arguments are those of `matmul`.
    fn linear()
}

layer! {
    /// `linear` for rows in groups, each with a weight of its own.
    ///
    /// x: rows×k.
    /// w: groups×n×k, as an array or `Weights`. The bias and b_scale may have a first axis for the groups.
    /// offsets: the row at which each group ends. On the host they must rise to the number of rows. On a
    ///     GPU nothing waits for them: each counts as no less than the one before and no more than the
    ///     rows, and rows after the last are not written.
    fn grouped_linear(offsets)
}

pub(crate) fn named<T: FromStr<Err = Error> + Default>(name: Option<&str>) -> PyResult<T> {
    name.map_or(Ok(T::default()), str::parse).map_err(exception)
}

pub(crate) fn thread_count(threads: Option<isize>) -> PyResult<usize> {
    usize::try_from(threads.unwrap_or(0))
        .map_err(|_| PyValueError::new_err("threads cannot be negative"))
}
