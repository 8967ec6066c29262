//! Wall-clock samples of a call.

use std::time::{Duration, Instant};

use anyhow::Result;

use crate::Contender;

/// The least time that one sample takes. On a shared machine, short samples in many rounds pair up
/// far better than long ones.
const SAMPLE: f64 = 2e-4;
/// Warming up takes at least this long and this many calls: a cache needs several passes to give up
/// what the last contender left in it. A call longer than `LONG` is warmed up only once.
const WARM_UP: (f64, usize) = (5e-4, 3);
const LONG: f64 = 1e-2;

/// Takes the samples of one contender.
#[derive(Default)]
pub struct Clock {
    last: f64,
}

impl Clock {
    /// The seconds that `call` takes, once the threads of other contenders have gone idle.
    pub fn sample(&mut self, mut call: impl FnMut() -> Result<()>) -> Result<f64> {
        wait_until_idle();
        let mut run = |calls: usize| {
            let start = Instant::now();
            (0..calls).try_for_each(|_| call())?;
            anyhow::Ok(start.elapsed().as_secs_f64() / calls as f64)
        };
        if self.last < LONG {
            let (start, mut done) = (Instant::now(), 0);
            while done < WARM_UP.1 || start.elapsed().as_secs_f64() < WARM_UP.0 {
                let calls = done / 2 + 1;
                self.last = run(calls)?;
                done += calls;
            }
        }
        self.last = run((SAMPLE / self.last).ceil() as usize)?;
        Ok(self.last)
    }
}

/// A contender that times `call`.
pub fn timed<'a>(name: &str, mut call: impl FnMut() -> Result<()> + 'a) -> Contender<'a> {
    let mut clock = Clock::default();
    Contender::new(name, move || clock.sample(&mut call))
}

/// Waits until no other thread of this process is running, or a second has passed.
fn wait_until_idle() {
    let running = || {
        let tasks = std::fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
        let states =
            tasks.filter_map(|task| std::fs::read_to_string(task.path().join("stat")).ok());
        states.filter(|state| state.contains(") R ")).count()
    };
    let start = Instant::now();
    while running() > 1 && start.elapsed() < Duration::from_secs(1) {}
}
