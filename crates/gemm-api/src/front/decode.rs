//! Products with quantised weights or scaled inputs that a back end does not multiply itself. Some of
//! their lines at a time are decoded into host memory, and it is given those as dense inputs.

use std::ops::Range;

use super::scratch::Dense;
use super::weights::Quantised;
use super::{Device, Report, gate};
use crate::backend::{Memory, Operand, Role, Spec};
use crate::{DType, Layout, Precision, Result, f8e4m3, f8e5m2};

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
        let mut a = widens_a.then(|| unsafe { strip.lines(Role::A, 0..m, None) }).transpose()?;
        for columns in cuts(n, width) {
            let mut panel =
                dense_call(&strip.spec).part([0..outer, 0..batch, 0..m, columns.clone()]);
            a.iter_mut().for_each(|a| panel.set(Role::A, a.operand()));
            let mut held = Vec::new();
            for role in [Role::B, Role::Up].into_iter().take(halves) {
                // SAFETY: the caller's promise.
                let mut b = unsafe { strip.lines(role, columns.clone(), weights) }?;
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

/// Some rows of the call. Its methods need all that a `Problem` proves to hold for it.
struct Strip<'a> {
    device: Device,
    spec: Spec<'a>,
}

impl Strip<'_> {
    /// All rows of A, or some columns of B or of up, each as a row in the dense type. Scaled ones are of
    /// one item.
    unsafe fn lines(
        &self,
        role: Role,
        lines: Range<usize>,
        weights: Option<&Quantised>,
    ) -> Result<Dense> {
        let (spec, k) = (&self.spec, self.spec.k());
        let mut dense = Dense::new(dense_type(spec), [1, 1, lines.len(), k])?;
        if k == 0 {
            return Ok(dense);
        }
        // SAFETY: the caller's promise.
        unsafe {
            if role != Role::A && spec.b().memory == Memory::Packed {
                self.unpack(role, lines.clone(), weights, &mut dense)?;
            } else {
                let columns = if role == Role::A { 0..spec.n() } else { lines.clone() };
                let part = spec.part([0..1, 0..1, 0..spec.m(), columns]);
                widen(
                    &self.fetch(&part, role)?.expect("the call has that input"),
                    dense.as_mut_slice(),
                );
            }
            let Some(scales) =
                self.fetch(spec, if role == Role::A { Role::AScale } else { Role::BScale })?
            else {
                return Ok(dense);
            };
            let [first, step, block] =
                if role == Role::A { [0, 1, 1] } else { spec.b_scale_columns(role == Role::Up) };
            let scales = scales.as_slice::<f32>().chunks(k.div_ceil(Spec::SCALE_BLOCK));
            for (line, values) in lines.zip(dense.as_mut_slice::<f32>().chunks_mut(k)) {
                let own = scales.clone().nth((first + line * step) / block).unwrap_or_default();
                for (values, scale) in values.chunks_mut(Spec::SCALE_BLOCK).zip(own) {
                    values.iter_mut().for_each(|value| *value *= scale);
                }
            }
        }
        Ok(dense)
    }

    /// A copy of an operand of `part`, with its rows along k.
    unsafe fn fetch(&self, part: &Spec, role: Role) -> Result<Option<Dense>> {
        let fetch = |operand: Operand| {
            let is_across = !matches!(role, Role::A | Role::AScale);
            let layout = if is_across { operand.layout.t() } else { operand.layout };
            // SAFETY: the caller's promise.
            unsafe { Dense::fetch(self.device, part, Operand { layout, ..operand }) }
        };
        part.operand(role).map(fetch).transpose()
    }

    /// Reads `columns` of a packed B, which are `weights` or else dense, back into `dense`.
    unsafe fn unpack(
        &self,
        role: Role,
        columns: Range<usize>,
        weights: Option<&Quantised>,
        dense: &mut Dense,
    ) -> Result<()> {
        let (spec, k, is_up) = (&self.spec, self.spec.k(), usize::from(role == Role::Up));
        let (step, skip) = if spec.is_interleaved() { (2, is_up) } else { (1, is_up * spec.n()) };
        let top = spec.b_item() * spec.n() * (1 + spec.up().iter().len());
        let (first, mut values) =
            (top + skip + columns.start * step, vec![0.0; ((columns.len() - 1) * step + 1) * k]);
        match weights {
            Some(weights) => weights.decode(first, &mut values)?,
            // SAFETY: the address of a packed operand is its handle.
            None => unsafe { self.device.read_packed(spec.b().first.cast(), first, &mut values) }?,
        }
        let wanted = values.chunks(k).step_by(step).flatten();
        wanted.enumerate().for_each(|(index, &value)| dense.set(index, value.into()));
        Ok(())
    }
}

fn widen(narrow: &Dense, values: &mut [f32]) {
    let table: [f32; 256] = std::array::from_fn(|code| match narrow.dtype {
        DType::F8E4M3 => f8e4m3::from_bits(code as u8).to_f32(),
        DType::F8E5M2 => f8e5m2::from_bits(code as u8).to_f32(),
        _ => (code as i8).into(),
    });
    match narrow.dtype.size() {
        1 => values
            .iter_mut()
            .zip(narrow.as_slice::<u8>())
            .for_each(|(to, &code)| *to = table[usize::from(code)]),
        _ => values.iter_mut().enumerate().for_each(|(index, to)| *to = narrow.get(index) as f32),
    }
}
