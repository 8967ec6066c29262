//! What `run` prints when it is done.

use anyhow::Result;
use bytemuck::pod_read_unaligned as read;
use crossgemm::{DType, Report, bf16, f16};
use crossgemm_broadcast::Tuple;
use crossgemm_command::output::{self, Seconds};
use serde_json::json;

use super::{Args, Job};

/// A result with no more rows and columns than this is shown.
const SHOWN: usize = 8;

pub fn print(job: &Job, args: &Args, result: &[u8], report: Report, seconds: f64) -> Result<()> {
    let (shape, device, kernel) = (job.output.shape(), report.device(), report.kernel());
    if args.json {
        return output::print_json(&json!({
            "format": output::JSON_FORMAT,
            "output": args.formula.output.to_string_lossy(),
            "shape": shape,
            "dtype": job.dtype.name(),
            "out_dtype": job.out_dtype.name(),
            "precision": args.method.precision.name(),
            "device": device.name(),
            "kernel": kernel,
            "composed": report.is_composed(),
            "seconds": seconds,
        }));
    }
    let (path, dtype, time) = (args.formula.output.display(), job.out_dtype, Seconds(seconds));
    let composed = if report.is_composed() { ", composed" } else { "" };
    output::print(format_args!(
        "{path}: {} {dtype} from {device} ({kernel}{composed}) in {time}",
        Tuple(shape)
    ))?;
    if shape.len() > 2 || shape.iter().any(|len| !(1..=SHOWN).contains(len)) {
        return Ok(());
    }
    let cells: Vec<_> = result.chunks(dtype.size()).map(|bytes| cell(bytes, dtype)).collect();
    let width = cells.iter().map(String::len).max().unwrap_or(0) + 2;
    cells.chunks(shape.last().copied().unwrap_or(1)).try_for_each(|row| {
        output::print(row.iter().map(|cell| format!("{cell:>width$}")).collect::<String>())
    })
}

fn cell(bytes: &[u8], dtype: DType) -> String {
    match dtype {
        DType::F16 => format!("{:?}", read::<f16>(bytes)),
        DType::BF16 => format!("{:?}", read::<bf16>(bytes)),
        DType::F32 => format!("{:?}", read::<f32>(bytes)),
        DType::F64 => format!("{:?}", read::<f64>(bytes)),
        _ => read::<i32>(bytes).to_string(),
    }
}
