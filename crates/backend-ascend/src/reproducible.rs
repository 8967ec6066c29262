//! Reproducible products. The cube multiplies int8 slices, which the host cuts and combines, so
//! resident operands are copied to the host and a call always waits for its result.

use crossgemm_accelerator::{Output, Staging, UNPADDED};
use crossgemm_api::backend::{Estimate, Memory, Operand, Problem, Role, Spec};
use crossgemm_api::{Error, ErrorKind, Facts, Layout, Result};
use crossgemm_reproducible::{Host, Plan};

use crate::chip::Chip;
use crate::npu::Npu;
use crate::plan::model::LINK_BYTES_PER_SECOND;
use crate::plan::{self, STREAMING};
use crate::weights::Weights;

/// The scratch memory of a call, on the host and again on the device.
const BUDGET: usize = 1 << 30;

fn plan<'a>(spec: &Spec<'a>) -> Result<Plan<'a>> {
    let is_packed = spec.b().memory() == Memory::Packed;
    Plan::new(
        &if is_packed { unpacked(spec, std::ptr::null_mut()) } else { *spec },
        Memory::Host,
        BUDGET,
    )
}

/// The call with its packed weights as [`Weights::download`] leaves them at `first`.
fn unpacked<'a>(spec: &Spec<'a>, first: *mut u8) -> Spec<'a> {
    let layout =
        Layout::col_major(spec.k(), spec.n()).stacked(spec.b().distinct().layout().batch());
    spec.with_operand(Role::B, Operand::new(spec.b().dtype(), layout).at(first, Memory::Host))
}

fn threads(spec: &Spec) -> usize {
    match spec.threads() {
        0 => std::thread::available_parallelism().map_or(1, usize::from),
        asked => asked,
    }
}

/// The operands that have elements on the device.
fn resident(spec: &Spec) -> impl Iterator<Item = (Role, Staging)> {
    let resident =
        spec.operands().filter(|(_, it)| it.memory() == Memory::Device && !it.layout().is_empty());
    resident.map(|(role, operand)| (role, Staging::of(operand, UNPADDED)))
}

/// Uninitialised host memory: the spare capacity of a vector, aligned to 64.
struct HostBuffer(Vec<Line>);

#[repr(align(64))]
struct Line(#[expect(dead_code, reason = "only its size matters")] [u8; 64]);

impl HostBuffer {
    fn new(bytes: usize) -> Result<Self> {
        let mut lines = Vec::new();
        lines.try_reserve_exact(bytes.div_ceil(64)).map_err(|_| {
            let message = format!("cannot allocate {bytes} bytes of host memory");
            Error::new(ErrorKind::OutOfMemory, message)
        })?;
        Ok(Self(lines))
    }

    fn first(&mut self) -> *mut u8 {
        self.0.as_mut_ptr().cast()
    }
}

struct CubeHost<'a> {
    npu: &'a Npu,
    threads: usize,
    output: &'a Output,
}

impl Host for CubeHost<'_> {
    fn multiply(&self, problem: &Problem) -> Result<&'static str> {
        // The host combines the sums into C next.
        self.npu.gemm(problem).inspect(|_| self.output.touch())
    }

    fn spread(&self, threads: usize, work: &(dyn Fn() + Sync)) {
        std::thread::scope(|scope| {
            for _ in 1..threads.min(self.threads) {
                // The others take over the share of a thread that the system refuses.
                let _ = std::thread::Builder::new().stack_size(2 << 20).spawn_scoped(scope, work);
            }
            work();
        });
    }
}

pub fn multiply(npu: &Npu, problem: &Problem, output: &Output) -> Result<&'static str> {
    // What would be declined is declined before anything is copied.
    plan::Plan::new(&STREAMING.at_once(&plan(problem)?.int8_work()?.0).0.into(), npu.target)?;
    let context = &npu.launcher.context;
    context.check_health()?;
    npu.launcher.stream_of(problem).synchronize()?;

    let (mut on_host, mut copies): (Spec, _) = (**problem, Vec::new());
    for (role, staging) in resident(problem) {
        let mut copy = HostBuffer::new(staging.bytes())?;
        for (from, offset, bytes) in staging.runs().take_while(|_| problem.reads(role)) {
            // SAFETY: the run is part of the operand, and its place is within the copy.
            unsafe { context.copy_to_host(copy.first().add(offset), from.addr(), bytes) }?;
        }
        on_host = on_host.with_operand(role, staging.at(copy.first(), Memory::Host));
        copies.push(copy);
    }
    let items = problem.b().distinct().layout().batch();
    let download = |weights: &Weights| weights.download(problem.b_item(), items);
    let mut weights = Weights::of_problem(problem)?.map(download).transpose()?;
    if let Some(weights) = &mut weights {
        on_host = unpacked(&on_host, weights.as_mut_ptr().cast());
    }
    let plan = plan(&on_host)?;

    let mut scratch = HostBuffer::new(plan.scratch_bytes())?;
    let host = CubeHost { npu, threads: threads(problem), output };
    // SAFETY: each operand that is used is the problem's own on the host, or a copy.
    let kernel = unsafe { plan.run_on_host(scratch.first(), &host) }?;

    output.touch();
    let c = resident(problem).filter(|(role, _)| *role == Role::C);
    for (to, offset, bytes) in c.flat_map(|(_, staging)| staging.runs()) {
        // SAFETY: the run is part of C, which the problem has to itself, and of its copy.
        unsafe { context.copy_to_device(to.addr(), on_host.c().ptr().add(offset), bytes) }?;
    }
    Ok(kernel.unwrap_or("host"))
}

pub fn estimate(spec: &Spec, int8: impl FnOnce(&Spec) -> Result<Estimate>) -> Result<Estimate> {
    let plan = plan(spec)?;
    let (product, count) = plan.int8_work()?;
    let int8 = int8(&product)?;
    let copied = resident(spec).map(|(_, staging)| staging.bytes() as f64);
    let seconds = int8.seconds() * count
        + plan.host_seconds(threads(spec))
        + copied.sum::<f64>() / LINK_BYTES_PER_SECOND;
    Ok(Estimate::new(seconds).with_startup(int8.startup_seconds()))
}

pub fn describe(chip: Chip, spec: &Spec) -> Result<Facts> {
    let plan = plan(spec)?;
    Ok(plan.describe(plan::describe(chip, &plan.int8_work()?.0)?))
}
