//! Products with quantised weights, which are decoded in registers or a block at a time.
//!
//! Each element's terms are added in an order that k alone decides, so every such product is
//! batch-invariant.

pub mod kernels;
pub mod layout;
mod loops;
mod weights;

use crossgemm_api::backend::{Problem, Spec};
use crossgemm_api::quant::Scheme;
use crossgemm_api::{Error, Facts, Precision, Result};
use kernels::{Exact, Int8, PanelFn};
use layout::{Layout, PANEL};
pub use weights::{Stack, Weights, unpack};

use crate::isa::Isa;
use crate::job::Job;
use crate::kernel_set::{KernelSet, types_of};
use crate::plan::{seconds_for, threads_for};

#[derive(Clone, Copy)]
enum Method {
    Exact(&'static Exact),
    Int8(&'static Int8),
}

pub struct Plan {
    pub name: &'static str,
    method: Method,
    scales: PanelFn,
    /// The dense kernels for A's type: its conversion, the epilogue, and tiles on decoded blocks.
    set: &'static KernelSet,
    threads: usize,
    pub seconds: f64,
}

impl Plan {
    /// Plans for the first of `isas` that has kernels for the call.
    pub fn new(
        isas: &[&'static Isa],
        name: Option<&str>,
        spec: &Spec,
        scheme: Scheme,
        thread_limit: &dyn Fn() -> usize,
    ) -> Result<Self> {
        let (layout, types) = (Layout::new(scheme, spec.k())?, types_of(spec.a().dtype()));
        let rounds = match spec.precision() {
            Precision::Native | Precision::Tf32 | Precision::Fp8 => false,
            Precision::Int8 => layout.integers.is_some(),
            other => {
                return Err(Error::unsupported(format!(
                    "quantised weights have no {other} kernel"
                )));
            }
        };
        let named = || isas.iter().copied().filter(|isa| name.is_none_or(|name| name == isa.name));
        let floats = isas.iter().find_map(|isa| isa.kernel_set(types));
        let int8 = named()
            .filter(|_| rounds)
            .find_map(|isa| Some((isa, Method::Int8(isa.quantised.int8.as_ref()?), floats?)));
        let exact = || {
            named().find_map(|isa| {
                Some((isa, Method::Exact(isa.quantised.exact.as_ref()?), isa.kernel_set(types)?))
            })
        };
        let (isa, method, set) = int8.or_else(exact).ok_or_else(|| {
            Error::unsupported(format!(
                "there is no kernel `{}` for these quantised weights here",
                name.unwrap_or("")
            ))
        })?;

        // In cycles for each vector of weights: to decode it, and to multiply it by a row.
        let (decoding, multiplying) =
            if let Method::Int8(_) = method { (0.1, 0.25) } else { (1.5, 0.7) };
        let [outer, batch, m, n] = spec.extent().map(|len| len as f32);
        let panels = (n / PANEL as f32).ceil() * if spec.up().is_some() { 2.0 } else { 1.0 };
        let passes = outer * batch * panels * (m / loops::TASK_ROWS as f32).ceil();
        let vectors = PANEL as f32 * spec.k() as f32 / set.lanes as f32;
        let cycles = passes * vectors * (decoding + multiplying * m.min(loops::TASK_ROWS as f32));
        let threads = threads_for(cycles, thread_limit);
        let seconds = seconds_for(cycles, passes * layout.panel_bytes as f32, threads);
        Ok(Self { name: isa.name, method, scales: isa.quantised.scales, set, threads, seconds })
    }

    /// Whether so many rows are worth writing the decoded weights out for.
    fn decodes(&self, rows: usize) -> bool {
        matches!(self.method, Method::Exact(kernels) if rows > 1 << (kernels.multiply[0].len() - 1))
    }

    pub fn describe(&self, spec: &Spec) -> Facts {
        let method = match self.method {
            Method::Int8(_) => "int8",
            Method::Exact(_) if self.decodes(spec.m()) => "decoded tiles",
            Method::Exact(_) => "decoded in registers",
        };
        let facts = Facts::new().with("kernel", self.name).with("method", method);
        facts.with("threads", self.threads).with("estimated_seconds", self.seconds)
    }

    /// # Safety
    ///
    /// The plan is for this problem, which has no operand in device memory, and for instruction sets
    /// that the CPU runs.
    pub unsafe fn run(&self, problem: &Problem) -> Result<()> {
        let job = Job::new(self.set, problem)?;
        if problem.is_empty() {
            return Ok(());
        }
        if job.k == 0 {
            // SAFETY: the caller's promise; neither input is read.
            unsafe { crate::loops::scale(self.set, &job) };
            return Ok(());
        }
        // A back end that wraps this one may have packed another matrix than the caller's.
        let fits = |it: &&Weights| {
            (it.layout.k, Some(it.n), Some(it.layout.scheme))
                == (job.k, job.n.checked_mul(job.halves()), problem.b_scheme())
        };
        let stack = problem.packed_b().and_then(|packed| packed.downcast_ref::<Stack>());
        let weights = stack.and_then(|stack| stack.get(problem.b_item())).filter(fits);
        let weights =
            weights.ok_or_else(|| Error::invalid("the weights are not the CPU's pack of B"))?;
        // SAFETY: the caller's promise, and the problem proves that the job's memory is valid.
        unsafe { loops::multiply(self, &job, weights) }
    }
}
