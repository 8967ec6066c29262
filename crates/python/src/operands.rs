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
use crate::weights::Weights;

/// The right operand as the caller gave it.
#[derive(Clone, Copy)]
pub(crate) enum Right<'a, 'py> {
    /// `matmul`'s b.
    Matrix(&'a Object<'py>),
    /// `linear`'s w, which is n×k.
    Weight(&'a Object<'py>),
    Packed(&'a Weights),
}

/// The arrays as the caller gave them.
#[derive(Clone, Copy)]
pub(crate) struct Given<'a, 'py> {
    pub a: &'a Object<'py>,
    pub b: Right<'a, 'py>,
    pub bias: Option<&'a Object<'py>>,
    pub residual: Option<&'a Object<'py>>,
    pub out: Option<&'a Object<'py>>,
    pub out_dtype: Option<DType>,
}

impl<'a, 'py> Given<'a, 'py> {
    /// The names of a and b in the function that was called.
    fn names(&self) -> [&'static str; 2] {
        if matches!(self.b, Right::Matrix(_)) { ["a", "b"] } else { ["x", "w"] }
    }

    /// b, unless it is packed.
    #[inline]
    fn b_array(&self) -> Option<&'a Object<'py>> {
        match self.b {
            Right::Matrix(array) | Right::Weight(array) => Some(array),
            Right::Packed(_) => None,
        }
    }
}

/// Arrays whose memory holds their values. `a` and `b` have one type, and `out` can be written.
pub(crate) struct Operands<'py> {
    pub a: Held<'py>,
    /// `None` for packed weights.
    pub b: Option<Held<'py>>,
    pub bias: Option<Held<'py>>,
    pub residual: Option<Held<'py>>,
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
        let optional =
            |array: Option<_>| array.map_or(Some(None), |it| library.plain(it).map(Some));
        let (a, b) = (library.plain(given.a)?, optional(given.b_array())?);
        if b.as_ref().is_some_and(|b| b.array.dtype != a.array.dtype) || a.array.dtype == DType::I32
        {
            return None;
        }
        Some(Self {
            a,
            b,
            bias: optional(given.bias)?,
            residual: optional(given.residual)?,
            out: given.out.map_or(Some(None), |out| library.plain_output(out).map(Some))?,
            dtype: given.out_dtype,
            rounded: None,
            are_plain: true,
        })
    }

    #[cold]
    pub fn prepared(
        library: &Library<'py>,
        given: Given<'_, 'py>,
        reproducible: bool,
    ) -> PyResult<Self> {
        let arrays = PyDict::new(given.a.py());
        let Given { a, bias, residual, out, out_dtype, .. } = given;
        let ([a_name, b_name], b) = (given.names(), given.b_array());
        let optional = [(b_name, b), ("bias", bias), ("residual", residual), ("out", out)];
        for (role, array) in [(a_name, Some(a))].into_iter().chain(optional) {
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
            a: hold(a_name)?,
            b: b.map(|_| hold(b_name)).transpose()?,
            bias: bias.map(|_| hold("bias")).transpose()?,
            residual: residual.map(|_| hold("residual")).transpose()?,
            out: out.map(|_| aligned(hold("out")?)).transpose()?,
            dtype: parse(dtype)?,
            rounded: parse(rounded)?,
            are_plain: false,
        })
    }

    /// The checks that Python words in its own way, or that a product into `c` cannot make.
    #[inline]
    pub fn check(&self, given: Given, c: &Array) -> PyResult<()> {
        let (a, [a_name, b_name]) = (&self.a.array, given.names());
        let [b, bias, residual] =
            [&self.b, &self.bias, &self.residual].map(|it| Some(&it.as_ref()?.array));
        let addends = [("bias", bias), ("residual", residual)];
        for (role, array) in [(b_name, b), addends[0], addends[1], ("out", Some(c))] {
            if let Some(other) = array.filter(|array| array.place != a.place) {
                let message =
                    format!("{a_name} is on {}, but {role} is on {}", a.place, other.place);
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
        if let Some(bias) = bias.filter(|bias| bias.axes.shape().len() != 1) {
            let message = format!("bias must be a vector, not {}", Tuple(bias.axes.shape()));
            return Err(PyValueError::new_err(message));
        }
        for (role, addend) in addends {
            if let Some(it) = addend.filter(|it| it.dtype.accumulator() != output.accumulator()) {
                let message =
                    format!("cannot add a {role} of {} to an output of {output}", it.dtype);
                return Err(PyTypeError::new_err(message));
            }
        }
        if let Some(residual) = residual {
            let fits = residual.axes.broadcast_to(c.axes.shape());
            fits.map_err(|error| exception(error.context("residual")))?;
        }
        Ok(())
    }
}
