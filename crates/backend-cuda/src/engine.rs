//! One GPU as an engine. Opening it is cheap; its context is made by the first call that needs it.

use std::any::Any;
use std::sync::{Mutex, OnceLock};

use crossgemm_accelerator::{lock, with_large_stack};
use crossgemm_api::backend::{
    Buffer, Copying, Engine, Estimate, Memory, Mixing, Problem, Queue, Spec,
};
use crossgemm_api::quant::Reader;
use crossgemm_api::{Error, ErrorKind, Facts, Result};

use crate::call::Call;
use crate::driver::{self, Context, Current, Device, Stream, check_process};
use crate::host::{self, Copier, Resident};
use crate::launch::{Launcher, Live, Planner, reproducible};
use crate::{compiler, linear, plan};

/// The time to open a context, and to load or compile a first kernel.
const CONTEXT_SECONDS: f64 = 0.6;
const FIRST_KERNEL_SECONDS: f64 = 0.2;

/// An open GPU.
#[derive(Debug)]
pub struct Gpu {
    device: Device,
    planner: Planner,
    started: OnceLock<&'static Started>,
    starting: Mutex<()>,
}

/// What is made with the context, and lasts as long as the process.
#[derive(Debug)]
struct Started {
    live: Live,
    copier: Copier,
}

impl Gpu {
    pub(crate) fn open(ordinal: u32) -> Result<Self> {
        let device = Device::open(ordinal)?;
        let chip = device.chip()?;
        compiler::check_available(chip.arch, device.driver_version)?;
        let planner = Planner::new(chip);
        Ok(Self { device, planner, started: OnceLock::new(), starting: Mutex::new(()) })
    }

    #[inline]
    fn enter(&self) -> Result<(&'static Started, Current)> {
        let started = match self.started.get() {
            Some(started) => started,
            None => with_large_stack(|| self.start())?,
        };
        Ok((started, started.live.context.enter()?))
    }

    /// A failure is not kept: a full or busy GPU may be free for the next call.
    #[cold]
    fn start(&self) -> Result<&'static Started> {
        check_process()?;
        let _alone = lock(&self.starting);
        if let Some(started) = self.started.get() {
            return Ok(started);
        }
        let context = Context::retain(self.device)?;
        let started =
            Started { live: Live::new(context, self.planner.chip)?, copier: Copier::new(context) };
        Ok(self.started.get_or_init(|| Box::leak(Box::new(started))))
    }

    /// The chip as launches plan for it.
    #[cfg(feature = "refit")]
    pub(crate) fn counted_chip(&self) -> Result<crate::chip::Chip> {
        let (started, current) = self.enter()?;
        started.live.with_counted_clusters(&current)
    }
}

fn has_host_operands(spec: &Spec) -> bool {
    spec.operands().any(|(_, operand)| operand.memory() == Memory::Host)
}

impl Engine for Gpu {
    fn gemm(&self, problem: &Problem) -> Result<&'static str> {
        let spec: &Spec = problem;
        let on_host = has_host_operands(spec);
        if on_host {
            check_process()?;
        }
        let (Started { live, copier }, current) =
            self.enter().map_err(Error::with_output_untouched)?;
        // SAFETY: a problem proves that its stream is alive and its operands are where they say.
        unsafe {
            let mut launcher = Launcher::new(live, &current, problem.stream());
            // Resident products come in many sizes; a host product may be the process's only one.
            launcher.compiles_ahead = !on_host && spec.kernel().is_none();
            match on_host {
                // Panels, their stages and the driver's copies nest deeply.
                true => with_large_stack(|| host::multiply(&launcher, copier, spec)),
                false => launcher.multiply(spec),
            }
        }
    }

    fn mix(&self, layer: &Mixing) -> Result<&'static str> {
        let (Started { live, .. }, current) = self.enter()?;
        // SAFETY: a layer proves that its stream is alive and its operands are on this device.
        unsafe {
            let mut launcher = Launcher::new(live, &current, layer.down().stream());
            launcher.compiles_ahead = true;
            launcher.mix(layer)
        }
    }

    fn describe(&self) -> Facts {
        let (chip, driver) = (&self.planner.chip, self.device.driver_version);
        Facts::new()
            .with("model", self.device.model().unwrap_or_else(|error| error.to_string()))
            .with("arch", chip.arch.to_string())
            .with("memory_bytes", self.device.memory_bytes().unwrap_or(0))
            .with("multiprocessors", chip.sms)
            .with("driver_version", driver::version_text(driver))
            .with("compiler", compiler::version(chip.arch, driver).unwrap_or("none"))
    }

    fn kernels(&self) -> Vec<&'static str> {
        let chip = &self.planner.chip;
        let mut names = plan::kernel_names(chip);
        names.extend(linear::kernel_names(chip));
        names
    }

    fn estimate(&self, spec: &Spec) -> Result<Estimate> {
        check_process()?;
        let (staged, copies) =
            if has_host_operands(spec) { host::estimate(spec) } else { (*spec, 0.0) };
        let planned =
            |spec: &Spec| Ok(self.planner.plan(&Call::new(spec)?.shape(), spec.kernel())?.seconds);
        let chip = &self.planner.chip;
        let kernel = if linear::applies(spec) {
            linear::describe(chip, &staged, |work| self.planner.linear(work, spec.kernel()))?.1
        } else if crossgemm_reproducible::applies(spec) {
            reproducible::seconds(&staged, planned)?
        } else {
            planned(&staged)?
        };
        let startup = match self.started.get() {
            Some(started) if started.live.has_kernels() => 0.0,
            _ if self.device.has_context() => FIRST_KERNEL_SECONDS,
            _ => FIRST_KERNEL_SECONDS + CONTEXT_SECONDS,
        };
        Ok(Estimate::new(copies + kernel).with_startup(startup))
    }

    fn synchronize(&self) -> Result<()> {
        // Without a context of ours, a caller's own work may still be queued.
        if self.started.get().is_none() && !self.device.has_context() {
            return Ok(());
        }
        self.enter()?.1.synchronize()
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Buffer>> {
        let (Started { live, copier }, current) = self.enter()?;
        let memory = match driver::Memory::new(&current, bytes) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                // The pool gives back only what it has seen to be idle.
                current.synchronize()?;
                live.scratch.trim();
                driver::Memory::new(&current, bytes)
            }
            outcome => outcome,
        }?;
        memory.clear(&current)?;
        Ok(Box::new(Resident { memory, copier }))
    }

    fn copy(&self, copying: &Copying) -> Result<()> {
        self.enter()?.1.copy(copying)
    }

    fn pack_quantised(&self, weights: Reader) -> Result<(Box<dyn Any + Send + Sync>, usize)> {
        let packed = linear::Weights::new(weights, |bytes| self.allocate(bytes))?;
        let bytes = packed.bytes;
        Ok((Box::new(packed), bytes))
    }

    fn unpack(
        &self,
        packed: &(dyn Any + Send + Sync),
        first: usize,
        values: &mut [f32],
    ) -> Result<()> {
        let weights = packed
            .downcast_ref()
            .ok_or_else(|| Error::invalid("the weights are not a GPU's pack"))?;
        let (Started { live, copier }, current) = self.enter()?;
        copier.with_stream(|raw| {
            // SAFETY: a lent stream is alive, and of this GPU.
            unsafe { Launcher::new(live, &current, raw) }.unpack(copier, weights, first, values)
        })
    }

    fn create_stream(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(Stream::new(&self.enter()?.1)?))
    }
}
