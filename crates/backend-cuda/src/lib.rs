//! The NVIDIA GPU back end of crossgemm. Programs use it through the `crossgemm` crate.
//!
//! A call is reduced to a shape, the planner picks a kernel for that shape, and the launcher queues
//! it. Operands in host memory pass through the device in panels. The driver and NVRTC are loaded
//! at run time, so building needs neither.

mod call;
mod chip;
mod compiler;
mod driver;
mod engine;
mod host;
mod kernel;
mod launch;
mod linear;
mod params;
mod plan;
mod shape;

use std::path::Path;

use crossgemm_api::backend::{Backend, Features, Spec};
use crossgemm_api::{Error, Facts, Result};

use crate::chip::Chip;
#[doc(hidden)]
pub use crate::driver::device_of;
#[doc(hidden)]
pub use crate::engine::Gpu;
#[cfg(feature = "refit")]
#[doc(hidden)]
pub use crate::plan::refit;

/// NVIDIA GPUs from Turing (sm_75) on.
#[derive(Clone, Copy, Debug)]
pub struct Cuda;

impl Backend for Cuda {
    const NAME: &'static str = "cuda";
    const VERSION: &'static str = env!("CARGO_PKG_VERSION");
    const PROBE_SECONDS: f64 = 0.3;
    const FEATURES: Features = Features::F16
        .union(Features::BF16)
        .union(Features::F32)
        .union(Features::F64)
        .union(Features::I8)
        .union(Features::EPILOGUE)
        .union(Features::REPRODUCIBLE)
        .union(Features::OUTER_BATCH)
        .union(Features::RESIDUAL)
        .union(Features::GATED)
        .union(Features::GELU_TANH)
        .union(Features::BATCH_INVARIANT)
        .union(Features::QUANTISED)
        .union(Features::SCALED)
        .union(Features::GROUPED)
        .union(Features::STACKED)
        .union(Features::INTERLEAVED)
        .union(Features::SWIGLU_OAI);

    type Engine = Gpu;

    fn device_count() -> Result<u32> {
        driver::device_count()
    }

    fn open(_: u32) -> Result<Gpu> {
        Err(Error::unsupported("open a GPU through `Library::device`"))
    }

    unsafe fn open_for_table(ordinal: u32) -> Result<Gpu> {
        Gpu::open(ordinal)
    }

    fn plan(arch: Option<&str>, spec: &Spec) -> Result<Facts> {
        if crossgemm_reproducible::applies(spec) {
            return launch::reproducible::describe(spec, |int8| Self::plan(arch, int8));
        }
        let chip = Chip::typical(arch.unwrap_or("sm_90"))?;
        if linear::applies(spec) {
            let choose = |work: &linear::Work| work.choose(&chip, spec.kernel());
            return Ok(linear::describe(&chip, spec, choose)?.0);
        }
        let shape = call::Call::new(spec)?.shape();
        Ok(plan::choose(&chip, &shape, spec.kernel())?.describe(&chip, &shape))
    }

    fn warm(arch: Option<&str>, out: Option<&Path>, progress: &mut dyn FnMut(&str)) -> Result<()> {
        let chip = match arch {
            Some(arch) => Chip::typical(arch)?,
            None => driver::Device::open(0)
                .and_then(|device| device.chip())
                .map_err(|error| error.context("no architecture is named, and no GPU gives one"))?,
        };
        // A folder is for nodes that may have no compiler, so it also gets what only runs if forced.
        let mut variants = kernel::Variant::all(&chip);
        variants.retain(|variant| out.is_some() || variant.is_chosen(&chip));
        compiler::warm(chip.arch, &variants, out, progress)
    }
}

/// Settings under which a property test is quick and repeats itself.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(90), failure_persistence: None, ..Config::default() }
}
