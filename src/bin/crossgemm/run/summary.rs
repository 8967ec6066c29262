//! What `run` prints when it is done.

use anyhow::Result;
use crossgemm::Report;
use crossgemm_broadcast::Tuple;
use crossgemm_command::output::{self, Seconds};
use serde_json::json;

use super::{Args, Job, values};

/// A result that goes to a file is shown too, if it has no more rows and columns than this.
const SHOWN: usize = 8;

pub fn print(job: &Job, args: &Args, result: &[u8], report: Report, seconds: f64) -> Result<()> {
    let (shape, device, kernel) = (job.output.shape(), report.device(), report.kernel());
    if args.json {
        let mut document = json!({
            "format": output::JSON_FORMAT,
            "output": args.output.as_ref().map(|path| path.to_string_lossy()),
            "shape": shape,
            "dtype": job.dtype.name(),
            "out_dtype": job.result.to_string(),
            "precision": args.method.precision.name(),
            "device": device.name(),
            "kernel": kernel,
            "composed": report.is_composed(),
            "seconds": seconds,
        });
        if args.output.is_none() {
            document["values"] = values::json(result, job.result, shape);
        }
        return output::print_json(&document);
    }
    let (dtype, time) = (job.result, Seconds(seconds));
    let composed = if report.is_composed() { ", composed" } else { "" };
    let summary = format!("{} {dtype} from {device} ({kernel}{composed}) in {time}", Tuple(shape));
    let Some(path) = &args.output else {
        // The values alone are the output then, so that another program can read them.
        output::note(summary);
        return values::print(result, dtype, shape);
    };
    output::print(format_args!("{}: {summary}", path.display()))?;
    if shape.len() > 2 || shape.iter().any(|&len| len > SHOWN) {
        return Ok(());
    }
    values::print(result, dtype, shape)
}
