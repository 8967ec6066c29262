//! Choosing cases and kernels.

use std::time::Instant;

use crossgemm_api::Device;
use crossgemm_api::backend::{Features, Memory};

use crate::case::{Case, Tier};
use crate::compound::{self, Compound};
use crate::outcome::{Failure, Outcome, UNFORCED};
use crate::run::Runner;
use crate::{behaviour, cases};

/// The most multiply-adds of a case that a simulator gets, beyond the quick ones.
const SIMULATOR_WORK: usize = 1 << 23;
/// The most multiply-adds of a case that every other device gets.
const COMMON_WORK: usize = 1 << 26;
/// A larger case runs where it is estimated to take no longer than this.
pub(crate) const LARGE_SECONDS: f64 = 0.004;

/// Something that happened during a run. It comes from any of the suite's threads.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// The run begins.
    Started {
        /// How many [`Event::Finished`] will follow.
        cases: usize,
    },
    /// A call is about to be made. After a hang or a crash, the last one names the culprit.
    Running {
        /// The case's name.
        case: &'a str,
        /// The forced kernel, or `default`.
        kernel: &'a str,
    },
    /// A kernel failed a case.
    Failed(&'a Failure),
    /// A case has been through every kernel.
    Finished,
}

/// A selection of cases and kernels. In patterns, `*` stands for any text.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Suite {
    quick: bool,
    huge: bool,
    cases: Vec<String>,
    kernels: Vec<String>,
    skipped_kernels: Vec<String>,
    jobs: usize,
}

impl Suite {
    /// Every kernel, on every case that is not huge and that the device is fast enough for.
    pub fn new() -> Self {
        Self::default()
    }

    /// Keeps to a small ragged subset, for sanitizers and emulators.
    pub fn quick(self, quick: bool) -> Self {
        Self { quick, ..self }
    }

    /// Adds the cases that need up to 20 GiB of host memory, and those that the device is slow for.
    pub fn huge(self, huge: bool) -> Self {
        Self { huge, ..self }
    }

    /// Keeps to the cases whose name contains `pattern`, or another one given here.
    pub fn case(mut self, pattern: &str) -> Self {
        self.cases.push(format!("*{pattern}*"));
        self
    }

    /// Keeps to the kernels whose whole name matches `pattern`, or another one given here.
    /// `default` names the back end's own choice.
    pub fn kernel(mut self, pattern: &str) -> Self {
        self.kernels.push(pattern.to_owned());
        self
    }

    /// Leaves out the kernels whose whole name matches `pattern`.
    pub fn skip_kernel(mut self, pattern: &str) -> Self {
        self.skipped_kernels.push(pattern.to_owned());
        self
    }

    /// Prepares and judges this many cases at a time; 0, the default, stands for one per core.
    pub fn jobs(self, jobs: usize) -> Self {
        Self { jobs, ..self }
    }

    /// The names of the cases that `device` would get.
    pub fn list(&self, device: Device) -> Vec<String> {
        let behaviours = self.behaviours().map(|behaviour| behaviour.name.to_owned());
        let compounds = self.compounds(device).0.into_iter().map(|case| case.name());
        self.select(device).0.iter().map(Case::name).chain(compounds).chain(behaviours).collect()
    }

    /// Runs the selection. It goes on after a failure, unless the device stops answering.
    pub fn run(&self, device: Device) -> Outcome {
        self.run_with(device, &|_| {})
    }

    /// Like [`Suite::run`], and tells `observe` how it goes.
    pub fn run_with(&self, device: Device, observe: &(dyn Fn(Event) + Sync)) -> Outcome {
        let start = Instant::now();
        let mut problems = Vec::new();
        let mut kernels = device.kernels().unwrap_or_else(|error| {
            problems.push(format!("cannot list the kernels: {error}"));
            Vec::new()
        });
        kernels.insert(0, UNFORCED.to_owned());
        let known = kernels.join(", ");
        kernels.retain(|name| selects(&self.kernels, name));
        kernels.retain(|name| !self.skipped_kernels.iter().any(|skip| matches(skip, name)));

        let ((mut cases, left_out), (mut compounds, also_left_out)) =
            (self.select(device), self.compounds(device));
        let mut behaviours: Vec<_> = self.behaviours().collect();
        if kernels.is_empty() {
            problems.push(format!("no kernel matches; there are {known}"));
            (cases, compounds, behaviours) = Default::default();
        }
        let count = cases.len() + compounds.len() + behaviours.len();
        observe(Event::Started { cases: count });

        let (huge, cases): (Vec<_>, Vec<_>) = cases.into_iter().partition(|c| c.tier == Tier::Huge);
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let runner = Runner::new(device, &kernels, observe);
        // More workers than this only queue for the device, each holding a case's memory.
        let jobs = if self.jobs == 0 { cores.min(32) } else { self.jobs };
        runner.each(&cases, jobs, Runner::case);
        runner.each(&compounds, jobs, Runner::compound);
        behaviours.into_iter().for_each(|behaviour| runner.behaviour(behaviour, self.quick));
        runner.each(&huge, 1, Runner::case);

        let (mut kernels, lost) = runner.finish();
        if let Some(failure) = lost {
            problems.push(format!("the device stopped answering, which ended the run: {failure}"));
        } else if self.cases.is_empty() {
            kernels.iter_mut().for_each(|kernel| kernel.require_a_case());
        }
        let seconds = start.elapsed().as_secs_f64();
        Outcome::new(device, kernels, [count, left_out + also_left_out], problems, seconds)
    }

    fn behaviours(&self) -> impl Iterator<Item = &'static behaviour::Behaviour> {
        let wanted = selects(&self.kernels, UNFORCED);
        behaviour::ALL.iter().filter(move |it| wanted && selects(&self.cases, it.name))
    }

    /// As [`Suite::select`]. The large ones are for real devices that take groups themselves.
    fn compounds(&self, device: Device) -> (Vec<Compound>, usize) {
        let (mut cases, library) = (compound::all(), device.library());
        cases.retain(|case| (case.is_quick || !self.quick) && selects(&self.cases, &case.name()));
        let (wanted, most) =
            (cases.len(), if library.is_explicit_only() { SIMULATOR_WORK } else { COMMON_WORK });
        let takes_groups = library.features().contains(Features::GROUPED);
        let is_fast = self.huge || (takes_groups && !library.is_explicit_only());
        cases.retain(|case| is_fast || case.is_quick || case.work() <= most);
        let left_out = wanted - cases.len();
        (cases, left_out)
    }

    /// The cases, and the number of others that `device` is too slow for.
    fn select(&self, device: Device) -> (Vec<Case>, usize) {
        let mut cases = cases::all();
        cases.retain(|case| match case.tier {
            Tier::Quick => true,
            Tier::Standard => !self.quick,
            Tier::Huge => self.huge,
        });
        cases.retain(|case| self.cases.is_empty() || selects(&self.cases, &case.name()));
        let wanted = cases.len();
        cases.retain(|case| self.huge || is_affordable(case, device));
        // Each kernel meets the small cases first, whose failures are the easiest to read.
        cases.sort_by_key(|case| case.tier);
        let left_out = wanted - cases.len();
        (cases, left_out)
    }
}

fn is_affordable(case: &Case, device: Device) -> bool {
    if device.library().is_explicit_only() {
        return case.tier == Tier::Quick || case.work() <= SIMULATOR_WORK;
    }
    let is_fast_in = |memory| {
        let estimate = case.spec(memory).and_then(|spec| device.estimate(&spec));
        estimate.is_ok_and(|estimate| estimate.seconds() <= LARGE_SECONDS)
    };
    case.work() <= COMMON_WORK || is_fast_in(Memory::Device) || is_fast_in(Memory::Host)
}

fn selects(patterns: &[String], name: &str) -> bool {
    patterns.is_empty() || patterns.iter().any(|pattern| matches(pattern, name))
}

fn matches(pattern: &str, name: &str) -> bool {
    let Some((head, rest)) = pattern.split_once('*') else { return pattern == name };
    let (middle, tail) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inner = name.strip_prefix(head).and_then(|name| name.strip_suffix(tail));
    let find = |name, part| str::split_once(name, part).map(|(_, after)| after);
    inner.and_then(|inner| middle.split('*').try_fold(inner, find)).is_some()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_star_stands_for_any_text() {
        for pattern in ["wgmma-128", "*", "wg*", "*128", "w*m*-*8", "*mma*", "wgmma-128*"] {
            assert!(super::matches(pattern, "wgmma-128"), "{pattern}");
        }
        for pattern in ["", "wgmma", "mma*", "*12", "wgmma-1*128", "*8*w*"] {
            assert!(!super::matches(pattern, "wgmma-128"), "{pattern}");
        }
    }

    #[test]
    fn every_case_has_a_name_of_its_own() {
        let products = crate::cases::all().into_iter().map(|case| case.name());
        let compounds = crate::compound::all().into_iter().map(|case| case.name());
        let behaviours = crate::behaviour::ALL.iter().map(|it| it.name.to_owned());
        let mut names = std::collections::HashSet::new();
        for name in products.chain(compounds).chain(behaviours) {
            assert!(names.insert(name.clone()), "{name}");
        }
    }
}
