//! Whether a call that fails has changed C.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crossgemm_api::{Error, ErrorKind, Result};

/// The state of a call's output.
#[derive(Debug)]
pub struct Output {
    touched: AtomicBool,
}

impl Output {
    /// Runs a call, and makes its error tell the front end whether C is as it was.
    pub fn watch<T>(call: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        let output = Self { touched: AtomicBool::new(false) };
        call(&output).map_err(|error| match (output.touched.into_inner(), error.kind()) {
            (false, _) => error.with_output_untouched(),
            // The error's own claim, which "unsupported" always makes, is about a part of the call.
            (true, ErrorKind::Unsupported) => Error::new(ErrorKind::Device, error.to_string()),
            (true, kind) => Error::new(kind, error.to_string()),
        })
    }

    pub(crate) fn is_touched(&self) -> bool {
        self.touched.load(Relaxed)
    }

    /// Notes that C may change from now on.
    pub fn touch(&self) {
        self.touched.store(true, Relaxed);
    }
}
