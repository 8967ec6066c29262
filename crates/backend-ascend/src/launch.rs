//! Running plans on a device, with whichever kernels the caller gives.

use std::collections::HashMap;
use std::sync::Mutex;

use crossgemm_accelerator::{Output, Panels, lock};
use crossgemm_api::Result;
use crossgemm_api::backend::{Buffer as _, Copying, Operand, Problem, Role, Spec};

use crate::acl::{Buffer, Context, Entry, Event, Stream, StreamRef};
use crate::kernel::Kernel;
use crate::plan::{Address, Base, Plan, STREAMING, Target};

pub struct Launcher {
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
        Ok(Self {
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
        self.context.check_health()?;
        // SAFETY: a copy's stream is alive and belongs to the device.
        let stream = unsafe { self.stream_with(copying.stream()) };
        let operand =
            |role| Some(if role == Role::C { copying.target() } else { copying.source() });
        let plan = Plan::of_copy(copying, target);
        Output::watch(|output| {
            let call = Call { context: &self.context, stream, entries, output };
            let entries = call.entries_of(&plan)?;
            output.touch();
            call.queue(operand, &plan, &entries, &[])
        })
    }

    /// Computes the problem as planned for `target`, and names the main kernel.
    pub fn run(&self, problem: &Problem, target: Target, entries: Entries) -> Result<&'static str> {
        Output::watch(|output| {
            let (staged, copied_bytes) = STREAMING.at_once(problem);
            let plan = Plan::new(&staged, target)?;
            self.context.check_health()?;
            let call =
                Call { context: &self.context, stream: self.stream_of(problem), entries, output };
            if copied_bytes == 0.0 {
                return call.resident(problem, &plan, &self.workspace).map(|()| plan.name());
            }
            if problem.stream() != 0 {
                // The caller's own work on the stream may still be writing a host operand.
                call.stream.synchronize()?;
            }
            let memory_bytes = self.context.memory().map_or(usize::MAX, |(_, total)| total);
            STREAMING.run(problem, memory_bytes, output, |panels| call.in_panels(panels, target))
        })
    }
}

/// One problem's launches.
struct Call<'a> {
    context: &'a Context,
    stream: StreamRef<'a>,
    entries: Entries<'a>,
    output: &'a Output,
}

impl Call<'_> {
    /// Uploads, computes and downloads one panel after another.
    fn in_panels(&self, panels: &Panels, target: Target) -> Result<&'static str> {
        let (memory, mut name) = (self.context.buffer(panels.device_bytes())?, None);
        for panel in panels.at(memory.address()) {
            let plan = Plan::new(&panel.spec, target)?;
            let entries = self.entries_of(&plan)?;
            let scratch = plan.scratch.iter().map(|&bytes| self.context.buffer(bytes));
            let scratch = scratch.collect::<Result<Vec<_>>>()?;
            let addresses = Vec::from_iter(scratch.iter().map(Buffer::address));
            if panel.download.is_none() {
                self.output.touch();
            }
            // SAFETY: a problem's inputs can be read and its output written, the copies are within
            // the memory, and only this panel's launches use that and the scratch buffers.
            unsafe {
                panel.uploads.iter().try_for_each(|transfer| self.context.upload(transfer))?;
                self.queue(|role| panel.spec.operand(role), &plan, &entries, &addresses)?;
                self.stream.synchronize()?;
                self.output.touch();
                panel.download.iter().try_for_each(|transfer| self.context.download(transfer))?;
                scratch.into_iter().for_each(|buffer| buffer.free_idle());
            }
            name.get_or_insert(plan.name());
        }
        // SAFETY: every launch has ended.
        unsafe { memory.free_idle() };
        Ok(name.unwrap_or("none"))
    }

    /// Queues a call that has every operand on the device.
    fn resident(&self, spec: &Spec, plan: &Plan, workspace: &Mutex<Workspace>) -> Result<()> {
        let entries = self.entries_of(plan)?;
        if plan.scratch.is_empty() {
            self.output.touch();
            return self.queue(|role| spec.operand(role), plan, &entries, &[]);
        }
        let Workspace { buffers, released, captured } = &mut *lock(workspace);
        if let Some(capture) = self.stream.capture()? {
            let addresses = self.distinct(captured.entry(capture).or_default(), &plan.scratch)?;
            self.output.touch();
            return self.queue(|role| spec.operand(role), plan, &entries, &addresses);
        }
        buffers.resize_with(buffers.len().max(plan.scratch.len()), || None);
        for (buffer, &bytes) in buffers.iter_mut().zip(&plan.scratch) {
            if buffer.as_ref().is_none_or(|buffer| buffer.len() < bytes) {
                // The old one goes first, to make room.
                *buffer = None;
                *buffer = Some(self.context.buffer(bytes)?);
            }
        }
        self.stream.wait_for(released)?;
        self.output.touch();
        let addresses =
            Vec::from_iter(buffers.iter().map(|it| it.as_ref().map_or(0, Buffer::address)));
        let queued = self.queue(|role| spec.operand(role), plan, &entries, &addresses);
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
                    pool.push(self.context.buffer(bytes)?);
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

    /// Launches every step of the plan for the operands of a problem, a panel of it, or a copy.
    fn queue(
        &self,
        operand: impl Fn(Role) -> Option<Operand>,
        plan: &Plan,
        entries: &[Entry],
        scratch: &[usize],
    ) -> Result<()> {
        let resolve = |Address { base, offset }| {
            let first = match base {
                Base::Operand(role) => operand(role).map(|operand| operand.ptr().addr()),
                Base::Scratch(index) => scratch.get(index).copied(),
            };
            first.expect("a plan names only memory that it lists").wrapping_add_signed(offset)
        };
        for (step, &entry) in plan.steps.iter().zip(entries) {
            let addresses = step.addresses.map(|address| address.map_or(0, resolve));
            // SAFETY: the entry is this step's kernel, and the plan stays within the call's
            // operands and within buffers that wait for queued work before they are freed.
            unsafe { self.stream.launch(entry, step.call.raw(), addresses) }?;
        }
        Ok(())
    }
}
