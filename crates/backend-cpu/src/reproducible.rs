//! Reproducible products, on this back end's int8 kernels and threads.

use crossgemm_api::backend::{Backend, Engine, Estimate, Memory, Problem, Spec};
use crossgemm_api::{Facts, Result};
use crossgemm_reproducible::{Host, Plan};

use crate::weights::Weights;
use crate::{Cpu, CpuEngine, pool, scratch};

/// The scratch memory of a call, just short of a size class. The calling thread keeps it, since
/// fresh pages would cost more than the slicing does.
const BUDGET: usize = (64 << 20) - (4 << 10);

struct CpuHost<'a> {
    engine: &'a CpuEngine,
    threads: usize,
}

impl Host for CpuHost<'_> {
    fn multiply(&self, problem: &Problem) -> Result<&'static str> {
        self.engine.gemm(problem)
    }

    fn spread(&self, threads: usize, work: &(dyn Fn() + Sync)) {
        pool::run(threads.min(self.engine.thread_limit(self.threads)), work);
    }
}

/// Names the kernel, if k is not 0. No operand is in device memory.
pub fn multiply(engine: &CpuEngine, problem: &Problem) -> Result<Option<&'static str>> {
    let plan = match Weights::of(problem)? {
        None => Plan::new(problem, Memory::Host, BUDGET)?,
        Some(weights) => {
            Plan::with_b(problem, weights.elements(problem.b_item()), Memory::Host, BUDGET)?
        }
    };
    let (host, mut outcome) = (CpuHost { engine, threads: problem.threads() }, Ok(None));
    // SAFETY: the problem proves its memory valid, and the scratch memory is the plan's size.
    let mut run = |memory| outcome = unsafe { plan.run_on_host(memory, &host) };
    scratch::off_stack(&scratch::SLICES, plan.scratch_bytes(), &mut run)?;
    outcome
}

pub fn estimate(engine: &CpuEngine, spec: &Spec) -> Result<Estimate> {
    let plan = Plan::new(spec, Memory::Host, BUDGET)?;
    let (product, count) = plan.int8_work()?;
    let others = plan.host_seconds(engine.thread_limit(spec.threads()));
    Ok(Estimate::new(engine.estimate(&product)?.seconds() * count + others))
}

pub fn describe(arch: Option<&str>, spec: &Spec) -> Result<Facts> {
    let plan = Plan::new(spec, Memory::Host, BUDGET)?;
    Ok(plan.describe(Cpu::plan(arch, &plan.int8_work()?.0)?))
}
