//! A back end in Rust that implements every method of 0.1.0's traits, and no later one.

use std::any::Any;
use std::path::Path;

use crossgemm_api::backend::{
    Backend, Buffer, Engine, Estimate, Memory, Operand, Problem, Queue, Spec,
};
use crossgemm_api::{Activation, DType, Error, Facts, Precision, Result};

pub struct Loops;

impl Backend for Loops {
    const NAME: &'static str = "loops";
    const VERSION: &'static str = "1.0";
    const EXPLICIT_ONLY: bool = true;
    const PROBE_SECONDS: f64 = 0.0;
    type Engine = Self;

    fn device_count() -> Result<u32> {
        Ok(1)
    }

    fn open(_ordinal: u32) -> Result<Self> {
        Ok(Self)
    }

    unsafe fn open_for_table(ordinal: u32) -> Result<Self> {
        Self::open(ordinal)
    }

    fn plan(arch: Option<&str>, spec: &Spec) -> Result<Facts> {
        Ok(Facts::new().with("arch", arch.unwrap_or("any")).with("flops", spec.flops()))
    }

    fn warm(_: Option<&str>, _: Option<&Path>, progress: &mut dyn FnMut(&str)) -> Result<()> {
        progress("loops");
        Ok(())
    }
}

fn element(x: Operand, item: usize, row: usize, col: usize) -> *mut f64 {
    let layout = x.layout();
    let offset = item as isize * layout.batch_stride()
        + row as isize * layout.row_stride()
        + col as isize * layout.col_stride();
    x.ptr().cast::<f64>().wrapping_offset(offset)
}

/// Declines all that 0.1.0 can ask beyond a plain f64 product on the host.
fn admit(spec: &Spec) -> Result<()> {
    let operands = [spec.a(), spec.b(), spec.c()];
    let fits = operands.iter().all(|x| x.dtype() == DType::F64 && x.memory() == Memory::Host);
    let plain = spec.bias().is_none() && spec.activation() == Activation::None;
    let known =
        spec.precision() == Precision::Native && matches!(spec.kernel(), None | Some("loops"));
    if fits && plain && known { Ok(()) } else { Err(Error::unsupported("only plain f64 products")) }
}

impl Engine for Loops {
    fn gemm(&self, p: &Problem) -> Result<&'static str> {
        admit(p)?;
        assert!(p.packed_b().is_none());
        let (a, b, c) = (p.a(), p.b(), p.c());
        for item in 0..p.batch() {
            for (row, col) in (0..p.m() * p.n()).map(|at| (at / p.n(), at % p.n())) {
                // SAFETY: the problem proves these elements valid, and they are f64 on the host.
                unsafe {
                    let term = |at| *element(a, item, row, at) * *element(b, item, at, col);
                    let out = element(c, item, row, col);
                    let old = if p.beta() == 0.0 { 0.0 } else { p.beta() * *out };
                    *out = p.alpha() * (0..p.k()).map(term).sum::<f64>() + old;
                }
            }
        }
        Ok("loops")
    }

    fn describe(&self) -> Facts {
        Facts::new().with("model", "three loops")
    }

    fn kernels(&self) -> Vec<&'static str> {
        vec!["loops"]
    }

    fn estimate(&self, spec: &Spec) -> Result<Estimate> {
        admit(spec)?;
        Ok(Estimate::new(spec.flops() / 1e9).with_startup(0.0))
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    fn allocate(&self, _bytes: usize) -> Result<Box<dyn Buffer>> {
        Err(Error::unsupported("no memory of its own"))
    }

    fn create_stream(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(Idle))
    }

    fn pack(&self, _: &Problem) -> Result<Box<dyn Any + Send + Sync>> {
        Err(Error::unsupported("no packed form"))
    }
}

struct Idle;

impl Queue for Idle {
    fn raw(&self) -> usize {
        1
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }
}

crossgemm_api::export_backend!(Loops);
