//! Slow start-up that happens once, and that a fork may interrupt.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use crate::{Error, ErrorKind, Result};

/// The outcome of a start-up, once there is one.
pub(super) struct InitOnce<T> {
    outcome: OnceLock<Result<T>>,
    /// The process that began it, or 0.
    process: AtomicU32,
}

impl<T> InitOnce<T> {
    pub fn new() -> Self {
        Self { outcome: OnceLock::new(), process: AtomicU32::new(0) }
    }

    pub fn get(&self) -> Option<&Result<T>> {
        self.outcome.get()
    }

    /// Runs `start`, or waits for the thread that runs it. A forked child does not have that
    /// thread, so it gets an error where it would wait for ever.
    pub fn get_or_init(&self, who: &str, start: impl FnOnce() -> Result<T>) -> Result<&T> {
        if self.outcome.get().is_none() {
            let this = std::process::id();
            if self
                .process
                .compare_exchange(0, this, SeqCst, SeqCst)
                .is_err_and(|other| other != this)
            {
                let message = format!(
                    "{who}: was starting when this process was forked; fork before or after that"
                );
                return Err(Error::new(ErrorKind::Unavailable, message));
            }
        }
        self.outcome.get_or_init(start).as_ref().map_err(Error::clone)
    }
}
