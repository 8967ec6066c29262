//! Products with quantised weights that a back end does not multiply itself. Some of their columns
//! at a time are decoded into host memory, and it is given those as a dense B.

use std::ops::Range;

use super::scratch::Dense;
use super::weights::Quantised;
use super::{Device, Report, gate};
use crate::backend::{Memory, Operand, Role, Spec};
use crate::{DType, Layout, Precision, Result};

/// The weights that are decoded at a time, unless one column has more. Each takes 8 bytes of scratch.
const PANEL_WEIGHTS: usize = 1 << 21;
/// The elements of A that are widened at a time, unless one row has more.
const PANEL_ACTIVATIONS: usize = 1 << 23;

/// Assumed, not measured: the time that this module takes for a weight.
pub(super) const SECONDS_PER_WEIGHT: f64 = 4e-9;

/// The same call with dense inputs, which still have to be given their addresses. Reproducible bits
/// are those of f32 inputs.
pub(super) fn dense_call<'a>(spec: &Spec<'a>) -> Spec<'a> {
    let (mut a, mut dense) = (spec.a(), spec.without_b_scheme());
    if spec.precision() == Precision::Reproducible {
        a.dtype = DType::F32;
    }
    let b = Operand::new(a.dtype, Layout::col_major(spec.k(), spec.n()));
    for role in [Role::B, Role::Up].into_iter().filter(|&role| spec.operand(role).is_some()) {
        dense.set(role, b.at(std::ptr::null_mut(), Memory::Host));
    }
    dense.with_operand(Role::A, a)
}

/// Computes `spec`, whose B is `weights`, on `device`.
///
/// # Safety
///
/// All that a `Problem` proves holds for the other operands of `spec` on that device.
#[cold]
pub(super) unsafe fn multiply(device: Device, spec: &Spec, weights: &Quantised) -> Result<Report> {
    let ([outers, batch, m, n], k) = (spec.extent(), spec.k());
    let wide = dense_call(spec).a().dtype;
    // Until a part of A has been widened, the call describes it as it is.
    let dense = dense_call(spec).with_operand(Role::A, spec.a());
    let steps = match wide == spec.a().dtype {
        true => [outers, batch, m],
        false => [1, 1, (PANEL_ACTIVATIONS / k.max(1)).max(1)],
    };
    let cuts = |len: usize, step| (0..len).step_by(step).map(move |at| at..len.min(at + step));
    // The columns are cut by k alone, as a batch-invariant call needs.
    let halves = 1 + usize::from(spec.up().is_some());
    let width = (PANEL_WEIGHTS / halves / k.max(1)).next_power_of_two();

    let mut report = None;
    let mut run = |rows: [Range<usize>; 3]| {
        let [outer, items, rows] = rows;
        let mut strip = dense.part([outer, items, rows, 0..n]);
        let mut widened = None;
        if wide != spec.a().dtype {
            // SAFETY: the caller's promise.
            let narrow = unsafe { Dense::fetch(device, spec, strip.a()) }?;
            let copy = widened.insert(Dense::new(wide, narrow.shape)?);
            (0..strip.m() * k).for_each(|index| copy.set(index, narrow.get(index)));
            strip.set(Role::A, copy.operand());
        }
        for columns in cuts(n, width) {
            let [outer, batch, m, _] = strip.extent();
            let (mut panel, mut held) =
                (strip.part([0..outer, 0..batch, 0..m, columns.clone()]), Vec::new());
            for (role, skip) in [(Role::B, 0), (Role::Up, n)].into_iter().take(halves) {
                let mut b = decoded(weights, skip + columns.start, [columns.len(), k], wide)?;
                let operand = b.operand();
                panel.set(role, Operand { layout: operand.layout.t(), ..operand });
                held.push(b);
            }
            // SAFETY: the caller's promise. With a host operand, the call is done when it returns.
            let outcome = gate::folded_first(&panel, |panel| unsafe { device.multiply(panel) });
            report = Some(outcome?.composed());
        }
        Ok(())
    };
    let outcome: Result<()> = cuts(outers, steps[0]).try_for_each(|outer| {
        cuts(batch, steps[1]).try_for_each(|items| {
            cuts(m, steps[2]).try_for_each(|rows| run([outer.clone(), items.clone(), rows]))
        })
    });
    match (outcome, report) {
        (Err(error), Some(_)) => Err(error.after_writing()),
        (outcome, report) => outcome.map(|()| report.unwrap_or(Report::new(device, "none"))),
    }
}

/// Rows of the weights from `first` on, rounded to `dtype`.
fn decoded(
    weights: &Quantised,
    first: usize,
    [rows, k]: [usize; 2],
    dtype: DType,
) -> Result<Dense> {
    let (mut values, mut dense) = (vec![0.0; rows * k], Dense::new(dtype, [1, 1, rows, k])?);
    if k > 0 {
        weights.decode(first, &mut values)?;
    }
    values.iter().enumerate().for_each(|(index, &value)| dense.set(index, value.into()));
    Ok(dense)
}
