//! What `run` prints when it is done.

use anyhow::Result;
use crossgemm_broadcast::Tuple;
use crossgemm_command::output::{self, Seconds};
use crossgemm_command::run::Job;
use crossgemm_tensor_files::Bytes;
use serde_json::json;

use super::Args;
use super::worker::Work;
use crate::command::session::Session;
use crate::command::table;

pub fn print(
    args: &Args,
    job: &Job,
    session: &Session,
    works: &[Work],
    seconds: f64,
) -> Result<()> {
    let (group, shape, path) = (&session.group, job.output.shape(), &args.output);
    let failures: Vec<_> = works.iter().map(|work| work.failure.clone()).collect();
    if failures.iter().any(Option::is_some) {
        let failure = group.blame(&failures);
        output::note(format_args!("warning: other ranks took over from {failure}"));
    }
    if args.rank.json {
        let rank = |(rank, work): (usize, &Work)| {
            json!({
                "rank": rank,
                "host": group.locations[rank].host,
                "device": session.devices[rank],
                "kernel": work.kernel,
                "rows": work.rows,
                "pieces": work.pieces,
                "seconds": work.seconds,
                "device_seconds": work.device_seconds,
                "read_bytes": work.read_bytes,
                "peak_memory_bytes": work.peak_memory_bytes,
                "failure": work.failure,
            })
        };
        return output::print_json(&json!({
            "format": output::JSON_FORMAT,
            "output": path.to_string_lossy(),
            "shape": shape,
            "dtype": job.dtype.name(),
            "out_dtype": job.result.to_string(),
            "precision": args.method.precision.name(),
            "seconds": seconds,
            "ranks": works.iter().enumerate().map(rank).collect::<Vec<_>>(),
        }));
    }

    let ranks = if works.len() == 1 { "1 rank".into() } else { format!("{} ranks", works.len()) };
    let (path, shape, dtype, time) = (path.display(), Tuple(shape), job.result, Seconds(seconds));
    output::print(format_args!("{path}: {shape} {dtype} from {ranks} in {time}"))?;
    let [a, _, c] = job.matmul.layouts();
    let row = |(rank, work): (usize, &Work)| {
        let flops = 2.0 * work.rows as f64 * a.cols() as f64 * (c.cols() * job.widening()) as f64;
        let kernel = if work.failure.is_some() { Some("FAILED") } else { work.kernel.as_deref() };
        [
            rank.to_string(),
            group.locations[rank].host.clone(),
            session.devices[rank].clone().unwrap_or_default(),
            kernel.unwrap_or("-").to_owned(),
            work.rows.to_string(),
            format!("{:.1}", flops / work.seconds.max(1e-9) / 1e9),
            Bytes(work.read_bytes).to_string(),
            work.peak_memory_bytes.map_or("-".into(), |bytes| Bytes(bytes).to_string()),
        ]
    };
    let titles =
        [">rank", "host", "device", "kernel", ">rows", ">GFLOP/s", ">read", ">peak memory"];
    table::print(titles, works.iter().enumerate().map(row))
}
