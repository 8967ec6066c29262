//! Products with quantised weights or scaled inputs that a back end does not multiply itself. Some of
//! their lines at a time are decoded into host memory, and it is given those as dense inputs.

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

/// The type of the dense inputs. Reproducible bits are those of f32 ones.
fn dense_type(spec: &Spec) -> DType {
    let is_wide = spec.precision() == Precision::Reproducible || spec.is_scaled();
    if is_wide { DType::F32 } else { spec.a().dtype }
}

/// The same call with dense inputs, which still have to be given their addresses.
pub(super) fn dense_call<'a>(spec: &Spec<'a>) -> Spec<'a> {
    let (dtype, mut dense) = (dense_type(spec), spec.without_b_scheme());
    let b = Operand::new(dtype, Layout::col_major(spec.k(), spec.n()));
    for role in [Role::B, Role::Up].into_iter().filter(|&role| spec.has(role)) {
        dense.set(role, b.at(std::ptr::null_mut(), Memory::Host));
    }
    dense.remove(Role::AScale);
    dense.remove(Role::BScale);
    (dense.0.b_item, dense.0.interleaved) = (0, 0);
    dense.with_operand(Role::A, Operand { dtype, ..spec.a() })
}

/// Computes `spec` on `device`. Its B is `weights`, or else it is scaled.
///
/// # Safety
///
/// All that a `Problem` proves holds for the other operands of `spec` on that device.
#[cold]
pub(super) unsafe fn multiply(
    device: Device,
    spec: &Spec,
    weights: Option<&Quantised>,
) -> Result<Report> {
    let ([outers, batch, m, n], k) = (spec.extent(), spec.k());
    let widens_a = dense_type(spec) != spec.a().dtype;
    let steps = match widens_a {
        false => [outers, batch, m],
        true => [1, 1, (PANEL_ACTIVATIONS / k.max(1)).max(1)],
    };
    let cuts = |len: usize, step| (0..len).step_by(step).map(move |at| at..len.min(at + step));
    // The columns are cut by k alone, as a batch-invariant call needs.
    let halves = 1 + usize::from(spec.up().is_some());
    let width = (PANEL_WEIGHTS / halves / k.max(1)).next_power_of_two();

    let mut report = None;
    let mut run = |[outer, items, rows]: [Range<usize>; 3]| {
        let strip = Strip { device, spec: spec.part([outer, items, rows, 0..n]) };
        let [outer, batch, m, _] = strip.spec.extent();
        // SAFETY: the caller's promise.
        let mut a = widens_a.then(|| unsafe { strip.widened(Role::A, 0..m) }).transpose()?;
        for columns in cuts(n, width) {
            let mut panel =
                dense_call(&strip.spec).part([0..outer, 0..batch, 0..m, columns.clone()]);
            a.iter_mut().for_each(|a| panel.set(Role::A, a.operand()));
            let mut held = Vec::new();
            for role in [Role::B, Role::Up].into_iter().take(halves) {
                let mut b = match weights {
                    Some(weights) => strip.decoded(weights, role, columns.clone())?,
                    // SAFETY: the caller's promise.
                    None => unsafe { strip.widened(role, columns.clone()) }?,
                };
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

/// Some rows of the call.
struct Strip<'a> {
    device: Device,
    spec: Spec<'a>,
}

impl Strip<'_> {
    /// Some columns of B or of up, each as a row that is rounded to the dense type.
    fn decoded(&self, weights: &Quantised, role: Role, columns: Range<usize>) -> Result<Dense> {
        let (spec, k, is_up) = (&self.spec, self.spec.k(), usize::from(role == Role::Up));
        let (step, skip) = if spec.is_interleaved() { (2, is_up) } else { (1, is_up * spec.n()) };
        let mut values = vec![0.0; ((columns.len() - 1) * step + 1) * k];
        let mut dense = Dense::new(dense_type(spec), [1, 1, columns.len(), k])?;
        if k > 0 {
            let top = spec.b_item() * weights.layout.cols();
            weights.decode(top + skip + columns.start * step, &mut values)?;
            let wanted = values.chunks(k).step_by(step).flatten();
            wanted.enumerate().for_each(|(index, &value)| dense.set(index, value.into()));
        }
        Ok(dense)
    }

    /// Rows of A, or columns of B or up, each as a row of f32 with its scales applied. The strip has
    /// one item, and all that a `Problem` proves holds for it.
    unsafe fn widened(&self, role: Role, lines: Range<usize>) -> Result<Dense> {
        let (spec, k) = (&self.spec, self.spec.k());
        let fetch = |role, operand: Operand| {
            let is_across = !matches!(role, Role::A | Role::AScale);
            let layout = if is_across { operand.layout.t() } else { operand.layout };
            // SAFETY: the caller's promise.
            unsafe { Dense::fetch(self.device, spec, Operand { layout, ..operand }) }
        };
        let (part, scale_role) = match role {
            Role::A => (*spec, Role::AScale),
            _ => (spec.part([0..1, 0..1, 0..spec.m(), lines.clone()]), Role::BScale),
        };
        let narrow = fetch(role, part.operand(role).unwrap_or(part.b()))?;
        let mut wide = Dense::new(DType::F32, narrow.shape)?;
        let values = wide.as_mut_slice::<f32>();
        if narrow.dtype.size() > 1 || k == 0 {
            values.iter_mut().enumerate().for_each(|(at, value)| *value = narrow.get(at) as f32);
            return Ok(wide);
        }
        let mut codes = Dense::new(narrow.dtype, [1, 1, 1, 256])?;
        codes.as_mut_slice().iter_mut().zip(0..=u8::MAX).for_each(|(place, code)| *place = code);
        let table: [f32; 256] = std::array::from_fn(|code| codes.get(code) as f32);
        let scales = part.operand(scale_role).map(|it| fetch(scale_role, it)).transpose()?;
        let [first, step, block] =
            if role == Role::A { [0, 1, 1] } else { part.b_scale_columns(role == Role::Up) };
        let rows = narrow.as_slice::<u8>().chunks(k).zip(values.chunks_mut(k));
        for (line, (codes, values)) in rows.enumerate() {
            let blocks = codes.chunks(Spec::SCALE_BLOCK).zip(values.chunks_mut(Spec::SCALE_BLOCK));
            for (index, (codes, values)) in blocks.enumerate() {
                let own = |it: &Dense| it.get((first + line * step) / block * it.shape[3] + index);
                let scale = scales.as_ref().map_or(1.0, own) as f32;
                for (value, &code) in values.iter_mut().zip(codes) {
                    *value = table[usize::from(code)] * scale;
                }
            }
        }
        Ok(wide)
    }
}
