//! Running cases on a device.
//!
//! Workers prepare and judge cases side by side, but only one has a call on the device at a time.
//! A fault that takes the device down is thus laid at the right kernel's door.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crossgemm_api::{Device, Error, ErrorKind};

use crate::behaviour::Behaviour;
use crate::case::{Case, Tier};
use crate::compound::{self, Compound};
use crate::outcome::{Failure, KernelOutcome, UNFORCED};
use crate::suite::Event;
use crate::trial::Trial;

/// Why a run did not pass.
pub(crate) enum Miss {
    Declined(Error),
    Failed(String),
}

impl From<Error> for Miss {
    fn from(error: Error) -> Self {
        match error.kind() {
            ErrorKind::Unsupported => Self::Declined(error),
            _ => Self::Failed(error.to_string()),
        }
    }
}

impl From<String> for Miss {
    fn from(message: String) -> Self {
        Self::Failed(message)
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) struct Runner<'a> {
    device: Device,
    kernels: &'a [String],
    observe: &'a (dyn Fn(Event) + Sync),
    tallies: Mutex<Vec<KernelOutcome>>,
    /// Held during a call. It names the call after which the device stopped answering, if any.
    call_lock: Mutex<Option<Failure>>,
    lost: AtomicBool,
}

impl<'a> Runner<'a> {
    pub fn new(device: Device, kernels: &'a [String], observe: &'a (dyn Fn(Event) + Sync)) -> Self {
        let tallies = Mutex::new(kernels.iter().map(|name| KernelOutcome::new(name)).collect());
        Self { device, kernels, observe, tallies, call_lock: Mutex::new(None), lost: false.into() }
    }

    /// The tallies, and the failure that ended the run early.
    pub fn finish(self) -> (Vec<KernelOutcome>, Option<Failure>) {
        (std::mem::take(&mut lock(&self.tallies)), lock(&self.call_lock).take())
    }

    /// Calls `run` for each of the `cases` on up to `jobs` threads, this one among them.
    pub fn each<T: Sync>(&self, cases: &[T], jobs: usize, run: impl Fn(&Self, &T) + Sync) {
        let next = AtomicUsize::new(0);
        let work = || {
            while let Some(case) = cases.get(next.fetch_add(1, Ordering::Relaxed)) {
                if self.lost.load(Ordering::Relaxed) {
                    return;
                }
                run(self, case);
                (self.observe)(Event::Finished);
            }
        };
        std::thread::scope(|scope| {
            for _ in 1..jobs.min(cases.len()) {
                // Without the thread the others do its share.
                let _ = std::thread::Builder::new().spawn_scoped(scope, work);
            }
            work();
        });
    }

    pub fn behaviour(&self, behaviour: &Behaviour, quick: bool) {
        if let Some(unforced) = self.kernels.iter().position(|name| name == UNFORCED) {
            (self.observe)(Event::Running { case: behaviour.name, kernel: UNFORCED });
            self.record(unforced, "behaviour", behaviour.name, (behaviour.run)(self.device, quick));
        }
        (self.observe)(Event::Finished);
    }

    pub fn case(&self, case: &Case) {
        // A device may have limits of size, which only the huge cases reach.
        let declared = self.device.library().features();
        let is_promised = case.tier != Tier::Huge && declared.contains(case.features());
        let (name, trial) = (case.name(), Trial::new(case, self.device));
        self.each_kernel([case.group(), &name], is_promised, trial, |trial, kernel| {
            self.attempt(case, &name, trial, kernel)
        });
    }

    pub fn compound(&self, case: &Compound) {
        let (name, trial) = (case.name(), compound::Trial::new(case, self.device));
        let is_promised = case.is_required_of(self.device);
        self.each_kernel([case.group(), &name], is_promised, trial, |trial, kernel| {
            let (ran, c) = match self.launch(&name, kernel, |forced| trial.launch(forced)) {
                Err(Miss::Declined(_)) if kernel == UNFORCED && trial.was_rightly_refused => {
                    return Ok(());
                }
                outcome => outcome?,
            };
            trial.check(&c).map_err(|fault| format!("{fault} (ran {ran})"))?;
            match self.launch(&name, kernel, |forced| trial.is_repeated(forced, &c))? {
                true => Ok(()),
                false => Err(format!("a second run gave different bits (ran {ran})").into()),
            }
        });
    }

    /// Records an `attempt` with each kernel. The back end's own choice may not decline what `is_promised`.
    fn each_kernel<T>(
        &self,
        [group, name]: [&str; 2],
        is_promised: bool,
        mut trial: Result<T, Error>,
        attempt: impl Fn(&mut T, &str) -> Result<(), Miss>,
    ) {
        for (index, kernel) in self.kernels.iter().enumerate() {
            let result = match &mut trial {
                Ok(trial) => attempt(trial, kernel),
                Err(error) => Err(error.clone().context("cannot set the case up").into()),
            };
            let result = match result {
                Err(Miss::Declined(error)) if kernel == UNFORCED && is_promised => {
                    Err(format!("declined a case of the features that it declares ({error})")
                        .into())
                }
                other => other,
            };
            self.record(index, group, name, result);
        }
    }

    fn attempt(
        &self,
        case: &Case,
        name: &str,
        trial: &mut Trial,
        kernel: &str,
    ) -> Result<(), Miss> {
        let mut run = || {
            let ran = match self.launch(name, kernel, |forced| trial.launch(forced)) {
                Ok(ran) => ran,
                // Most calls are declined, so only the small ones pay for this look.
                Err(Miss::Declined(error)) if case.tier == Tier::Quick => {
                    trial.fetch()?;
                    return Err(match trial.is_untouched() {
                        true => Miss::Declined(error),
                        false => Miss::Failed(format!("changed C, then declined ({error})")),
                    });
                }
                Err(miss) => return Err(miss),
            };
            let credit = |fault: String| match ran == kernel {
                true => fault,
                false => format!("{fault} (ran {ran})"),
            };
            trial.fetch()?;
            trial.check().map_err(credit)?;
            if trial.has_rounding() {
                trial.reset()?;
                self.launch(name, kernel, |forced| trial.launch(forced))?;
                trial.fetch()?;
                trial.check_repeat().map_err(credit)?;
            }
            Ok(())
        };
        let result = run();
        if matches!(result, Err(Miss::Declined(_))) {
            return result;
        }
        result.and(trial.reset().map_err(Miss::from))
    }

    /// Makes a `call` with the name that forces `kernel`.
    fn launch<T>(
        &self,
        name: &str,
        kernel: &str,
        call: impl FnOnce(&str) -> Result<T, Error>,
    ) -> Result<T, Miss> {
        let mut call_lock = lock(&self.call_lock);
        if call_lock.is_some() {
            return Err(Miss::Failed("the device is lost".to_owned()));
        }
        (self.observe)(Event::Running { case: name, kernel });
        let result = call(if kernel == UNFORCED { "" } else { kernel }).map_err(Miss::from);
        if let Err(Miss::Failed(message)) = &result {
            // The first wait may only be reporting this call's failure.
            if self.device.synchronize().is_err() && self.device.synchronize().is_err() {
                let failure = Failure::new(kernel, name, message);
                (self.observe)(Event::Failed(&failure));
                if let Some(index) = self.kernels.iter().position(|name| name == kernel) {
                    let group = name.split('/').next().unwrap_or_default();
                    lock(&self.tallies)[index].fail(group, failure.clone());
                }
                *call_lock = Some(failure);
                self.lost.store(true, Ordering::Relaxed);
            }
        }
        result
    }

    fn record(&self, kernel: usize, group: &str, case: &str, result: Result<(), Miss>) {
        match result {
            Ok(()) => lock(&self.tallies)[kernel].pass(group),
            Err(Miss::Declined(error)) => lock(&self.tallies)[kernel].decline(group, &error),
            // Whatever fails on a lost device says nothing about this kernel.
            Err(Miss::Failed(_)) if lock(&self.call_lock).is_some() => {}
            Err(Miss::Failed(message)) => {
                let failure = Failure::new(&self.kernels[kernel], case, &message);
                (self.observe)(Event::Failed(&failure));
                lock(&self.tallies)[kernel].fail(group, failure);
            }
        }
    }
}
