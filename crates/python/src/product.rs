//! From the arrays that a caller gave to the one that it gets back.

use crossgemm::{ErrorKind, Precision};
use crossgemm_broadcast::{Tuple, output_shape};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;

use crate::array::Array;
use crate::call::{Call, Options};
use crate::error::exception;
use crate::library::{Library, Object};
use crate::operands::{Given, Operands, Right};

pub(crate) fn multiply<'py>(given: Given<'_, 'py>, options: Options) -> PyResult<Object<'py>> {
    let library = Library::of(given.a)?;
    let mut operands = match Operands::plain(&library, given) {
        Some(operands) => operands,
        None => Operands::prepared(&library, given, options.precision == Precision::Reproducible)?,
    };
    let (a, out) = (&operands.a.array, operands.out.take());
    let (weight, mut packed) = (|w| transposed(a, w, options.gated), None);
    let b = match (given.b, &operands.b) {
        (Right::Matrix(_), Some(b)) => &b.array,
        (_, Some(w)) => &weight(w.array.clone())?,
        (Right::Packed(w), None) => {
            packed = Some(&w.packed);
            &weight(w.describe(a.place))?
        }
        (_, None) => unreachable!("only packed weights are not held"),
    };
    let [bias, residual] = [&operands.bias, &operands.residual].map(|it| Some(&it.as_ref()?.array));
    let call = Call { a, b, packed, bias, residual, options, stream: library.stream(a.place)? };

    let mut c = match out {
        Some(out) if out.array.is_unique() => out,
        Some(_) => return Err(PyValueError::new_err("the elements of out may overlap each other")),
        None => {
            let shape = output_shape(a.axes.shape(), call.b_axes().shape()).map_err(exception)?;
            let dtype = operands.dtype.unwrap_or(a.dtype.output());
            library.empty(&operands.a, &shape, dtype, operands.are_plain)?
        }
    };
    operands.check(given, &c.array)?;

    // SAFETY: the arrays are held and in one place, the output is writable, and the stream is their
    // library's current one, in whose order it reuses their memory. As with the libraries' own
    // functions, Python's other threads must leave the arrays alone meanwhile.
    let run = |c: &Array| given.a.py().detach(|| unsafe { call.run(c) });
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
    match given.out {
        Some(out) if out.is(&c.object) => Ok(c.object),
        Some(out) => library.assign(out, &c.object).map(|()| out.clone()),
        // NumPy gives a scalar for two vectors.
        None if library.is_numpy() && c.array.axes.shape().is_empty() => c.object.get_item(()),
        None => Ok(c.object),
    }
}

/// The n×k weight `w` as the right operand of `x`.
fn transposed(x: &Array, w: Array, gated: bool) -> PyResult<Array> {
    let (x_shape, w_shape) = (Tuple(x.axes.shape()), Tuple(w.axes.shape()));
    let problem = match *w.axes.shape() {
        _ if x.dtype != w.dtype => {
            return Err(PyTypeError::new_err(format!(
                "x holds {}, but w is packed as {}; convert x, or pack w in its type",
                x.dtype, w.dtype
            )));
        }
        [_, k] if x_shape.0.last() != Some(&k) => {
            format!("x is {x_shape} and w is {w_shape}, but their last axes must be equally long")
        }
        [n, _] if gated && n % 2 == 1 => {
            format!("a gated w has as many rows for the gate as for up, so {n} will not do")
        }
        [_, _] => return Ok(Array { axes: w.axes.t(), ..w }),
        _ => format!("w must be an n×k matrix, not {w_shape}"),
    };
    Err(PyValueError::new_err(problem))
}
