//! `crossgemm-cluster devices`.

use anyhow::Result;
use crossgemm::{Device, Gemm};
use crossgemm_command::inventory::survey;
use crossgemm_command::output;
use crossgemm_tensor_files::Bytes;
use serde_json::{Value, json};

use super::session::Session;
use super::{RankArgs, table};
use crate::launcher;
use crate::placement::Place;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    pub(super) rank: RankArgs,
}

pub fn run(args: &Args, session: &mut Session) -> Result<()> {
    let place = session.place(&args.rank.backend);
    let (registry, location, rank) =
        (session.registry, session.group.location(), session.group.rank);
    let inventory = || {
        let plugins = registry.rejections().iter().map(|it| (it.path(), it.error()));
        survey(registry.libraries(), plugins).document(Gemm::auto_in(registry).device().ok())
    };
    let own = session.watch(|| {
        let facts = place.device.clone().and_then(|device| device.describe());
        json!({
            "rank": rank,
            "host": location.host,
            "node": location.node,
            "local_rank": location.local_rank,
            "device": place.device.as_ref().ok().map(|device| device.name()),
            "threads": (place.threads > 0).then_some(place.threads),
            "facts": facts.as_ref().ok().map(output::facts_json),
            "error": facts.err().map(|error| error.to_string()),
            "inventory": (location.local_rank == 0).then(inventory),
        })
    });
    let ranks = session.group.exchange(&own);
    warn_of_idle_devices(session, &place);
    if !session.leads() {
        return Ok(());
    }
    if args.rank.json {
        return output::print_json(&json!({
            "format": output::JSON_FORMAT,
            "version": env!("CARGO_PKG_VERSION"),
            "mpi": launcher::library_name(),
            "ranks": ranks,
        }));
    }
    let row = |it: &Value| {
        let facts = &it["facts"];
        let memory = facts["memory_bytes"].as_u64().map(|bytes| Bytes(bytes).to_string().into());
        let cells = [&it["rank"], &it["host"], &it["device"], &it["threads"], &facts["arch"]];
        let [rank, host, device, threads, arch] = cells.map(text);
        [
            rank,
            host,
            device,
            threads,
            arch,
            text(&memory.unwrap_or_default()),
            text(&facts["model"]),
        ]
    };
    let titles = [">rank", "host", "device", ">threads", "arch", ">memory", "model"];
    table::print(titles, ranks.iter().map(row))?;
    for (rank, it) in ranks.iter().enumerate().filter(|(_, it)| !it["error"].is_null()) {
        output::print(format_args!("{}: {}", session.group.label(rank), text(&it["error"])))?;
    }
    print_rejections(&ranks)
}

/// The device's model, or else the name of its back end.
pub fn model(device: Device) -> String {
    let model = device.describe().ok().and_then(|it| it.get("model").map(ToString::to_string));
    model.unwrap_or_else(|| device.library().name().into())
}

/// A JSON value as a cell.
pub fn text(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

/// Prints each reason once, with the nodes that gave it.
fn print_rejections(ranks: &[Value]) -> Result<()> {
    const NAMED: usize = 4;
    let mut hosts = std::collections::BTreeMap::<_, Vec<_>>::new();
    for rank in ranks {
        for rejection in rank["inventory"]["rejections"].as_array().into_iter().flatten() {
            hosts.entry(text(&rejection["reason"])).or_default().push(text(&rank["host"]));
        }
    }
    hosts.iter().try_for_each(|(reason, hosts)| {
        let more = hosts.len().saturating_sub(NAMED);
        let named = hosts[..hosts.len() - more].join(", ");
        let more = if more > 0 { format!(" and {more} more") } else { String::new() };
        output::print(format_args!("rejected on {named}{more}: {reason}"))
    })
}

/// Warns where a node has more devices of a rank's back end than its ranks took. Every rank must
/// call this.
pub fn warn_of_idle_devices(session: &Session, place: &Place) {
    let idle = place.device.as_ref().ok().and_then(|device| {
        let library = device.library();
        let names = (0..library.device_count().ok()?).map(|i| format!("{}:{i}", library.name()));
        let is_taken = |name: &String| {
            session.group.neighbours().any(|rank| session.devices[rank].as_ref() == Some(name))
        };
        let idle: Vec<_> = names.filter(|name| !is_taken(name)).collect();
        let idle = Some(idle.join(", ")).filter(|idle| !idle.is_empty())?;
        Some(format!("no rank of the node took {idle}; start a rank for each device"))
    });
    session.warn(idle);
}
