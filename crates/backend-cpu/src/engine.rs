//! The back end as the front end sees it.

use std::any::Any;

use crossgemm_api::backend::{Backend, Engine, Estimate, Features, Memory, Problem, Role, Spec};
use crossgemm_api::quant::Reader;
use crossgemm_api::{DType, Error, Facts, Precision, Result, float_mode};

use crate::caches::Caches;
use crate::isa::{self, Bf16Dots, Isa};
use crate::job::Job;
use crate::kernel_set::{KernelSet, Types, types_of};
use crate::plan::tiny::small_seconds;
use crate::plan::{Plan, suits_bf16_dots};
use crate::weights::{self, Weights};
use crate::{loops, pool, quantised, reproducible};

/// The back end `cpu`. Its one device is all the cores that the process may use.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Cpu;

/// The open device of [`Cpu`].
pub struct CpuEngine {
    supported: Vec<&'static Isa>,
    /// The choice for two inputs of one type without scales, by its code, when no kernel is forced.
    fastest: [Option<(&'static Isa, &'static KernelSet)>; 8],
    bf16_dots: Option<Bf16Dots>,
    caches: Caches,
    /// The value of `CROSSGEMM_THREADS`.
    threads: Option<usize>,
}

impl std::fmt::Debug for CpuEngine {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("CpuEngine").field("kernels", &self.kernels()).finish_non_exhaustive()
    }
}

impl Backend for Cpu {
    const NAME: &'static str = "cpu";
    const VERSION: &'static str = env!("CARGO_PKG_VERSION");
    const FEATURES: Features = Features::F16
        .union(Features::BF16)
        .union(Features::F32)
        .union(Features::F64)
        .union(Features::I8)
        .union(Features::EPILOGUE)
        .union(Features::REPRODUCIBLE)
        .union(Features::UNALIGNED)
        .union(Features::OUTER_BATCH)
        .union(Features::RESIDUAL)
        .union(Features::GATED)
        .union(Features::GELU_TANH)
        .union(Features::BATCH_INVARIANT)
        .union(Features::QUANTISED)
        .union(Features::SCALED)
        .union(Features::STACKED)
        .union(Features::INTERLEAVED)
        .union(Features::SWIGLU_OAI);
    type Engine = CpuEngine;

    fn device_count() -> Result<u32> {
        Ok(1)
    }

    fn open(_ordinal: u32) -> Result<CpuEngine> {
        let setting = std::env::var_os("CROSSGEMM_THREADS").unwrap_or_default();
        let threads = parse_threads(&setting.to_string_lossy())?;
        let supported = isa::supported();
        let fastest = std::array::from_fn(|code| {
            let dtype = DType::ALL.iter().find(|&&dtype| dtype as usize == code)?;
            choose(&supported, None, types_of(*dtype)).ok()
        });
        Ok(CpuEngine {
            supported,
            fastest,
            bf16_dots: isa::bf16_dots(),
            caches: Caches::host(),
            threads,
        })
    }

    fn plan(arch: Option<&str>, spec: &Spec) -> Result<Facts> {
        if crossgemm_reproducible::applies(spec) {
            return reproducible::describe(arch, spec);
        }
        let engine = Self::open(0)?;
        let compiled: Vec<_> = isa::compiled().collect();
        let name = spec.kernel().or(arch);
        let isas = if name.is_some() { &compiled } else { &engine.supported };
        if let Some(plan) = engine.plan_quantised(isas, name, spec) {
            return Ok(plan?.describe(spec));
        }
        let (isa, set) = choose(isas, name, types(spec))?;
        let facts = Facts::new().with("kernel", isa.name);
        Ok(match engine.plan(isa, set, spec)? {
            Some((set, plan)) => plan.describe(set, facts),
            None => facts.with("method", "scale"),
        })
    }
}

fn parse_threads(text: &str) -> Result<Option<usize>> {
    match text.trim() {
        "" => Ok(None),
        number => number.parse().map(|count| (count > 0).then_some(count)).map_err(|_| {
            Error::invalid(format!("CROSSGEMM_THREADS is `{text}`, which is not a whole number"))
        }),
    }
}

#[inline(always)]
fn types(spec: &Spec) -> Types {
    [spec.a().dtype(), spec.b().dtype(), spec.c().dtype().accumulator()]
}

/// The instruction set called `name`, or the first with kernels for these types.
fn choose(
    among: &[&'static Isa],
    name: Option<&str>,
    types: Types,
) -> Result<(&'static Isa, &'static KernelSet)> {
    let mut named = among.iter().filter(|isa| name.is_none_or(|name| name == isa.name));
    named
        .find_map(|&isa| Some((isa, isa.kernel_set(types)?)))
        .ok_or_else(|| no_kernel(among, name, types))
}

#[cold]
fn no_kernel(among: &[&Isa], name: Option<&str>, types: Types) -> Error {
    let [a, b, _] = types;
    let dtype = if a == b { a.to_string() } else { format!("{a} by {b}") };
    let able = among.iter().filter(|isa| isa.kernel_set(types).is_some());
    let able = able.map(|isa| isa.name).collect::<Vec<_>>().join(", ");
    Error::unsupported(match name {
        Some(name) => format!("there is no kernel `{name}` for {dtype} here; use one of {able}"),
        None => format!("there is no kernel for {dtype}"),
    })
}

#[inline]
fn check_precision(spec: &Spec) -> Result<()> {
    match spec.precision() {
        Precision::Native
        | Precision::Tf32
        | Precision::Int8
        | Precision::Fp8
        | Precision::Reproducible => Ok(()),
        _ => Err(Error::unsupported("the CPU back end does not implement this precision")),
    }
}

impl CpuEngine {
    /// Blocks for other caches than the CPU's, so that tests reach every loop with small shapes.
    #[doc(hidden)]
    pub fn with_caches(self, l1: usize, l2: usize) -> Self {
        let (l1, l2) = (l1.clamp(2 << 10, 128 << 10), l2.clamp(32 << 10, 2 << 20));
        Self { caches: Caches { l1, l2, l3: 2 * l2 }, ..self }
    }

    /// The most threads for a call that asks for `asked`.
    pub(crate) fn thread_limit(&self, asked: usize) -> usize {
        let limit = if asked > 0 { Some(asked) } else { self.threads };
        limit.unwrap_or_else(pool::available_cpus).min(pool::MAX_THREADS)
    }

    /// The set that runs a job which was made for `set`.
    #[inline]
    fn best_set(&self, isa: &Isa, set: &'static KernelSet, job: &Job) -> &'static KernelSet {
        let serves = |dots: &&Bf16Dots| {
            dots.set.inputs == set.inputs && dots.extends == isa.name && suits_bf16_dots(job)
        };
        self.bf16_dots.as_ref().filter(serves).map_or(set, |dots| dots.set)
    }

    /// The plan for operands that may not exist, and its set; `None` if there is nothing to multiply.
    fn plan(
        &self,
        isa: &Isa,
        set: &'static KernelSet,
        spec: &Spec,
    ) -> Result<Option<(&'static KernelSet, Plan)>> {
        check_precision(spec)?;
        let mut job = Job::new(set, spec)?;
        if spec.is_empty() || spec.k() == 0 {
            return Ok(None);
        }
        if spec.b().memory() == Memory::Packed {
            weights::Shape::new(set, job.k, job.n).describe(std::ptr::null_mut(), &mut job);
        }
        let set = self.best_set(isa, set, &job);
        Ok(Some((
            set,
            Plan::new(set, self.caches, &mut job, &|| self.thread_limit(spec.threads())),
        )))
    }

    /// The plan among `isas`, if B is quantised.
    #[inline]
    fn plan_quantised(
        &self,
        isas: &[&'static Isa],
        name: Option<&str>,
        spec: &Spec,
    ) -> Option<Result<quantised::Plan>> {
        let threads = || self.thread_limit(spec.threads());
        spec.b_scheme().map(|scheme| quantised::Plan::new(isas, name, spec, scheme, &threads))
    }

    #[inline(always)]
    fn find(&self, spec: &Spec) -> Option<(&'static Isa, &'static KernelSet)> {
        let (a, b) = (spec.a().dtype(), spec.b().dtype());
        match (spec.kernel(), self.fastest.get(a as usize)) {
            (None, Some(&fastest)) if a == b && !spec.is_scaled() => fastest,
            (name, _) => self.search(name, types(spec)),
        }
    }

    /// Kept out of `find`, which is inlined into the callers of tiny products.
    #[inline(never)]
    fn search(
        &self,
        name: Option<&str>,
        types: Types,
    ) -> Option<(&'static Isa, &'static KernelSet)> {
        choose(&self.supported, name, types).ok()
    }

    #[inline(always)]
    fn kernel_for(&self, spec: &Spec) -> Result<(&'static Isa, &'static KernelSet)> {
        self.find(spec).ok_or_else(|| no_kernel(&self.supported, spec.kernel(), types(spec)))
    }

    /// Any product on host memory and packed weights.
    fn multiply(&self, problem: &Problem) -> Result<&'static str> {
        check_precision(problem)?;
        // Only a back end that wraps this one can get here with those.
        if !Cpu::FEATURES.contains(problem.features()) {
            return Err(Error::unsupported(
                "the call needs a feature that the CPU does not declare",
            ));
        }
        for &role in Role::ALL {
            if problem.operand(role).is_some_and(|operand| operand.memory() == Memory::Device) {
                return Err(Error::unsupported("the CPU cannot reach device memory"));
            }
        }
        if let Some(plan) = self.plan_quantised(&self.supported, problem.kernel(), problem) {
            // SAFETY: the plan is this problem's, on a supported instruction set.
            return plan.and_then(|plan| unsafe { plan.run(problem) }.map(|()| plan.name));
        }
        if crossgemm_reproducible::applies(problem) {
            let (isa, _) = choose(&self.supported, problem.kernel(), types_of(DType::I8))?;
            return Ok(reproducible::multiply(self, problem)?.unwrap_or(isa.name));
        }
        let (isa, set) = self.kernel_for(problem)?;
        let mut job = Job::new(set, problem)?;
        if let Some(weights) = Weights::of(problem)? {
            weights.attach(isa, problem.b_item(), &mut job)?;
        }
        let (set, threads) = (self.best_set(isa, set, &job), problem.threads());
        // What `pack` is given has no rows, and safe code can pass it on to `gemm`.
        if !problem.is_empty() {
            // SAFETY: the set is of a supported instruction set, and the problem proves that the
            // job's memory is valid.
            unsafe {
                loops::multiply(set, self.caches, problem, &mut job, &|| {
                    self.thread_limit(threads)
                })?
            };
        }
        Ok(isa.name)
    }
}

impl Engine for CpuEngine {
    #[inline]
    fn gemm(&self, problem: &Problem) -> Result<&'static str> {
        match self.gemm_in_place(problem) {
            Some(kernel) => Ok(kernel),
            None => float_mode::with_default(|| self.multiply(problem)),
        }
    }

    /// These products are spared even a look at the floating-point mode, which would add a tenth
    /// to their time.
    #[inline(always)]
    fn gemm_in_place(&self, problem: &Problem) -> Option<&'static str> {
        let (isa, set) = self.find(problem)?;
        let native = matches!(problem.precision(), Precision::Native | Precision::Tf32);
        // SAFETY: the set is of a supported instruction set, and for the problem's types.
        (native && unsafe { loops::tiny::try_in_place(set, problem) }).then_some(isa.name)
    }

    fn describe(&self) -> Facts {
        let info = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let model = info.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
        let floats =
            choose(&self.supported, None, types_of(DType::F32)).map_or("", |(isa, _)| isa.name);
        let facts = Facts::new()
            .with("model", model.map_or(std::env::consts::ARCH, |(_, name)| name.trim()))
            .with("arch", floats)
            .with("threads", self.thread_limit(0))
            .with("l1_bytes", self.caches.l1)
            .with("l2_bytes", self.caches.l2);
        let memory = std::fs::read_to_string("/proc/meminfo").unwrap_or_default();
        let total = memory.strip_prefix("MemTotal:").and_then(|it| it.split_whitespace().next());
        match total.and_then(|kib| kib.parse::<u64>().ok()) {
            Some(kib) => facts.with("memory_bytes", kib * 1024),
            None => facts,
        }
    }

    fn kernels(&self) -> Vec<&'static str> {
        self.supported.iter().map(|isa| isa.name).collect()
    }

    fn estimate(&self, spec: &Spec) -> Result<Estimate> {
        if let Some(plan) = self.plan_quantised(&self.supported, spec.kernel(), spec) {
            return Ok(Estimate::new(plan?.seconds));
        }
        if crossgemm_reproducible::applies(spec) {
            return reproducible::estimate(self, spec);
        }
        let (isa, set) = self.kernel_for(spec)?;
        if let Some(seconds) = small_seconds(set, spec) {
            return Ok(Estimate::new(seconds));
        }
        let scaling = || spec.extent().iter().fold(1e-9, |seconds, &len| seconds * len as f64);
        Ok(Estimate::new(self.plan(isa, set, spec)?.map_or_else(scaling, |(_, plan)| plan.seconds)))
    }

    fn pack(&self, problem: &Problem) -> Result<Box<dyn Any + Send + Sync>> {
        if problem.b().memory() != Memory::Host {
            return Err(Error::unsupported("only weights in host memory can be packed"));
        }
        let (isa, set) = self.kernel_for(problem)?;
        // SAFETY: the set is of a supported instruction set, and the problem proves B readable.
        Ok(Box::new(unsafe { Weights::new(isa, set, problem.b())? }))
    }

    fn pack_quantised(&self, weights: Reader) -> Result<(Box<dyn Any + Send + Sync>, usize)> {
        let pack = |matrix| quantised::Weights::new(matrix, self.thread_limit(0));
        let packed: quantised::Stack =
            float_mode::with_default(|| weights.split().map(pack).collect::<Result<_>>())?;
        let bytes = packed.iter().map(quantised::Weights::bytes).sum();
        Ok((Box::new(packed), bytes))
    }

    fn unpack(
        &self,
        packed: &(dyn Any + Send + Sync),
        first: usize,
        values: &mut [f32],
    ) -> Result<()> {
        let (isa, _) = choose(&self.supported, None, types_of(DType::F32))?;
        match (packed.downcast_ref::<quantised::Stack>(), packed.downcast_ref::<Weights>()) {
            // SAFETY: the instruction set is supported.
            (Some(stack), _) => unsafe { quantised::unpack(stack, &isa.quantised, first, values) },
            (_, Some(weights)) => weights.unpack(first, values),
            _ => Err(Error::invalid("the weights are not the CPU's pack")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::parse_threads;

    #[test]
    fn the_thread_setting_is_a_number_or_nothing() {
        assert_eq!(parse_threads(" 3 ").unwrap(), Some(3));
        assert_eq!(parse_threads("0").unwrap(), None);
        assert_eq!(parse_threads("").unwrap(), None);
        assert!(parse_threads("-1").unwrap_err().to_string().contains("CROSSGEMM_THREADS"));
    }
}
