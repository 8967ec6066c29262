//! `crossgemm bench`.

mod shapes;
mod table;
mod timing;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use crossgemm::{DType, ErrorKind, Registry};
use crossgemm_command::flags::{self, Method};
use crossgemm_command::output::{self, Progress, Seconds};
use crossgemm_harness::{BLayout, Shape};
use serde_json::json;

use crate::layer::Layer;
use crate::target;
use timing::Timing;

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

    /// The inputs' type [default: f32 on the CPU, f16 elsewhere]
    #[arg(long, value_name = "T", value_parser = flags::dtype)]
    dtype: Option<DType>,

    #[command(flatten)]
    layer: Layer,

    #[command(flatten)]
    method: Method,

    /// Keep the operands in host memory, so that each call pays for its transfers
    #[arg(long)]
    transfers: bool,

    /// How long to time each shape
    #[arg(long, value_name = "X", default_value = "0.3")]
    seconds: f64,

    /// Print the results as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args, registry: &'static Registry) -> Result<()> {
    ensure!((0.0..f64::INFINITY).contains(&args.seconds), "--seconds must be a finite duration");
    ensure!(args.dtype != Some(DType::I32), "i32 is an output type; use --dtype i8");
    let device = target::gemm(&args.method, args.backend.as_deref(), registry)?.device()?;
    let dtype = args.dtype.unwrap_or(target::usual_dtype(device.library()));
    let is_quantised = args.layer.scheme()?.is_some();
    ensure!(
        !is_quantised || matches!(dtype, DType::F16 | DType::BF16 | DType::F32),
        "--format needs f16, bf16 or f32, not {dtype}"
    );
    let mut shapes =
        if args.shape.is_empty() { shapes::listed(args, device)? } else { args.shape.clone() };
    // One quantised weight serves a whole batch, which is then as many more rows.
    for shape in shapes.iter_mut().filter(|_| is_quantised) {
        (shape.m, shape.batch, shape.b_layout) =
            (shape.m.saturating_mul(shape.batch), 1, BLayout::Nk);
    }
    let kernels = if args.kernel.is_empty() { &[String::new()][..] } else { &args.kernel };

    let facts = device.describe()?;
    if !args.json {
        let model = facts.get("model").map_or(String::new(), |model| format!(" ({model})"));
        let place = if args.transfers { "host" } else { "resident" };
        let invariant = if args.method.batch_invariant { ", batch-invariant" } else { "" };
        let method = format!("{}{invariant}{}", args.method.precision, args.layer.words());
        output::print(format_args!("{device}{model}, {dtype}, {method}, {place} operands"))?;
        let rate = if dtype == DType::I8 { "GOP/s" } else { "GFLOP/s" };
        output::print(line(["class", "m×n×k", "median", "spread", rate, "kernel"]))?;
    }
    let progress = Progress::new("timing", Some((shapes.len() * kernels.len()) as u64));
    let (mut results, mut timed, mut failed) = (Vec::new(), 0, 0);
    for (shape, kernel) in shapes.iter().flat_map(|s| kernels.iter().map(move |k| (s, k))) {
        progress.working_on(shape.to_string());
        let outcome = timing::measure(device, dtype, shape, kernel, args);
        timed += usize::from(outcome.is_ok());
        failed += usize::from(status(&outcome) == "failed");
        let gflop = shape.flops() * args.layer.widening() as f64 / 1e9;
        if args.json {
            results.push(result_json(shape, gflop, kernel, &outcome));
        } else {
            progress.print(result_line(shape, gflop, &outcome))?;
        }
        progress.advance(1);
    }
    drop(progress);
    if args.json {
        output::print_json(&json!({
            "format": output::JSON_FORMAT,
            "device": device.name(),
            "facts": output::facts_json(&facts),
            "dtype": dtype.name(),
            "precision": args.method.precision.name(),
            "batch_invariant": args.method.batch_invariant,
            "weights": args.layer.format,
            "activation": args.layer.activation.name(),
            "gated": args.layer.gated,
            "residual": args.layer.residual,
            "transfers": args.transfers,
            "results": results,
        }))?;
    }
    ensure!(failed == 0, "{failed} of the measurements failed");
    ensure!(timed > 0, "nothing was measured: {device} declined every shape");
    Ok(())
}

fn status(outcome: &Result<Timing>) -> &'static str {
    match outcome.as_ref().map_err(|error| error.downcast_ref::<crossgemm::Error>()) {
        Ok(_) => "timed",
        Err(Some(error)) if error.kind() == ErrorKind::Unsupported => "declined",
        Err(_) => "failed",
    }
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

fn result_json(
    shape: &Shape,
    gflop: f64,
    forced: &str,
    outcome: &Result<Timing>,
) -> serde_json::Value {
    let timing = outcome.as_ref().ok();
    json!({
        "class": shape.class,
        "batch": shape.batch,
        "m": shape.m,
        "n": shape.n,
        "k": shape.k,
        "b_layout": shape.b_layout.name(),
        "status": status(outcome),
        "kernel": timing.map(|timing| timing.kernel).or(Some(forced).filter(|k| !k.is_empty())),
        "composed": timing.map(|timing| timing.is_composed),
        "seconds": timing.map(|timing| timing.median),
        "spread": timing.map(|timing| timing.spread),
        "samples": timing.map(|timing| timing.samples),
        "gflops": timing.map(|timing| gflop / timing.median),
        "error": outcome.as_ref().err().map(|error| format!("{error:#}")),
    })
}
