//! Turning a back end's panic into an error.

use std::any::Any;
use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, Ordering};

use crate::{Error, ErrorKind, Result};

thread_local! {
    /// Whether a panic on this thread would end in [`catch`].
    static CATCHING: Cell<bool> = const { Cell::new(false) };
    /// The source location of the panic that is on its way there.
    static PLACE: Cell<Option<String>> = const { Cell::new(None) };
}

/// Runs `body`, and returns its panic as an error.
#[inline]
pub(super) fn catch(body: impl FnOnce() -> Result<()>) -> Result<()> {
    let outer = CATCHING.replace(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(body));
    let result = outcome.unwrap_or_else(|payload| Err(to_error(payload)));
    CATCHING.set(outer);
    result
}

#[cold]
fn to_error(payload: Box<dyn Any + Send>) -> Error {
    let text = payload.downcast_ref::<&str>().copied();
    let text = text.or(payload.downcast_ref::<String>().map(String::as_str));
    let place = PLACE.try_with(Cell::take).ok().flatten();
    let place = place.map_or(String::new(), |place| format!(" ({place})"));
    let message = format!("the back end panicked: {}{place}", text.unwrap_or("no message"));
    // A payload's destructor may panic in turn.
    let _ = panic::catch_unwind(AssertUnwindSafe(|| drop(payload))).map_err(std::mem::forget);
    Error::new(ErrorKind::Plugin, message)
}

/// Keeps caught panics off standard error. A plugin has a standard library of its own, so the
/// program that loads it can set no hook there.
pub(super) fn keep_quiet() {
    // Not a `Once`, on which the child of a fork could wait for ever.
    static BEGUN: AtomicBool = AtomicBool::new(false);
    if BEGUN.swap(true, Ordering::Relaxed) {
        return;
    }
    let usual = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        if cfg!(panic = "unwind") && CATCHING.get() {
            let _ = PLACE.try_with(|place| place.set(info.location().map(ToString::to_string)));
        } else {
            usual(info);
        }
    }));
}
