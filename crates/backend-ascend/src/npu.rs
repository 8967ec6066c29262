//! An open NPU, real or simulated: trusting its kernels and running plans on it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use crossgemm_accelerator::{Output, lock};
use crossgemm_api::backend::{Buffer as _, Problem};
use crossgemm_api::{Error, ErrorKind, Result};

use crate::acl::{Buffer, Context, Event, Stream, StreamRef};
use crate::chip::Chip;
use crate::compile::{Entry, Toolchain};
use crate::kernel::Kernel;
use crate::plan::{Address, Home, Plan, Target, operands};
use crate::selftest;

pub struct Npu {
    pub target: Target,
    pub toolchain: Arc<Toolchain>,
    /// The outcome of each kernel's self-test so far.
    verdicts: Mutex<HashMap<Kernel, Result<Entry>>>,
    /// Held during a self-test, so that calls with trusted kernels need not wait for it.
    testing: Mutex<()>,
    workspace: Mutex<Workspace>,
    stream: Stream,
    pub context: Context,
}

/// The scratch buffers of calls that return with their work still queued. They are kept, so that
/// a warm call neither allocates nor waits.
struct Workspace {
    buffers: Vec<Option<Buffer>>,
    /// The end of their last use, on whichever stream.
    released: Event,
}

/// Where a step finds its kernel.
pub type Entries<'a> = &'a dyn Fn(Kernel) -> Result<Entry>;

impl Npu {
    /// Opens the device, unless it is another kind of chip or fails the first self-test.
    pub fn open(context: Context, toolchain: Arc<Toolchain>) -> Result<Self> {
        let rejected = |error: Error| Error::new(ErrorKind::Unavailable, error.to_string());
        let mut chip = Chip::named(&context.soc_name()?).map_err(rejected)?;
        chip.cores = context.cube_cores().unwrap_or(chip.cores);
        chip.l2_bytes = context.l2_bytes().unwrap_or(chip.l2_bytes);
        let (stream, released) = (context.stream()?, context.event()?);
        stream.borrow().record(&released)?;
        let workspace = Mutex::new(Workspace { buffers: Vec::new(), released });
        let (target, (verdicts, testing)) = (Target::new(chip), Default::default());
        let mut npu = Self { target, toolchain, verdicts, testing, workspace, stream, context };
        let entry = npu.trusted(selftest::FIRST).map_err(rejected)?;
        npu.target.cube_relu = selftest::cube_relu_keeps_nan(&npu, entry).map_err(rejected)?;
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
        let verdict = match self.toolchain.entry(kernel) {
            // An error here is the device's, such as a lack of memory, and says nothing of the kernel.
            Ok(entry) => selftest::run(self, kernel, entry)?.map(|()| entry),
            Err(error) => Err(error),
        };
        lock(&self.verdicts).insert(kernel, verdict.clone());
        verdict
    }

    /// Computes the problem with trusted kernels, and names the main one.
    pub fn gemm(&self, problem: &Problem) -> Result<&'static str> {
        self.run(problem, self.target, &|kernel| self.trusted(kernel))
    }

    /// The stream that the problem is to run on.
    pub fn stream_of<'a>(&'a self, problem: &'a Problem) -> StreamRef<'a> {
        match problem.stream() {
            0 => self.stream.borrow(),
            // SAFETY: a problem's stream is alive and belongs to the device.
            handle => unsafe { self.context.borrow_stream(handle) },
        }
    }

    /// Computes the problem as planned for `target`, with the kernels that `entries` gives.
    pub fn run(&self, problem: &Problem, target: Target, entries: Entries) -> Result<&'static str> {
        Output::watch(|output| {
            let plan = Plan::new(problem, target)?;
            self.context.check_health()?;
            let entries: Result<Vec<_>> =
                plan.steps.iter().map(|s| entries(s.call.kernel())).collect();
            let stream = self.stream_of(problem);
            let run = Run { plan: &plan, entries: entries?, problem, stream };
            if plan.staging[3].is_none() {
                output.touch();
            }
            if plan.staging.iter().any(Option::is_some) {
                run.through_host(&self.context, output)?;
            } else if plan.scratch.is_empty() {
                run.queue(&Default::default(), &[])?;
            } else {
                run.in_workspace(&self.context, &mut lock(&self.workspace))?;
            }
            Ok(plan.name())
        })
    }
}

/// A problem, its plan, and the kernel of each step.
struct Run<'a> {
    plan: &'a Plan,
    entries: Vec<Entry>,
    problem: &'a Problem<'a>,
    stream: StreamRef<'a>,
}

impl Run<'_> {
    /// Uploads the host operands, computes, and waits for the result.
    fn through_host(&self, context: &Context, output: &Output) -> Result<()> {
        if self.problem.stream() != 0 {
            // The caller's own work on the stream may still be writing a host operand.
            self.stream.synchronize()?;
        }
        let mut staged: [Option<Buffer>; 4] = Default::default();
        for (index, operand) in operands(self.problem).into_iter().enumerate() {
            let Some((operand, staging)) = operand.zip(self.plan.staging[index]) else { continue };
            let buffer = staged[index].insert(context.buffer(staging.bytes())?);
            if index < 3 || self.problem.beta() != 0.0 {
                // SAFETY: a problem's operands can be read.
                unsafe { staging.upload(operand.ptr(), buffer) }?;
            }
        }
        let scratch = self.plan.scratch.iter().map(|&bytes| context.buffer(bytes).map(Some));
        let scratch = scratch.collect::<Result<Vec<_>>>()?;
        self.queue(&staged, &scratch)?;
        self.stream.synchronize()?;
        if let (Some(buffer), Some(staging)) = (&staged[3], self.plan.staging[3]) {
            output.touch();
            // SAFETY: a problem has its output to itself.
            unsafe { staging.download(buffer, self.problem.c().ptr()) }?;
        }
        for buffer in staged.into_iter().chain(scratch).flatten() {
            // SAFETY: only this call's launches used it, and they have ended.
            unsafe { buffer.free_idle() };
        }
        Ok(())
    }

    fn in_workspace(&self, context: &Context, workspace: &mut Workspace) -> Result<()> {
        let Workspace { buffers, released } = workspace;
        buffers.resize_with(buffers.len().max(self.plan.scratch.len()), || None);
        for (buffer, &bytes) in buffers.iter_mut().zip(&self.plan.scratch) {
            if buffer.as_ref().is_none_or(|buffer| buffer.len() < bytes) {
                // The old one goes first, to make room.
                *buffer = None;
                *buffer = Some(context.buffer(bytes)?);
            }
        }
        self.stream.wait_for(released)?;
        let queued = self.queue(&Default::default(), buffers);
        // Even a call that fails midway has queued some uses.
        let recorded = self.stream.record(released).or_else(|_| self.stream.synchronize());
        queued.and(recorded)
    }

    /// Launches every step. The buffers are the plan's staged operands and its scratch.
    fn queue(&self, staged: &[Option<Buffer>; 4], scratch: &[Option<Buffer>]) -> Result<()> {
        let resident = operands(self.problem).map(|operand| operand.map(|x| x.ptr().addr()));
        let resolve = |Address { home, offset }| {
            let first = match home {
                Home::Operand(i) => staged[i].as_ref().map(Buffer::address).or(resident[i]),
                Home::Scratch(i) => scratch[i].as_ref().map(Buffer::address),
            };
            first.expect("a plan names only memory that it lists").wrapping_add_signed(offset)
        };
        for (step, &entry) in self.plan.steps.iter().zip(&self.entries) {
            let addresses = step.addresses.map(|address| address.map_or(0, resolve));
            // SAFETY: the entry is this step's kernel, and the plan stays within the problem's
            // operands and within buffers that wait for queued work before they are freed.
            unsafe { self.stream.launch(entry, step.call.raw(), addresses) }?;
        }
        Ok(())
    }
}
