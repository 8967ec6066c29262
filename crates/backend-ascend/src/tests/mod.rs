//! Tests on the simulator. Each has a device of its own.

mod failures;
mod host;
mod installation;
mod mutation;
mod planner;
mod products;
mod reordered;
mod rules;
mod sharing;
mod twins;

use crossgemm_api::backend::Queue;
use crossgemm_api::{Error, Result};
use crossgemm_cache::Cache;

use crate::acl::{Context, Entry, Stream};
use crate::chip::Chip;
use crate::compile::{Toolchain, Unit};
use crate::npu::Npu;
use crate::probe::Probe;
use crate::sim::{self, Fault, Simulator};

/// What is alive on a simulated device, and what has happened on it.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Counters {
    /// Device references, allocations, streams and events.
    alive: [u64; 4],
    violations: u64,
    launches: u64,
    mallocs: u64,
    waits: u64,
    /// The lines that the runtime would have logged for the calling thread.
    log_lines: u64,
}

/// What to do with a stream's graph.
#[derive(Clone, Copy)]
#[repr(C)]
pub enum Graph {
    BeginCapture,
    EndCapture,
    Replay,
}

/// A simulated device.
#[derive(Clone, Copy)]
struct Rig {
    simulator: &'static Simulator,
    id: u32,
}

impl Rig {
    fn new() -> Self {
        Self::of(Chip::REFERENCE)
    }

    fn of(chip: Chip) -> Self {
        Self::with_memory(chip, sim::MEMORY_BYTES)
    }

    fn with_memory(chip: Chip, bytes: usize) -> Self {
        let simulator = Simulator::get().unwrap();
        Self { simulator, id: simulator.add_device(chip, bytes) }
    }

    fn context(self) -> Context {
        self.simulator.runtime.device(self.id).unwrap().context().unwrap()
    }

    fn open(self) -> Npu {
        self.simulator.open(self.id).unwrap()
    }

    fn inject(self, fault: Fault, successes: u32) {
        self.simulator.inject(self.id, fault, successes);
    }

    fn graph(self, stream: &Stream, action: Graph) {
        // SAFETY: the stream is the simulator's, and alive.
        unsafe { (self.simulator.graph)(stream.raw(), action) }
    }

    fn counters(self) -> Counters {
        let mut values = [0; 9];
        // SAFETY: the library writes nine values.
        unsafe { (self.simulator.counters)(self.id, &mut values) };
        let [alive @ .., violations, launches, mallocs, waits, log_lines] = values;
        Counters { alive, violations, launches, mallocs, waits, log_lines }
    }

    /// For after everything has been dropped.
    #[track_caller]
    fn assert_clean(self) {
        let counters = self.counters();
        assert_eq!((counters.alive, counters.violations), ([0; 4], 0));
    }
}

/// Runs a probe as a caller's product would run.
fn run(npu: &Npu, probe: &Probe) -> Result<()> {
    probe.run(&npu.launcher, npu.target, &|kernel| npu.trusted(kernel))?
}

/// Compiles a test's own kernel, past the user's cache.
fn compile(unit: &Unit) -> Result<Entry> {
    let folder = tempfile::tempdir().unwrap();
    let cache = Cache::at(folder.path());
    Toolchain::new("test", sim::FLAGS, sim::headers(), cache, sim::host_compiler).entry(unit)
}

#[track_caller]
fn assert_says<T>(result: Result<T>, words: &str) -> Error {
    let Err(error) = result else { panic!("expected an error with `{words}`") };
    assert!(error.to_string().contains(words), "expected `{words}` in: {error}");
    error
}
