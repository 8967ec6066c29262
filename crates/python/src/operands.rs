//! The arrays of one call: taken as they are if all are plain, else as the adapter prepares them.

use crossgemm::DType;
use crossgemm_broadcast::Tuple;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::array::Array;
use crate::error::exception;
use crate::library::{Held, Library, Object};

/// The arrays as the caller gave them.
#[derive(Clone, Copy)]
pub(crate) struct Given<'a, 'py> {
    pub a: &'a Object<'py>,
    pub b: &'a Object<'py>,
    pub bias: Option<&'a Object<'py>>,
    pub out: Option<&'a Object<'py>>,
    pub out_dtype: Option<DType>,
}

/// Arrays whose memory holds their values. `a` and `b` have one type, and `out` can be written.
pub(crate) struct Operands<'py> {
    pub a: Held<'py>,
    pub b: Held<'py>,
    pub bias: Option<Held<'py>>,
    /// The caller's `out`, or a copy to work in.
    pub out: Option<Held<'py>>,
    /// The type that the product must have.
    pub dtype: Option<DType>,
    /// The type that it is then rounded to, if that is another.
    pub rounded: Option<DType>,
    pub are_plain: bool,
}

impl<'py> Operands<'py> {
    /// `None` if anything about the call needs the adapter.
    #[inline]
    pub fn plain(library: &Library<'py>, given: Given<'_, 'py>) -> Option<Self> {
        if library.is_watched() {
            return None;
        }
        let (a, b) = (library.plain(given.a)?, library.plain(given.b)?);
        if a.array.dtype != b.array.dtype || a.array.dtype == DType::I32 {
            return None;
        }
        let bias = given.bias.map_or(Some(None), |bias| library.plain(bias).map(Some))?;
        let out = given.out.map_or(Some(None), |out| library.plain_output(out).map(Some))?;
        Some(Self { a, b, bias, out, dtype: given.out_dtype, rounded: None, are_plain: true })
    }

    #[cold]
    pub fn prepared(
        library: &Library<'py>,
        given: Given<'_, 'py>,
        reproducible: bool,
    ) -> PyResult<Self> {
        let arrays = PyDict::new(given.a.py());
        let Given { a, b, bias, out, out_dtype } = given;
        for (role, array) in [("a", Some(a)), ("b", Some(b)), ("bias", bias), ("out", out)] {
            array.map(|array| arrays.set_item(role, array)).transpose()?;
        }
        let arguments = (arrays, out_dtype.map(DType::name), reproducible);
        let (arrays, dtype, rounded): (Object, Option<String>, Option<String>) =
            library.ask(intern!(a.py(), "prepare"), arguments)?.extract()?;
        let parse = |name: Option<String>| name.map(|it| it.parse()).transpose().map_err(exception);
        let hold = |role| library.hold(arrays.get_item(role)?, role);
        let aligned = |out: Held<'py>| match out.array.is_aligned() {
            true => Ok(out),
            false => library.copy(&out.object, "out"),
        };
        Ok(Self {
            a: hold("a")?,
            b: hold("b")?,
            bias: bias.map(|_| hold("bias")).transpose()?,
            out: out.map(|_| aligned(hold("out")?)).transpose()?,
            dtype: parse(dtype)?,
            rounded: parse(rounded)?,
            are_plain: false,
        })
    }

    /// The checks that Python words in its own way, or that a product into `c` cannot make.
    #[inline]
    pub fn check(&self, c: &Array) -> PyResult<()> {
        let (a, b, bias) = (&self.a.array, &self.b.array, self.bias.as_ref().map(|it| &it.array));
        for (role, array) in [("b", Some(b)), ("bias", bias), ("out", Some(c))] {
            if let Some(other) = array.filter(|array| array.place != a.place) {
                let message = format!("a is on {}, but {role} is on {}", a.place, other.place);
                return Err(PyValueError::new_err(message));
            }
        }
        let (input, output) = (a.dtype, c.dtype);
        if let Some(asked) = self.dtype.filter(|&asked| asked != output) {
            return Err(PyTypeError::new_err(format!(
                "out holds {output}, but out_dtype is {asked}"
            )));
        }
        if output == DType::I8 || input.accumulator() != output.accumulator() {
            return Err(PyTypeError::new_err(match input.accumulator() {
                DType::F32 => format!("{input} inputs give f16, bf16 or f32 output, not {output}"),
                only => format!("{input} inputs give {only} output, not {output}"),
            }));
        }
        let Some(bias) = bias else { return Ok(()) };
        if bias.axes.shape().len() != 1 {
            let message = format!("bias must be a vector, not {}", Tuple(bias.axes.shape()));
            return Err(PyValueError::new_err(message));
        }
        if bias.dtype.accumulator() != output.accumulator() {
            let message = format!("cannot add a bias of {} to an output of {output}", bias.dtype);
            return Err(PyTypeError::new_err(message));
        }
        Ok(())
    }
}
