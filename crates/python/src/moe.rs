//! `crossgemm.moe`.

use crossgemm::{DType, MatMut, MatRef, Mixture, Stream, c128};
use crossgemm_broadcast::Tuple;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;

use crate::array::Array;
use crate::call::{Options, target};
use crate::error::exception;
use crate::library::{Held, Library, Object, held};
use crate::matmul::{named, thread_count};
use crate::operator::or_operator;
use crate::weights::Weights;

/// A mixture-of-experts layer: for each token, the sum over its experts of
/// weight * down(activation(gate(x)) * up(x)). The bits are the same on every run.
///
/// x: tokens×hidden.
/// gate_up: experts×2n×hidden, as an array or `Weights`; the gate's rows come first.
/// down: experts×hidden×n, likewise.
/// experts, weights: tokens×top_k. An expert that does not exist is an error on the host, and adds
///     nothing on a GPU, where nothing waits for them.
/// interleaved: the rows of the gate and of up alternate, as in gpt-oss, whose activation is "swiglu_oai".
/// gate_up_bias, down_bias: a row for each expert.
/// out: the array to write and return. It must not overlap the inputs.
///
/// The other arguments are those of `linear`.
#[pyfunction]
#[pyo3(signature = (
    x, gate_up, down, experts, weights, activation=Some("silu"),
    *, interleaved=false, gate_up_bias=None, down_bias=None, precision=None, batch_invariant=false,
    out=None, backend=None, threads=None,
))]
#[pyo3(
    text_signature = "(x, gate_up, down, experts, weights, activation='silu', *, interleaved=False, \
    gate_up_bias=None, down_bias=None, precision=None, batch_invariant=False, out=None, backend=None, \
    threads=None)"
)]
#[expect(clippy::too_many_arguments, reason = "they are Python's keyword arguments")]
pub(crate) fn moe<'py>(
    x: &Object<'py>,
    gate_up: &Object<'py>,
    down: &Object<'py>,
    experts: &Object<'py>,
    weights: &Object<'py>,
    activation: Option<&str>,
    interleaved: bool,
    gate_up_bias: Option<&Object<'py>>,
    down_bias: Option<&Object<'py>>,
    precision: Option<&str>,
    batch_invariant: bool,
    out: Option<&Object<'py>>,
    backend: Option<&str>,
    threads: Option<isize>,
) -> PyResult<Object<'py>> {
    let options = Options {
        alpha: c128::ONE,
        beta: c128::ZERO,
        activation: named(activation)?,
        gated: true,
        interleaved,
        precision: named(precision)?,
        batch_invariant,
        threads: thread_count(threads)?,
        backend,
        kernel: "",
    };
    let outcome =
        mix([x, gate_up, down, experts, weights], [gate_up_bias, down_bias], out, &options);
    or_operator! { outcome, moe(
        x, gate_up, down, experts, weights, activation, interleaved, gate_up_bias, down_bias,
        precision, batch_invariant, out, backend, threads,
    )}
}

fn mix<'py>(
    [x, gate_up, down, experts, weights]: [&Object<'py>; 5],
    [gate_up_bias, down_bias]: [Option<&Object<'py>>; 2],
    out: Option<&Object<'py>>,
    options: &Options,
) -> PyResult<Object<'py>> {
    let &Options { activation, interleaved, precision, batch_invariant, threads, backend, .. } =
        options;
    let (py, library) = (x.py(), Library::of(x)?);
    let x = with_axes(library.input(x, "x")?, "x", 2)?;
    let beside_x = |own: Held<'py>, role: &str, axes| match own.array.place == x.array.place {
        true => with_axes(own, role, axes),
        false => Err(PyValueError::new_err(format!(
            "x is on {}, but {role} is on {}",
            x.array.place, own.array.place
        ))),
    };
    let input = |object, role, axes| beside_x(library.input(object, role)?, role, axes);
    let mut stacks = Vec::new();
    for (object, role) in [(gate_up, "gate_up"), (down, "down")] {
        stacks.push(match object.cast_exact::<Weights>() {
            Ok(packed) => {
                let (pack, array) = packed.get().beside(py, &x.array)?;
                (with_axes(Held { object: object.clone(), array }, role, 3)?, Some(pack))
            }
            Err(_) => (input(object, role, 3)?, None),
        });
        let dtype = stacks[stacks.len() - 1].0.array.dtype;
        if dtype != x.array.dtype {
            return Err(PyTypeError::new_err(format!(
                "x holds {}, but {role} holds {dtype}",
                x.array.dtype
            )));
        }
    }
    let experts = with_axes(library.numbers(experts, "experts", &x, DType::I32)?, "experts", 2)?;
    let weights = match library.input(weights, "weights") {
        Ok(own) if own.array.dtype != DType::F64 => beside_x(own, "weights", 2)?,
        _ => with_axes(library.numbers(weights, "weights", &x, DType::F32)?, "weights", 2)?,
    };
    let biases = [(gate_up_bias, "gate_up_bias"), (down_bias, "down_bias")];
    let [gate_up_bias, down_bias] =
        biases.map(|(it, role)| it.map(|it| input(it, role, 2)).transpose());
    let biases = [gate_up_bias?, down_bias?];

    let (shape, mut slot) = ([x.array.axes.shape()[0], stacks[1].0.array.axes.shape()[1]], None);
    let result = match out {
        Some(out) => library.ask(pyo3::intern!(py, "adopt_output"), (out,))?,
        None => library.empty(&x, &shape, x.array.dtype, false)?,
    };
    library.hold(&mut slot, &result, "out")?;
    let c = beside_x(
        Held { object: held(&slot).object.clone(), array: held(&slot).array.clone() },
        "out",
        2,
    )?;
    if !c.array.is_unique() {
        return Err(PyValueError::new_err("the elements of out may overlap each other"));
    }

    let stream = library.stream(x.array.place)?;
    let [tokens, experts, weights, output] = [&x, &experts, &weights, &c].map(|it| &it.array);
    let stacks = [0, 1].map(|index| (&stacks[index].0.array, stacks[index].1));
    let biases = biases.each_ref().map(|it| Some(&it.as_ref()?.array));
    // SAFETY: the arrays are held, and on the host or in one place with the stream. The output is
    // writable, and an overlap is refused.
    let run = || unsafe {
        let device = tokens.place.device()?;
        let view = |array: &Array| array.view(0, array.layout(), device);
        let [gate_up, down] = stacks.map(|(array, pack)| {
            pack.map_or_else(|| view(array).map(MatRef::t), |it| Ok(it.into()))
        });
        let c = MatMut::from_raw(output.at(0), output.dtype, output.layout(), device)?;
        let stream = device.map(|device| Stream::from_raw(device, stream));
        let mut layer =
            Mixture::new(view(tokens)?, gate_up?, down?, view(experts)?, view(weights)?, c)
                .activation(activation)
                .batch_invariant(batch_invariant);
        if interleaved {
            layer = layer.interleaved();
        }
        if let Some(bias) = biases[0] {
            layer = layer.gate_up_bias(view(bias)?);
        }
        if let Some(bias) = biases[1] {
            layer = layer.down_bias(view(bias)?);
        }
        if let Some(stream) = &stream {
            layer = layer.stream(stream);
        }
        target(backend, layer.device())?.precision(precision).threads(threads).mix(layer).map(drop)
    };
    py.detach(run).map_err(exception)?;
    match out {
        Some(out) if !c.object.is(&result) => library.assign(out, &c.object).map(|()| out.clone()),
        _ => Ok(out.unwrap_or(&result).clone()),
    }
}

fn with_axes<'py>(own: Held<'py>, role: &str, axes: usize) -> PyResult<Held<'py>> {
    match own.array.axes.shape() {
        shape if shape.len() == axes => Ok(own),
        shape => Err(PyValueError::new_err(format!(
            "{role} must have {axes} axes, but is {}",
            Tuple(shape)
        ))),
    }
}
