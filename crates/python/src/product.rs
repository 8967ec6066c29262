//! From the arrays that a caller gave to the one that it gets back.

use crossgemm::{DType, ErrorKind, Precision};
use crossgemm_broadcast::{Tuple, output_shape};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;

use crate::array::Array;
use crate::call::{Call, Options};
use crate::error::exception;
use crate::library::{Held, Library, Object, held};
use crate::operands::{Given, Operands, Right};

pub(crate) fn multiply<'py>(given: &Given<'_, 'py>, options: &Options) -> PyResult<Object<'py>> {
    let (library, mut operands) = (Library::of(given.a)?, Operands::default());
    let are_plain = operands.hold_plain(&library, given);
    if !are_plain || operands.need_promotion() {
        let reproducible = options.precision == Precision::Reproducible;
        operands.hold_prepared(&library, given, are_plain, reproducible)?;
    }
    let [Some(a), b, bias, residual, c] = &mut operands.slots else { unreachable!("a is held") };
    let (weight, mut packed) = (|w| transposed(&a.array, w, options.gated), None);
    let b = match (given.b, &*b) {
        (Right::Matrix(_), Some(b)) => &b.array,
        (_, Some(w)) => &weight(w.array.clone())?,
        (Right::Packed(w), None) => {
            let (pack, array) = w.beside(given.a.py(), &a.array)?;
            packed = Some(pack);
            &weight(array)?
        }
        (_, None) => unreachable!("only packed weights are not held"),
    };
    let [bias, residual] = [&*bias, &*residual].map(|slot| Some(&slot.as_ref()?.array));
    let stream = library.stream(a.array.place)?;
    let call = Call { a: &a.array, b, packed, bias, residual, options, stream };

    match c {
        Some(out) if out.array.is_unique() => {}
        Some(_) => return Err(PyValueError::new_err("the elements of out may overlap each other")),
        None => {
            let shape =
                output_shape(call.a.axes.shape(), call.b_axes().shape()).map_err(exception)?;
            let dtype = operands.dtype.unwrap_or(call.a.dtype.output());
            library.hold(c, &library.empty(a, &shape, dtype, are_plain)?, "the result")?;
        }
    }
    check(given, &call, &held(c).array, operands.dtype)?;

    // SAFETY: the arrays are held and in one place, the output is writable, and the stream is their
    // library's current one, in whose order it reuses their memory. As with the libraries' own
    // functions, Python's other threads must leave the arrays alone meanwhile.
    let run = |c: &Array| given.a.py().detach(|| unsafe { call.run(c) });
    match run(&held(c).array) {
        Err(error) if error.kind() == ErrorKind::Overlap => {
            let out = held(c).object.clone();
            library.hold_copy(c, &out, "out")?;
            run(&held(c).array)
        }
        outcome => outcome,
    }
    .map_err(exception)?;

    let Held { object, array } = held(c);
    let result = match operands.rounded {
        Some(dtype) => library.convert(object, dtype)?,
        None => object.clone(),
    };
    match given.out {
        Some(out) if out.is(&result) => Ok(result),
        Some(out) => library.assign(out, &result).map(|()| out.clone()),
        // NumPy gives a scalar for two vectors.
        None if library.is_numpy() && array.axes.shape().is_empty() => result.get_item(()),
        None => Ok(result),
    }
}

/// The n×k weight `w` as the right operand of `x`.
fn transposed(x: &Array, w: Array, gated: bool) -> PyResult<Array> {
    let (x_shape, w_shape) = (Tuple(x.axes.shape()), Tuple(w.axes.shape()));
    let problem = match *w.axes.shape() {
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

/// The checks that Python words in its own way, or that a product cannot make.
#[inline]
fn check(given: &Given, call: &Call, c: &Array, asked: Option<DType>) -> PyResult<()> {
    let &Call { a, b, bias, residual, .. } = call;
    for (index, array) in [Some(a), Some(b), bias, residual, Some(c)].into_iter().enumerate() {
        if let Some(other) = array.filter(|array| array.place != a.place) {
            let [first, role] = [0, index].map(|index| given.by_role()[index].0);
            let message = format!("{first} is on {}, but {role} is on {}", a.place, other.place);
            return Err(PyValueError::new_err(message));
        }
    }
    let (input, output) = (a.dtype, c.dtype);
    if let Some(asked) = asked.filter(|&asked| asked != output) {
        return Err(PyTypeError::new_err(format!("out holds {output}, but out_dtype is {asked}")));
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
    for (role, addend) in [("bias", bias), ("residual", residual)] {
        if let Some(it) = addend.filter(|it| it.dtype.accumulator() != output.accumulator()) {
            let message = format!("cannot add a {role} of {} to an output of {output}", it.dtype);
            return Err(PyTypeError::new_err(message));
        }
    }
    if let Some(residual) = residual {
        let fits = residual.axes.broadcast_to(c.axes.shape());
        fits.map_err(|error| exception(error.context("residual")))?;
    }
    Ok(())
}
