//! What the host pays: transfers, launches, the choice of device and the first call.

use std::cell::RefCell;
use std::time::Instant;

use anyhow::Result;
use crossgemm::{Gemm, Layout, MatMut, MatRef, Precision, bf16, f16};
use crossgemm_benches::{Contender, Number, Report, Row, Shape, check, interleave, normal};
use cudarc::driver::result;

use crate::workbench::{Form, Fusion, Gpu, Workbench};

pub fn run(gpu: &Gpu, rounds: usize, report: &mut Report) -> Result<()> {
    report.push(host_to_host(gpu, rounds)?);
    for shape in ["launch,1,256,256,256,nk", "launch,1,1,4096,4096,nk", "launch,1,256,256,65536,nk"]
    {
        report.push(launch(gpu, &shape.parse()?, rounds)?);
    }
    for side in [8, 16, 32, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 2048, 4096, 8192] {
        report.push(choice::<f32>(side, rounds)?);
        report.push(choice::<f16>(side, rounds)?);
    }
    Ok(())
}

fn square(class: &str, side: usize) -> Result<Shape> {
    format!("{class},1,{side},{side},{side},kn").parse()
}

/// The wall time of each of `calls` calls.
fn timed(calls: usize, mut call: impl FnMut() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    (0..calls).try_for_each(|_| call())?;
    Ok(start.elapsed().as_secs_f64() / calls as f64)
}

/// Operands in pageable memory.
struct HostOperands<T> {
    shape: Shape,
    a: Vec<T>,
    b: Vec<T>,
    c: RefCell<Vec<T>>,
}

impl<T: Number> HostOperands<T> {
    fn new(shape: Shape) -> Self {
        let [a, b, c] = shape.lengths();
        Self { shape, a: normal(a, 1), b: normal(b, 2), c: normal(c, 3).into() }
    }

    fn multiply(&self, gemm: &Gemm) -> Result<crossgemm::Report> {
        let ([a, b, c], mut out) = (self.shape.layouts(), self.c.borrow_mut());
        Ok(gemm.run_into(
            MatRef::new(&self.a, a)?,
            MatRef::new(&self.b, b)?,
            MatMut::new(&mut out, c)?,
        )?)
    }

    fn check(&self) -> Result<()> {
        check(&self.shape, &self.a, &self.b, &self.c.borrow(), 1e-5)
    }
}

/// Against copy, cuBLASLt, copy, with the peer's device memory already allocated.
fn host_to_host(gpu: &Gpu, rounds: usize) -> Result<Row> {
    let (host, gemm) = (HostOperands::<f16>::new(square("host", 6144)?), Gemm::from(gpu.device));
    let kernel = host.multiply(&gemm)?.kernel();
    host.check()?;
    let shape = &host.shape;
    let (matmul, best) =
        Workbench::<f16, f16>::new(gpu, std::slice::from_ref(shape), Precision::Native)?
            .tuned_peer(shape, Fusion::Plain)?;
    let buffers = [(); 3]
        .map(|()| gpu.device.zeros::<f16>(shape.m, shape.m))
        .into_iter()
        .collect::<Result<Vec<_>, _>>()?;
    let [a, b, c] = [0, 1, 2].map(|index| buffers[index].as_ptr().addr());
    // SAFETY: each buffer has the size of its host operand, and stream 0 orders the steps.
    let plain = || unsafe {
        result::memcpy_htod_sync(a as u64, &host.a)?;
        result::memcpy_htod_sync(b as u64, &host.b)?;
        matmul.run(best, [a, b, c], None, 0)?;
        Ok(result::memcpy_dtoh_sync(&mut host.c.borrow_mut(), c as u64)?)
    };
    let mut contenders = [
        Contender::new("ours", || timed(1, || host.multiply(&gemm).map(drop))),
        Contender::new("copy, cuBLASLt, copy", || timed(1, plain)),
    ];
    Ok(Row::new("host to host", shape, kernel, &interleave(&mut contenders, rounds)?, 1))
}

/// The host's time to queue a warm call, with the peer's algorithm already chosen.
fn launch(gpu: &Gpu, shape: &Shape, rounds: usize) -> Result<Row> {
    let mut bench =
        Workbench::<f16, f16>::new(gpu, std::slice::from_ref(shape), Precision::Native)?;
    let kernel = bench.ours(shape, Form::default(), 0)?;
    let (matmul, best) = bench.tuned_peer(shape, Fusion::Plain)?;
    let bench = RefCell::new(bench);
    let sample = |ours: bool| {
        let bench = &mut *bench.borrow_mut();
        gpu.stream.synchronize()?;
        timed(100, || {
            if ours {
                bench.ours(shape, Form::default(), 0).map(drop)
            } else {
                bench.theirs(shape, Fusion::Plain, &matmul, best, 0)
            }
        })
    };
    let mut contenders =
        [Contender::new("ours", || sample(true)), Contender::new("cuBLASLt", || sample(false))];
    Ok(Row::new("host time", shape, kernel, &interleave(&mut contenders, 3 * rounds)?, 1))
}

/// `Gemm::auto()` with each device as a peer.
fn choice<T: Number>(side: usize, rounds: usize) -> Result<Row> {
    let host = HostOperands::<T>::new(square("auto", side)?);
    let gemms = [("ours", Gemm::auto()), ("cuda", Gemm::on("cuda")?), ("cpu", Gemm::on("cpu")?)];
    let calls = (3e9 / host.shape.flops()).clamp(1.0, 50.0) as usize;
    // The first calls teach it how far its estimates are off.
    timed(if side < 1024 { 300 } else { 8 }, || host.multiply(&gemms[0].1).map(drop))?;
    let device = host.multiply(&gemms[0].1)?.device().name();
    host.check()?;
    let host = &host;
    let mut contenders = gemms.map(|(name, gemm)| {
        Contender::new(name, move || {
            let call = || host.multiply(&gemm).map(drop);
            timed(usize::from(side <= 2048), call).and_then(|_| timed(calls, call))
        })
    });
    let timings = interleave(&mut contenders, if side <= 2048 { rounds } else { 3 })?;
    Ok(Row::new(&format!("auto, {}", T::DTYPE), &host.shape, device, &timings, 2))
}

pub fn first_call() -> Result<()> {
    let start = Instant::now();
    let context = cudarc::driver::CudaContext::new(0)?;
    context.synchronize()?;
    let opened = Instant::now();
    let device = Gemm::on("cuda:0")?.device()?;
    let (a, mut c) = (device.zeros::<f16>(4096, 4096)?, device.zeros::<f16>(4096, 4096)?);
    let kernel = Gemm::from(device).run_into(&a, a.t(), &mut c)?.kernel();
    device.synchronize()?;
    println!("context {:.1?}, then first call {:.1?} ({kernel})", opened - start, opened.elapsed());
    Ok(())
}

/// What a server meets in its first minutes: one number of rows after another against two weights.
pub fn stalls() -> Result<()> {
    let gemm = Gemm::on("cuda:0")?;
    let device = gemm.device()?;
    let (x, mut y) = (device.zeros::<bf16>(4096, 14336)?, device.zeros::<bf16>(4096, 14336)?);
    let weights = [device.zeros::<bf16>(14336, 4096)?, device.zeros(4096, 14336)?];
    let mut times = Vec::new();
    // 366 sizes from 1 to 4096, in no order.
    let sizes: Vec<usize> = (1..128).chain((128..=4096).step_by(16)).take(366).collect();
    for m in (0..sizes.len()).map(|index| sizes[index * 97 % sizes.len()]) {
        for weight in &weights {
            let a = x.view_as(0, Layout::row_major(m, weight.layout().cols()))?;
            let c = y.view_mut_as(0, Layout::row_major(m, weight.layout().rows()))?;
            let start = Instant::now();
            gemm.run_into(a, weight.t(), c)?;
            device.synchronize()?;
            times.push(start.elapsed().as_secs_f64());
        }
    }
    let slow: Vec<_> = times.iter().filter(|&&time| time > 0.1).collect();
    println!("{} calls in {:.2} s; over 0.1 s: {slow:.2?}", times.len(), times.iter().sum::<f64>());
    Ok(())
}
