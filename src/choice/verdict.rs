//! What `Gemm::auto()` makes of one device for one call.

use std::fmt;

use crate::backend::{Estimate, Spec};
use crate::{Device, Error, ErrorKind, Library};

/// Why a call would or would not run on one device, or on a back end that has none.
#[derive(Clone, Debug)]
pub struct Verdict {
    name: &'static str,
    outcome: Result<(Device, Estimate), Error>,
    chosen: bool,
}

impl Verdict {
    pub(super) fn ask(library: Library, ordinal: usize, spec: &Spec) -> Self {
        match library.device(ordinal) {
            Ok(device) => Self::of(device, spec),
            Err(error) => Self { name: library.name(), outcome: Err(error), chosen: false },
        }
    }

    fn of(device: Device, spec: &Spec) -> Self {
        let outcome = device.estimate(spec).map(|estimate| (device, estimate));
        Self { name: device.name(), outcome, chosen: false }
    }

    /// The verdict on the one device that a call is tied to.
    pub(crate) fn required(device: Device, spec: &Spec) -> Self {
        let mut verdict = Self::of(device, spec);
        verdict.choose();
        verdict
    }

    pub(super) fn passed(library: Library, why: String) -> Self {
        let error = Error::new(ErrorKind::Unavailable, format!("{}: {why}", library.name()));
        Self { name: library.name(), outcome: Err(error), chosen: false }
    }

    pub(super) fn rule_out(&mut self, why: Error) {
        self.outcome = Err(why);
    }

    pub(super) fn choose(&mut self) {
        self.chosen = self.outcome.is_ok();
    }

    pub(super) fn able(&self) -> Option<(Device, Estimate)> {
        self.outcome.as_ref().ok().copied()
    }

    pub(super) fn is_unsupported(&self) -> bool {
        self.outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unsupported)
    }

    /// The device's name, or the back end's if no device of it is open.
    pub fn name(&self) -> &str {
        self.name
    }

    /// The device, if it can take the call.
    pub fn device(&self) -> Option<Device> {
        self.able().map(|(device, _)| device)
    }

    /// Whether the call would run here.
    pub fn is_chosen(&self) -> bool {
        self.chosen
    }

    /// The device's own estimate, or the reason that it cannot take the call.
    pub fn estimate(&self) -> Result<Estimate, &Error> {
        self.outcome.as_ref().map(|(_, estimate)| *estimate)
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let estimate = match self.estimate() {
            Ok(estimate) => estimate,
            Err(error) => return error.fmt(f),
        };
        write!(f, "{}: {}", self.name, if self.chosen { "chosen" } else { "slower" })?;
        if !estimate.seconds().is_finite() {
            return write!(f, ", makes no estimates");
        }
        write!(f, ", estimated at {:.3} ms", estimate.seconds() * 1e3)?;
        if estimate.startup_seconds() > 0.0 {
            write!(f, " after {:.0} ms of start-up", estimate.startup_seconds() * 1e3)?;
        }
        Ok(())
    }
}
