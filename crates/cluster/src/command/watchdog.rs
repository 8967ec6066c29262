//! The way out of an MPI call that never returns, because another rank is gone.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use crossgemm_command::output;
use crossgemm_tensor_files::remove_partial;

use crate::launcher::Launch;

const TICK: Duration = Duration::from_millis(50);

struct Clock {
    now: Duration,
    /// Since when this rank has waited, and for what.
    wait: (Duration, &'static str),
}

#[derive(Clone)]
pub struct Watchdog {
    pub timeout: Duration,
    clock: Arc<Mutex<Clock>>,
}

impl Watchdog {
    pub fn start(timeout: Duration) -> Self {
        let clock =
            Clock { now: Duration::ZERO, wait: (Duration::ZERO, "the other ranks to start") };
        let watchdog = Self { timeout, clock: Arc::new(Mutex::new(clock)) };
        let (same, rank) = (watchdog.clone(), Launch::detect().map_or(0, |launch| launch.rank));
        thread::spawn(move || same.keep_time(rank));
        watchdog
    }

    fn clock(&self) -> MutexGuard<'_, Clock> {
        self.clock.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn keep_time(&self, rank: usize) -> ! {
        // Rank 0 has the first word, and rank 1 the next, so that few ranks say the same. Starting
        // MPI takes seconds by itself.
        let limit = self.timeout.max(Duration::from_secs(8)).mul_f64([1.25, 1.5, 2.0][rank.min(2)]);
        let what = loop {
            let start = Instant::now();
            thread::sleep(TICK);
            let mut clock = self.clock();
            clock.now += start.elapsed().min(4 * TICK);
            if clock.now - clock.wait.0 > limit {
                break clock.wait.1;
            }
        };
        remove_partial();
        let seconds = limit.as_secs();
        output::note(format_args!(
            "error: rank {rank} waited {seconds} s for {what}; if nothing has died, raise --timeout"
        ));
        // SAFETY: ending the process is always sound. `exit` would run handlers, of MPI and of
        // drivers, that may be stuck too.
        unsafe { libc::_exit(1) }
    }

    /// The time that this process has been awake. A job that was suspended is not late.
    pub fn now(&self) -> Duration {
        self.clock().now
    }

    /// Starts a new wait.
    pub fn expect(&self, what: &'static str) {
        let mut clock = self.clock();
        clock.wait = (clock.now, what);
    }
}
