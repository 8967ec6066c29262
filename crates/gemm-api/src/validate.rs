//! The checks that a product passes once, above every back end.

use std::ops::Range;

use crate::backend::{Memory, Operand, Role, Spec};
use crate::dtype::{SIGNATURES, Signature};
use crate::product::Extras;
use crate::view::{Place, View, oversized};
use crate::{Activation, DType, Device, Error, ErrorKind, Layout, Product, Result};

/// The deepest int8 product whose sum cannot leave an i32: 2¹⁴·k < 2³¹.
const MAX_INT8_K: usize = (1 << 17) - 1;

/// Checks a product and lends its spec to `body`: moving a spec takes as long as making it.
#[inline(always)]
pub(crate) fn product<'a, T>(
    product: &Product<'a>,
    body: impl FnOnce(&Spec<'a>) -> Result<T>,
) -> Result<T> {
    let mut spec = all_options(product);
    set_operands(&mut spec, product)?;
    body(&spec)
}

/// Without optimisation, each step here takes a spec's worth of stack. As a function of its own, this
/// gives that back before the product is launched.
#[inline]
fn all_options<'a>(product: &Product<'a>) -> Spec<'a> {
    options(product, product.c.layout.shape)
        .with_scalars(product.alpha, product.beta)
        .with_batch_invariant(product.batch_invariant)
        .with_kernel(product.kernel)
        .with_stream(product.stream.map_or(0, |stream| stream.raw()))
}

/// The spec of a product with an output of `extent`, as yet without operands and scalars, and with
/// only those options that a tiny one can have.
#[inline(always)]
fn options<'a>(product: &Product<'a>, extent: [usize; 4]) -> Spec<'a> {
    Spec::without_operands(extent, product.a.layout.cols())
        .with_activation(product.activation)
        .with_precision(product.precision.unwrap_or_default())
        .with_threads(product.threads.unwrap_or(0))
}

fn set_operands<'a>(spec: &mut Spec<'a>, product: &Product<'a>) -> Result<()> {
    let Product { a, b, c, .. } = product;
    let b = match b.place {
        Place::Quantised(_, weights) => {
            quantised(a.dtype)?;
            spec.0.b_scheme = &weights.scheme;
            &View { dtype: a.dtype, ..*b }
        }
        _ => b,
    };
    let Extras { a_scale, b_scale, group_ends, interleaved, conj: _, imaginary } = product.extras();
    if a.dtype.is_complex() || *imaginary != [0.0; 2] {
        complex(spec, product)?;
    }
    // The items of a grouped call share one output.
    let mut output = c.layout;
    if let Some(ends) = group_ends {
        output = set_groups(spec, operand(ends)?, product)?;
    } else if b.layout.batch() > 1 && matches!(b.place, Place::Quantised(..)) {
        return Err(Error::invalid(format!("the quantised experts {} need groups", b.layout)));
    }
    spec.set(Role::A, operand(a)?);
    spec.set(Role::B, operand(b)?);
    spec.set(Role::C, operand(c)?);
    spec.0.interleaved = (*interleaved).into();
    let (mut up, mut up_bias) = (None, None);
    if product.gated {
        let [gate, second] = halves(operand(b)?, Role::B, spec)?;
        shapes(&a.layout, &gate.layout, &output)?;
        spec.set(Role::B, gate);
        up = Some(second);
    } else {
        shapes(&a.layout, &b.layout, &output)?;
    }
    types(spec)?;
    if a.dtype == DType::I8 && c.dtype != DType::I32 && a_scale.is_none() && b_scale.is_none() {
        let message =
            format!("i8 inputs give i32 output, not {}, unless they have scales", c.dtype);
        return Err(Error::invalid(message));
    }
    if let Some(view) = &product.bias {
        let mut bias = operand(view)?;
        if group_ends.is_some() && bias.layout.batch() == 1 {
            // Its rows are the items.
            bias.layout.shape.swap(1, 2);
            bias.layout.strides.swap(1, 2);
        }
        if product.gated {
            let [gate, second] = halves(bias, Role::Bias, spec)?;
            (bias, up_bias) = (gate, Some(second));
        }
        set_bias(spec, bias)?;
    }
    if let Some(up) = up {
        *spec = spec.with_up(up, up_bias)?;
    }
    if let Some(view) = a_scale {
        *spec = spec.with_scale(Role::AScale, operand(view)?)?;
    }
    if let Some(view) = b_scale {
        *spec = spec.with_scale(Role::BScale, operand(view)?)?;
    }
    if let Some(view) = &product.residual {
        set_residual(spec, operand(view)?)?;
    }
    if c.dtype == DType::I32 {
        integer_options(spec.k(), [product.alpha, product.beta], product.activation)?;
    }
    // Only a raw view can share memory with another.
    if product.any_view(|_, view| view.raw) {
        apart(product, spec)?;
    }
    Ok(())
}

/// Checks the options of a product with complex matrices or scalars. Its spec gets the magnitudes of
/// the scalars, which tell what it reads.
#[inline(never)]
fn complex(spec: &mut Spec, product: &Product) -> Result<()> {
    let ([alpha, beta], dtype) = (product.scalars(), product.a.dtype);
    if !dtype.is_complex() {
        let (name, value) = if alpha.im != 0.0 { ("alpha", alpha) } else { ("beta", beta) };
        return Err(Error::invalid(format!("{name} is {value}, but the matrices hold {dtype}")));
    }
    let has = |role| product.any_view(|own, _| own == role);
    let refused = [
        (product.gated, "gating"),
        (product.activation != Activation::None, "activation"),
        (has(Role::AScale) || has(Role::BScale), "scales"),
        (has(Role::GroupEnds), "groups"),
    ];
    if let Some((_, option)) = refused.iter().find(|option| option.0) {
        return Err(Error::invalid(format!("a complex product takes no {option}")));
    }
    spec.0.k = product.a.layout.cols() as u64;
    *spec = spec.with_scalars(alpha.l1_norm(), beta.l1_norm());
    Ok(())
}

/// Makes each matrix of B a group, and gives the layout of the output with an item for each.
fn set_groups(spec: &mut Spec, ends: Operand, product: &Product) -> Result<Layout> {
    let (b, groups) = (product.b.layout, product.b.layout.batch());
    if ends.dtype != DType::I32 || ends.memory == Memory::Packed {
        return Err(Error::invalid(format!("the groups' ends must be i32, not {}", ends.dtype)));
    }
    if ends.layout.shape != [1, 1, 1, groups] || b.outer_batch() != 1 || groups == 0 {
        return Err(Error::invalid(format!(
            "there must be one end for each matrix of B, and at least one, but B is {b} and the ends \
             are {}",
            ends.layout
        )));
    }
    let has_rows = |role: Role| matches!(role, Role::A | Role::C | Role::Residual | Role::AScale);
    let is_batch =
        |(role, view): &(Role, &View)| has_rows(*role) && view.layout.shape[..2] != [1, 1];
    if let Some((role, view)) = product.views().find(is_batch) {
        let (name, layout) = (role.row().name, view.layout);
        return Err(Error::invalid(format!(
            "with groups, {name} must be one matrix, not {layout}"
        )));
    }
    spec.0.batch = groups as u64;
    spec.set(Role::GroupEnds, ends);
    Ok(product.c.layout.batched(groups, 0))
}

/// Refuses an input that may share memory with the output.
#[inline(never)]
fn apart(product: &Product, spec: &Spec) -> Result<()> {
    for (role, input) in
        product.views().filter(|(role, it)| *role != Role::C && (it.raw || product.c.raw))
    {
        let allowed = || !spec.reads(role) || (role == Role::Residual && spec.adds_in_place());
        if collide(input, &product.c) && !allowed() {
            return Err(overlap_error(role.row().name));
        }
    }
    Ok(())
}

/// The gate's columns of a gated product's B or bias, and those of up.
fn halves(mut gate: Operand, role: Role, spec: &Spec) -> Result<[Operand; 2]> {
    let (layout, n) = (gate.layout, spec.n());
    if n.checked_mul(2) != Some(layout.cols()) || (role == Role::Bias && layout.rows() != 1) {
        return Err(Error::invalid(format!(
            "{} is {layout}, but a gated product with an output of {} needs twice its {n} columns",
            role.row().name,
            spec.c().layout
        )));
    }
    gate.layout.shape[3] = n;
    if gate.memory == Memory::Packed {
        return Ok([gate; 2]);
    }
    let mut bytes = layout.col_stride().wrapping_mul(gate.dtype.size() as isize);
    match spec.is_interleaved() {
        true => gate.layout.strides[3] = layout.col_stride().wrapping_mul(2),
        false => bytes = bytes.wrapping_mul(n as isize),
    }
    Ok([gate, gate.at(gate.first.wrapping_offset(bytes), gate.memory)])
}

/// The spec of a product that these few comparisons prove valid, and that `device` may be given:
/// no more work than a cube of 64, and aligned views of host memory that do not overlap. They have one
/// floating-point type, or with `WIDENS` C may have that of the inputs' accumulators.
// Without optimisation, each inlined copy would take over 10 KiB of the caller's stack.
#[cfg_attr(not(debug_assertions), inline(always))]
pub(crate) fn tiny<'a, const WIDENS: bool>(
    product: &Product<'a>,
    device: Device,
) -> Option<Spec<'a>> {
    // Every field is named, so a new one stops the build until it is ruled out or passed on here.
    let Product {
        a,
        b,
        c,
        bias,
        residual: None,
        gated: false,
        batch_invariant: false,
        alpha,
        beta,
        activation: Activation::None | Activation::Relu | Activation::Gelu | Activation::Silu,
        precision: _,
        threads: _,
        kernel: "",
        stream: None,
        extras: None,
    } = product
    else {
        return None;
    };
    // This call comes first, so that nothing below has to be saved around it.
    let bias = bias.as_ref();
    if (a.raw || b.raw || c.raw || bias.is_some_and(|it| it.raw)) && !are_apart_and_aligned(product)
    {
        return None;
    }
    let ([_, batch, m, n], k) = (c.layout.shape, a.layout.cols());
    let sides = m.wrapping_sub(1) | n.wrapping_sub(1) | k.wrapping_sub(1);
    // A thin product costs about as much as one 8 wide, except with a single vector.
    let least = if batch == 1 && m.min(n) == 1 { 1 } else { 8 };
    let work =
        || [m, n, k].map(|side| side.max(least)).into_iter().fold(batch, usize::saturating_mul);
    // A batch that shares an input is better folded.
    let unshared = || batch == 1 || (a.layout.batch_stride() != 0 && b.layout.batch_stride() != 0);
    let small = (batch == 1 && sides < 64)
        || (sides | batch.wrapping_sub(1) < 1 << 18 && work() <= 1 << 18 && unshared());
    let widens = WIDENS && c.dtype != a.dtype;
    let has_its_types = match a.dtype {
        DType::F16 | DType::BF16 if widens => c.dtype == DType::F32 && bias.is_none(),
        DType::I8 if widens => {
            let is_plain = (*alpha, *beta, product.activation) == (1.0, 0.0, Activation::None);
            c.dtype == DType::I32 && bias.is_none() && is_plain
        }
        other => other.is_float() && c.dtype == other,
    };
    if !small || !has_its_types || *alpha == 0.0 {
        return None;
    }
    let fits = |view: &View, batch: usize, rows: usize, cols: usize| {
        let [outer, items, its_rows, its_cols] = view.layout.shape;
        let differs = (outer ^ 1) | (items ^ batch) | (its_rows ^ rows) | (its_cols ^ cols);
        differs == 0
    };
    if !(b.dtype == a.dtype && fits(a, batch, m, k) && fits(b, batch, k, n) && fits(c, batch, m, n))
    {
        return None;
    }
    let is_here = |view: &View| {
        matches!(view.place, Place::Host)
            || matches!(view.place, Place::HostResident(own) if own == device)
    };
    if !(is_here(a) && is_here(b) && is_here(c)) {
        return None;
    }
    let operand = |view: &View, batch, rows, cols| {
        let layout = Layout { shape: [1, batch, rows, cols], strides: view.layout.strides };
        Operand::new(if WIDENS { view.dtype } else { a.dtype }, layout).at(view.first, Memory::Host)
    };
    let mut spec = options(product, [1, batch, m, n]);
    // Neither alpha nor k is 0, which is all that `with_scalars` would look for.
    (spec.0.alpha, spec.0.beta) = (*alpha, *beta);
    spec.set(Role::A, operand(a, batch, m, k));
    spec.set(Role::B, operand(b, batch, k, n));
    spec.set(Role::C, operand(c, batch, m, n));
    if let Some(bias) = bias {
        if !(bias.dtype == a.dtype && fits(bias, 1, 1, n) && is_here(bias)) {
            return None;
        }
        spec.set(Role::Bias, operand(bias, 1, 1, n));
    }
    Some(spec)
}

/// Whether a tiny product's inputs are aligned and clear of its output, as raw views may not be.
#[inline(never)]
fn are_apart_and_aligned(Product { a, b, c, bias, .. }: &Product) -> bool {
    let is_fit = |it: &View| it.first.addr() & (it.dtype.size() - 1) == 0 && !collide(it, c);
    is_fit(a) && is_fit(b) && bias.as_ref().is_none_or(is_fit)
}

#[inline(always)]
pub(crate) fn operand(view: &View) -> Result<Operand> {
    let memory = match view.place {
        Place::Host | Place::HostResident(_) => Memory::Host,
        Place::Device(..) => Memory::Device,
        Place::Packed(_, whole) if *whole == view.layout => Memory::Packed,
        Place::Quantised(_, whole) if whole.layout == view.layout => Memory::Packed,
        Place::Packed(..) | Place::Quantised(..) => {
            return Err(Error::invalid("weights cannot be sliced or transposed"));
        }
        Place::Oversized => return Err(oversized(view.layout)),
    };
    Ok(Operand::new(view.dtype, view.layout).at(view.first, memory))
}

/// Checks that the types and places of A, B and C fit together.
#[inline(always)]
pub(crate) fn types(spec: &Spec) -> Result<()> {
    let (a, b, c) = (spec.a(), spec.b(), spec.c());
    if Signature::find(a.dtype, b.dtype, c.dtype).is_none() {
        return Err(type_error(a.dtype, b.dtype, c.dtype));
    }
    if a.memory() == Memory::Packed || c.memory() == Memory::Packed {
        return Err(Error::invalid("weights can only be the right operand, B"));
    }
    Ok(())
}

/// Checks the type of an A that meets quantised weights.
pub(crate) fn quantised(a: DType) -> Result<()> {
    if a.is_half_or_single() {
        return Ok(());
    }
    Err(Error::invalid(format!("quantised weights multiply f16, bf16 or f32, but A holds {a}")))
}

#[inline(always)]
pub(crate) fn shapes(a: &Layout, b: &Layout, c: &Layout) -> Result<()> {
    let fits = a.cols() == b.rows() && (a.rows(), b.cols()) == (c.rows(), c.cols());
    if fits && broadcasts(a, c) && broadcasts(b, c) { Ok(()) } else { Err(shape_error(a, b, c)) }
}

/// Whether each batch axis of `input` is that of `output`, or has a length of 1.
#[inline]
pub(crate) fn broadcasts(input: &Layout, output: &Layout) -> bool {
    [0, 1].into_iter().all(|axis| input.shape[axis] == 1 || input.shape[axis] == output.shape[axis])
}

#[cold]
fn shape_error(a: &Layout, b: &Layout, c: &Layout) -> Error {
    let (k, other_k) = (a.cols(), b.rows());
    let differ =
        |axis: usize| a.shape[axis] != b.shape[axis] && a.shape[axis] != 1 && b.shape[axis] != 1;
    Error::invalid(if k != other_k {
        format!("cannot multiply {a} by {b}: A has {k} columns but B has {other_k} rows")
    } else if differ(0) || differ(1) {
        format!("cannot multiply {a} by {b}: the batches differ and neither is 1")
    } else {
        format!("the product of {a} and {b} does not fit an output of {c}")
    })
}

#[cold]
fn type_error(a: DType, b: DType, c: DType) -> Error {
    let row = SIGNATURES.iter().find(|row| row.inputs == [a, b]);
    let outputs: Vec<_> = row.iter().flat_map(|row| row.outputs).map(|it| it.name()).collect();
    Error::invalid(match &outputs[..] {
        [] if a != b => format!("A holds {a} but B holds {b}; convert one of them"),
        [] => format!("{a} is an output type; integer inputs must be i8"),
        [only] => format!("{a} inputs give {only} output, not {c}"),
        [most @ .., last] => {
            format!("{a} inputs give {} or {last} output, not {c}", most.join(", "))
        }
    })
}

/// Gives `spec` a bias, if it fits the output.
#[inline(always)]
pub(crate) fn set_bias(spec: &mut Spec, bias: Operand) -> Result<()> {
    let items = [1, spec.shape(Role::Bias)[1]];
    if !matches!(bias.layout.shape, [1, own, 1, n] if n == spec.n() && items.contains(&own)) {
        let (layout, n) = (bias.layout, spec.n());
        return Err(Error::invalid(format!(
            "the bias is {layout}, but the output has {n} columns; it must be a vector of {n}"
        )));
    }
    spec.set(Role::Bias, bias);
    addend("bias", bias.dtype, bias.memory, spec)
}

/// Gives `spec` a residual, if it fits the output.
pub(crate) fn set_residual(spec: &mut Spec, residual: Operand) -> Result<()> {
    let (layout, c) = (residual.layout, spec.c().layout);
    // A spec keeps no trace of which batch axis is empty.
    if layout.shape[2..] != c.shape[2..] || !(broadcasts(&layout, &c) || c.batch() == 0) {
        return Err(Error::invalid(format!("the residual is {layout}, but the output is {c}")));
    }
    spec.set(Role::Residual, residual);
    addend("residual", residual.dtype, residual.memory, spec)
}

/// Checks the type and place of something that is added to the product.
fn addend(name: &str, dtype: DType, memory: Memory, spec: &Spec) -> Result<()> {
    let c = spec.c().dtype;
    if c == DType::I32 {
        return Err(Error::invalid(format!("an i8 product takes no {name}")));
    }
    let signature = Signature::find(spec.a().dtype, spec.b().dtype, c);
    if !signature.is_some_and(|signature| signature.outputs.contains(&dtype)) {
        return Err(Error::invalid(format!("cannot add a {name} of {dtype} to an output of {c}")));
    }
    if memory == Memory::Packed {
        return Err(Error::invalid("weights can only be the right operand, B"));
    }
    Ok(())
}

/// Checks a call that has been given `up` and `up_bias`.
pub(crate) fn gated(spec: &Spec, up: Operand, up_bias: Option<Operand>) -> Result<()> {
    let form = |it: Option<Operand>| it.map(|it| (it.dtype, it.memory, it.layout));
    let alike =
        form(spec.up()) == form(Some(spec.b())) && form(spec.up_bias()) == form(spec.bias());
    let has_n_columns = [up].iter().chain(&up_bias).all(|it| it.layout.cols() == spec.n());
    Err(Error::invalid(match () {
        _ if spec.c().dtype == DType::I32 => "an i8 product cannot be gated",
        _ if spec.beta() != 0.0 => "a gated product takes no beta; give the old C as a residual",
        _ if !(alike && has_n_columns) => {
            "up must be laid out as B is, and its bias as the bias is"
        }
        _ => return Ok(()),
    }))
}

fn integer_options(k: usize, scalars: [f64; 2], activation: Activation) -> Result<()> {
    if k > MAX_INT8_K {
        return Err(Error::invalid(format!(
            "an i8 product with k = {k} could overflow i32; split k into parts of at most {MAX_INT8_K}"
        )));
    }
    if scalars.iter().any(|&scalar| scalar != 0.0 && scalar != 1.0) {
        return Err(Error::invalid("an i8 product takes alpha and beta of 0 or 1 only"));
    }
    if activation != Activation::None {
        return Err(Error::invalid("an i8 product takes no activation"));
    }
    Ok(())
}

#[inline(always)]
pub(crate) fn collide(input: &View, output: &View) -> bool {
    let (x, y) = (addresses(input), addresses(output));
    x.start < y.end && y.start < x.end && may_overlap(input, output)
}

#[cold]
pub(crate) fn overlap_error(name: &str) -> Error {
    let message = format!("the output may overlap {name}; write it to separate memory");
    Error::new(ErrorKind::Overlap, message)
}

/// The bytes from a view's lowest element to its highest. Views are built with a span that fits.
#[inline]
fn addresses(view: &View) -> Range<usize> {
    let (mut low, mut high) = (0isize, 1isize);
    for (len, stride) in view.layout.shape.into_iter().zip(view.layout.strides) {
        let reach = (len.wrapping_sub(1) as isize).wrapping_mul(stride);
        low = low.wrapping_add(reach.min(0));
        high = high.wrapping_add(reach.max(0));
    }
    let size = view.dtype.size() as isize;
    let at = |offset: isize| view.first.addr().wrapping_add_signed(offset.wrapping_mul(size));
    at(low)..at(high)
}

/// Whether views with intersecting address ranges may share an element. Blocks of one array, as
/// LAPACK passes them, are told apart by where they fall within the array's pitch.
#[cold]
fn may_overlap(input: &View, output: &View) -> bool {
    let packed = matches!(input.place, Place::Packed(..) | Place::Quantised(..));
    if packed || input.layout.is_empty() || output.layout.is_empty() {
        return false;
    }
    let memory =
        |view: &View| view.device().filter(|_| !matches!(view.place, Place::HostResident(_)));
    if memory(input) != memory(output) {
        return false;
    }
    let steps = |view: &View| {
        let axes = view.layout.shape.into_iter().zip(view.layout.strides);
        let size = view.dtype.size();
        axes.filter(|&(len, _)| len > 1).map(move |(len, s)| (len, s.unsigned_abs() * size))
    };
    // The bytes that a view covers modulo `pitch`: where they start, and how many they are.
    let window = |view: &View, pitch: usize| {
        let reach: usize = steps(view).map(|(len, step)| (len - 1) * (step % pitch)).sum();
        (addresses(view).start % pitch, reach + view.dtype.size())
    };
    let separates = |pitch: usize| {
        let ((x, x_len), (y, y_len)) = (window(input, pitch), window(output, pitch));
        let gap = (y + pitch - x) % pitch;
        x_len <= gap && y_len <= pitch - gap
    };
    !steps(input).chain(steps(output)).any(|(_, pitch)| pitch > 0 && separates(pitch))
}
