//! The `crossgemm` command.

mod bench;
mod conform;
mod devices;
mod inspect;
mod plan;
mod run;
mod target;
mod warm;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};
use crossgemm::Registry;
use crossgemm_command::junit::JunitFile;
use crossgemm_command::output;

/// The CUDA driver's work queues. Each takes 10 MiB of host memory, and one product needs few.
const CUDA_QUEUES: &str = "CUDA_DEVICE_MAX_CONNECTIONS";

/// Multiplies matrices on an NVIDIA GPU, an Ascend NPU or the CPU.
#[derive(Parser)]
#[command(version, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,

    /// A plugin, or a folder of them, to search before the usual places; may be repeated
    #[arg(long, global = true, value_name = "PATH", display_order = 100)]
    plugin_path: Vec<PathBuf>,
}

#[derive(Subcommand)]
enum Command {
    /// Multiply two arrays from .npy, .npz, safetensors or GGUF files
    Run(Box<run::Args>),
    /// List the tensors of a model or a .npz file, with their shapes, formats and sizes
    Inspect(inspect::Args),
    /// List what was found, where it came from, and why anything was rejected
    Devices(devices::Args),
    /// Check every kernel of every device against known results
    Conform(conform::Args),
    /// Time a list of shapes on one device
    Bench(bench::Args),
    /// Show how a product would run; needs no hardware
    Plan(plan::Args),
    /// Compile the kernels ahead of their first use; needs no hardware
    Warm(warm::Args),
}

fn main() -> ExitCode {
    let cli = Cli::try_parse_from(std::env::args_os().map(without_leading_hyphen));
    let cli = cli.inspect_err(JunitFile::fail_usage).unwrap_or_else(|error| error.exit());
    if matches!(cli.command, Command::Run(_)) && std::env::var_os(CUDA_QUEUES).is_none() {
        // SAFETY: no other thread has started, and no plugin is loaded.
        unsafe { std::env::set_var(CUDA_QUEUES, "2") };
    }
    let junit = match &cli.command {
        Command::Conform(args) => args.junit.as_deref().map(JunitFile::begin).transpose(),
        _ => Ok(None),
    };
    let outcome = junit.and_then(|junit| {
        let junit = junit.as_ref();
        dispatch(cli, junit).inspect_err(|error| junit.iter().for_each(|junit| junit.fail(error)))
    });
    outcome.unwrap_or_else(|error| {
        output::note(format_args!("error: {error:#}"));
        ExitCode::FAILURE
    })
}

/// `-:NAME` is a tensor in standard input, but would be parsed as flags.
fn without_leading_hyphen(word: OsString) -> OsString {
    let name = word.to_str().and_then(|word| word.strip_prefix("-:"));
    name.map(|name| format!("/dev/stdin:{name}").into()).unwrap_or(word)
}

fn dispatch(cli: Cli, junit: Option<&JunitFile>) -> Result<ExitCode> {
    // SAFETY: whoever runs the command chooses its plugins, as they do its other libraries.
    let registry = unsafe { Registry::with_plugins(&cli.plugin_path) };
    for rejection in registry.rejections() {
        let is_named = cli.plugin_path.iter().any(|path| path == rejection.path());
        match cli.command {
            Command::Devices(_) => {}
            _ if is_named => return Err(rejection.error().clone().into()),
            Command::Conform(_) => {}
            _ => output::note(format_args!("warning: {}", rejection.error())),
        }
    }
    match cli.command {
        Command::Run(args) => run::run(&args, registry)?,
        Command::Inspect(args) => inspect::run(&args)?,
        Command::Devices(args) => devices::run(&args, registry)?,
        Command::Conform(args) => return conform::run(&args, registry, junit),
        Command::Bench(args) => bench::run(&args, registry)?,
        Command::Plan(args) => plan::run(&args, registry)?,
        Command::Warm(args) => warm::run(&args, registry)?,
    }
    Ok(ExitCode::SUCCESS)
}
