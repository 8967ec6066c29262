//! A back end in safe code that misuses the CPU's engine gets errors, and corrupts no memory.
#![forbid(unsafe_code)]

use std::any::Any;

use crossgemm::ErrorKind::{InvalidInput, Unsupported};
use crossgemm::backend::{Backend, Buffer, Engine, Problem};
use crossgemm::{Device, Element, Library, Matrix, Precision, Product, Result, f16};
use crossgemm_cpu::{Cpu, CpuEngine};

use crate::assert_fails;

type Pack = Box<dyn Any + Send + Sync>;

/// What the device of each ordinal returns as the pack of a batch of two 64×64 f32 matrices.
const PACKS: [fn(&CpuEngine) -> Result<Pack>; 6] = [
    |cpu| pack_of::<f32>(cpu, [2, 1, 64]),
    |cpu| pack_of::<f32>(cpu, [2, 64, 1]),
    |cpu| pack_of::<f16>(cpu, [2, 64, 64]),
    |cpu| pack_of::<i8>(cpu, [2, 64, 64]),
    |cpu| pack_of::<f32>(cpu, [1, 1, 1]),
    |_| Ok(Box::new("not a pack")),
];

fn pack_of<T: Element>(cpu: &CpuEngine, [batch, k, n]: [usize; 3]) -> Result<Pack> {
    let (a, b) = (Matrix::<T>::zeros(1, k)?, Matrix::<T>::batch_zeros(batch, k, n)?);
    let mut c = Matrix::<T::Output>::batch_zeros(batch, 1, n)?;
    cpu.pack(&Product::new(&a, &b, &mut c).into_problem()?.unwrap())
}

struct Wrapper(CpuEngine, usize);

impl Backend for Wrapper {
    const NAME: &'static str = "wrapper";
    const VERSION: &'static str = "0";
    type Engine = Self;

    fn device_count() -> Result<u32> {
        Ok(PACKS.len() as u32)
    }

    fn open(ordinal: u32) -> Result<Self> {
        Ok(Self(Cpu::open(0)?, ordinal as usize))
    }
}

impl Engine for Wrapper {
    fn gemm(&self, problem: &Problem) -> Result<&'static str> {
        self.0.gemm(problem)
    }

    fn pack(&self, problem: &Problem) -> Result<Pack> {
        // This problem has no A and no C.
        let _ = self.0.gemm(problem);
        PACKS[self.1](&self.0)
    }

    fn allocate(&self, _: usize) -> Result<Box<dyn Buffer>> {
        Ok(Box::new(Nowhere))
    }
}

struct Nowhere;

impl Buffer for Nowhere {
    fn address(&self) -> usize {
        64
    }

    fn write(&mut self, _: usize, _: &[u8]) -> Result<()> {
        Ok(())
    }

    fn read(&self, _: usize, _: &mut [u8]) -> Result<()> {
        Ok(())
    }
}

fn device(ordinal: usize) -> Device {
    Library::built_in::<Wrapper>().unwrap().device(ordinal).unwrap()
}

const PRECISIONS: [Precision; 2] = [Precision::Native, Precision::Reproducible];

#[test]
fn the_pack_of_another_matrix_is_refused() {
    let x = Matrix::<f32>::batch_zeros(2, 64, 64).unwrap();
    for (device, precision) in (0..PACKS.len()).flat_map(|i| PRECISIONS.map(|p| (device(i), p))) {
        let (weights, mut c) = (device.pack(&x).unwrap(), x.clone());
        let product = Product::new(&x, &weights, &mut c).precision(precision);
        assert_fails(device.execute(product), InvalidInput, "weights");
    }
}

#[test]
fn the_address_of_a_false_buffer_is_never_used() {
    let device = device(0);
    for (side, precision) in [4, 200].into_iter().flat_map(|side| PRECISIONS.map(|p| (side, p))) {
        let x = Matrix::<f32>::zeros(side, side).unwrap();
        let (mut c, mut nowhere) = (x.clone(), device.upload(&x).unwrap());
        let refused = |product: Product| {
            assert_fails(device.execute(product.precision(precision)), Unsupported, "device memory")
        };
        refused(Product::new(&nowhere, &x, &mut c));
        refused(Product::new(&x, &nowhere, &mut c));
        refused(Product::new(&x, &x, &mut c).bias(nowhere.view().slice_rows(0..1).unwrap()));
        refused(Product::new(&x, &x, &mut nowhere));
    }
}
