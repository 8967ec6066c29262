//! `crossgemm bench`.

mod shapes;
mod table;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use crossgemm::{DType, Registry};
use crossgemm_command::output::{self, Progress, Seconds};
use crossgemm_command::timing::{Timing, Workload, status};
use crossgemm_harness::Shape;

use crate::target;

#[derive(clap::Args)]
pub struct Args {
    /// A CSV file with the columns m, n, k and, if wanted, batch, b_layout (kn or nk), class and
    /// suite [default: the project's own shapes]
    #[arg(long, value_name = "FILE")]
    shapes: Option<PathBuf>,

    /// One shape, such as 512x2048x1024 or 8x64x64x64:nk; may be repeated
    #[arg(long, value_name = "[BATCHx]MxNxK[:LAYOUT]", value_delimiter = ',')]
    #[arg(conflicts_with_all = ["shapes", "suite"])]
    shape: Vec<Shape>,

    /// Only the rows of this suite, or `all` [default: cpu on the CPU and gpu elsewhere, if the
    /// file has such rows]
    #[arg(long, value_name = "NAME")]
    suite: Option<String>,

    /// The device [default: the one preferred for large products]
    #[arg(long, value_name = "NAME[:N]")]
    backend: Option<String>,

    /// Force this kernel; may be repeated to compare kernels
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    kernel: Vec<String>,

    #[command(flatten)]
    workload: Workload,

    /// Print the results as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args, registry: &'static Registry) -> Result<()> {
    let workload = &args.workload;
    workload.check()?;
    let device = target::gemm(&workload.method, args.backend.as_deref(), registry)?.device()?;
    let dtype = workload.dtype(device);
    let shapes =
        if args.shape.is_empty() { shapes::listed(args, device)? } else { args.shape.clone() };
    let shapes = Vec::from_iter(shapes.into_iter().map(|shape| workload.adapt(shape)));
    let kernels = if args.kernel.is_empty() { &[String::new()][..] } else { &args.kernel };

    let facts = device.describe()?;
    if !args.json {
        let model = facts.get("model").map_or(String::new(), |model| format!(" ({model})"));
        output::print(format_args!("{device}{model}, {dtype}, {}", workload.words()))?;
        let rate = if dtype == DType::I8 { "GOP/s" } else { "GFLOP/s" };
        output::print(line(["class", "m×n×k", "median", "spread", rate, "kernel"]))?;
    }
    let progress = Progress::new("timing", Some((shapes.len() * kernels.len()) as u64));
    let (mut results, mut timed, mut failed) = (Vec::new(), 0, 0);
    for (shape, kernel) in shapes.iter().flat_map(|s| kernels.iter().map(move |k| (s, k))) {
        progress.working_on(shape.to_string());
        let outcome = workload.measure(device, shape, kernel);
        timed += usize::from(outcome.is_ok());
        failed += usize::from(status(&outcome) == "failed");
        if args.json {
            results.push(workload.result_json(shape, kernel, &outcome));
        } else {
            progress.print(result_line(shape, workload.gflop(shape), &outcome))?;
        }
        progress.advance(1);
    }
    drop(progress);
    if args.json {
        output::print_json(&workload.document([
            ("device", device.name().into()),
            ("facts", output::facts_json(&facts)),
            ("dtype", dtype.name().into()),
            ("results", results.into()),
        ]))?;
    }
    ensure!(failed == 0, "{failed} of the measurements failed");
    ensure!(timed > 0, "nothing was measured: {device} declined every shape");
    Ok(())
}

fn line([class, shape, median, spread, rate, kernel]: [&str; 6]) -> String {
    format!("{class:8} {shape:>26} {median:>9} {spread:>6} {rate:>9}  {kernel}")
}

fn result_line(shape: &Shape, gflop: f64, outcome: &Result<Timing>) -> String {
    let (class, name) = (&shape.class, &shape.to_string());
    match outcome {
        Ok(timing) => {
            let median = Seconds(timing.median).to_string();
            let spread = format!("{:.0}%", timing.spread * 100.0);
            let rate = format!("{:.1}", gflop / timing.median);
            let composed = if timing.is_composed { ", composed" } else { "" };
            line([class, name, &median, &spread, &rate, &[timing.kernel, composed].concat()])
        }
        Err(error) => line([class, name, status(outcome), "", "", &format!("{error:#}")]),
    }
}
