//! Grouped products as a loop over the groups, for a back end that does not take them whole.

use std::ops::Range;

use super::scratch::Dense;
use super::weights::Quantised;
use super::{Device, Report};
use crate::backend::{Features, Memory, Operand, Role, Spec};
use crate::{Error, Result};

/// Computes `spec`, whose groups have these `ends` and whose B may be `weights`, on `device`.
///
/// # Safety
///
/// All that a `Problem` proves holds for `spec` on that device.
pub(super) unsafe fn multiply(
    device: Device,
    spec: &Spec,
    ends: Operand,
    weights: Option<&Quantised>,
) -> Result<Report> {
    // SAFETY: the caller's promise.
    let groups = unsafe { rows_of_groups(device, spec, ends) }?;
    let mut report = None;
    for (group, rows) in groups.into_iter().enumerate().filter(|(_, rows)| !rows.is_empty()) {
        // SAFETY: the caller's promise covers every part of the call.
        let outcome =
            unsafe { device.compute(&one_group(device, spec, group, rows, weights)?, weights) };
        let late = |error: Error| if report.is_some() { error.after_writing() } else { error };
        report = Some(outcome.map_err(late)?);
    }
    let report = report.unwrap_or(Report::new(device, "none"));
    Ok(if ends.memory == Memory::Host { report } else { report.composed() })
}

/// The rows of each group. The ends can be read on `device`.
pub(super) unsafe fn rows_of_groups(
    device: Device,
    spec: &Spec,
    ends: Operand,
) -> Result<Vec<Range<usize>>> {
    // SAFETY: the caller's promise.
    let (given, m) = (unsafe { Dense::fetch(device, spec, ends) }?, spec.m());
    let (given, mut groups, mut start) = (given.as_slice::<i32>(), Vec::new(), 0);
    for (group, &end) in given.iter().enumerate() {
        let clamped = usize::try_from(end).unwrap_or(0).clamp(start, m);
        let is_short = group + 1 == given.len() && clamped < m;
        if ends.memory == Memory::Host && (clamped as i64 != i64::from(end) || is_short) {
            return Err(Error::invalid(format!(
                "the groups' ends must rise to the {m} rows of A, but group {group} starts at \
                 {start} and ends at {end}"
            )));
        }
        groups.push(start..clamped);
        start = clamped;
    }
    Ok(groups)
}

/// The call for the `rows` of one group, if the back end can pick its weights.
pub(super) fn one_group<'a>(
    device: Device,
    spec: &Spec<'a>,
    group: usize,
    rows: Range<usize>,
    weights: Option<&Quantised>,
) -> Result<Spec<'a>> {
    let is_dense_pack = spec.b().memory == Memory::Packed && weights.is_none();
    let picks = device.library().features().contains(Features::STACKED);
    if is_dense_pack && spec.varies(Role::B)[1] && !picks {
        let why = "cannot pick one matrix of packed weights; upload them instead";
        return Err(Error::unsupported(format!("{device}: {why}")));
    }
    Ok(spec.group(group, rows))
}
