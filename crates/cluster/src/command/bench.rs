//! `crossgemm-cluster bench`.

use anyhow::Result;
use crossgemm::Device;
use crossgemm_command::output::{self, Progress, Seconds};
use crossgemm_command::timing::Workload;
use crossgemm_harness::Shape;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::devices::{model, text, warn_of_idle_devices};
use super::session::Session;
use super::{RankArgs, table, watch};

/// Each shape is timed so often, and its best time counts, so that a passing load blames no rank.
const ROUNDS: usize = 3;

#[derive(clap::Args)]
#[command(mut_arg("threads", |threads| threads.help(super::THREADS_HELP)))]
pub struct Args {
    #[command(flatten)]
    pub(super) rank: RankArgs,

    /// One shape, such as 512x2048x1024 or 8x64x64x64:nk; may be repeated [default: a square and a
    /// single row, of a size that suits the device]
    #[arg(long, value_name = "[BATCHx]MxNxK[:LAYOUT]", value_delimiter = ',')]
    shape: Vec<Shape>,

    #[command(flatten)]
    workload: Workload,

    /// A rank is slow if it takes this much longer than the median of its kind
    #[arg(long, value_name = "PERCENT", default_value = "10")]
    tolerance: u32,

    /// Exit with 1 if a rank is slow
    #[arg(long)]
    strict: bool,
}

/// How one rank did. Ranks of a `kind` have the same device, threads and work.
#[derive(Deserialize, Serialize)]
struct Row {
    device: String,
    kind: String,
    dtype: String,
    /// The name of each shape, and its result as in `crossgemm bench` with `slowdown` and `slow`.
    results: Vec<(String, Value)>,
}

impl Row {
    /// Whether any result has this value for `key`.
    fn has(&self, key: &str, value: impl Into<Value>) -> bool {
        let value = value.into();
        self.results.iter().any(|(_, result)| result[key] == value)
    }
}

/// Tells whether every rank was timed.
pub fn run(args: &Args, session: &mut Session) -> Result<bool> {
    session.step(|| args.workload.check())?;
    let place = session.place(&args.rank.backend);
    warn_of_idle_devices(session, &place);
    let device = session.group.agree(place.device)?;
    let mut workload = args.workload.clone();
    if workload.method.threads == 0 {
        workload.method.threads = place.threads;
    }
    let shapes = if args.shape.is_empty() { usual_shapes(device) } else { args.shape.clone() };
    let shapes = Vec::from_iter(shapes.into_iter().map(|shape| workload.adapt(shape)));

    // The ranks start each shape together, since they share their nodes' power and memory.
    let progress = session.leads().then(|| Progress::new("timing", None));
    let most = session.group.exchange(&shapes.len()).into_iter().max().unwrap_or(0);
    let time = |shape: &Shape| {
        let rounds =
            (0..ROUNDS).map(|_| workload.measure(device, shape, "").inspect(|_| watch::pulse()));
        let best = rounds.reduce(|best, own| {
            best.and_then(|best| own.map(|own| if own.median < best.median { own } else { best }))
        });
        best.map(|best| (shape.to_string(), workload.result_json(shape, "", &best)))
    };
    let results =
        (0..most).filter_map(|index| session.watch(|| time(shapes.get(index)?))).collect();
    drop(progress);

    let model = session.watch(|| model(device));
    let (library, dtype) = (device.library(), workload.dtype(device));
    let threads = match workload.method.threads {
        threads if threads > 0 && library.name() == "cpu" => format!(" on {threads} threads"),
        _ => String::new(),
    };
    let mut rows = session.group.exchange(&Row {
        device: device.name().into(),
        kind: format!("{model}{threads}, {dtype}, {}", workload.words()),
        dtype: dtype.name().into(),
        results,
    });
    let (tolerance, strict) = session.group.exchange(&(args.tolerance, args.strict))[0];
    compare(&mut rows, 1.0 + f64::from(tolerance) / 100.0);

    let slow = Vec::from_iter((0..rows.len()).filter(|&rank| rows[rank].has("slow", true)));
    let is_timed = |row: &Row| row.has("status", "timed") && !row.has("status", "failed");
    let success = rows.iter().all(is_timed) && (!strict || slow.is_empty());
    if session.leads() && args.rank.json {
        let ranks = rows.iter().enumerate().map(|(rank, row)| {
            json!({
                "rank": rank,
                "host": session.group.locations[rank].host,
                "device": row.device,
                "kind": row.kind,
                "dtype": row.dtype,
                "results": Vec::from_iter(row.results.iter().map(|(_, result)| result)),
            })
        });
        output::print_json(&workload.document([
            ("success", success.into()),
            ("slow_ranks", slow.into()),
            ("ranks", ranks.collect()),
        ]))?;
    } else if session.leads() {
        print(&rows, slow.len(), session)?;
    }
    Ok(success)
}

/// One shape that arithmetic bounds, and one that memory does.
fn usual_shapes(device: Device) -> Vec<Shape> {
    let shapes = match device.library() {
        library if library.is_explicit_only() => ["128x128x128", "1x256x256:nk"],
        library if library.name() == "cpu" => ["1024x1024x1024", "1x4096x4096:nk"],
        _ => ["4096x4096x4096", "1x16384x8192:nk"],
    };
    shapes.iter().flat_map(|shape| shape.parse()).collect()
}

/// Gives each result its `slowdown`, which is its time over the median of its kind on that shape, if
/// there is another to compare with. Of two middle times the shorter counts.
fn compare(rows: &mut [Row], limit: f64) {
    let mut times = std::collections::HashMap::<_, Vec<f64>>::new();
    for Row { kind, results, .. } in &*rows {
        for (shape, result) in results {
            let key = (kind.clone(), shape.clone());
            times.entry(key).or_default().extend(result["seconds"].as_f64());
        }
    }
    times.values_mut().for_each(|times| times.sort_by(f64::total_cmp));
    for Row { kind, results, .. } in rows {
        for (shape, result) in results {
            let times = &times[&(kind.clone(), shape.clone())];
            let own = result["seconds"].as_f64().filter(|_| times.len() > 1);
            let slowdown = own.map(|own| own / times[(times.len() - 1) / 2]);
            result["slowdown"] = slowdown.into();
            result["slow"] = slowdown.is_some_and(|it| it > limit).into();
        }
    }
}

fn print(rows: &[Row], slow: usize, session: &Session) -> Result<()> {
    let ranks = rows.iter().enumerate();
    let results = ranks.flat_map(|(rank, row)| row.results.iter().map(move |it| (rank, row, it)));
    let line = |(rank, row, (shape, it)): (usize, &Row, &(String, Value))| {
        let number = |key: &str, show: fn(f64) -> String| it[key].as_f64().map_or("-".into(), show);
        [
            rank.to_string(),
            session.group.locations[rank].host.clone(),
            row.device.clone(),
            row.dtype.clone(),
            shape.clone(),
            number("seconds", |it| Seconds(it).to_string()),
            number("gflops", |it| format!("{it:.1}")),
            number("slowdown", |it| format!("{it:.2}×")),
        ]
    };
    let titles = [">rank", "host", "device", "type", ">m×n×k", ">time", ">GFLOP/s", ">to its kind"];
    table::print(titles, results.clone().map(line))?;
    for (rank, Row { device, .. }, (shape, it)) in results {
        let label = session.group.label(rank);
        if let Some(error) = it["error"].as_str() {
            output::print(format_args!(
                "{label} ({device}) {} {shape}: {error}",
                text(&it["status"])
            ))?;
        } else if let Some(slowdown) = it["slowdown"].as_f64().filter(|_| it["slow"] == true) {
            output::print(format_args!(
                "{label} ({device}) is slow: {shape} takes {slowdown:.2}× the time of its kind"
            ))?;
        }
    }
    output::print(format_args!("{slow} of {} ranks are slower than their kind", rows.len()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rank_is_held_to_the_median_of_its_own_kind() {
        let times =
            [("a", 4.0), ("a", 2.0), ("a", 4.25), ("a", 6.0), ("b", 3.0), ("b", 1.0), ("c", 9.0)];
        let mut rows = times.map(|(kind, seconds)| Row {
            device: String::new(),
            kind: kind.into(),
            dtype: String::new(),
            results: vec![
                ("timed".into(), json!({"seconds": seconds})),
                ("declined".into(), json!({})),
            ],
        });
        compare(&mut rows, 1.1);
        let first =
            |key: &str| Value::from_iter(rows.iter().map(|row| row.results[0].1[key].clone()));
        assert_eq!(first("slowdown"), json!([1.0, 0.5, 1.0625, 1.5, 3.0, 1.0, null]));
        assert_eq!(first("slow"), json!([false, false, false, true, true, false, false]));
        assert!(rows.iter().all(|row| row.results[1].1["slow"] == false));
    }
}
