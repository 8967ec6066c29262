//! The `crossgemm-cluster` command. It is no part of the library's interface.

mod bench;
mod conform;
mod devices;
mod plan;
mod run;
mod session;
mod table;
mod watch;
mod watchdog;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::{Parser, Subcommand};
use crossgemm::{Error, Registry};
use crossgemm_command::junit::JunitFile;
use crossgemm_command::output;

use crate::group::Group;
use crate::launcher::{self, Launch};
use session::Session;
use watchdog::Watchdog;

const DEFAULT_TIMEOUT: &str = "300";
const THREADS_HELP: &str =
    "This rank's host threads [default: CROSSGEMM_THREADS, or its part of its cores]";

/// Multiplies matrices across the GPUs, NPUs and CPUs of a cluster. Start it with mpirun or srun.
#[derive(Parser)]
#[command(name = "crossgemm-cluster", version, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,

    /// A plugin, or a folder of them, to search before the usual places; may be repeated
    #[arg(long, global = true, value_name = "PATH", display_order = 100)]
    plugin_path: Vec<PathBuf>,
}

#[derive(Subcommand)]
enum Command {
    #[command(flatten)]
    Job(Job),
    /// Model a product's compute and network time on a described fleet; needs no mpirun
    Plan(plan::Args),
}

/// What all the ranks do together.
#[derive(Subcommand)]
enum Job {
    /// Multiply two arrays from .npy or safetensors files on shared storage
    Run(Box<run::Args>),
    /// List the device of every rank, or why it has none
    Devices(devices::Args),
    /// Check the device of every rank against known results
    Conform(conform::Args),
    /// Time the device of every rank, and name those that are slower than their kind
    Bench(Box<bench::Args>),
}

// The flags of every job. They may differ from rank to rank.
#[derive(clap::Args)]
struct RankArgs {
    /// The back end, whose devices a node's ranks take in turn; or one device; or a list with an
    /// entry for each rank of a node, such as cuda,cuda,cpu. auto is the node's fastest
    #[arg(long, value_name = "NAME[:N],...", default_value = "auto")]
    backend: String,

    /// Stop the job if a rank is silent or makes no progress for this long
    #[arg(long, value_name = "SECONDS", default_value = DEFAULT_TIMEOUT)]
    #[arg(value_parser = seconds)]
    timeout: Duration,

    /// Print the results as JSON
    #[arg(long)]
    json: bool,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    match text.parse() {
        Ok(seconds @ 1.0..=1e9) => Ok(Duration::from_secs_f64(seconds)),
        _ => Err("expected a number of seconds, from 1 to 1e9"),
    }
}

impl Job {
    fn name_and_flags(&self) -> (&'static str, &RankArgs) {
        match self {
            Self::Run(args) => ("run", &args.rank),
            Self::Devices(args) => ("devices", &args.rank),
            Self::Conform(args) => ("conform", &args.rank),
            Self::Bench(args) => ("bench", &args.rank),
        }
    }
}

/// Runs the command with this process's arguments.
pub fn main() -> ExitCode {
    let launch = Launch::detect();
    let speaks = launch.as_ref().is_none_or(|launch| launch.rank == 0);
    let cli = Cli::try_parse();
    let junit = match &cli {
        _ if !speaks => Ok(None),
        Ok(Cli { command: Command::Job(Job::Conform(args)), .. }) => {
            args.junit.as_deref().map(JunitFile::begin).transpose()
        }
        Ok(_) => Ok(None),
        Err(error) => {
            JunitFile::fail_usage(error);
            Ok(None)
        }
    };
    match cli {
        Ok(Cli { command: Command::Job(job), plugin_path }) => {
            together(Ok(&job), &plugin_path, &junit)
        }
        // The other ranks' arguments may be good, and they would wait for this one.
        Err(error) if error.use_stderr() && launch.is_some() => together(Err(error), &[], &junit),
        _ if !speaks => ExitCode::SUCCESS,
        Err(error) => error.exit(),
        Ok(Cli { command: Command::Plan(args), plugin_path }) => {
            let planned = registry(&plugin_path).map_err(Into::into);
            let planned = planned.and_then(|registry| plan::run(&args, registry));
            planned.map_or_else(|error| report(&error), |()| ExitCode::SUCCESS)
        }
    }
}

fn report(error: &anyhow::Error) -> ExitCode {
    output::note(format_args!("error: {error:#}"));
    ExitCode::FAILURE
}

fn registry(paths: &[PathBuf]) -> crossgemm::Result<&'static Registry> {
    // SAFETY: whoever runs the command chooses its plugins, as they do its other libraries.
    let registry = unsafe { Registry::with_plugins(paths) };
    let mut rejections = registry.rejections().iter();
    match rejections.find(|rejection| paths.iter().any(|path| path == rejection.path())) {
        Some(named) => Err(named.error().clone()),
        None => Ok(registry),
    }
}

/// Takes this rank through a job. Every rank meets the same error, and only rank 0 prints it.
fn together(
    job: Result<&Job, clap::Error>,
    plugin_path: &[PathBuf],
    junit: &Result<Option<JunitFile>>,
) -> ExitCode {
    let report = |error: &anyhow::Error| {
        junit.iter().flatten().for_each(|junit| junit.fail(error));
        report(error)
    };
    let (failure, timeout) = match &job {
        Ok(job) => (ExitCode::FAILURE, job.name_and_flags().1.timeout),
        Err(_) => (ExitCode::from(2), seconds(DEFAULT_TIMEOUT).unwrap_or_default()),
    };
    let watchdog = Watchdog::start(timeout);
    let universe = match launcher::initialize() {
        Ok(universe) => universe,
        Err(error) => return report(&error.into()),
    };
    let world = universe.world();
    let take_part = || {
        let group = Group::join(&world)?;
        let job = group.agree(job.map_err(|error| {
            Error::invalid(error.to_string().trim_start_matches("error: ").trim_end())
        }))?;
        group.require_same(&[("the subcommand", &job.name_and_flags().0)])?;
        let junit = group.agree(junit.as_ref().map_err(|it| Error::invalid(format!("{it:#}"))))?;
        let registry = group.agree(registry(plugin_path))?;
        let mut session = Session::new(group, registry, &watchdog);
        match job {
            Job::Run(args) => run::run(args, &mut session).map(|()| true),
            Job::Devices(args) => devices::run(args, &mut session).map(|()| true),
            Job::Conform(args) => conform::run(args, &mut session, junit.as_ref()),
            Job::Bench(args) => bench::run(args, &mut session),
        }
    };
    let outcome = take_part();
    if let (Err(error), 0) = (&outcome, mpi::traits::Communicator::rank(&world)) {
        report(error);
    }
    watchdog.expect("the other ranks to end");
    if outcome.is_ok_and(|success| success) { ExitCode::SUCCESS } else { failure }
}
