//! Threads, as far as the process can have them.

use std::sync::{Mutex, PoisonError};
use std::thread::{self, Builder};

/// Runs each piece of `work` on a new thread, or on this one if no more can be started.
pub(crate) fn side_by_side<T: Send>(
    work: impl IntoIterator<Item = impl FnOnce() -> T + Send>,
) -> Vec<T> {
    // A failed spawn drops its closure, so the work waits outside of it.
    let waiting: Vec<_> = work.into_iter().map(|piece| Mutex::new(Some(piece))).collect();
    let run = |index: usize| {
        let piece = waiting[index].lock().unwrap_or_else(PoisonError::into_inner).take();
        piece.map(|piece| piece())
    };
    thread::scope(|scope| {
        let spawn = |index| Builder::new().spawn_scoped(scope, move || run(index));
        let threads: Vec<_> = (0..waiting.len()).map(spawn).collect();
        let finish = |(index, thread): (usize, std::io::Result<thread::ScopedJoinHandle<_>>)| {
            let outcome = thread.map_or_else(|_| Ok(run(index)), |thread| thread.join());
            outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        threads.into_iter().enumerate().filter_map(finish).collect()
    })
}
