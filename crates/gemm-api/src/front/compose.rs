//! The epilogues that a back end does not fuse. It computes the plain product, a panel at a time,
//! into host memory of the accumulator's type, and the rest is done here.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, SQRT_2};
use std::iter::repeat;

use super::scratch::{Dense, copy};
use super::{Device, Report, gate};
use crate::backend::{Memory, Operand, Role, Spec};
use crate::{Activation, Error, Layout, Result};

/// The elements of C in a panel, unless one row has more. Each takes up to 48 bytes of scratch.
const PANEL_ELEMENTS: usize = 1 << 20;

/// Assumed, not measured: the time that this module takes for an element of C.
pub(super) const SECONDS_PER_ELEMENT: f64 = 1e-8;

/// The plain products that give the sums of `spec`: those of B and, beside them, those of up.
pub(super) fn plain_products<'a>(spec: &Spec<'a>, first: *mut u8) -> Vec<Spec<'a>> {
    let dtype = spec.c().dtype().accumulator();
    let both = Operand::new(dtype, Layout::dense(shape_of_sums(spec))).at(first, Memory::Host);
    let Some(up) = spec.up().filter(|up| up.memory != Memory::Packed) else {
        // A pack is multiplied whole.
        return vec![spec.without_epilogue(both)];
    };
    let mut gate = both;
    gate.layout.shape[3] = spec.n();
    let beside = gate.at(first.wrapping_add(spec.n().wrapping_mul(dtype.size())), Memory::Host);
    let mut second = spec.without_epilogue(beside).with_operand(Role::B, up);
    second.0.b_column = spec.0.up_column;
    vec![spec.without_epilogue(gate), second]
}

fn shape_of_sums(spec: &Spec) -> [usize; 4] {
    let [outer, batch, m, n] = spec.extent();
    [outer, batch, m, if spec.up().is_some() { n.saturating_mul(2) } else { n }]
}

/// Computes `spec` on `device`.
///
/// # Safety
///
/// All that a `Problem` proves holds for `spec` on that device.
#[cold]
pub(super) unsafe fn multiply(device: Device, spec: &Spec) -> Result<Report> {
    let [outers, batch, m, n] = spec.extent();
    let keeps_batch = spec.b().memory == Memory::Packed && spec.varies(Role::B)[1];
    let items = if keeps_batch { batch } else { (PANEL_ELEMENTS / (m * n)).clamp(1, batch) };
    let rows = (PANEL_ELEMENTS / (items * n)).clamp(1, m);
    let cuts = |len: usize, step| (0..len).step_by(step).map(move |at| at..len.min(at + step));

    let boxes = cuts(outers, 1).flat_map(|outer| {
        let within = cuts(batch, items).flat_map(move |it| cuts(m, rows).zip(repeat(it)));
        within.map(move |(rows, items)| [outer.clone(), items, rows, 0..n])
    });
    let mut report = Report::new(device, "none");
    for (index, ranges) in boxes.enumerate() {
        let panel = Panel { device, spec: spec.part(ranges) };
        // SAFETY: the caller's promise covers every part of the call.
        let outcome = unsafe { panel.run() };
        report = outcome.map_err(|error| if index > 0 { error.after_writing() } else { error })?;
    }
    Ok(report.composed())
}

/// A part of the call. Its methods need all that a `Problem` proves to hold for it.
struct Panel<'a> {
    device: Device,
    spec: Spec<'a>,
}

impl Panel<'_> {
    unsafe fn run(&self) -> Result<Report> {
        // SAFETY: the caller's promise, and the result has C's type and shape.
        unsafe {
            let (report, mut result) = self.compute().map_err(Error::with_output_untouched)?;
            copy(self.device, &self.spec, result.operand(), self.spec.c()).map(|()| report)
        }
    }

    /// Its part of the new C. Nothing is written yet.
    unsafe fn compute(&self) -> Result<(Report, Dense)> {
        let (spec, n) = (&self.spec, self.spec.n());
        let mut sums = Dense::new(spec.c().dtype().accumulator(), shape_of_sums(spec))?;
        let mut report = Report::new(self.device, "none");
        for plain in plain_products(spec, sums.operand().first) {
            // SAFETY: A and B are the panel's, and C is the scratch memory.
            report = gate::folded_first(&plain, |plain| unsafe { self.device.multiply(plain) })?;
        }
        let fetch = |role| {
            let operand = spec.operand(role).filter(|_| role != Role::C || spec.beta() != 0.0);
            // SAFETY: the caller's promise.
            operand.map(|operand| unsafe { Dense::fetch(self.device, spec, operand) }).transpose()
        };
        let (old, residual) = (fetch(Role::C)?, fetch(Role::Residual)?);
        let (bias, up_bias) = (fetch(Role::Bias)?, fetch(Role::UpBias)?);
        let or_zero = |it: &Option<Dense>, index| it.as_ref().map_or(0.0, |it| it.get(index));

        let mut result = Dense::new(spec.c().dtype, spec.extent())?;
        let (beta, activation, width) = (spec.beta(), spec.activation(), sums.shape[3]);
        let alternates = spec.is_interleaved() && spec.b().memory == Memory::Packed;
        let (step, to_up) = if alternates { (2, 1) } else { (1, n) };
        for row in 0..spec.batch() * spec.m() {
            for col in 0..n {
                let (index, sum) = (row * n + col, row * width + col * step);
                let gate = sums.get(sum) + beta * or_zero(&old, index) + or_zero(&bias, col);
                let up = (width > n).then(|| sums.get(sum + to_up) + or_zero(&up_bias, col));
                result.set(index, activate(activation, gate, up) + or_zero(&residual, index));
            }
        }
        Ok((report, result))
    }
}

/// The activation in f64, and its product with `up` if the call is gated.
pub fn activate(activation: Activation, x: f64, up: Option<f64>) -> f64 {
    let times_logistic = |x: f64, of: f64| x / (1.0 + (-of).exp());
    let (gate, up) = match activation {
        Activation::None => (x, up),
        Activation::Relu => (if x < 0.0 { 0.0 } else { x }, up),
        Activation::Gelu => (0.5 * x * libm::erfc(-x * FRAC_1_SQRT_2), up),
        Activation::Silu => (times_logistic(x, x), up),
        Activation::GeluTanh => {
            (times_logistic(x, SQRT_2 * FRAC_2_SQRT_PI * (x + 0.044715 * x * x * x)), up)
        }
        Activation::SwigluOai => {
            let x = x.clamp(f64::NEG_INFINITY, 7.0);
            (times_logistic(x, 1.702 * x), up.map(|up| up.clamp(-7.0, 7.0) + 1.0))
        }
    };
    gate * up.unwrap_or(1.0)
}
