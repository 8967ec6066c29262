//! The Ascend A2/A3 back end of crossgemm, and its checking simulator.
//!
//! **This back end has not run on an NPU.** Each kernel therefore passes a self-test on a device
//! before it may compute anything else there.
//!
//! [`Ascend`] loads `libascendcl` and compiles the PTO kernels in `kernels/` with `bisheng`.
//! [`AscendSim`] compiles the same kernels with the host's C++ compiler against `sim/`, a library
//! with the same C functions. Everything above those two libraries is shared.

mod acl;
mod arguments;
mod cann;
mod chip;
mod compile;
mod engine;
mod kernel;
mod launch;
mod npu;
mod plan;
mod probe;
mod reproducible;
mod selftest;
mod sim;
#[cfg(test)]
mod tests;
mod weights;

use std::path::Path;
use std::sync::LazyLock;

use crossgemm_api::backend::{Backend, Features, Spec};
use crossgemm_api::{Facts, Result};

use acl::guarded;
use cann::Cann;
use chip::Chip;
pub use engine::AscendEngine;
use kernel::Kernel;

/// The back end `ascend`: Ascend A2 and A3 NPUs, through CANN.
#[derive(Clone, Copy, Debug)]
pub struct Ascend;

static CANN: LazyLock<Cann> = LazyLock::new(Cann::from_env);

impl Backend for Ascend {
    const NAME: &'static str = "ascend";
    const VERSION: &'static str = env!("CARGO_PKG_VERSION");
    const PROBE_SECONDS: f64 = 2.0;
    const FEATURES: Features = Features::F16
        .union(Features::BF16)
        .union(Features::F32)
        .union(Features::I8)
        .union(Features::EPILOGUE)
        .union(Features::REPRODUCIBLE)
        .union(Features::BATCH_INVARIANT)
        .union(Features::RESIDUAL)
        .union(Features::GATED)
        .union(Features::GELU_TANH)
        .union(Features::SWIGLU_OAI)
        .union(Features::SCALED)
        .union(Features::GROUPED)
        .union(Features::QUANTISED)
        .union(Features::STACKED)
        .union(Features::INTERLEAVED);

    type Engine = AscendEngine;

    fn device_count() -> Result<u32> {
        guarded(|| CANN.device_count())
    }

    fn open(_: u32) -> Result<AscendEngine> {
        Err(crossgemm_api::Error::unsupported("open an NPU through `Library::device`"))
    }

    unsafe fn open_for_table(ordinal: u32) -> Result<AscendEngine> {
        guarded(|| CANN.open(ordinal)).map(AscendEngine::started)
    }

    fn plan(arch: Option<&str>, spec: &Spec) -> Result<Facts> {
        let chip = arch.map_or(Ok(Chip::REFERENCE), Chip::named)?;
        if crossgemm_reproducible::applies(spec) {
            return reproducible::describe(chip, spec);
        }
        plan::describe(chip, spec)
    }

    fn warm(arch: Option<&str>, out: Option<&Path>, progress: &mut dyn FnMut(&str)) -> Result<()> {
        // Every known chip runs the same code.
        arch.map(Chip::named).transpose()?;
        guarded(|| CANN.toolchain().warm(&Kernel::units(), out, progress))
    }
}

/// The back end `ascend-sim`: simulated NPUs that check every rule of the hardware they know.
#[derive(Clone, Copy, Debug)]
pub struct AscendSim;

impl Backend for AscendSim {
    const NAME: &'static str = "ascend-sim";
    const VERSION: &'static str = env!("CARGO_PKG_VERSION");
    const EXPLICIT_ONLY: bool = true;
    const FEATURES: Features = Ascend::FEATURES;

    type Engine = AscendEngine;

    fn device_count() -> Result<u32> {
        guarded(sim::device_count)
    }

    fn open(ordinal: u32) -> Result<AscendEngine> {
        Ascend::open(ordinal)
    }

    unsafe fn open_for_table(ordinal: u32) -> Result<AscendEngine> {
        guarded(|| sim::open(ordinal))
    }

    fn plan(arch: Option<&str>, spec: &Spec) -> Result<Facts> {
        Ascend::plan(arch, spec)
    }

    fn warm(arch: Option<&str>, out: Option<&Path>, progress: &mut dyn FnMut(&str)) -> Result<()> {
        arch.map(Chip::named).transpose()?;
        guarded(|| sim::warm(out, progress))
    }
}
