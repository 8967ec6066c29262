//! How `Gemm::auto()` picks a device.
//!
//! A call goes to the device with the lowest estimate. A one-off cost (looking for devices, opening
//! a context, compiling) is paid once the time lost by avoiding it has grown as large, so a short
//! run never pays it and a long one loses no more than that cost again.
//!
//! Opening a device can cost a context and a self-test, and every rank of a job may see every card.
//! So of each back end only the first device that works is weighed, and the next when that fails.
//!
//! A call that fails moves on to the next device if its C is still of use. The device that failed
//! then gets an exponential backoff, so that a full card costs little and is used again once it has
//! room.

mod history;
#[cfg(test)]
mod tests;
mod verdict;

use std::time::Instant;

use history::History;
use once_cell::race::OnceBox;
pub use verdict::Verdict;

use crate::backend::{Operand, Role, Spec};
use crate::discovery::Found;
use crate::{DType, Device, Error, ErrorKind, Layout, Library, Mixture, Report, Result};

/// The back end that small calls go to.
const HOST: &str = "cpu";

/// Multiply-adds that one core does in less time than any round trip to an accelerator.
const SMALL: usize = 1 << 19;

/// No round trip to an accelerator is this short, and weighing the devices would show in it.
const BRIEF_SECONDS: f64 = 2e-5;

/// How far to look for devices.
#[derive(Clone, Copy, PartialEq)]
enum Reach {
    /// The first working device of each back end that can be probed in these seconds and the call's.
    Within(f64),
    /// Every device there is.
    All,
}

const EVERY_BACK_END: Reach = Reach::Within(f64::INFINITY);

#[derive(Debug)]
pub(crate) struct Chooser {
    /// The host's back end comes first, so its estimate is known before others are looked for.
    libraries: Vec<Library>,
    rejected_plugins: Vec<String>,
    forbid_cpu: bool,
    host: OnceBox<Option<Device>>,
    history: History,
}

impl Chooser {
    pub fn new(found: &Found, forbid_cpu: bool) -> Self {
        let mut libraries = found.libraries.clone();
        libraries.sort_by_key(|library| library.name() != HOST);
        let rejected_plugins = found.rejections.iter().map(|r| r.error().to_string()).collect();
        let (host, history) = Default::default();
        Self { libraries, rejected_plugins, forbid_cpu, host, history }
    }

    /// The host, if the call is too small to be worth asking other devices.
    #[inline]
    fn host_for_small(&self, spec: &Spec) -> Option<Device> {
        // A thin product costs about as much as one 8 wide: it is bound by memory.
        let sides = [spec.m(), spec.n(), spec.k()].map(|side| side.max(8));
        let small = sides.into_iter().fold(items(spec), usize::saturating_mul) <= SMALL;
        self.host().filter(|&host| small || self.is_brief(host, spec))
    }

    /// Whether the host has rivals, and expects to finish before one could answer.
    fn is_brief(&self, host: Device, spec: &Spec) -> bool {
        self.only_device().is_none()
            && host.estimate(spec).is_ok_and(|estimate| estimate.seconds() <= BRIEF_SECONDS)
    }

    /// The CPU, if there is one and it may be used.
    #[inline]
    pub fn host(&self) -> Option<Device> {
        *self.host.get_or_init(|| {
            let host = self.libraries.first().filter(|first| first.name() == HOST);
            Box::new(host.filter(|_| !self.forbid_cpu).and_then(|host| host.device(0).ok()))
        })
    }

    /// Launches a product of host operands on the best device, and on the next for as long as they
    /// fail and leave its C of use.
    #[inline]
    pub fn run(
        &self,
        spec: &Spec,
        mut launch: impl FnMut(Device) -> Result<Report>,
    ) -> Result<Report> {
        if spec.batch_invariant() {
            let verdicts = self.in_fixed_order(spec);
            let first = verdicts.first().and_then(Verdict::device);
            return launch(first.ok_or_else(|| self.no_device(Vec::new(), &verdicts))?);
        }
        match self.host_for_small(spec).map(&mut launch) {
            Some(Err(error)) if can_move(spec, &error) => {}
            Some(outcome) => return outcome,
            None => {}
        }
        self.run_ranked(spec, &mut launch)
    }

    /// The same for a layer, whose first product stands for it. Its output is never read.
    pub fn mix(&self, mixture: &mut Mixture) -> Result<Report> {
        self.run(&mixture.spec()?, |device| device.launch_mixture(mixture))
    }

    fn run_ranked(
        &self,
        spec: &Spec,
        launch: &mut dyn FnMut(Device) -> Result<Report>,
    ) -> Result<Report> {
        // Most nodes have one device, and then there is nothing to weigh or to remember.
        if let Some(device) = self.only_device() {
            return launch(device);
        }
        let mut failures: Vec<(Device, Error)> = Vec::new();
        // The last resort is to look for every device, and to ask the devices in backoff.
        for last_resort in [false, true] {
            let verdicts =
                if last_resort { self.rank(spec, Reach::All) } else { self.rank_now(spec) };
            for (device, estimate) in verdicts.iter().filter_map(Verdict::able) {
                if failures.iter().any(|(other, _)| *other == device) {
                    continue;
                }
                let start = Instant::now();
                let outcome = launch(device);
                let taken = start.elapsed();
                let Err(error) = outcome else {
                    self.history.record(spec, device, estimate, taken.as_secs_f64(), &verdicts);
                    return outcome;
                };
                if device.library().name() != HOST {
                    tracing::debug!(%error, "a device failed a call");
                    self.history.record_failure(device, &error, taken);
                }
                if !can_move(spec, &error) {
                    return Err(error);
                }
                failures.push((device, error));
            }
        }
        let failures = failures.into_iter().map(|(_, error)| error).collect();
        Err(self.no_device(failures, &self.rank(spec, Reach::All)))
    }

    /// The verdicts for a batch-invariant call, whose device may depend neither on its size nor on
    /// what happened before. The first device that can take it does, and that is the host if it can.
    fn in_fixed_order(&self, spec: &Spec) -> Vec<Verdict> {
        let on_host = self.host().map(|host| Verdict::required(host, spec));
        if let Some(verdict) = on_host.filter(Verdict::is_chosen) {
            return vec![verdict];
        }
        let mut verdicts = self.ask(spec, EVERY_BACK_END);
        if verdicts.iter().all(|verdict| verdict.able().is_none()) {
            verdicts = self.ask(spec, Reach::All);
        }
        verdicts.sort_by_key(|verdict| verdict.able().is_none());
        verdicts
    }

    /// The host, once every other back end is known to have no device.
    fn only_device(&self) -> Option<Device> {
        let (host, others) = self.libraries.split_first()?;
        let absent = |other: &Library| {
            other.is_explicit_only() || (other.probe_seconds().is_none() && !other.has_devices())
        };
        let alone = host.name() == HOST && !self.forbid_cpu && others.iter().all(absent);
        alone.then(|| host.device(0).ok())?
    }

    pub fn explain(&self, spec: &Spec) -> Vec<Verdict> {
        let mut verdicts;
        if spec.batch_invariant() {
            verdicts = self.in_fixed_order(spec);
        } else {
            verdicts = self.rank_now(spec);
            let small = self.host_for_small(spec);
            verdicts.sort_by_key(|verdict| small.is_none() || verdict.device() != small);
        }
        if let Some(first) = verdicts.first_mut() {
            first.choose();
        }
        verdicts
    }

    /// The device with the lowest estimate for a large resident product, of f16 if any takes that.
    pub fn fastest(&self) -> Result<Device> {
        let mut verdicts = Vec::new();
        for dtype in [DType::F16, DType::F32, DType::BF16, DType::F64, DType::I8] {
            let square = |dtype| Operand::new(dtype, Layout::row_major(4096, 4096));
            let spec = Spec::from_operands(square(dtype), square(dtype), square(dtype.output()))?;
            verdicts = self.rank(&spec, EVERY_BACK_END);
            let able = verdicts.iter().filter_map(Verdict::able);
            if let Some((best, _)) = able.min_by(|x, y| x.1.seconds().total_cmp(&y.1.seconds())) {
                return Ok(best);
            }
        }
        Err(self.no_device(Vec::new(), &verdicts))
    }

    /// The devices that calls go to while none fails.
    pub fn candidates(&self) -> Vec<Device> {
        let allowed =
            |it: &&Library| !(it.is_explicit_only() || self.forbid_cpu && it.name() == HOST);
        self.libraries
            .iter()
            .filter(allowed)
            .filter_map(|&library| open_devices(library).next())
            .collect()
    }

    /// The verdicts as things stand: without slow probes, and without the devices in backoff.
    fn rank_now(&self, spec: &Spec) -> Vec<Verdict> {
        let mut verdicts = self.rank(spec, Reach::Within(self.history.spent()));
        self.history.apply_backoff(&mut verdicts);
        verdicts
    }

    /// A verdict on every device, cheapest first.
    fn rank(&self, spec: &Spec, reach: Reach) -> Vec<Verdict> {
        let mut verdicts = self.ask(spec, reach);
        self.history.sort(spec, &mut verdicts);
        verdicts
    }

    /// A verdict on every device within reach, and on each back end for those that are not.
    fn ask(&self, spec: &Spec, reach: Reach) -> Vec<Verdict> {
        let probe_budget = if let Reach::Within(seconds) = reach { seconds } else { f64::INFINITY };
        let mut verdicts = Vec::new();
        let mut best = f64::INFINITY;
        for &library in &self.libraries {
            let passed = |why: &str| Verdict::passed(library, why.to_owned());
            if library.is_explicit_only() {
                verdicts.push(passed("runs only when asked for by name"));
            } else if self.forbid_cpu && library.name() == HOST {
                verdicts.push(passed("CROSSGEMM_REQUIRE_ACCELERATOR forbids it"));
            } else if library.probe_seconds().is_some_and(|seconds| seconds > probe_budget + best) {
                verdicts
                    .push(passed("not looked for yet: that takes longer than all the work so far"));
            } else {
                let count = library.device_count().unwrap_or(1);
                for ordinal in 0..count {
                    let verdict = Verdict::ask(library, ordinal, spec);
                    best =
                        verdict.able().map_or(best, |(_, estimate)| best.min(estimate.seconds()));
                    let works = verdict.device().map_or_else(
                        || verdict.is_unsupported() && library.device(ordinal).is_ok(),
                        |device| !self.history.is_in_backoff(device),
                    );
                    verdicts.push(verdict);
                    if works && reach != Reach::All && ordinal + 1 < count {
                        verdicts
                            .push(passed("its further devices are used only if that one fails"));
                        break;
                    }
                }
            }
        }
        verdicts
    }

    /// The error when no device ran a call. It has the kind of the first real failure, if any.
    fn no_device(&self, failures: Vec<Error>, verdicts: &[Verdict]) -> Error {
        let unsupported = !failures.is_empty() || verdicts.iter().any(Verdict::is_unsupported);
        let otherwise = if unsupported { ErrorKind::Unsupported } else { ErrorKind::Unavailable };
        let real = failures.iter().map(Error::kind).find(|kind| *kind != ErrorKind::Unsupported);
        let kind = real.unwrap_or(otherwise);
        let unable = verdicts.iter().filter(|verdict| verdict.able().is_none());
        let mut reasons: Vec<_> = failures.iter().map(Error::to_string).collect();
        reasons.extend(unable.map(Verdict::to_string).chain(self.rejected_plugins.iter().cloned()));
        if self.libraries.is_empty() {
            reasons
                .push("this build has no back end; point CROSSGEMM_PLUGIN_PATH at plugins".into());
        }
        Error::new(kind, format!("no device can run this product:\n  {}", reasons.join("\n  ")))
    }
}

/// Whether another device can redo a failed call: its C is as it was, or is not read.
fn can_move(spec: &Spec, error: &Error) -> bool {
    error.output_untouched() || !spec.reads(Role::C)
}

/// The products along both batch axes.
fn items(spec: &Spec) -> usize {
    spec.outer_batch().saturating_mul(spec.batch())
}

/// The devices of `library` that open.
pub(crate) fn open_devices(library: Library) -> impl Iterator<Item = Device> {
    (0..library.device_count().unwrap_or(0)).filter_map(move |at| library.device(at).ok())
}
