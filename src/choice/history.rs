//! What earlier calls taught about the devices' estimates and health.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use super::{Verdict, items};
use crate::backend::{Estimate, Spec};
use crate::{DType, Device, Error, ErrorKind, Precision};

/// A correction is fixed after this many timed calls: the fewest once they add up to
/// [`SETTLING_SECONDS`], or else the most. Fixing it keeps a steady workload on one device.
const SAMPLES: RangeInclusive<usize> = 3..=128;

/// Short calls need this long to reach their pace: threads wake, and pages and caches fill.
const SETTLING_SECONDS: f64 = 1.6e-2;

/// An estimate that is not yet measured counts as this share of itself, so that a close rival of
/// the chosen device gets its turn to be timed.
const EXPLORATION_FACTOR: f64 = 0.6;

/// A device that fails is passed over for the shortest of these times, and twice as long after each
/// further failure, up to the longest.
const BACKOFF: RangeInclusive<Duration> = Duration::from_secs(1)..=Duration::from_secs(64);

/// A backoff also lasts this many times as long as the failed call, which bounds the time lost.
const BACKOFF_PER_LOSS: u32 = 20;

/// A decline that is this quick speaks of the call and not of the device, which stays in use.
const QUICK_DECLINE: Duration = Duration::from_millis(10);

/// Calls that are alike: device, type, precision, threads, and each size to a power of two.
type Class = (&'static str, DType, Precision, usize, [u32; 4]);

#[derive(Debug, Default)]
pub(super) struct History(Mutex<Records>);

#[derive(Debug, Default)]
struct Records {
    /// Seconds of all the calls that were timed.
    spent: f64,
    /// Per device, the seconds lost by avoiding its start-up.
    startup_credit: HashMap<&'static str, f64>,
    corrections: HashMap<Class, Correction>,
    /// The devices whose last call failed.
    backoffs: HashMap<&'static str, Backoff>,
}

#[derive(Debug)]
struct Backoff {
    until: Instant,
    length: Duration,
    cause: Error,
}

/// The ratio of a class's time to its estimate.
#[derive(Debug)]
enum Correction {
    Timing { ratios: Vec<f64>, seconds: f64 },
    Fixed(f64),
}

impl Default for Correction {
    fn default() -> Self {
        Self::Timing { ratios: Vec::new(), seconds: 0.0 }
    }
}

impl Correction {
    fn add(&mut self, taken: f64, estimated: f64) {
        let Self::Timing { ratios, seconds } = self else { return };
        ratios.push(taken / estimated);
        // The first call may pay for starting threads, which says nothing of how settled they are.
        *seconds += if ratios.len() > 1 { taken } else { 0.0 };
        let enough = if *seconds < SETTLING_SECONDS { SAMPLES.end() } else { SAMPLES.start() };
        if ratios.len() >= *enough {
            // The lower quartile passes over slow first calls, and over a lucky one.
            ratios.sort_by(f64::total_cmp);
            *self = Self::Fixed(ratios[ratios.len() / 4]);
        }
    }
}

fn class(spec: &Spec, device: Device) -> Class {
    let sizes = [items(spec), spec.m(), spec.n(), spec.k()].map(usize::leading_zeros);
    (device.name(), spec.a().dtype(), spec.precision(), spec.threads(), sizes)
}

impl History {
    /// The records, unless they stay locked, as they may for ever in the child of a fork.
    fn records(&self) -> Option<MutexGuard<'_, Records>> {
        (0..100).find_map(|_| {
            let records = self.0.try_lock().ok();
            records.or_else(|| {
                std::thread::yield_now();
                None
            })
        })
    }

    pub fn spent(&self) -> f64 {
        self.records().map_or(0.0, |records| records.spent)
    }

    /// Puts the cheapest device first, and those that cannot take the call last.
    pub fn sort(&self, spec: &Spec, verdicts: &mut [Verdict]) {
        let (records, none) = (self.records(), Records::default());
        let records = records.as_deref().unwrap_or(&none);
        let cost = |verdict: &Verdict| {
            let Some((device, estimate)) = verdict.able() else { return f64::INFINITY };
            let factor = match records.corrections.get(&class(spec, device)) {
                Some(&Correction::Fixed(ratio)) => ratio,
                _ => EXPLORATION_FACTOR,
            };
            let credit = records.startup_credit.get(device.name()).unwrap_or(&0.0);
            (estimate.seconds() * factor + (estimate.startup_seconds() - credit).max(0.0))
                .min(f64::MAX)
        };
        verdicts.sort_by(|x, y| cost(x).total_cmp(&cost(y)));
    }

    pub fn is_in_backoff(&self, device: Device) -> bool {
        let until = self.records().and_then(|it| Some(it.backoffs.get(device.name())?.until));
        until.is_some_and(|until| until > Instant::now())
    }

    /// Rules out the devices in backoff, and puts them last, unless no other can take the call.
    pub fn apply_backoff(&self, verdicts: &mut [Verdict]) {
        let Some(records) = self.records().filter(|it| !it.backoffs.is_empty()) else { return };
        let now = Instant::now();
        let backoff = |verdict: &Verdict| {
            records.backoffs.get(verdict.device()?.name()).filter(|backoff| backoff.until > now)
        };
        if verdicts.iter().any(|verdict| verdict.able().is_some() && backoff(verdict).is_none()) {
            for verdict in verdicts.iter_mut() {
                if let Some(Backoff { until, cause, .. }) = backoff(verdict) {
                    let left = (*until - now).as_secs_f64();
                    let why = format!("{cause}; it is tried again in {left:.1} s");
                    verdict.rule_out(Error::new(cause.kind(), why));
                }
            }
            verdicts.sort_by_key(|verdict| verdict.able().is_none());
        }
    }

    /// Notes that `device` failed a call after `lost`, and begins its backoff.
    pub fn record_failure(&self, device: Device, cause: &Error, lost: Duration) {
        if cause.kind() == ErrorKind::Unsupported && lost < QUICK_DECLINE {
            return;
        }
        let Some(mut records) = self.records() else { return };
        let doubled = records.backoffs.get(device.name()).map(|last| 2 * last.length);
        let length =
            doubled.unwrap_or(*BACKOFF.start()).min(*BACKOFF.end()).max(BACKOFF_PER_LOSS * lost);
        let backoff = Backoff { until: Instant::now() + length, length, cause: cause.clone() };
        records.backoffs.insert(device.name(), backoff);
    }

    /// Ends every backoff, and returns how long the longest was to be.
    #[cfg(test)]
    pub fn end_backoffs(&self) -> Option<Duration> {
        let mut records = self.records()?;
        records.backoffs.values_mut().for_each(|backoff| backoff.until = Instant::now());
        records.backoffs.values().map(|backoff| backoff.length).max()
    }

    /// Notes that the call took `seconds` on `device`, which was preferred to `rivals`.
    pub fn record(
        &self,
        spec: &Spec,
        device: Device,
        estimate: Estimate,
        seconds: f64,
        rivals: &[Verdict],
    ) {
        let Some(mut records) = self.records() else { return };
        records.spent += seconds;
        records.backoffs.remove(device.name());
        if estimate.startup_seconds() > 0.0 {
            records.startup_credit.remove(device.name());
            return;
        }
        for (rival, theirs) in rivals.iter().filter_map(Verdict::able) {
            if theirs.startup_seconds() > 0.0 && theirs.seconds() < seconds {
                *records.startup_credit.entry(rival.name()).or_default() +=
                    seconds - theirs.seconds();
            }
        }
        if estimate.seconds().is_normal() {
            let correction = records.corrections.entry(class(spec, device)).or_default();
            correction.add(seconds, estimate.seconds());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The calls that it takes to fix a correction, and its value.
    fn settle(estimate: f64, time_of: impl Fn(usize) -> f64) -> (usize, f64) {
        let mut correction = Correction::default();
        let fixed = (0..1000).find_map(|call| {
            correction.add(time_of(call), estimate);
            if let Correction::Fixed(ratio) = correction { Some((call + 1, ratio)) } else { None }
        });
        fixed.unwrap()
    }

    #[test]
    fn short_calls_are_judged_by_their_steady_pace() {
        let waking = |call| [9e-3, 3e-4, 2e-4, 1e-4].get(call).copied().unwrap_or(2e-5);
        assert_eq!(settle(1e-5, waking), (128, 2.0));
        let lucky_once = |call| if call == 7 { 1e-5 } else { 2e-4 };
        assert_eq!(settle(1e-4, lucky_once).1, 2.0);
    }

    #[test]
    fn long_calls_are_judged_by_the_fastest_of_three() {
        assert_eq!(settle(0.5, |call| [4.0, 1.0, 1.5][call]), (3, 2.0));
    }
}
