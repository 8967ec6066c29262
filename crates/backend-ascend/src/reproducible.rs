//! Reproducible products. The cube multiplies int8 slices, which the host cuts and combines, so
//! resident operands are copied to the host and a call always waits for its result.

use crossgemm_accelerator::Output;
use crossgemm_api::backend::{Engine, Estimate, Memory, Operand, Problem, Spec};
use crossgemm_api::{Error, ErrorKind, Facts, Result};
use crossgemm_reproducible::{Host, Plan};

use crate::chip::Chip;
use crate::engine::{AscendEngine, LINK_BYTES_PER_SECOND};
use crate::npu::Npu;
use crate::plan::{self, operands};
use crate::transfer::Staging;

/// The scratch memory of a call, on the host and again on the device.
const BUDGET: usize = 1 << 30;

fn plan<'a>(spec: &Spec<'a>) -> Result<Plan<'a>> {
    if spec.b().memory() == Memory::Packed {
        return Err(Error::unsupported("this device does not pack weights"));
    }
    Plan::new(spec, Memory::Host, BUDGET)
}

fn threads(spec: &Spec) -> usize {
    match spec.threads() {
        0 => std::thread::available_parallelism().map_or(1, usize::from),
        asked => asked,
    }
}

/// A, B, the bias and C, each if the call uses it and it is on the device.
fn resident(spec: &Spec) -> [Option<(Operand, Staging)>; 4] {
    operands(spec).map(|operand| {
        let operand = operand.filter(|operand| operand.memory() == Memory::Device)?;
        Some((operand, Staging::new(&operand, true)))
    })
}

/// Uninitialised host memory: the spare capacity of a vector, aligned to 64.
struct Block(Vec<Line>);

#[repr(align(64))]
struct Line(#[expect(dead_code, reason = "only its size matters")] [u8; 64]);

impl Block {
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

struct Lender<'a> {
    npu: &'a Npu,
    threads: usize,
    output: &'a Output,
}

impl Host for Lender<'_> {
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
    plan::Plan::new(&plan(problem)?.int8_work()?.0, npu.target)?;
    npu.context.check_health()?;
    npu.stream_of(problem).synchronize()?;

    let (resident, mut on_host, mut copies) = (resident(problem), operands(problem), Vec::new());
    for (index, (operand, staging)) in (0..4).filter_map(|i| Some((i, resident[i]?))) {
        let mut copy = Block::new(staging.bytes())?;
        if index < 3 || problem.beta() != 0.0 {
            for (dense, offset, bytes) in staging.runs() {
                let from = operand.ptr().wrapping_offset(offset).addr();
                // SAFETY: the run is part of the operand, and its place is within the copy.
                unsafe { npu.context.copy_to_host(copy.first().add(dense), from, bytes) }?;
            }
        }
        let layout = staging.layout(operand.layout().batch());
        on_host[index] = Some(Operand::new(operand.dtype(), layout).at(copy.first(), Memory::Host));
        copies.push(copy);
    }
    let [a, b, bias, c] = on_host;
    let [a, b, c] = [a.unwrap_or(problem.a()), b.unwrap_or(problem.b()), c.unwrap_or(problem.c())];
    let spec = Spec::from_operands(a, b, c)?
        .with_scalars(problem.alpha(), problem.beta())
        .with_activation(problem.activation())
        .with_kernel(problem.kernel().unwrap_or_default())
        .with_stream(problem.stream());
    let plan = plan(&bias.map_or(Ok(spec), |bias| spec.with_bias(bias))?)?;

    let mut scratch = Block::new(plan.scratch_bytes())?;
    let lender = Lender { npu, threads: threads(problem), output };
    // SAFETY: each operand that is used is the problem's own on the host, or a copy.
    let kernel = unsafe { plan.run_on_host(scratch.first(), &lender) }?;

    output.touch();
    if let Some((operand, staging)) = resident[3] {
        for (dense, offset, bytes) in staging.runs() {
            let to = operand.ptr().wrapping_offset(offset).addr();
            // SAFETY: the run is part of C, which the problem has to itself, and of its copy.
            unsafe { npu.context.copy_to_device(to, c.ptr().add(dense), bytes) }?;
        }
    }
    Ok(kernel.unwrap_or("host"))
}

pub fn estimate(engine: &AscendEngine, spec: &Spec) -> Result<Estimate> {
    let plan = plan(spec)?;
    let (product, count) = plan.int8_work()?;
    let int8 = engine.estimate(&product)?;
    let copied = resident(spec).into_iter().flatten().map(|(_, staging)| staging.bytes() as f64);
    let seconds = int8.seconds() * count
        + plan.host_seconds(threads(spec))
        + copied.sum::<f64>() / LINK_BYTES_PER_SECOND;
    Ok(Estimate::new(seconds).with_startup(int8.startup_seconds()))
}

pub fn describe(chip: Chip, spec: &Spec) -> Result<Facts> {
    let plan = plan(spec)?;
    Ok(plan.describe(plan::describe(chip, &plan.int8_work()?.0)?))
}
