//! A plain back end with memory of its own. Each kernel but `right` makes one mistake.

use std::any::Any;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use crossgemm_api::backend::{Backend, Buffer, Engine, Features, Operand, Problem};
use crossgemm_api::quant::{Reader, Shift};
use crossgemm_api::{Activation, DType, Error, ErrorKind, Precision, Result, bf16, f16};

pub const KERNELS: &[&str] = &[
    "right",
    "drops-last-k",
    "drops-one-deep-k",
    "reads-past-k",
    "writes-past-edge",
    "writes-before-start",
    "rewrites-guard",
    "skips-corner",
    "reads-c-at-beta-0",
    "accumulates-in-16-bits",
    "uses-tf32-unasked",
    "truncates-output",
    "rounds-twice",
    "flushes-nan",
    "saturates-int8",
    "ignores-batch-stride",
    "repeats-rows-past-128",
    "bias-by-row",
    "tanh-gelu",
    "residual-before-activation",
    "swaps-gate-and-up",
    "swaps-nibbles",
    "zero-point-off-by-one",
    "varies-by-run",
    "writes-then-declines",
    "declines-all",
    "panics",
    "kills-device",
];

/// The ordinal of a device that runs `right` whatever is forced.
pub const IGNORES_NAMES: usize = 1;
/// The ordinal of a device that a test may kill.
pub const SPARE: usize = 2;
/// The ordinal of a device that declines every call.
pub const IDLE: usize = 3;
/// The ordinal of a device that declines bf16, which the back end declares.
pub const LOSES_BF16: usize = 4;
/// The ordinal of a device whose last bits change when a call has 17 rows.
pub const VARIES_WITH_M: usize = 5;

pub struct Faulty {
    ordinal: usize,
    runs: AtomicU64,
    dead: AtomicBool,
}

impl Backend for Faulty {
    const NAME: &'static str = "faulty";
    const VERSION: &'static str = "0";
    const EXPLICIT_ONLY: bool = true;
    const FEATURES: Features = Features::BF16
        .union(Features::RESIDUAL)
        .union(Features::GATED)
        .union(Features::BATCH_INVARIANT)
        .union(Features::QUANTISED);
    type Engine = Self;

    fn device_count() -> Result<u32> {
        Ok(6)
    }

    fn open(ordinal: u32) -> Result<Self> {
        Ok(Self { ordinal: ordinal as usize, runs: 0.into(), dead: false.into() })
    }
}

struct Memory(Box<[AtomicU64]>);

impl Buffer for Memory {
    fn address(&self) -> usize {
        self.0.as_ptr().expose_provenance()
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        let target = self.0.as_ptr().cast::<u8>().cast_mut();
        // SAFETY: the front end keeps within the buffer, and atomics may be written when shared.
        unsafe { target.add(offset).copy_from(bytes.as_ptr(), bytes.len()) };
        Ok(())
    }

    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the front end keeps within the buffer.
        unsafe {
            self.0.as_ptr().cast::<u8>().add(offset).copy_to(bytes.as_mut_ptr(), bytes.len())
        };
        Ok(())
    }
}

fn address(operand: Operand, [item, row, col]: [usize; 3], beyond: isize) -> *mut u8 {
    let layout = operand.layout();
    let offset = item as isize * layout.batch_stride()
        + row as isize * layout.row_stride()
        + col as isize * layout.col_stride();
    operand.ptr().wrapping_offset((offset + beyond) * operand.dtype().size() as isize)
}

unsafe fn load(dtype: DType, at: *mut u8) -> f64 {
    // SAFETY: the caller passes an element of this type.
    unsafe {
        match dtype {
            DType::F16 => at.cast::<f16>().read().into(),
            DType::BF16 => at.cast::<bf16>().read().into(),
            DType::F32 => at.cast::<f32>().read().into(),
            DType::I8 => at.cast::<i8>().read().into(),
            DType::I32 => at.cast::<i32>().read().into(),
            _ => at.cast::<f64>().read(),
        }
    }
}

unsafe fn store(dtype: DType, at: *mut u8, value: f64) {
    // SAFETY: the caller passes a writable element of this type.
    unsafe {
        match dtype {
            DType::F16 => at.cast::<f16>().write(f16::from_f32(value as f32)),
            DType::BF16 => at.cast::<bf16>().write(bf16::from_f32(value as f32)),
            DType::F32 => at.cast::<f32>().write(value as f32),
            DType::I32 => at.cast::<i32>().write(value as i32),
            _ => at.cast::<f64>().write(value),
        }
    }
}

fn round(dtype: DType, value: f64) -> f64 {
    match dtype {
        DType::F16 => f16::from_f32(value as f32).into(),
        DType::BF16 => bf16::from_f32(value as f32).into(),
        _ => value,
    }
}

/// `value` as an f32 without its low `bits`.
fn chop(value: f64, bits: u32) -> f64 {
    f32::from_bits((value as f32).to_bits() >> bits << bits).into()
}

fn dot(fault: &str, dtype: DType, a: &[f64], b: &[f64]) -> f64 {
    let terms = a.iter().zip(b).map(|(a, b)| a * b);
    match (fault, dtype) {
        ("drops-last-k", _) => terms.rev().skip(1).sum(),
        ("drops-one-deep-k", _) => terms.enumerate().filter(|t| t.0 != 2048).map(|t| t.1).sum(),
        ("accumulates-in-16-bits", _) => terms.fold(0.0, |sum, term| round(dtype, sum + term)),
        ("uses-tf32-unasked", DType::F32) => {
            a.iter().zip(b).map(|(&a, &b)| chop(a, 13) * chop(b, 13)).sum()
        }
        ("saturates-int8", DType::I8) => {
            let pair = |(a, b): (&[f64], &[f64])| dot("", dtype, a, b).clamp(-32768.0, 32767.0);
            a.chunks(2).zip(b.chunks(2)).map(pair).sum()
        }
        _ => terms.sum(),
    }
}

fn activate(fault: &str, activation: Activation, x: f64) -> f64 {
    match activation {
        Activation::Relu if x < 0.0 || (fault == "flushes-nan" && x.is_nan()) => 0.0,
        Activation::Gelu if fault == "tanh-gelu" => {
            0.5 * x * (1.0 + (0.797_884_560_8 * (x + 0.044_715 * x.powi(3))).tanh())
        }
        Activation::Gelu => 0.5 * x * (1.0 + libm::erf(x / 2f64.sqrt())),
        Activation::Silu => x / (1.0 + (-x).exp()),
        _ => x,
    }
}

/// Quantised weights: their values, and what a zero point that is too high by one takes off each.
struct Decoded {
    k: usize,
    values: Vec<f32>,
    steps: Vec<f32>,
}

impl Decoded {
    fn get(&self, fault: &str, column: usize, inner: usize) -> f64 {
        let at = column * self.k + inner;
        f64::from(match fault {
            "swaps-nibbles" => self.values[column * self.k + (inner ^ 1).min(self.k - 1)],
            "zero-point-off-by-one" => self.values[at] - self.steps[at],
            _ => self.values[at],
        })
    }
}

impl Faulty {
    /// # Safety
    ///
    /// The faults that leave an operand need a guard on either side of it.
    unsafe fn multiply(&self, problem: &Problem, fault: &str) {
        let (m, n, k, c) = (problem.m(), problem.n(), problem.k(), problem.c());
        let (input, output) = (problem.a().dtype(), c.dtype());
        // SAFETY: every position below is an element of the problem, or a guard next to one.
        let get = |of: Operand, at, beyond| unsafe { load(of.dtype(), address(of, at, beyond)) };
        // SAFETY: as above.
        let set = |at, beyond, value| unsafe { store(output, address(c, at, beyond), value) };
        let is_odd_run = (fault == "varies-by-run" && self.runs.fetch_add(1, Relaxed) % 2 == 1)
            || (self.ordinal == VARIES_WITH_M && m == 17);

        let decoded = problem.packed_b().map(|it| it.downcast_ref::<Decoded>().unwrap());
        // A pack has up's columns after the first n.
        let weight = |of: Operand, skip: usize, at: [usize; 3]| {
            decoded.map_or_else(|| get(of, at, 0), |it| it.get(fault, skip + at[2], at[1]))
        };

        for item in 0..problem.batch() {
            let b_item = if fault == "ignores-batch-stride" { 0 } else { item };
            let b = (0..n * k).map(|at| weight(problem.b(), 0, [b_item, at % k, at / k]));
            let b: Vec<_> = b.collect();
            for row in 0..m {
                let a_row = if fault == "repeats-rows-past-128" { row % 128 } else { row };
                let a: Vec<_> = (0..k).map(|at| get(problem.a(), [item, a_row, at], 0)).collect();
                for col in 0..n {
                    let at = [item, row, col];
                    let mut x = problem.alpha() * dot(fault, input, &a, &b[col * k..][..k]);
                    if fault == "reads-past-k" && k % 16 != 0 {
                        x += 0.0 * get(problem.a(), [item, row, k - 1], 1);
                    }
                    if fault == "rounds-twice" {
                        x = round(output, x);
                    }
                    if problem.beta() != 0.0 || fault == "reads-c-at-beta-0" {
                        x += problem.beta() * get(c, at, 0);
                    }
                    let bias_col = if fault == "bias-by-row" { row % n } else { col };
                    x += problem.bias().map_or(0.0, |bias| get(bias, [0, 0, bias_col], 0));
                    let mut up = problem.up().map_or(1.0, |up| {
                        let terms =
                            (0..k).map(|inner| a[inner] * weight(up, n, [item, inner, col]));
                        let bias = problem.up_bias().map_or(0.0, |it| get(it, [0, 0, col], 0));
                        problem.alpha() * terms.sum::<f64>() + bias
                    });
                    let mut residual = problem.residual().map_or(0.0, |it| get(it, at, 0));
                    match fault {
                        "swaps-gate-and-up" => std::mem::swap(&mut x, &mut up),
                        "residual-before-activation" => x += std::mem::take(&mut residual),
                        _ => {}
                    }
                    x = activate(fault, problem.activation(), x) * up + residual;
                    match fault {
                        "skips-corner" if [row + 1, col + 1] == [m, n] && n % 8 != 0 => {}
                        "truncates-output" if output == DType::BF16 => set(at, 0, chop(x, 16)),
                        _ if is_odd_run && x.fract() != 0.0 => set(at, 0, x.next_up()),
                        _ => set(at, 0, x),
                    }
                }
            }
        }
        let last = [0, m - 1, n - 1];
        match fault {
            "writes-past-edge" => set(last, 1, 0.0),
            "writes-before-start" => set([0; 3], -1, 0.0),
            "rewrites-guard" => set(last, 1, get(c, last, 1) + 1.0),
            _ => {}
        }
    }
}

impl Engine for Faulty {
    fn gemm(&self, problem: &Problem) -> Result<&'static str> {
        self.synchronize()?;
        let forced = problem.kernel().filter(|_| self.ordinal != IGNORES_NAMES).unwrap_or("right");
        let fault = KERNELS.iter().find(|name| **name == forced);
        let fault = *fault.ok_or_else(|| Error::unsupported("no such kernel"))?;
        if fault == "declines-all"
            || self.ordinal == IDLE
            || (self.ordinal == LOSES_BF16 && problem.a().dtype() == DType::BF16)
            || problem.precision() == Precision::Reproducible
        {
            return Err(Error::unsupported("not <today> & \"never\""));
        }
        assert!(fault != "panics" || problem.k() != 75, "k is 75");
        self.dead.fetch_or(fault == "kills-device" && problem.k() == 75, Relaxed);
        // SAFETY: the tests force the faults that leave an operand on guarded cases only.
        unsafe { self.multiply(problem, fault) };
        if fault == "writes-then-declines" {
            return Err(Error::unsupported("changed its mind"));
        }
        Ok(fault)
    }

    fn pack_quantised(&self, mut reader: Reader) -> Result<(Box<dyn Any + Send + Sync>, usize)> {
        let ([n, k], scheme) = (reader.shape(), reader.scheme());
        let (mut values, groups) = (vec![0.0; n * k], k.div_ceil(scheme.group));
        reader.decode(0, &mut values)?;
        let scales = &reader.read(0, n)?.numbers[0];
        let step = |at: usize| match scheme.shift {
            Shift::ZeroPoint => scales[at / k * groups + at % k / scheme.group],
            _ => 0.0,
        };
        Ok((Box::new(Decoded { k, values, steps: (0..n * k).map(step).collect() }), 0))
    }

    fn unpack(
        &self,
        packed: &(dyn Any + Send + Sync),
        first: usize,
        values: &mut [f32],
    ) -> Result<()> {
        let Decoded { k, values: all, .. } = packed.downcast_ref().unwrap();
        values.copy_from_slice(&all[first * k..][..values.len()]);
        Ok(())
    }

    fn kernels(&self) -> Vec<&'static str> {
        KERNELS.to_vec()
    }

    fn synchronize(&self) -> Result<()> {
        match self.dead.load(Relaxed) {
            true => Err(Error::new(ErrorKind::Device, "illegal address")),
            false => Ok(()),
        }
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Buffer>> {
        self.synchronize()?;
        Ok(Box::new(Memory((0..bytes.div_ceil(8)).map(|_| AtomicU64::new(0)).collect())))
    }
}
