//! `crossgemm-cluster conform`.

use std::path::PathBuf;

use anyhow::Result;
use crossgemm_command::junit::JunitFile;
use crossgemm_command::output::{self, Progress, Seconds};
use crossgemm_command::selection::{Selection, device_json};
use crossgemm_conformance::{junit_error, junit_suite};
use serde_json::{Value, json};

use super::devices::{text, warn_of_idle_devices};
use super::session::Session;
use super::{RankArgs, table, watch};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    pub(super) rank: RankArgs,

    #[command(flatten)]
    selection: Selection,

    /// Also write the results to FILE as JUnit XML, with a suite for each rank
    #[arg(long, value_name = "FILE")]
    pub(super) junit: Option<PathBuf>,
}

/// Tells whether cases ran on every rank and all passed.
pub fn run(args: &Args, session: &mut Session, junit: Option<&JunitFile>) -> Result<bool> {
    let junit = junit.filter(|_| session.leads());
    let wants_junit = session.group.exchange(&junit.is_some())[0];
    let place = session.place(&args.rank.backend);
    warn_of_idle_devices(session, &place);

    let progress = session.leads().then(|| Progress::new("checking", None));
    let suite = args.selection.suite(place.threads);
    let outcome = session.watch(|| place.device.map(|it| suite.run_with(it, &|_| watch::pulse())));
    drop(progress);

    let (rank, host) = (session.group.rank, &session.group.location().host);
    let name = format!("{host}/{rank}");
    let (mut own, xml) = match &outcome {
        Ok(it) => (device_json(it), junit_suite(it, &format!("{name}/{}", it.device()))),
        Err(error) => {
            let error = error.to_string();
            let own = json!({"device": null, "success": false, "problems": [error]});
            (own, junit_error(&name, &error))
        }
    };
    (own["rank"], own["host"]) = (rank.into(), host.as_str().into());
    let (ranks, suites): (Vec<_>, Vec<_>) =
        session.group.exchange(&(own, wants_junit.then_some(xml))).into_iter().unzip();
    let success = ranks.iter().all(|it| it["success"] == true);

    if session.leads() && args.rank.json {
        let format = output::JSON_FORMAT;
        output::print_json(&json!({"format": format, "success": success, "ranks": ranks}))?;
    } else if session.leads() {
        print(&ranks, session)?;
    }
    junit.map_or(Ok(()), |junit| junit.write(suites.into_iter().flatten()))?;
    Ok(success)
}

fn print(ranks: &[Value], session: &Session) -> Result<()> {
    let row = |it: &Value| {
        let keys = ["rank", "host", "device", "cases", "passed", "failed", "skipped"];
        let [rank, host, device, cases, passed, failed, skipped] = keys.map(|key| text(&it[key]));
        let time = it["seconds"].as_f64().map_or("-".into(), |it| Seconds(it).to_string());
        let verdict = if it["success"] == true { "passed" } else { "FAILED" };
        [rank, host, device, cases, passed, failed, skipped, time, verdict.into()]
    };
    let titles =
        [">rank", "host", "device", ">cases", ">passed", ">failed", ">skipped", ">time", "verdict"];
    table::print(titles, ranks.iter().map(row))?;

    let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let failed: Vec<_> = ranks.iter().enumerate().filter(|it| it.1["success"] != true).collect();
    for &(rank, it) in &failed {
        let firsts = list(&it["kernels"]).into_iter().filter_map(|kernel| {
            let first = kernel["failures"].get(0)?;
            let [kernel, case, why] =
                [&kernel["kernel"], &first["case"], &first["message"]].map(text);
            Some(format!("{kernel} on {case}: {why}"))
        });
        for line in list(&it["problems"]).iter().map(text).chain(firsts.take(3)) {
            output::print(format_args!("{}: {line}", session.group.label(rank)))?;
        }
    }
    if let Some(first) = ranks.iter().find(|it| it["time"].is_string()) {
        output::print(format_args!(
            "crossgemm {} at {}",
            text(&first["version"]),
            text(&first["time"])
        ))?;
    }
    output::print(format_args!("{} of {} ranks passed", ranks.len() - failed.len(), ranks.len()))
}
