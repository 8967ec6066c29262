//! The CPU as a back end that declares no feature, and checks that it is asked for none.

use std::any::Any;

use crossgemm::backend::{Backend, Engine, Features, Memory, Problem, Spec};
use crossgemm::{Facts, Gemm, Library, Result};
use crossgemm_cpu::{Cpu, CpuEngine};

pub struct Plain(CpuEngine);

impl Backend for Plain {
    const NAME: &'static str = "plain";
    const VERSION: &'static str = "0";
    type Engine = Self;

    fn device_count() -> Result<u32> {
        Ok(1)
    }

    fn open(ordinal: u32) -> Result<Self> {
        Cpu::open(ordinal).map(Self)
    }

    fn plan(_: Option<&str>, spec: &Spec) -> Result<Facts> {
        Ok(Facts::new().with("n", spec.n()))
    }
}

fn assert_plain(problem: &Problem) {
    let later = Features::from_bits_retain(!(Features::UNALIGNED.bits() - 1));
    assert!(!problem.features().intersects(later));
    for (_, operand) in problem.operands().filter(|(_, it)| it.memory() == Memory::Host) {
        assert_eq!(operand.ptr().addr() % operand.dtype().size(), 0);
    }
}

impl Engine for Plain {
    fn gemm(&self, problem: &Problem) -> Result<&'static str> {
        assert_plain(problem);
        self.0.gemm(problem)
    }

    fn pack(&self, problem: &Problem) -> Result<Box<dyn Any + Send + Sync>> {
        assert_plain(problem);
        self.0.pack(problem)
    }
}

pub fn plain() -> Gemm {
    Library::built_in::<Plain>().unwrap().device(0).unwrap().into()
}
