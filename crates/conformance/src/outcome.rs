//! What a run found.

use std::collections::BTreeMap;
use std::fmt;
use std::time::{Duration, SystemTime};

use crossgemm_api::{Device, Error};

/// Stands for the back end's own choice where a kernel's name would.
pub(crate) const UNFORCED: &str = "default";

/// The failures that are kept for each kernel and group of cases; the rest are only counted.
const KEPT: usize = 8;

/// One kernel's failure on one case.
#[derive(Clone, Debug)]
pub struct Failure {
    kernel: String,
    case: String,
    message: String,
}

impl Failure {
    pub(crate) fn new(kernel: &str, case: &str, message: &str) -> Self {
        Self { kernel: kernel.to_owned(), case: case.to_owned(), message: message.to_owned() }
    }

    /// The forced kernel, or `default` for the back end's own choice.
    pub fn kernel(&self) -> &str {
        &self.kernel
    }

    /// The case's name.
    pub fn case(&self) -> &str {
        &self.case
    }

    /// The first wrong element and the extent of the damage, or the back end's error.
    pub fn message(&self) -> &str {
        &self.message
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {}: {}", self.kernel, self.case, self.message)
    }
}

/// How one kernel did on one group of cases.
#[derive(Clone, Debug, Default)]
pub(crate) struct Tally {
    pub passed: usize,
    pub failed: usize,
    pub declined: usize,
    pub failures: Vec<Failure>,
    /// Why the first declined case was.
    pub reason: Option<String>,
}

/// How one kernel did.
#[derive(Clone, Debug)]
pub struct KernelOutcome {
    name: String,
    pub(crate) groups: BTreeMap<String, Tally>,
}

impl KernelOutcome {
    pub(crate) fn new(name: &str) -> Self {
        Self { name: name.to_owned(), groups: BTreeMap::new() }
    }

    fn group(&mut self, group: &str) -> &mut Tally {
        self.groups.entry(group.to_owned()).or_default()
    }

    pub(crate) fn pass(&mut self, group: &str) {
        self.group(group).passed += 1;
    }

    pub(crate) fn decline(&mut self, group: &str, error: &Error) {
        let tally = self.group(group);
        tally.declined += 1;
        tally.reason.get_or_insert_with(|| error.to_string());
    }

    pub(crate) fn fail(&mut self, group: &str, failure: Failure) {
        let tally = self.group(group);
        tally.failed += 1;
        if tally.failures.len() < KEPT {
            tally.failures.push(failure);
        }
    }

    /// Fails a kernel that computed nothing. Empty cases and some behaviours pass without a product.
    pub(crate) fn require_a_case(&mut self) {
        let mut tallies =
            self.groups.iter().filter(|(group, _)| !["empty", "behaviour"].contains(&&group[..]));
        if tallies.all(|(_, tally)| tally.passed + tally.failed == 0) {
            let reason = self.groups.values().find_map(|tally| tally.reason.as_deref());
            let message = format!("ran no case ({})", reason.unwrap_or("none was offered"));
            self.fail("coverage", Failure::new(&self.name, "coverage", &message));
        }
    }

    /// The forced kernel, or `default` for the back end's own choice.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The cases that it got right.
    pub fn passed(&self) -> usize {
        self.groups.values().map(|tally| tally.passed).sum()
    }

    /// The cases that it got wrong.
    pub fn failed(&self) -> usize {
        self.groups.values().map(|tally| tally.failed).sum()
    }

    /// The cases that it declined as unsupported.
    pub fn skipped(&self) -> usize {
        self.groups.values().map(|tally| tally.declined).sum()
    }

    /// Its first few failures in each group of cases.
    pub fn failures(&self) -> impl Iterator<Item = &Failure> {
        self.groups.values().flat_map(|tally| &tally.failures)
    }
}

/// How one device did. `Display` prints a line per kernel, and a failure from each failed group.
#[derive(Clone, Debug)]
#[must_use]
pub struct Outcome {
    device: Device,
    kernels: Vec<KernelOutcome>,
    cases: usize,
    left_out: usize,
    problems: Vec<String>,
    seconds: f64,
    host: String,
    ended: SystemTime,
}

impl Outcome {
    pub(crate) fn new(
        device: Device,
        kernels: Vec<KernelOutcome>,
        [cases, left_out]: [usize; 2],
        problems: Vec<String>,
        seconds: f64,
    ) -> Self {
        let (host, ended) =
            (gethostname::gethostname().to_string_lossy().into(), SystemTime::now());
        let mut outcome = Self { device, kernels, cases, left_out, problems, seconds, host, ended };
        if outcome.passed() + outcome.failed() == 0 && outcome.problems.is_empty() {
            outcome.problems.push("no case ran".to_owned());
        }
        outcome
    }

    /// Whether cases ran and all passed.
    pub fn is_success(&self) -> bool {
        self.failed() == 0 && self.problems.is_empty()
    }

    /// The device.
    pub fn device(&self) -> Device {
        self.device
    }

    /// Each kernel that was selected, after `default`, the back end's own choice.
    pub fn kernels(&self) -> &[KernelOutcome] {
        &self.kernels
    }

    /// The cases that were selected.
    pub fn cases(&self) -> usize {
        self.cases
    }

    /// The further cases that the device is too slow for; [`Suite::huge`](crate::Suite::huge) runs
    /// them.
    pub fn left_out(&self) -> usize {
        self.left_out
    }

    /// The runs of a kernel on a case that were right.
    pub fn passed(&self) -> usize {
        self.kernels.iter().map(KernelOutcome::passed).sum()
    }

    /// The runs that were wrong.
    pub fn failed(&self) -> usize {
        self.kernels.iter().map(KernelOutcome::failed).sum()
    }

    /// The runs that were declined as unsupported.
    pub fn skipped(&self) -> usize {
        self.kernels.iter().map(KernelOutcome::skipped).sum()
    }

    /// The first few failures of each kernel in each group of cases.
    pub fn failures(&self) -> impl Iterator<Item = &Failure> {
        self.kernels.iter().flat_map(KernelOutcome::failures)
    }

    /// What kept the run from being whole: a lost device, or a selection that matches nothing.
    pub fn problems(&self) -> &[String] {
        &self.problems
    }

    /// How long the run took.
    pub fn seconds(&self) -> f64 {
        self.seconds
    }

    /// The name of the host that it ran on.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// When it started, in UTC, such as `2026-03-01T09:30:00Z`.
    pub fn time(&self) -> String {
        let started = self.ended - Duration::from_secs_f64(self.seconds);
        humantime::format_rfc3339_seconds(started.max(SystemTime::UNIX_EPOCH)).to_string()
    }

    /// The version of crossgemm whose suite this is.
    pub fn version(&self) -> &'static str {
        env!("CARGO_PKG_VERSION")
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = self.kernels.iter().map(|kernel| kernel.name.len() + 2);
        let width = names.fold(self.device.name().len(), usize::max);
        writeln!(f, "{:width$}  passed  failed  skipped", self.device)?;
        for kernel in &self.kernels {
            let (passed, failed, skipped) = (kernel.passed(), kernel.failed(), kernel.skipped());
            let name = format!("  {}", kernel.name);
            write!(f, "{name:width$}  {passed:6}  {failed:6}  {skipped:7}")?;
            let failing = || kernel.groups.iter().filter(|(_, tally)| tally.failed > 0);
            for (group, Tally { passed, failed, .. }) in failing() {
                write!(f, "  {group} {failed}/{}", passed + failed)?;
            }
            writeln!(f)?;
            for failure in failing().flat_map(|(_, tally)| tally.failures.first()).take(3) {
                writeln!(f, "      {}: {}", failure.case, failure.message)?;
            }
        }
        self.problems.iter().try_for_each(|problem| writeln!(f, "  {problem}"))?;
        writeln!(f, "crossgemm {} on {} at {}", self.version(), self.host, self.time())?;
        let verdict = if self.is_success() { "passed" } else { "FAILED" };
        write!(f, "{} {verdict}: {} cases", self.device, self.cases)?;
        if self.left_out > 0 {
            write!(f, " ({} more are too large for it)", self.left_out)?;
        }
        let (passed, failed, seconds) = (self.passed(), self.failed(), self.seconds);
        write!(f, ", {passed} runs right and {failed} wrong, in {seconds:.1} s")
    }
}
