//! Computing the output panel by panel, all on one device.

use anyhow::{Result, anyhow};
use crossgemm::backend::{Memory, Operand, Spec};
use crossgemm::{Activation, DType, Device, ErrorKind, Gemm, Layout, MatMut};
use crossgemm::{Precision, Product, Report};
use crossgemm_command::blocks;
use crossgemm_command::job::{Job, USE_FLOATS};
use crossgemm_command::output::{self, Progress};
use crossgemm_tensor_files::Buffer;

use super::Args;
use super::grid::Grid;
use super::source::Source;

/// The memory for a panel of C on its way through the host's epilogue.
const EPILOGUE_BYTES: usize = 32 << 20;

/// Fills `result`, which holds zeros, and tells where the last panel ran.
pub fn multiply(job: &Job, args: &Args, gemm: &Gemm, result: &mut [u8]) -> Result<Report> {
    let reading = Progress::new("reading", None);
    let is_fused = !job.has_host_epilogue;
    if let Some((c, axes)) = job.c.as_ref().filter(|_| is_fused) {
        c.read_into(0, axes, job.out_dtype, result, &job.output)?;
    }
    let (mut a, mut b) = (Source::new(&job.a, job.dtype)?, Source::new(&job.b, job.dtype)?);
    let bias = job
        .bias
        .as_ref()
        .filter(|_| is_fused)
        .map(|bias| Source::new(bias, job.dtype.accumulator()));
    let mut bias = bias.transpose()?;
    drop(reading);

    let mut device = choose(job, args, gemm)?;
    let mut grid = Grid::new(job.matmul.layouts());
    // Partial sums wait in the output, which must lose nothing of them.
    let may_split_k = job.device_dtype() == job.dtype.accumulator()
        && args.method.precision != Precision::Reproducible;
    grid.fit_memory([a.max_elements(), b.max_elements()], may_split_k);
    if !is_fused {
        grid.fit_output(EPILOGUE_BYTES / job.element_bytes());
    }
    if let Some(device) = device {
        grid.fit_time(&|part| Some(device.estimate(&spec(job, args, part).ok()?).ok()?.seconds()));
    }

    let steps = grid.count() * job.matmul.offsets().len();
    let progress = Progress::new("multiplying", (steps > 1).then_some(steps as u64));
    let (mut last, mut products) = (None, Buffer::zeroed(0)?);
    let (beta, activation) = fused(job, args);
    for panel in job.matmul.offsets().flat_map(|offsets| grid.panels(offsets)) {
        let ([at_a, at_b, at_c], [la, lb, lc]) = (panel.offsets, panel.layouts);
        let (a, b) = (a.view(at_a, la)?, b.view(at_b, lb)?);
        let bias = bias.as_mut().filter(|_| panel.ends_sum);
        let bias = bias.map(|bias| bias.view(panel.first_col, Layout::row_major(1, lc.cols())));
        let bias = bias.transpose()?;
        let (out, dense) = (job.device_dtype(), Layout::row_major(lc.rows(), lc.cols()));
        if !is_fused && panel.starts_sum {
            products = Buffer::zeroed(lc.batch() * lc.rows() * lc.cols() * out.size())?;
        }
        let mut execute = |gemm: &Gemm| {
            let c = match is_fused {
                true => MatMut::from_bytes(result, out, at_c, lc)?,
                false => MatMut::from_bytes(&mut products, out, 0, dense.stacked(lc.batch()))?,
            };
            let product = Product::new(a, b, c)
                .alpha(args.formula.alpha)
                .beta(if panel.starts_sum { beta } else { 1.0 })
                .activation(if panel.ends_sum { activation } else { Activation::None })
                .precision(args.method.precision)
                .threads(args.method.threads)
                .kernel(args.kernel.as_deref().unwrap_or(""));
            gemm.execute(bias.into_iter().fold(product, Product::bias))
        };
        let outcome = match device.map(|device| execute(&device.into())) {
            // An estimate is no promise. Nothing is written yet, so another device may take over.
            Some(Err(error)) if error.kind() == ErrorKind::Unsupported && last.is_none() => {
                execute(gemm)
            }
            Some(outcome) => outcome,
            None => execute(gemm),
        };
        let report = outcome.map_err(|error| match (error.kind(), job.dtype) {
            (ErrorKind::InvalidInput, DType::I8) => anyhow!("{error}; {USE_FLOATS}"),
            _ => error.into(),
        })?;
        if !is_fused && panel.ends_sum {
            let (c, activation) = ((at_c, lc), args.formula.activation);
            let elements = blocks::finish(job, activation, c, panel.first_col, &products)?;
            blocks::write(c, &elements, job.out_dtype, |at, run| {
                result[at * job.out_dtype.size()..][..run.len()].copy_from_slice(run);
                Ok(())
            })?;
        }
        (device, last) = (Some(report.device()), Some(report));
        progress.working_on(report.device().name());
        progress.advance(1);
    }
    Ok(last.expect("even an empty output is one panel"))
}

/// The device's beta and activation.
fn fused(job: &Job, args: &Args) -> (f64, Activation) {
    if job.has_host_epilogue {
        (0.0, Activation::None)
    } else {
        (job.beta, args.formula.activation)
    }
}

/// The device for the whole product. A choice for each panel would miss that start-up can pay.
fn choose(job: &Job, args: &Args, gemm: &Gemm) -> Result<Option<Device>> {
    let calls = job.matmul.offsets().len();
    let whole = job.matmul.layouts().map(|it| it.batched(it.batch() * calls, it.batch_stride()));
    let verdicts = gemm.explain_spec(&spec(job, args, whole)?)?;
    if args.verbose {
        verdicts.iter().for_each(output::note);
    }
    Ok(verdicts.iter().find(|verdict| verdict.is_chosen()).and_then(|verdict| verdict.device()))
}

/// A part of the product as estimates need it, without its elements.
fn spec<'a>(job: &Job, args: &'a Args, [a, b, c]: [Layout; 3]) -> crossgemm::Result<Spec<'a>> {
    let host = |dtype, layout| Operand::new(dtype, layout).at(std::ptr::null_mut(), Memory::Host);
    let (beta, activation) = fused(job, args);
    let spec =
        Spec::from_operands(host(job.dtype, a), host(job.dtype, b), host(job.device_dtype(), c))?
            .with_scalars(args.formula.alpha, beta)
            .with_activation(activation)
            .with_precision(args.method.precision)
            .with_threads(args.method.threads)
            .with_kernel(args.kernel.as_deref().unwrap_or(""));
    match job.bias.as_ref().filter(|_| !job.has_host_epilogue) {
        Some(_) => spec.with_bias(host(job.dtype.accumulator(), Layout::row_major(1, c.cols()))),
        None => Ok(spec),
    }
}
