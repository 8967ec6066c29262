//! Being a guest in a process that may fork, panic or give its threads small stacks.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Runs `body` on this thread, on a temporary stack if the thread's own has too little left for a
/// vendor's compiler, the start of its driver, or the streaming of host operands.
pub fn with_large_stack<T>(body: impl FnOnce() -> T) -> T {
    stacker::maybe_grow(1 << 20, 16 << 20, body)
}

/// Locks a mutex whose value is whole at every point where its holder could panic.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Guards code that takes locks. A child of `fork` lacks the threads that were inside it, so it
/// would wait for their locks for ever.
///
/// It holds a process id in its upper half, and the count of that process's entries in the lower.
#[derive(Debug, Default)]
pub struct ForkGuard(AtomicU64);

/// An entry into a [`ForkGuard`], which lasts until this is dropped.
#[derive(Debug)]
pub struct Inside<'a>(&'a ForkGuard);

impl ForkGuard {
    /// A guard that nothing is inside.
    pub const fn new() -> Self {
        Self(AtomicU64::new(0))
    }

    /// Enters, beside any number of other threads, unless this process was forked during an entry.
    pub fn enter(&self) -> Option<Inside<'_>> {
        let this = u64::from(std::process::id());
        let entered = |state: u64| {
            let (process, count) = (state >> 32, state & u64::from(u32::MAX));
            (count == 0 || process == this).then_some(this << 32 | (count + 1))
        };
        self.0.fetch_update(SeqCst, SeqCst, entered).ok().map(|_| Inside(self))
    }
}

impl Drop for Inside<'_> {
    fn drop(&mut self) {
        self.0.0.fetch_sub(1, SeqCst);
    }
}
