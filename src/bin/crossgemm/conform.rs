//! `crossgemm conform`.

use std::collections::HashSet;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::{Mutex, OnceLock};

use anyhow::{Result, bail};
use crossgemm::{Device, Gemm, Registry};
use crossgemm_command::junit::JunitFile;
use crossgemm_command::output::{self, Progress};
use crossgemm_command::selection::{Selection, device_json};
use crossgemm_conformance::{Event, Outcome, Suite, junit_suite};
use serde_json::json;

#[derive(clap::Args)]
pub struct Args {
    /// Check this back end's devices, or the one device NAME:N; may be repeated [default: all]
    #[arg(long, value_name = "NAME[:N]")]
    backend: Vec<String>,

    #[command(flatten)]
    selection: Selection,

    /// Name each call on standard error before it is made, and print every failure
    #[arg(long)]
    verbose: bool,

    /// Print the names of the cases instead of running them
    #[arg(long, conflicts_with_all = ["json", "junit"])]
    list: bool,

    /// Print the results as JSON
    #[arg(long)]
    json: bool,

    /// Also write the results to FILE as JUnit XML
    #[arg(long, value_name = "FILE")]
    pub junit: Option<PathBuf>,
}

pub fn run(
    args: &Args,
    registry: &'static Registry,
    junit: Option<&JunitFile>,
) -> Result<ExitCode> {
    let suite = args.selection.suite(0);
    let devices = devices(&args.backend, registry)?;
    if args.list {
        let mut seen = HashSet::new();
        let names = devices.iter().flat_map(|&device| suite.list(device));
        names.filter(|name| seen.insert(name.clone())).try_for_each(output::print)?;
        return Ok(ExitCode::SUCCESS);
    }

    let mut outcomes = Vec::new();
    for device in devices {
        let outcome = check(&suite, device, args.verbose);
        if !args.json {
            output::print(&outcome)?;
        }
        outcomes.push(outcome);
    }
    let success = outcomes.iter().all(Outcome::is_success);
    if args.json {
        let devices: Vec<_> = outcomes.iter().map(device_json).collect();
        let format = output::JSON_FORMAT;
        output::print_json(&json!({"format": format, "success": success, "devices": devices}))?;
    }
    let suites = outcomes.iter().map(|outcome| junit_suite(outcome, outcome.device().name()));
    junit.map_or(Ok(()), |junit| junit.write(suites))?;
    Ok(if success { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// The devices that `names` stand for. One that is counted but does not open is an error.
fn devices(names: &[String], registry: &'static Registry) -> Result<Vec<Device>> {
    let mut devices = Vec::new();
    let mut libraries = Vec::new();
    for name in names {
        match name.contains(':') {
            true => devices.push(registry.device(name)?),
            false => libraries.push(registry.library(name)?),
        }
    }
    if names.is_empty() {
        // A node that lacks the device its settings demand must not pass on its CPU alone.
        let demands = ["CROSSGEMM_BACKEND", "CROSSGEMM_REQUIRE_ACCELERATOR"];
        if demands.iter().any(|name| std::env::var_os(name).is_some()) {
            Gemm::auto_in(registry).device()?;
        }
        for rejection in registry.rejections() {
            output::note(format_args!("not checked: {}", rejection.error()));
        }
        for &library in registry.libraries() {
            match library.device_count() {
                Ok(_) => libraries.push(library),
                Err(error) => output::note(format_args!("not checked: {error}")),
            }
        }
    }
    for library in libraries {
        for ordinal in 0..library.device_count()? {
            devices.push(library.device(ordinal)?);
        }
    }
    if devices.is_empty() {
        bail!("no cases ran: there is no device; `crossgemm devices` tells why");
    }
    Ok(devices)
}

fn check(suite: &Suite, device: Device, verbose: bool) -> Outcome {
    let progress = OnceLock::new();
    let failing = Mutex::new(HashSet::new());
    let is_first = |kernel: &str| failing.lock().is_ok_and(|mut all| all.insert(kernel.to_owned()));
    suite.run_with(device, &|event| match (event, progress.get()) {
        (Event::Running { case, kernel }, _) if verbose => {
            output::note(format_args!("{device} {kernel} on {case}"));
        }
        (Event::Started { cases }, _) if !verbose => {
            progress.get_or_init(|| Progress::new(device.name(), Some(cases as u64)));
        }
        (Event::Running { case, kernel }, Some(progress)) => {
            progress.working_on(format!("{kernel} on {case}"));
        }
        (Event::Finished, Some(progress)) => progress.advance(1),
        // At once, in case a later call hangs or crashes.
        (Event::Failed(failure), _) if verbose || is_first(failure.kernel()) => {
            output::note(format_args!("{device} FAILED {failure}"));
        }
        _ => {}
    })
}
