//! Running plans on a device, with whichever kernels the caller gives.

use std::collections::HashMap;
use std::sync::Mutex;

use crossgemm_accelerator::{Output, Panels, lock};
use crossgemm_api::backend::{Buffer as _, Copying, Operand, Problem};
use crossgemm_api::{Error, Result};

use crate::acl::{Buffer, Context, Entry, Event, Stream, StreamRef};
use crate::kernel::Kernel;
use crate::plan::{Address, Base, Job, Plan, STREAMING, Target, codebooks};

pub struct Launcher {
    workspace: Mutex<Workspace>,
    codebooks: Buffer,
    stream: Stream,
    pub context: Context,
}

/// The scratch buffers of calls that return with their work still queued. They are kept, so that
/// a warm call neither allocates nor waits.
struct Workspace {
    buffers: Vec<Option<Buffer>>,
    /// The end of their last use, on whichever stream.
    released: Event,
    /// Those of each graph and stream. A graph may be replayed at any time, beside other calls, so
    /// these are its own and are never freed.
    captured: HashMap<[usize; 2], Vec<Buffer>>,
}

/// Where a step finds its kernel.
pub type Entries<'a> = &'a dyn Fn(Kernel) -> Result<Entry>;

impl Launcher {
    pub fn new(context: Context) -> Result<Self> {
        let (stream, released) = (context.stream()?, context.event()?);
        stream.borrow().record(&released)?;
        let values = codebooks();
        let mut codebooks = context.buffer(values.len())?;
        codebooks.write(0, &values)?;
        Ok(Self {
            codebooks,
            workspace: Mutex::new(Workspace {
                buffers: Vec::new(),
                released,
                captured: HashMap::new(),
            }),
            stream,
            context,
        })
    }

    /// The stream that the problem is to run on.
    pub fn stream_of<'a>(&'a self, problem: &'a Problem) -> StreamRef<'a> {
        // SAFETY: a problem's stream is alive and belongs to the device.
        unsafe { self.stream_with(problem.stream()) }
    }

    /// # Safety
    ///
    /// `handle` is 0, or a stream of the device that outlives the result.
    unsafe fn stream_with(&self, handle: usize) -> StreamRef<'_> {
        match handle {
            0 => self.stream.borrow(),
            // SAFETY: the caller's promise.
            handle => unsafe { self.context.borrow_stream(handle) },
        }
    }

    /// Queues the copy as planned for `target`.
    pub fn copy(&self, copying: &Copying, target: Target, entries: Entries) -> Result<()> {
        // SAFETY: a copy's memory and stream are alive and belong to the device.
        unsafe { self.queue(&Plan::of_copy(copying, target), copying.stream(), entries) }
    }

    /// Queues a mixture of experts as planned for `target`, and names its main kernel.
    ///
    /// # Safety
    ///
    /// The operands are as those of a `Mixing`, with packed weights at B's address.
    pub unsafe fn mix(
        &self,
        products: &[Job; 2],
        routing: [Operand; 2],
        target: Target,
        entries: Entries,
    ) -> Result<&'static str> {
        let plan =
            Plan::of_mixture(products, routing, target).map_err(Error::with_output_untouched)?;
        // SAFETY: the caller's promise.
        unsafe { self.queue(&plan, products[0].spec.stream(), entries) }.map(|()| plan.name())
    }

    /// Computes the product as planned for `target`, and names the main kernel.
    ///
    /// # Safety
    ///
    /// All that a `Problem` proves holds for the call, but that packed weights are at B's address.
    pub unsafe fn run(&self, job: &Job, target: Target, entries: Entries) -> Result<&'static str> {
        let spec = &job.spec;
        let (staged, copied_bytes) = STREAMING.at_once(spec);
        let plan = Plan::new(&Job { spec: staged, ..*job }, target)
            .map_err(Error::with_output_untouched)?;
        if copied_bytes == 0.0 {
            // SAFETY: the caller's promise.
            return unsafe { self.queue(&plan, spec.stream(), entries) }.map(|()| plan.name());
        }
        Output::watch(|output| {
            self.context.check_health()?;
            // SAFETY: the caller's promise.
            let stream = unsafe { self.stream_with(spec.stream()) };
            if spec.stream() != 0 {
                // The caller's own work on the stream may still be writing a host operand.
                stream.synchronize()?;
            }
            let call = Call { launcher: self, stream, entries, output };
            let memory_bytes = self.context.memory().map_or(usize::MAX, |(_, total)| total);
            STREAMING.run(spec, memory_bytes, output, |panels| call.in_panels(job, panels, target))
        })
    }

    /// # Safety
    ///
    /// The plan's operands are on the device, and `stream` is as for `stream_with`.
    unsafe fn queue(&self, plan: &Plan, stream: usize, entries: Entries) -> Result<()> {
        Output::watch(|output| {
            self.context.check_health()?;
            // SAFETY: the caller's promise.
            let stream = unsafe { self.stream_with(stream) };
            Call { launcher: self, stream, entries, output }.resident(plan)
        })
    }
}

/// One problem's launches.
struct Call<'a> {
    launcher: &'a Launcher,
    stream: StreamRef<'a>,
    entries: Entries<'a>,
    output: &'a Output,
}

impl Call<'_> {
    /// Uploads, computes and downloads one panel after another.
    fn in_panels(&self, job: &Job, panels: &Panels, target: Target) -> Result<&'static str> {
        let (memory, mut name) = (self.launcher.context.buffer(panels.device_bytes())?, None);
        for panel in panels.at(memory.address()) {
            let plan = Plan::new(&Job { spec: panel.spec, ..*job }, target)?;
            let entries = self.entries_of(&plan)?;
            let scratch = plan.scratch.iter().map(|&bytes| self.launcher.context.buffer(bytes));
            let scratch = scratch.collect::<Result<Vec<_>>>()?;
            let addresses = Vec::from_iter(scratch.iter().map(Buffer::address));
            if panel.download.is_none() {
                self.output.touch();
            }
            // SAFETY: a problem's inputs can be read and its output written, the copies are within
            // the memory, and only this panel's launches use that and the scratch buffers.
            unsafe {
                panel
                    .uploads
                    .iter()
                    .try_for_each(|transfer| self.launcher.context.upload(transfer))?;
                self.queue(&plan, &entries, &addresses)?;
                self.stream.synchronize()?;
                self.output.touch();
                panel
                    .download
                    .iter()
                    .try_for_each(|transfer| self.launcher.context.download(transfer))?;
                scratch.into_iter().for_each(|buffer| buffer.free_idle());
            }
            name.get_or_insert(plan.name());
        }
        // SAFETY: every launch has ended.
        unsafe { memory.free_idle() };
        Ok(name.unwrap_or("none"))
    }

    /// Queues a call that has every operand on the device.
    fn resident(&self, plan: &Plan) -> Result<()> {
        let entries = self.entries_of(plan)?;
        if plan.scratch.is_empty() {
            self.output.touch();
            return self.queue(plan, &entries, &[]);
        }
        let Workspace { buffers, released, captured } = &mut *lock(&self.launcher.workspace);
        if let Some(capture) = self.stream.capture()? {
            let addresses = self.distinct(captured.entry(capture).or_default(), &plan.scratch)?;
            self.output.touch();
            return self.queue(plan, &entries, &addresses);
        }
        buffers.resize_with(buffers.len().max(plan.scratch.len()), || None);
        for (buffer, &bytes) in buffers.iter_mut().zip(&plan.scratch) {
            if buffer.as_ref().is_none_or(|buffer| buffer.len() < bytes) {
                // The old one goes first, to make room.
                *buffer = None;
                *buffer = Some(self.launcher.context.buffer(bytes)?);
            }
        }
        self.stream.wait_for(released)?;
        self.output.touch();
        let addresses =
            Vec::from_iter(buffers.iter().map(|it| it.as_ref().map_or(0, Buffer::address)));
        let queued = self.queue(plan, &entries, &addresses);
        // Even a call that fails midway has queued some uses.
        let recorded = self.stream.record(released).or_else(|_| self.stream.synchronize());
        queued.and(recorded)
    }

    /// The addresses of a buffer of `pool` for each size. What the pool lacks is added to it.
    fn distinct(&self, pool: &mut Vec<Buffer>, sizes: &[usize]) -> Result<Vec<usize>> {
        let mut taken = Vec::new();
        for &bytes in sizes {
            let suits = |it: &&Buffer| it.len() >= bytes && !taken.contains(&it.address());
            let address = match pool.iter().filter(suits).min_by_key(|it| it.len()) {
                Some(buffer) => buffer.address(),
                None => {
                    pool.push(self.launcher.context.buffer(bytes)?);
                    pool[pool.len() - 1].address()
                }
            };
            taken.push(address);
        }
        Ok(taken)
    }

    /// The kernel of each step.
    fn entries_of(&self, plan: &Plan) -> Result<Vec<Entry>> {
        plan.steps.iter().map(|step| (self.entries)(step.call.kernel())).collect()
    }

    /// Launches every step of the plan, with its scratch buffers at these addresses.
    fn queue(&self, plan: &Plan, entries: &[Entry], scratch: &[usize]) -> Result<()> {
        let resolve = |Address { base, offset }| {
            let first = match base {
                Base::Device => 0,
                Base::Codebooks => self.launcher.codebooks.address(),
                Base::Scratch(index) => scratch[index],
            };
            first.wrapping_add_signed(offset)
        };
        for (step, &entry) in plan.steps.iter().zip(entries) {
            let addresses = Vec::from_iter(step.addresses.iter().map(|it| it.map_or(0, resolve)));
            // SAFETY: the entry is this step's kernel, and the plan stays within the call's
            // operands and within buffers that wait for queued work before they are freed.
            unsafe { self.stream.launch(entry, step.call.raw(), &addresses) }?;
        }
        Ok(())
    }
}
