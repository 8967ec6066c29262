//! From the arrays that a caller gave to the one that it gets back.

use crossgemm::{DType, ErrorKind, Precision};
use crossgemm_broadcast::{Strided, Tuple, output_shape};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;

use crate::array::Array;
use crate::call::{Call, Options};
use crate::error::exception;
use crate::library::{Held, Library, Object, Slot, held};
use crate::operands::{Given, Operands, Right};

pub(crate) fn multiply<'py>(given: &Given<'_, 'py>, options: &Options) -> PyResult<Object<'py>> {
    let (library, mut operands) = (Library::of(given.a)?, Operands::default());
    let are_plain = operands.hold_plain(&library, given);
    if !are_plain || operands.need_promotion() {
        let reproducible = options.precision == Precision::Reproducible;
        operands.hold_prepared(&library, given, are_plain, reproducible)?;
    }
    let [Some(a), b, bias, residual, c] = &mut operands.slots else { unreachable!("a is held") };
    let (weight, mut packed) =
        (|w| transposed(&a.array, w, options.gated, given.offsets.is_some()), None);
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
    let extras = Extras::hold(&library, given, a)?;
    let [a_scale, b_scale, offsets] =
        [0, 1, 2].map(|index| Some(&extras.as_ref()?.0[index].as_ref()?.array));
    let (scales, conj) = ([a_scale, b_scale], operands.conj);
    let call = Call { a: &a.array, b, packed, conj, bias, residual, scales, offsets, options };

    match c {
        Some(out) if out.array.is_unique() => {}
        Some(_) => return Err(PyValueError::new_err("the elements of out may overlap each other")),
        None => {
            let shape =
                output_shape(call.a.axes.shape(), call.b_axes().shape()).map_err(exception)?;
            let usual = if is_scaled(&call) { DType::F32 } else { call.a.dtype.output() };
            let dtype = operands.dtype.unwrap_or(usual);
            library.hold(c, &library.empty(a, &shape, dtype, are_plain)?, "the result")?;
        }
    }
    check(given, &call, &held(c).array, operands.dtype)?;

    let run = |c: &Array| {
        let stream = library.stream(c.place)?;
        // SAFETY: the arrays are held and in one place, the output is writable, and the stream is their
        // library's current one, in whose order it reuses their memory. As with the libraries' own
        // functions, Python's other threads must leave the arrays alone meanwhile.
        PyResult::Ok(given.a.py().detach(|| unsafe { call.run(c, stream) }))
    };
    match run(&held(c).array)? {
        Err(error) if error.kind() == ErrorKind::Overlap => {
            let out = held(c).object.clone();
            library.hold_copy(c, &out, "out")?;
            run(&held(c).array)?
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

fn is_scaled(call: &Call) -> bool {
    call.a.dtype.is_fp8() || (call.a.dtype == DType::I8 && call.scales.iter().any(Option::is_some))
}

/// The scales of a and b, and the groups' ends, with the axes that a product takes.
struct Extras<'py>([Slot<'py>; 3]);

impl<'py> Extras<'py> {
    #[inline]
    fn hold(
        library: &Library<'py>,
        given: &Given<'_, 'py>,
        a: &Held<'py>,
    ) -> PyResult<Option<Box<Self>>> {
        let objects = [given.scales[0], given.scales[1], given.offsets];
        if objects.iter().all(Option::is_none) {
            return Ok(None);
        }
        let mut slots: [Slot; 3] = Default::default();
        for (index, role) in ["a_scale", "b_scale", "offsets"].into_iter().enumerate() {
            let Some(object) = objects[index] else { continue };
            let own =
                library.numbers(object, role, a, [DType::F32, DType::F32, DType::I32][index])?;
            let (mut axes, is_weight) =
                (Vec::from_iter(own.array.axes.axes()), !matches!(given.b, Right::Matrix(_)));
            let stack = usize::from(index == 1 && given.offsets.is_some());
            match (index, axes.len().checked_sub(stack)) {
                (2, Some(1)) => {}
                (2, _) => {
                    return Err(PyValueError::new_err(format!(
                        "offsets must be a vector, not {}",
                        Tuple(own.array.axes.shape())
                    )));
                }
                (1, Some(3..)) if is_weight => {
                    return Err(PyValueError::new_err("b_scale has more axes than w"));
                }
                (0, Some(1)) if a.array.axes.shape().len() > 1 => axes.push((1, 0)),
                (1, Some(2)) if is_weight => axes.swap(stack, stack + 1),
                (_, Some(own @ 0..2)) => drop(axes.splice(stack..stack, vec![(1, 0); 2 - own])),
                _ => {}
            }
            slots[index] =
                Some(Held { array: Array { axes: Strided::new(axes), ..own.array }, ..own });
        }
        Ok(Some(Box::new(Self(slots))))
    }
}

/// The n×k weight `w`, or a stack of them, as the right operand of `x`.
fn transposed(x: &Array, w: Array, gated: bool, grouped: bool) -> PyResult<Array> {
    let (x_shape, w_shape) = (Tuple(x.axes.shape()), Tuple(w.axes.shape()));
    let problem = match *w.axes.shape() {
        _ if grouped && (x_shape.0.len(), w_shape.0.len()) != (2, 3) => {
            format!("x must be rows×k and w groups×n×k, not {x_shape} and {w_shape}")
        }
        [_, _, _] if !grouped => format!(
            "w must be an n×k matrix, not {w_shape}; grouped_linear and moe take a stack, and load \
             picks one of its matrices by a name that ends in [index]"
        ),
        _ if !grouped && w_shape.0.len() != 2 => format!("w must be an n×k matrix, not {w_shape}"),
        [.., k] if x_shape.0.last() != Some(&k) => {
            format!("x is {x_shape} and w is {w_shape}, but their last axes must be equally long")
        }
        [.., n, _] if gated && n % 2 == 1 => {
            format!("a gated w has as many rows for the gate as for up, so {n} will not do")
        }
        _ if grouped => {
            let axes = Vec::from_iter(w.axes.axes());
            return Ok(Array { axes: Strided::new([axes[0], axes[2], axes[1]]), ..w });
        }
        _ => return Ok(Array { axes: w.axes.t(), ..w }),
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
    let sums = if is_scaled(call) { DType::F32 } else { input.accumulator() };
    if output.size() == 1 || sums != output.accumulator() {
        return Err(PyTypeError::new_err(match sums {
            DType::F32 => format!("{input} inputs give f16, bf16 or f32 output, not {output}"),
            only => format!("{input} inputs give {only} output, not {output}"),
        }));
    }
    if let Some(bias) =
        bias.filter(|bias| !(1..=1 + call.offsets.iter().len()).contains(&bias.axes.shape().len()))
    {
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
