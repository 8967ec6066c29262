//! Complex products, composed of real ones. No back end sees a complex type.
//!
//! Host operands are rearranged in scratch memory so that one real product does all the work
//! ([`host`]). Where the host cannot reach them, or the bits must not depend on the layout, the real
//! and imaginary parts are multiplied where they lie ([`split`]).

mod host;
mod panels;
mod split;

use std::cell::Cell;
use std::ops::Range;

use super::{Device, Report};
use crate::backend::{Memory, Operand, Role, Spec};
use crate::{DType, Error, Layout, Precision, Product, Result, c128};

/// Axes of a [`Layout`].
const ROWS: usize = 2;
const COLS: usize = 3;

/// Computes a complex `product`.
///
/// # Safety
///
/// `spec` is that of `product`, and all that a `Problem` proves holds for it on `device`.
#[inline(never)]
pub(super) unsafe fn multiply(device: Device, product: &Product, spec: &Spec) -> Result<Report> {
    let folded = spec.folded();
    let spec = folded.as_ref().unwrap_or(spec);
    let [alpha, mut beta] = product.scalars();
    let mut residual = spec.residual();
    if spec.adds_in_place() {
        (beta, residual) = (beta + 1.0, None);
    }
    let conj = product.extras().conj;
    let alpha = if spec.k() == 0 { c128::ZERO } else { alpha };
    let call = Call { a: spec.a(), b: spec.b(), c: spec.c(), conj, alpha, beta };
    let runner = Runner::new(device, spec);

    let on_host = [call.a, call.b, call.c].map(|it| it.memory == Memory::Host);
    // SAFETY: the caller's promise.
    unsafe {
        match call.c.dtype {
            _ if on_host != [true; 3] || spec.k() == 0 || runner.keeps_order() => {
                split::multiply(&runner, &call)
            }
            DType::C64 => host::multiply::<f32>(&runner, &call),
            _ => host::multiply::<f64>(&runner, &call),
        }?;
        if spec.has(Role::Bias) || residual.is_some() {
            runner.add(call.c, 1.0, spec.bias(), residual)?;
        }
    }
    // A call with a host operand returns when it is done, but its last step may have had none.
    if !on_host[2] && spec.operands().any(|(_, it)| it.memory == Memory::Host) {
        device.synchronize()?;
    }
    Ok(runner.report.get())
}

/// The real product with as much work as a complex one, for plans and estimates.
pub(super) fn stand_in<'a>(spec: &Spec<'a>) -> Spec<'a> {
    let widened = |operand: Operand, [rows, cols]: [usize; 2]| {
        let [outer, batch, m, n] = operand.distinct().layout.shape;
        let shape = [outer, batch, m.saturating_mul(rows), n.saturating_mul(cols)];
        Operand { layout: Layout::dense(shape), ..operand.part(0) }
    };
    let operands = [(spec.a(), [1, 2]), (spec.b(), [2, 2]), (spec.c(), [1, 2])];
    let [a, b, mut c] = operands.map(|(operand, factors)| widened(operand, factors));
    c.layout.shape[..2].copy_from_slice(&spec.extent()[..2]);
    real_product(spec, [a, b, c], spec.alpha(), spec.beta())
}

/// C = alpha·A·B + beta·C on real operands, with the options of `like`.
fn real_product<'a>(like: &Spec<'a>, [a, b, c]: [Operand; 3], alpha: f64, beta: f64) -> Spec<'a> {
    let mut spec = Spec::without_operands(c.layout.shape, a.layout.cols())
        .with_scalars(alpha, beta)
        .with_precision(like.precision())
        .with_batch_invariant(like.batch_invariant())
        .with_threads(like.threads())
        .with_kernel(like.kernel().unwrap_or_default())
        .with_stream(like.stream());
    spec.set(Role::A, a);
    spec.set(Role::B, b);
    spec.set(Role::C, c);
    spec
}

/// C = alpha·A·B + beta·C on complex operands, each with C's batch axes.
#[derive(Clone, Copy)]
struct Call {
    a: Operand,
    b: Operand,
    c: Operand,
    /// Whether A and B are conjugated.
    conj: [bool; 2],
    alpha: c128,
    beta: c128,
}

impl Call {
    /// The same call as Cᵀ = Bᵀ·Aᵀ.
    fn transposed(&self) -> Self {
        let conj = [self.conj[1], self.conj[0]];
        Self { a: self.b.t(), b: self.a.t(), c: self.c.t(), conj, ..*self }
    }

    /// What the imaginary parts of A and B are multiplied by.
    fn signs(&self) -> [f64; 2] {
        self.conj.map(|conj| if conj { -1.0 } else { 1.0 })
    }

    /// m, n and k.
    fn sides(&self) -> [usize; 3] {
        [self.c.layout.rows(), self.c.layout.cols(), self.a.layout.cols()]
    }

    /// The call for a range along one axis of C.
    fn slice(mut self, axis: usize, range: Range<usize>) -> Self {
        if axis != COLS {
            self.a = self.a.slice(axis, range.clone());
        }
        if axis != ROWS {
            self.b = self.b.slice(axis, range.clone());
        }
        self.c = self.c.slice(axis, range);
        self
    }

    /// The call that adds a range of k to what the ranges before it have left in C.
    fn slice_k(self, range: Range<usize>) -> Self {
        let beta = if range.start == 0 { self.beta } else { c128::ONE };
        Self { a: self.a.slice(COLS, range.clone()), b: self.b.slice(ROWS, range), beta, ..self }
    }
}

/// The real views of a complex operand.
impl Operand {
    fn t(self) -> Self {
        Self { layout: self.layout.t(), ..self }
    }

    /// The real parts for 0, and the imaginary parts for 1.
    fn part(self, index: usize) -> Self {
        let (dtype, strides) = (self.dtype.real(), self.layout.strides);
        let layout = Layout { strides: strides.map(|it| it.wrapping_mul(2)), ..self.layout };
        Self { first: self.first.wrapping_add(index * dtype.size()), dtype, layout, ..self }
    }

    /// Whether its elements follow one another along `axis`.
    fn is_contiguous(&self, axis: usize) -> bool {
        self.layout.strides[axis] == 1 || self.layout.shape[axis] == 1
    }

    /// Both parts, alternating along a contiguous `axis`, which is then twice as long.
    fn interleaved(self, axis: usize) -> Self {
        debug_assert!(self.is_contiguous(axis));
        let mut real = self.part(0);
        real.layout.shape[axis] *= 2;
        real.layout.strides[axis] = 1;
        real
    }
}

/// Runs the real products of one complex call. Its methods need all that a `Problem` proves to hold
/// for their operands.
struct Runner<'a> {
    device: Device,
    /// The complex call, whose options the real ones take.
    spec: &'a Spec<'a>,
    report: Cell<Report>,
    /// Whether C has changed, after which no other device can take the call over.
    has_written: Cell<bool>,
}

/// What a real product writes.
#[derive(Clone, Copy, PartialEq)]
enum Target {
    C,
    Scratch,
}

impl<'a> Runner<'a> {
    fn new(device: Device, spec: &'a Spec<'a>) -> Self {
        let report = Cell::new(Report::new(device, "none"));
        Self { device, spec, report, has_written: Cell::new(false) }
    }

    /// Whether the order of the sums may depend neither on the shape nor on the layout.
    fn keeps_order(&self) -> bool {
        self.spec.precision() == Precision::Reproducible || self.spec.batch_invariant()
    }

    /// A product that takes part in A·B, and so has the caller's kernel and precision.
    unsafe fn product(
        &self,
        operands: [Operand; 3],
        [alpha, beta]: [f64; 2],
        target: Target,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        let report = unsafe { self.run(&real_product(self.spec, operands, alpha, beta), target) }?;
        self.report.set(report);
        Ok(())
    }

    /// A product that scales or adds. A kernel or TF32 that the caller asks for is not meant for it.
    fn elementwise(&self, operands: [Operand; 3], beta: f64) -> Spec<'a> {
        let spec = real_product(self.spec, operands, 1.0, beta).with_kernel("");
        match spec.precision() {
            Precision::Reproducible => spec,
            _ => spec.with_precision(Precision::Native),
        }
    }

    /// C = beta·C + bias + residual, on complex operands: the epilogue of a product with k = 0.
    unsafe fn add(
        &self,
        c: Operand,
        beta: f64,
        bias: Option<Operand>,
        residual: Option<Operand>,
    ) -> Result<()> {
        let all = || [Some(c), bias, residual].into_iter().flatten();
        let at_once = all().all(|it| it.is_contiguous(COLS));
        for index in 0..if at_once { 1 } else { 2 } {
            let real = |it: Operand| if at_once { it.interleaved(COLS) } else { it.part(index) };
            let c = real(c);
            let inputs = [COLS, ROWS].map(|axis| c.slice(axis, 0..0));
            let mut spec = self.elementwise([inputs[0], inputs[1], c], beta);
            for (role, addend) in [(Role::Bias, bias), (Role::Residual, residual)] {
                addend.into_iter().for_each(|addend| spec.set(role, real(addend)));
            }
            // SAFETY: the caller's promise, and the inputs have no elements.
            unsafe { self.run(&spec, Target::C) }?;
        }
        Ok(())
    }

    unsafe fn run(&self, spec: &Spec, target: Target) -> Result<Report> {
        // SAFETY: the caller's promise.
        let outcome = unsafe { self.device.compute(spec, None) };
        let report = outcome.map_err(|error| match target {
            Target::C if !self.has_written.get() => error,
            _ => self.blame(error),
        })?;
        self.has_written.set(self.has_written.get() || target == Target::C);
        Ok(report)
    }

    /// The failure of a step that does not write C, with what the earlier steps did to C.
    fn blame(&self, error: Error) -> Error {
        if self.has_written.get() { error.after_writing() } else { error.with_output_untouched() }
    }
}
