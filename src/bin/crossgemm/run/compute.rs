//! Computing the output panel by panel, all on one device.

use anyhow::Result;
use crossgemm::{Device, ErrorKind, Gemm, Report};
use crossgemm_command::output::{self, Progress};
use crossgemm_command::run::Job;

use super::sizing::{fit_memory, fit_time};
use super::source::Source;

/// Fills `result`, which holds zeros, and tells where the last panel ran.
pub fn multiply(job: &Job, gemm: &Gemm, verbose: bool, result: &mut [u8]) -> Result<Report> {
    let reading = Progress::new("reading", None);
    let mut a = Source::new(&job.a, job.dtype)?;
    let mut b = job.b.array().map(|b| Source::new(b, job.b_dtype)).transpose()?;
    drop(reading);

    let mut device = choose(job, gemm, verbose)?;
    let packed = job.b.quantised().map(|b| {
        let _packing = Progress::new("packing", None);
        b.weight()?.pack_as(device.map_or_else(|| gemm.device(), Ok)?, job.dtype)
    });
    let packed = packed.transpose()?;
    let mut panels =
        fit_memory(job, [a.max_elements(), b.as_ref().map_or(usize::MAX, Source::max_elements)]);
    if let Some(device) = device {
        let may_cut_n = !(job.formula.gated || job.method.batch_invariant || packed.is_some());
        fit_time(&mut panels, may_cut_n, &|part| {
            Some(device.estimate(&job.spec(part).ok()?).ok()?.seconds())
        });
    }

    let steps = panels.all().count();
    let progress = Progress::new("multiplying", (steps > 1).then_some(steps as u64));
    let mut last = None;
    for panel in panels.all() {
        let right =
            b.as_mut().map(|b| b.view(panel.b)).transpose()?.or(packed.as_ref().map(Into::into));
        let inputs = [a.view(panel.a)?, right.expect("B is an array or is packed")];
        let target = &mut result[panel.c.offset * job.result.size()..];
        let mut multiply = |gemm: &Gemm| {
            job.multiply(&panel, inputs, (target, panel.c.layout), &mut |it| gemm.execute(it))
        };
        let report = match device.map(|device| multiply(&device.into())) {
            // An estimate is no promise. Nothing is written yet, so another device may take over.
            Some(Err(error)) if error.kind() == ErrorKind::Unsupported && last.is_none() => {
                multiply(gemm)
            }
            Some(outcome) => outcome,
            None => multiply(gemm),
        }?;
        (device, last) = (Some(report.device()), Some(report));
        progress.working_on(report.device().name());
        progress.advance(1);
    }
    Ok(last.expect("even an empty output is one panel"))
}

/// The device for the whole product. A choice for each panel would miss that start-up can pay.
fn choose(job: &Job, gemm: &Gemm, verbose: bool) -> Result<Option<Device>> {
    let calls = job.matmul.offsets().len();
    let all = |it: crossgemm::Layout| it.outer_batched(it.outer_batch() * calls, it.outer_stride());
    let verdicts = gemm.explain_spec(&job.spec(job.matmul.layouts().map(all))?)?;
    if verbose {
        verdicts.iter().for_each(output::note);
    }
    Ok(verdicts.iter().find(|verdict| verdict.is_chosen()).and_then(|verdict| verdict.device()))
}
