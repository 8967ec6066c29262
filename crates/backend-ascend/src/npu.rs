//! An open NPU, real or simulated, and the kernels that it trusts.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use crossgemm_accelerator::lock;
use crossgemm_api::backend::{Mixing, Problem};
use crossgemm_api::{Error, ErrorKind, Result};

use crate::acl::{Context, Entry, Runtime};
use crate::chip::Chip;
use crate::compile::Toolchain;
use crate::kernel::Kernel;
use crate::launch::Launcher;
use crate::plan::Target;
use crate::selftest;
use crate::weights::addressed;

pub struct Npu {
    pub target: Target,
    pub toolchain: Arc<Toolchain>,
    /// The outcome of each kernel's self-test so far.
    verdicts: Mutex<HashMap<Kernel, Result<Entry>>>,
    /// Held during a self-test, so that calls with trusted kernels need not wait for it.
    testing: Mutex<()>,
    pub launcher: Launcher,
}

impl Npu {
    /// Opens the device, unless it is another kind of chip or fails the first self-test.
    ///
    /// ACL cannot unbind a thread, and torch_npu takes the bound device for its current one, so a
    /// thread of its own does this.
    pub fn open(runtime: &'static Runtime, id: u32, toolchain: Arc<Toolchain>) -> Result<Self> {
        let open = move || Self::admit(runtime.device(id)?.context()?, toolchain);
        let thread =
            std::thread::Builder::new().stack_size(8 << 20).spawn(open).map_err(|error| {
                Error::new(
                    ErrorKind::Unavailable,
                    format!("no thread can open the device: {error}"),
                )
            })?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    fn admit(context: Context, toolchain: Arc<Toolchain>) -> Result<Self> {
        let rejected = |error: Error| Error::new(ErrorKind::Unavailable, error.to_string());
        let mut chip = Chip::named(&context.soc_name()?).map_err(rejected)?;
        chip.cores = context.cube_cores().unwrap_or(chip.cores);
        chip.l2_bytes = context.l2_bytes().unwrap_or(chip.l2_bytes);
        let (target, (verdicts, testing)) = (Target::new(chip), Default::default());
        let mut npu = Self {
            target,
            toolchain,
            verdicts,
            testing,
            launcher: Launcher::new(context).map_err(rejected)?,
        };
        let entry = npu.trusted(selftest::FIRST).map_err(rejected)?;
        npu.target.cube_relu =
            selftest::cube_relu_keeps_nan(&npu.launcher, target, entry).map_err(rejected)?;
        Ok(npu)
    }

    /// The outcome of the kernel's self-test, if it has had one.
    pub fn verdict(&self, kernel: Kernel) -> Option<Result<Entry>> {
        lock(&self.verdicts).get(&kernel).cloned()
    }

    /// The kernel, once it has passed its self-test on this device.
    pub fn trusted(&self, kernel: Kernel) -> Result<Entry> {
        if let Some(verdict) = self.verdict(kernel) {
            return verdict;
        }
        let _testing = lock(&self.testing);
        if let Some(verdict) = self.verdict(kernel) {
            return verdict;
        }
        let verdict = match self.toolchain.entry(&kernel.unit()) {
            // An error here is the device's, such as a lack of memory, and says nothing of the kernel.
            Ok(entry) => self.self_test(kernel, entry)?.map(|()| entry),
            Err(error) => Err(error),
        };
        lock(&self.verdicts).insert(kernel, verdict.clone());
        verdict
    }

    /// Tests `entry` as `kernel`. The outer error is the device's, and the inner one a wrong result.
    pub fn self_test(&self, kernel: Kernel, entry: Entry) -> Result<Result<()>> {
        // The vector kernels are tested around a cube kernel, which has to be right too.
        let entries = |wanted: Kernel| {
            if wanted == kernel { Ok(entry) } else { self.toolchain.entry(&wanted.unit()) }
        };
        selftest::run(&self.launcher, self.target, kernel, &entries)
    }

    /// Computes the problem with trusted kernels, and names the main one.
    pub fn gemm(&self, problem: &Problem) -> Result<&'static str> {
        let job = addressed(problem).map_err(Error::with_output_untouched)?;
        // SAFETY: it is the problem, with the address of its weights.
        unsafe { self.launcher.run(&job, self.target, &|kernel| self.trusted(kernel)) }
    }

    /// The same for a mixture of experts.
    pub fn mix(&self, layer: &Mixing) -> Result<&'static str> {
        // SAFETY: a layer's weights are real, and nothing else of these problems is reached.
        let [gate_up, down] =
            [layer.gate_up(), layer.down()].map(|spec| unsafe { Problem::new(spec) });
        let (products, routing) =
            ([addressed(&gate_up)?, addressed(&down)?], [layer.experts(), layer.weights()]);
        // SAFETY: they are the layer's, with the addresses of its weights.
        unsafe {
            self.launcher.mix(&products, routing, self.target, &|kernel| self.trusted(kernel))
        }
    }
}
