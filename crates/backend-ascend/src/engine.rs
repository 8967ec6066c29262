//! An NPU as the front end sees it.

use std::any::Any;
use std::sync::OnceLock;

use crossgemm_accelerator::Output;
use crossgemm_api::backend::{Buffer, Copying, Engine, Estimate, Mixing, Problem, Queue, Spec};
use crossgemm_api::quant::Reader;
use crossgemm_api::{Error, Facts, Result};

use crate::acl::{enter, guarded};
use crate::cann::VISIBLE_DEVICES;
use crate::chip::Chip;
use crate::kernel::BLOCKS;
use crate::npu::Npu;
use crate::plan::model::LINK_BYTES_PER_SECOND;
use crate::plan::{Plan, STREAMING, Target};
use crate::reproducible;
use crate::weights::Weights;
use crate::weights::nz::Nz;

/// Assumed, not measured: the allocations and waits of a call with host operands, and compiling and
/// testing a kernel.
const ROUND_TRIP_SECONDS: f64 = 500e-6;
const KERNEL_STARTUP_SECONDS: f64 = 5.0;

/// One open device of [`Ascend`](crate::Ascend) or [`AscendSim`](crate::AscendSim).
pub struct AscendEngine(State);

enum State {
    Started(Box<Npu>),
    /// A simulated device takes seconds to compile, which listing it should not cost.
    Deferred(Box<Deferred>),
}

struct Deferred {
    chip: Chip,
    facts: Facts,
    start: Box<dyn Fn() -> Result<Npu> + Send + Sync>,
    npu: OnceLock<Result<Npu>>,
}

impl AscendEngine {
    pub(crate) fn started(npu: Npu) -> Self {
        Self(State::Started(Box::new(npu)))
    }

    /// A device with these further `facts`, which `start` opens when it is first needed.
    pub(crate) fn deferred(
        chip: Chip,
        facts: Facts,
        start: impl Fn() -> Result<Npu> + Send + Sync + 'static,
    ) -> Self {
        let deferred = Deferred { chip, facts, start: Box::new(start), npu: OnceLock::new() };
        Self(State::Deferred(Box::new(deferred)))
    }

    fn npu(&self) -> Result<&Npu> {
        match &self.0 {
            State::Started(npu) => Ok(npu),
            State::Deferred(d) => d.npu.get_or_init(&d.start).as_ref().map_err(Error::clone),
        }
    }

    /// The NPU if it has been opened, and what calls are planned for.
    fn so_far(&self) -> (Option<&Npu>, Target) {
        match &self.0 {
            State::Started(npu) => (Some(npu), npu.target),
            State::Deferred(deferred) => match deferred.npu.get() {
                Some(Ok(npu)) => (Some(npu), npu.target),
                _ => (None, Target::new(deferred.chip)),
            },
        }
    }
}

impl Engine for AscendEngine {
    fn gemm(&self, problem: &Problem) -> Result<&'static str> {
        guarded(|| {
            let npu = self.npu().map_err(Error::with_output_untouched)?;
            match crossgemm_reproducible::applies(problem) {
                true => Output::watch(|output| reproducible::multiply(npu, problem, output)),
                false => npu.gemm(problem),
            }
        })
    }

    fn mix(&self, layer: &Mixing) -> Result<&'static str> {
        guarded(|| self.npu()?.mix(layer))
    }

    fn pack(&self, problem: &Problem) -> Result<Box<dyn Any + Send + Sync>> {
        Nz::of(problem).check()?;
        // SAFETY: the B of a problem to pack is in host memory.
        let pack = || unsafe { Weights::pack_nz(&self.npu()?.launcher.context, problem.b()) };
        Ok(Box::new(guarded(pack)?))
    }

    fn pack_quantised(&self, weights: Reader) -> Result<(Box<dyn Any + Send + Sync>, usize)> {
        let weights = guarded(|| Weights::pack_quantised(&self.npu()?.launcher.context, &weights))?;
        let bytes = weights.buffer.len();
        Ok((Box::new(weights), bytes))
    }

    fn unpack(
        &self,
        packed: &(dyn Any + Send + Sync),
        first: usize,
        values: &mut [f32],
    ) -> Result<()> {
        guarded(|| Weights::of(packed)?.unpack(first, values))
    }

    fn describe(&self) -> Facts {
        let chip = self.so_far().1.chip;
        let mut facts = Facts::new()
            .with("model", chip.name)
            .with("arch", chip.name)
            .with("cube_cores", chip.cores)
            .with("clock_megahertz", chip.megahertz)
            .with("l2_bytes", chip.l2_bytes);
        match &self.0 {
            State::Deferred(deferred) => {
                deferred.facts.iter().for_each(|(key, value)| facts.set(key, value.clone()));
            }
            State::Started(npu) => {
                if let Ok((free, total)) = npu.launcher.context.memory() {
                    facts.set("memory_bytes", total);
                    facts.set("free_memory_bytes", free);
                }
                if let Some(version) = npu.launcher.context.runtime().version() {
                    facts.set("acl_version", version);
                }
                facts.set("compiler", guarded(|| Ok(npu.toolchain.version())).unwrap_or("none"));
                facts.set("cube_relu", npu.target.cube_relu);
            }
        }
        if let Some(visible) = std::env::var_os(VISIBLE_DEVICES) {
            facts.set("visible_devices", visible.to_string_lossy().into_owned());
        }
        facts
    }

    fn kernels(&self) -> Vec<&'static str> {
        BLOCKS.map(|block| block.name).into()
    }

    fn estimate(&self, spec: &Spec) -> Result<Estimate> {
        if crossgemm_reproducible::applies(spec) {
            return reproducible::estimate(spec, |int8| self.estimate(int8));
        }
        let (_inside, (npu, target)) = (enter()?, self.so_far());
        let (staged, copied_bytes) = STREAMING.at_once(spec);
        // A spec does not tell whether its weights are reordered, so that launch is left out.
        let plan = Plan::new(&staged.into(), target)?;
        npu.map_or(Ok(()), |npu| npu.launcher.context.check_health())?;
        let mut startup = 0.0;
        for kernel in plan.kernels() {
            if npu.and_then(|npu| npu.verdict(kernel)).transpose()?.is_none() {
                startup += KERNEL_STARTUP_SECONDS;
            }
        }
        let mut seconds = plan.seconds();
        if copied_bytes > 0.0 {
            seconds += ROUND_TRIP_SECONDS + copied_bytes / LINK_BYTES_PER_SECOND;
        }
        Ok(Estimate::new(seconds).with_startup(startup))
    }

    fn synchronize(&self) -> Result<()> {
        self.so_far().0.map_or(Ok(()), |npu| npu.launcher.context.synchronize())
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Buffer>> {
        let mut buffer = guarded(|| self.npu()?.launcher.context.buffer(bytes))?;
        buffer.clear()?;
        Ok(Box::new(buffer))
    }

    fn copy(&self, copying: &Copying) -> Result<()> {
        guarded(|| {
            let npu = self.npu()?;
            npu.launcher.copy(copying, npu.target, &|kernel| npu.trusted(kernel))
        })
    }

    fn create_stream(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(guarded(|| self.npu()?.launcher.context.stream())?))
    }
}

impl std::fmt::Debug for AscendEngine {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("AscendEngine").field("chip", &self.so_far().1.chip).finish()
    }
}
