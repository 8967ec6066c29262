//! Choosing conformance cases, and reporting how they went.

use crossgemm_conformance::{KernelOutcome, Outcome, Suite};
use serde_json::json;

#[derive(clap::Args, Debug)]
pub struct Selection {
    /// Only kernels of this name, where * stands for any text and `default` for the back end's own
    /// choice; may be repeated
    #[arg(long, value_name = "PATTERN", value_delimiter = ',')]
    kernel: Vec<String>,

    /// Leave out kernels of this name; may be repeated
    #[arg(long, value_name = "PATTERN", value_delimiter = ',')]
    skip_kernel: Vec<String>,

    /// Only cases whose name contains this, where * stands for any text; may be repeated
    #[arg(long, value_name = "PATTERN", value_delimiter = ',')]
    case: Vec<String>,

    /// Only a small ragged subset, for sanitizers and emulators
    #[arg(long)]
    quick: bool,

    /// Add the cases that need up to 20 GiB of host memory, and those that a device is slow for
    #[arg(long)]
    huge: bool,

    /// Cases to prepare and judge at a time [default: one per core]
    #[arg(long, value_name = "N")]
    jobs: Option<usize>,
}

impl Selection {
    /// The suite, with this many `jobs` unless a flag says otherwise.
    pub fn suite(&self, jobs: usize) -> Suite {
        let mut suite =
            Suite::new().quick(self.quick).huge(self.huge).jobs(self.jobs.unwrap_or(jobs));
        suite = self.kernel.iter().fold(suite, |suite, pattern| suite.kernel(pattern));
        suite = self.skip_kernel.iter().fold(suite, |suite, pattern| suite.skip_kernel(pattern));
        self.case.iter().fold(suite, |suite, pattern| suite.case(pattern))
    }
}

pub fn device_json(outcome: &Outcome) -> serde_json::Value {
    let device = outcome.device();
    json!({
        "device": device.name(),
        "plugin": device.library().path().map(|path| path.to_string_lossy()),
        "host": outcome.host(),
        "version": outcome.version(),
        "backend_version": device.library().version(),
        "time": outcome.time(),
        "success": outcome.is_success(),
        "cases": outcome.cases(),
        "left_out": outcome.left_out(),
        "passed": outcome.passed(),
        "failed": outcome.failed(),
        "skipped": outcome.skipped(),
        "seconds": outcome.seconds(),
        "problems": outcome.problems(),
        "kernels": outcome.kernels().iter().map(kernel_json).collect::<Vec<_>>(),
    })
}

fn kernel_json(kernel: &KernelOutcome) -> serde_json::Value {
    let failures = kernel.failures().map(|it| json!({"case": it.case(), "message": it.message()}));
    json!({
        "kernel": kernel.name(),
        "passed": kernel.passed(),
        "failed": kernel.failed(),
        "skipped": kernel.skipped(),
        "failures": failures.collect::<Vec<_>>(),
    })
}
