//! `crossgemm-cluster plan`.

mod model;

use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use crossgemm::backend::{Operand, Spec};
use crossgemm::{DType, Layout, Registry, Value};
use crossgemm_command::flags::{self, Method};
use crossgemm_command::output::{self, Seconds};
use serde_json::json;

use super::table;
use model::{Data, Forecast, Kind, Model};

#[derive(clap::Args)]
pub struct Args {
    /// Rows of A and C
    m: usize,

    /// Columns of B and C
    n: usize,

    /// Columns of A and rows of B
    k: usize,

    /// Nodes of one kind, such as 64x8xcuda:sm_90, 16x8xascend:Ascend910B1, 4x1xcpu, or
    /// 64x8x600tflops for a rate that you measured; may be repeated. The very first is the root
    #[arg(long, value_name = "NODESxDEVICESxKIND", value_delimiter = ',', required = true)]
    fleet: Vec<Nodes>,

    /// Where the operands are, and where the result goes
    #[arg(long, value_name = "PLACE", default_value = "root")]
    data: Data,

    /// Each node's link, in Gb/s
    #[arg(long, value_name = "GBIT", default_value = "100", value_parser = positive)]
    network: f64,

    /// The latency of a message, in microseconds
    #[arg(long, value_name = "US", default_value = "5", value_parser = positive)]
    latency: f64,

    /// What the shared storage serves to all nodes together, in Gb/s [default: as one link]
    #[arg(long, value_name = "GBIT", value_parser = positive)]
    storage: Option<f64>,

    /// The inputs' type
    #[arg(long, value_name = "T", default_value = "bf16", value_parser = flags::dtype)]
    dtype: DType,

    /// The output's type [default: the inputs' type; i32 for i8]
    #[arg(long, value_name = "T", value_parser = flags::dtype)]
    out_dtype: Option<DType>,

    /// The number of products, each with its own A and B
    #[arg(long, value_name = "N", default_value = "1")]
    batch: usize,

    #[command(flatten)]
    method: Method,

    /// Print the forecasts as JSON
    #[arg(long)]
    json: bool,
}

fn positive(text: &str) -> Result<f64> {
    let number = text.parse().ok().filter(|number| (1e-9..1e12).contains(number));
    number.context("expected a number above 0")
}

#[derive(Clone)]
struct Nodes {
    count: usize,
    devices: usize,
    kind: String,
}

impl FromStr for Nodes {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let number = |text: &str| text.parse().ok().filter(|it| (1..=1 << 20).contains(it));
        let parts: Vec<_> = text.trim().splitn(3, ['x', '×']).collect();
        if let [count, devices, kind] = parts[..]
            && let (Some(count), Some(devices)) = (number(count), number(devices))
        {
            return Ok(Self { count, devices, kind: kind.to_owned() });
        }
        bail!("expected nodes, devices on each and their kind, as in 64x8xcuda:sm_90")
    }
}

pub fn run(args: &Args, registry: &'static Registry) -> Result<()> {
    let Args { batch, m, n, k, dtype, .. } = *args;
    let out_dtype = args.out_dtype.unwrap_or(dtype.output());
    ensure!(![batch, m, n, k].contains(&0), "an empty product needs no cluster");
    // No address space is larger, and planners may count an operand's bytes and tiles in 64 bits.
    let fits = |[x, y]: [usize; 2]| batch.saturating_mul(x).saturating_mul(y) <= 1 << 48;
    ensure!([[m, k], [k, n], [m, n]].into_iter().all(fits), "the product is too large to plan");

    let kinds = args.fleet.iter().map(|nodes| Kind {
        nodes: nodes.count,
        devices: nodes.devices,
        seconds: Box::new(move |items, rows| {
            let seconds = seconds(args, &nodes.kind, [items, rows], out_dtype, registry);
            seconds.with_context(|| format!("cannot model {}", nodes.kind))
        }),
    });
    let model = Model {
        shape: [batch, m, n, k],
        element_bytes: [dtype.size(), out_dtype.size()],
        data: args.data,
        link: args.network * 1e9 / 8.0,
        storage: args.storage.unwrap_or(args.network) * 1e9 / 8.0,
        latency: args.latency * 1e-6,
        kinds: kinds.collect(),
    };
    let (forecasts, best) = model.survey()?;
    let (alone, best) = (forecasts[0], forecasts[best]);
    let advice = match best.nodes {
        1 => "stay on one node".to_owned(),
        nodes => format!("use {nodes} nodes"),
    };
    let last = forecasts[forecasts.len() - 1].nodes;
    let is_shown =
        |it: &&Forecast| it.nodes.is_power_of_two() || [best.nodes, last].contains(&it.nodes);
    let shown = forecasts.iter().filter(is_shown);

    if args.json {
        let forecast = |it: &Forecast| {
            json!({
                "nodes": it.nodes,
                "devices": it.devices,
                "compute_seconds": it.compute,
                "network_seconds": it.network,
                "seconds": it.seconds(),
            })
        };
        return output::print_json(&json!({
            "format": output::JSON_FORMAT,
            "batch": batch,
            "m": m,
            "n": n,
            "k": k,
            "dtype": dtype.name(),
            "advice": advice,
            "best": forecast(&best),
            "forecasts": shown.map(forecast).collect::<Vec<_>>(),
        }));
    }
    let count = if batch == 1 { String::new() } else { format!("{batch} of ") };
    output::print(format_args!("{count}{m}×{n}×{k}, {dtype} to {out_dtype}; modelled times"))?;
    let row = |it: &Forecast| {
        let time = |seconds| if seconds > 0.0 { Seconds(seconds).to_string() } else { "-".into() };
        let [compute, network, total] = [it.compute, it.network, it.seconds()].map(time);
        let gain = format!("{:.2}×", alone.seconds() / it.seconds());
        [it.nodes.to_string(), it.devices.to_string(), compute, network, total, gain]
    };
    let titles = [">nodes", ">devices", ">compute", ">network", ">total", ">speed-up"];
    table::print(titles, shown.map(row))?;
    output::print(advice)
}

/// How long one device of `kind` takes for some items of some rows, with resident operands.
fn seconds(
    args: &Args,
    kind: &str,
    [items, rows]: [usize; 2],
    out_dtype: DType,
    registry: &Registry,
) -> Result<f64> {
    let operand =
        |dtype, rows, cols| Operand::new(dtype, Layout::row_major(rows, cols).stacked(items));
    let (a, b) = (operand(args.dtype, rows, args.k), operand(args.dtype, args.k, args.n));
    let spec = Spec::from_operands(a, b, operand(out_dtype, rows, args.n))?
        .with_precision(args.method.precision)
        .with_batch_invariant(args.method.batch_invariant)
        .with_threads(args.method.threads);
    if let Some(rate) = kind.to_ascii_lowercase().strip_suffix("tflops") {
        return Ok(spec.flops() / positive(rate)? / 1e12);
    }
    let (backend, arch) = kind.split_once(':').map_or((kind, None), |(x, y)| (x, Some(y)));
    let facts = registry.library(backend)?.plan(arch, &spec)?;
    match facts.get("modelled_seconds").or(facts.get("estimated_seconds")) {
        Some(&Value::Real(seconds)) if seconds > 0.0 && seconds.is_finite() => Ok(seconds),
        _ => bail!("its planner gives no time; describe it by its rate, as in 4x8x100tflops"),
    }
}
