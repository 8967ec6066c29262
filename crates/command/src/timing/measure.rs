//! Timing one shape, and checking its result.

use std::time::Instant;

use anyhow::{Result, bail};
use crossgemm_api::quant::Reader;
use crossgemm_api::{
    Activation, DType, Device, MatRef, Matrix, Precision, Product, Report, activate, f16,
};
use crossgemm_harness::{Number, RandomWeights, Shape, check_with, dot, fill_normal, quartiles};
use crossgemm_tensor_files::{Buffer, Bytes, available_memory};

use super::{Timing, Workload};
use crate::layer::Layer;

/// A sample repeats the call for this long, so that waiting for the device does not count.
const SAMPLE_SECONDS: f64 = 2e-3;

pub(super) fn measure_as<T: Number<Output: Number>>(
    device: Device,
    shape: &Shape,
    kernel: &str,
    args: &Workload,
) -> Result<Timing> {
    let Layer { activation, gated, residual, .. } = args.layer;
    let both = &Shape { n: shape.n.saturating_mul(args.layer.widening()), ..shape.clone() };
    let ([a, b, _], [.., c]) = (both.lengths(), shape.lengths());
    let (layouts, counts) = (both.layouts(), [a, b, if residual { c } else { 0 }, c]);
    // A device without memory of its own keeps a second copy of each operand on the host.
    let sizes = [size_of::<T>(), size_of::<T>(), size_of::<T::Output>(), size_of::<T::Output>()];
    let bytes = counts.iter().zip(sizes).map(|(count, size)| count.saturating_mul(2 * size) as u64);
    let bytes = bytes.fold(0, u64::saturating_add);
    if bytes > available_memory().unwrap_or(isize::MAX as u64) {
        bail!("too large for memory: it needs {}", Bytes(bytes));
    }
    let mut buffers = [normal::<T>(a, 1)?, normal::<T>(b, 2)?, normal::<T::Output>(counts[2], 3)?];
    let mut packed = None;
    if let Some(scheme) = args.layer.scheme()? {
        let weights = RandomWeights { shape: [both.n, both.k], scheme };
        let (mut reader, mut row) = (Reader::new(&weights)?, vec![0.0; both.k]);
        // The dense B is then what the result is checked against.
        for (index, dense) in
            bytemuck::cast_slice_mut::<_, T>(&mut buffers[1]).chunks_mut(both.k).enumerate()
        {
            reader.decode(index, &mut row)?;
            dense.iter_mut().zip(&row).for_each(|(it, &value)| *it = T::from_normal(value.into()));
        }
        packed = Some(device.pack_quantised::<T>(&weights)?);
    }
    let packed = packed.as_ref().map(MatRef::from);
    let inputs: [&[T]; 2] = [0, 1].map(|input| bytemuck::cast_slice(&buffers[input]));
    let added: &[T::Output] = bytemuck::cast_slice(&buffers[2]);
    let (a, b) = (MatRef::new(inputs[0], layouts[0])?, MatRef::new(inputs[1], layouts[1])?);
    let residual = residual.then(|| MatRef::new(added, shape.layouts()[2])).transpose()?;
    // Unscaled, gate·up would overflow f16.
    let alpha = if gated { (-(shape.k as f64).sqrt().log2().round()).exp2() } else { 1.0 };

    let (timing, c) = if args.transfers {
        let mut c = Matrix::<T::Output>::batch_zeros(shape.batch, shape.m, shape.n)?;
        (
            sample(device, args.seconds, &mut || {
                let product = Product::new(a, packed.unwrap_or(b), &mut c).alpha(alpha);
                execute(device, args, product.kernel(kernel), residual)
            })?,
            c,
        )
    } else {
        let (a, resident) =
            (device.upload(a)?, packed.is_none().then(|| device.upload(b)).transpose()?);
        let b = packed.or(resident.as_ref().map(MatRef::from)).unwrap_or(b);
        let residual = residual.map(|residual| device.upload(residual)).transpose()?;
        let residual = residual.as_ref().map(MatRef::from);
        let mut c = device.batch_zeros::<T::Output>(shape.batch, shape.m, shape.n)?;
        let mut call = || {
            let product = Product::new(&a, b, &mut c).alpha(alpha);
            execute(device, args, product.kernel(kernel), residual)
        };
        (sample(device, args.seconds, &mut call)?, c.download()?)
    };
    // `conform` is the thorough test; this one keeps a broken kernel from posting a time.
    let summing = T::ROUNDING.min(f32::ROUNDING);
    let rounding_inputs = match (args.method.precision, T::DTYPE) {
        (Precision::Tf32, DType::F32) => 4.0 * f16::ROUNDING,
        (Precision::Int8, _) if packed.is_some() => 0.02,
        (Precision::Fp8, _) if packed.is_some() => 0.07,
        (Precision::Reproducible, _) => 2.0 * T::ROUNDING,
        _ if packed.is_some() => T::ROUNDING,
        _ => 0.0,
    };
    let tolerance = 8.0 * (4.0 + (shape.k as f64).sqrt()) * summing + rounding_inputs;
    check_with(shape, c.as_slice(), |[item, row, col]| {
        let sum = |col| {
            let (sum, size) = dot(both, inputs[0], inputs[1], [item, row, col]);
            (alpha * sum, alpha * tolerance * size)
        };
        let ((x, mut error), (up, up_error)) =
            (sum(col), if gated { sum(col + shape.n) } else { (1.0, 0.0) });
        if activation != Activation::None {
            // No activation is steeper than 1.2, and a device may approximate it.
            error = 1.2 * error + (64.0 * summing + T::ROUNDING) * x.abs();
        }
        let (gate, exact) =
            (activate(activation, x, None), activate(activation, x, gated.then_some(up)));
        let added = added.get((item * shape.m + row) * shape.n + col).map_or(0.0, |it| it.value());
        (
            exact + added,
            error * (up.abs() + up_error + f64::from(activation == Activation::SwigluOai))
                + gate.abs() * up_error
                + summing * added.abs(),
        )
    })?;
    Ok(timing)
}

fn normal<T: Number>(count: usize, seed: u64) -> Result<Buffer> {
    let mut buffer = Buffer::zeroed(count * size_of::<T>())?;
    fill_normal::<T>(bytemuck::cast_slice_mut(&mut buffer), seed);
    Ok(buffer)
}

fn sample(
    device: Device,
    seconds: f64,
    call: &mut dyn FnMut() -> crossgemm_api::Result<Report>,
) -> Result<Timing> {
    // The first call compiles, allocates and touches pages.
    let report = call()?;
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
    Ok(Timing {
        kernel: report.kernel(),
        is_composed: report.is_composed(),
        samples: count,
        median,
        spread: (high - low) / median,
    })
}

/// Inlined, so that copies of the product do not count in the time of a tiny one.
#[inline(always)]
fn execute<'a, C: Number>(
    device: Device,
    Workload { method, layer, .. }: &Workload,
    product: Product<'a>,
    residual: Option<MatRef<'a, C>>,
) -> crossgemm_api::Result<Report> {
    let product = product.activation(layer.activation).precision(method.precision);
    let product = product.threads(method.threads).batch_invariant(method.batch_invariant);
    match (layer.gated, residual) {
        (false, None) => device.execute(product),
        (false, Some(residual)) => device.execute(product.residual(residual)),
        (true, None) => device.execute(product.gated()),
        (true, Some(residual)) => device.execute(product.gated().residual(residual)),
    }
}
