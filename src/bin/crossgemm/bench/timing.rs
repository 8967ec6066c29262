//! Timing one shape.

use std::time::Instant;

use anyhow::{Result, bail};
use crossgemm::{DType, Device, MatRef, Matrix, Precision, Product, Report, bf16, f16};
use crossgemm_harness::{Number, Shape, check, fill_normal, quartiles};
use crossgemm_tensor_files::{Buffer, Bytes, available_memory};

use super::Args;

/// A sample repeats the call for this long, so that waiting for the device does not count.
const SAMPLE_SECONDS: f64 = 2e-3;

pub struct Timing {
    pub kernel: &'static str,
    pub samples: usize,
    /// The median time of one call.
    pub median: f64,
    /// The interquartile range, as a share of the median.
    pub spread: f64,
}

/// Times `shape` on `device` and checks the result. An empty `kernel` leaves the choice open.
pub fn measure(
    device: Device,
    dtype: DType,
    shape: &Shape,
    kernel: &str,
    args: &Args,
) -> Result<Timing> {
    let measure = match dtype {
        DType::F16 => measure_as::<f16>,
        DType::BF16 => measure_as::<bf16>,
        DType::F32 => measure_as::<f32>,
        DType::F64 => measure_as::<f64>,
        DType::I8 => measure_as::<i8>,
        other => bail!("{other} is not an input type"),
    };
    measure(device, shape, kernel, args)
}

fn measure_as<T: Number<Output: Number>>(
    device: Device,
    shape: &Shape,
    kernel: &str,
    args: &Args,
) -> Result<Timing> {
    let (layouts, counts) = (shape.layouts(), shape.lengths());
    // A device without memory of its own keeps a second copy of each operand on the host.
    let sizes = [size_of::<T>(), size_of::<T>(), size_of::<T::Output>()];
    let bytes = counts.iter().zip(sizes).map(|(count, size)| count.saturating_mul(2 * size) as u64);
    let bytes = bytes.fold(0, u64::saturating_add);
    if bytes > available_memory().unwrap_or(isize::MAX as u64) {
        bail!("too large for memory: it needs {}", Bytes(bytes));
    }
    let normal = |input: usize| {
        let mut buffer = Buffer::zeroed(counts[input] * size_of::<T>())?;
        fill_normal::<T>(bytemuck::cast_slice_mut(&mut buffer), input as u64 + 1);
        anyhow::Ok(buffer)
    };
    let buffers = [normal(0)?, normal(1)?];
    let inputs: [&[T]; 2] = buffers.each_ref().map(|buffer| bytemuck::cast_slice(buffer));
    let (a, b) = (MatRef::new(inputs[0], layouts[0])?, MatRef::new(inputs[1], layouts[1])?);

    let execute = |product: Product| {
        let product = product.precision(args.method.precision).threads(args.method.threads);
        device.execute(product.kernel(kernel))
    };
    let (timing, c) = if args.transfers {
        let mut c = Matrix::<T::Output>::batch_zeros(shape.batch, shape.m, shape.n)?;
        (sample(device, args.seconds, &mut || execute(Product::new(a, b, &mut c)))?, c)
    } else {
        let (a, b) = (device.upload(a)?, device.upload(b)?);
        let mut c = device.batch_zeros::<T::Output>(shape.batch, shape.m, shape.n)?;
        let timing = sample(device, args.seconds, &mut || execute(Product::new(&a, &b, &mut c)))?;
        (timing, c.download()?)
    };
    // `conform` is the thorough test; this one keeps a broken kernel from posting a time.
    let summing = T::ROUNDING.min(f32::ROUNDING);
    let rounding_inputs = match (args.method.precision, T::DTYPE) {
        (Precision::Tf32, DType::F32) => 4.0 * f16::ROUNDING,
        (Precision::Reproducible, _) => 2.0 * T::ROUNDING,
        _ => 0.0,
    };
    let tolerance = 8.0 * (4.0 + (shape.k as f64).sqrt()) * summing + rounding_inputs;
    check(shape, inputs[0], inputs[1], c.as_slice(), tolerance)?;
    Ok(timing)
}

fn sample(
    device: Device,
    seconds: f64,
    call: &mut dyn FnMut() -> crossgemm::Result<Report>,
) -> Result<Timing> {
    // The first call compiles, allocates and touches pages.
    let kernel = call()?.kernel();
    device.synchronize()?;
    let (mut calls, mut spent, mut samples) = (1u32, 0.0, Vec::new());
    while samples.is_empty() || spent < seconds {
        let start = Instant::now();
        (0..calls).try_for_each(|_| call().map(drop))?;
        device.synchronize()?;
        let elapsed = start.elapsed().as_secs_f64();
        if elapsed < SAMPLE_SECONDS {
            calls = calls.saturating_mul(2);
        } else {
            samples.push(elapsed / f64::from(calls));
            spent += elapsed;
        }
    }
    let count = samples.len();
    let [low, median, high] = quartiles(samples);
    Ok(Timing { kernel, samples: count, median, spread: (high - low) / median })
}
