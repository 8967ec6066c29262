//! A call on data whose result is known exactly, in any layout and memory.

use crossgemm_api::backend::{Buffer as _, Memory, Operand, Problem, Spec};
use crossgemm_api::{Activation, DType, Error, ErrorKind, Layout, Result, bf16, f16};

use crate::acl::Buffer;
use crate::launch::{Entries, Launcher};
use crate::plan::Target;

/// Rows of A and columns of B repeat with these periods, so the reference costs little. They
/// share no factor with a tile's size, so a misplaced tile still shows.
const ROW_KINDS: usize = 13;
const COL_KINDS: usize = 17;

/// What lies between an operand's elements: NaN in every floating-point type.
const FILLER: u8 = 0xff;

#[derive(Clone, Copy, Debug)]
pub struct Probe {
    pub input: DType,
    pub output: DType,
    /// These have the same batch; an input that is shared has a batch stride of 0.
    pub a: Layout,
    pub b: Layout,
    pub c: Layout,
    /// Its type and stride.
    pub bias: Option<(DType, isize)>,
    /// Small multiples of powers of two, so that the result stays exact.
    pub alpha: f32,
    pub beta: f32,
    pub activation: Activation,
    /// Puts infinity at the end of some rows of A, which meets zeros in B and so gives NaN too. The
    /// cube is never fed a NaN, on which the vendor says that it may fault.
    pub specials: bool,
    /// Where A, B, the bias and C are.
    pub memory: [Memory; 4],
}

impl Probe {
    /// C = A·B, all row-major and on the device.
    pub fn new(input: DType, [m, n, k]: [usize; 3]) -> Self {
        Self {
            input,
            output: input.accumulator(),
            a: Layout::row_major(m, k),
            b: Layout::row_major(k, n),
            c: Layout::row_major(m, n),
            bias: None,
            alpha: 1.0,
            beta: 0.0,
            activation: Activation::None,
            specials: false,
            memory: [Memory::Device; 4],
        }
    }

    /// Runs the call. The outer error is the device's, and the inner one names a wrong element.
    pub fn run(&self, launcher: &Launcher, target: Target, entries: Entries) -> Result<Result<()>> {
        let (bias_type, stride) = self.bias.unwrap_or((self.output, 1));
        let bias = Layout::strided(1, self.c.cols(), 0, stride);
        let old = |at| if self.beta == 0.0 { f64::NAN } else { old_value(at) };
        let mut stores = [
            Store::new(self.input, self.a, &|[item, row, p]| self.a_value(row_kind(item, row), p)),
            Store::new(self.input, self.b, &|[item, p, col]| self.b_value(p, col_kind(item, col))),
            Store::new(bias_type, bias, &|[.., col]| bias_value(col)),
            Store::new(self.output, self.c, &old),
        ];
        let mut operands = Vec::new();
        for (store, memory) in stores.iter_mut().zip(self.memory) {
            operands.push(store.operand(launcher, memory)?);
        }
        let mut spec = Spec::from_operands(operands[0], operands[1], operands[3])?
            .with_scalars(self.alpha.into(), self.beta.into())
            .with_activation(self.activation);
        if self.bias.is_some() {
            spec = spec.with_bias(operands[2])?;
        }
        // SAFETY: each operand lies within a store of its own, which outlives the call.
        launcher.run(&unsafe { Problem::new(spec) }, target, entries)?;
        launcher.context.synchronize()?;
        let [.., c] = &mut stores;
        if let Some(buffer) = &c.buffer {
            buffer.read(0, &mut c.bytes)?;
        }
        Ok(self.check(c).map_err(|message| Error::new(ErrorKind::Device, message)))
    }

    fn a_value(&self, kind: usize, p: usize) -> f64 {
        match (kind, p) {
            (2, _) if self.specials && p + 1 == self.a.cols() => f64::INFINITY,
            // This bit is lost if f32 is multiplied in less.
            (_, 0) if self.input == DType::F32 => 1.0 + 1.0 / 4096.0,
            _ => self.small(2 * kind, p),
        }
    }

    fn b_value(&self, p: usize, kind: usize) -> f64 {
        self.small(2 * kind + 1, p)
    }

    /// An integer that looks random: any i8, or one whose sums stay exact in f32.
    fn small(&self, line: usize, p: usize) -> f64 {
        let mixed = ((p * 64 + line + 1) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let mixed = (mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 32;
        if self.input == DType::I8 { (mixed as i8).into() } else { (mixed % 5) as f64 - 2.0 }
    }

    fn check(&self, c: &mut Store) -> Result<(), String> {
        let k = if self.alpha == 0.0 { 0 } else { self.a.cols() };
        let mut sums = [[0.0; COL_KINDS]; ROW_KINDS];
        for p in 0..k {
            let b: [f64; COL_KINDS] = std::array::from_fn(|kind| self.b_value(p, kind));
            for (kind, row) in sums.iter_mut().enumerate() {
                let a = self.a_value(kind, p);
                row.iter_mut().zip(b).for_each(|(sum, b)| *sum += a * b);
            }
        }
        let own = |layout: Layout, item| if layout.batch_stride() == 0 { 0 } else { item };
        for at @ [item, row, col] in positions(self.c) {
            let sum = sums[row_kind(own(self.a, item), row)][col_kind(own(self.b, item), col)];
            let x = f64::from(self.alpha) * sum
                + f64::from(self.beta) * old_value(at)
                + self.bias.map_or(0.0, |_| bias_value(col));
            let bytes = c.element(at);
            let found = decode(self.output, bytes);
            if let Some(expected) = self.differs(x, found) {
                return Err(format!("C{at:?} is {found}, not {expected}"));
            }
            bytes.fill(FILLER);
        }
        match c.bytes.iter().all(|&byte| byte == FILLER) {
            true => Ok(()),
            false => Err("memory beside C was overwritten".to_owned()),
        }
    }

    /// The activation of `x` in the output's type, unless `found` is as good.
    fn differs(&self, x: f64, found: f64) -> Option<f64> {
        let (value, exact) = match self.activation {
            Activation::Relu if x < 0.0 => (0.0, true),
            Activation::None | Activation::Relu => (x, true),
            // Both tend to 0 there, where their formulas give NaN; either will do.
            Activation::Gelu | Activation::Silu if x == f64::NEG_INFINITY => return None,
            Activation::Gelu => (x * libm::erfc(-x / std::f64::consts::SQRT_2) / 2.0, false),
            Activation::Silu => (x / (1.0 + (-x).exp()), false),
            other => unreachable!("the planner declines {other}"),
        };
        let rounded = |value| {
            let mut bytes = [0; 4];
            encode(self.output, value, &mut bytes[..self.output.size()]);
            decode(self.output, &bytes[..self.output.size()])
        };
        let slack = if exact || !x.is_finite() { 0.0 } else { 1e-6 * x.abs() };
        let good = (rounded(value - slack)..=rounded(value + slack)).contains(&found)
            || (found.is_nan() && value.is_nan());
        (!good).then(|| rounded(value))
    }
}

fn row_kind(item: usize, row: usize) -> usize {
    (5 * item + row) % ROW_KINDS
}

fn col_kind(item: usize, col: usize) -> usize {
    (3 * item + col) % COL_KINDS
}

fn bias_value(col: usize) -> f64 {
    (col % 19) as f64 - 9.0
}

fn old_value([item, row, col]: [usize; 3]) -> f64 {
    ((item + 3 * row + 7 * col) % 23) as f64 - 11.0
}

/// Every (item, row, column) of a layout, with a shared matrix only once.
fn positions(layout: Layout) -> impl Iterator<Item = [usize; 3]> {
    let items = if layout.batch_stride() == 0 { 1 } else { layout.batch() };
    let lines = (0..items).flat_map(move |item| (0..layout.rows()).map(move |row| (item, row)));
    lines.flat_map(move |(item, row)| (0..layout.cols()).map(move |col| [item, row, col]))
}

/// An operand's memory, with filler in its gaps and one element of it at each end.
struct Store {
    dtype: DType,
    layout: Layout,
    /// The byte offset of element (0, 0, 0).
    first: usize,
    bytes: Vec<u8>,
    buffer: Option<Buffer>,
}

impl Store {
    fn new(dtype: DType, layout: Layout, value: &dyn Fn([usize; 3]) -> f64) -> Self {
        let span = layout.span().expect("a probe is small");
        let first = (span.start.unsigned_abs() + 1) * dtype.size();
        let bytes = vec![FILLER; (span.len() + 2) * dtype.size()];
        let mut store = Self { dtype, layout, first, bytes, buffer: None };
        positions(layout).for_each(|at| encode(dtype, value(at), store.element(at)));
        store
    }

    fn element(&mut self, at: [usize; 3]) -> &mut [u8] {
        let ([item, row, col], l, size) = (at.map(|i| i as isize), self.layout, self.dtype.size());
        let offset = item * l.batch_stride() + row * l.row_stride() + col * l.col_stride();
        &mut self.bytes[self.first.wrapping_add_signed(offset * size as isize)..][..size]
    }

    fn operand(&mut self, launcher: &Launcher, memory: Memory) -> Result<Operand> {
        let mut start = self.bytes.as_mut_ptr();
        if memory == Memory::Device {
            let buffer = self.buffer.insert(launcher.context.buffer(self.bytes.len())?);
            buffer.write(0, &self.bytes)?;
            start = std::ptr::without_provenance_mut(buffer.address());
        }
        Ok(Operand::new(self.dtype, self.layout).at(start.wrapping_add(self.first), memory))
    }
}

fn encode(dtype: DType, value: f64, to: &mut [u8]) {
    match dtype {
        DType::F16 => to.copy_from_slice(&f16::from_f32(value as f32).to_ne_bytes()),
        DType::BF16 => to.copy_from_slice(&bf16::from_f32(value as f32).to_ne_bytes()),
        DType::I8 => to[0] = value as i8 as u8,
        DType::I32 => to.copy_from_slice(&(value as i32).to_ne_bytes()),
        DType::F32 => to.copy_from_slice(&(value as f32).to_ne_bytes()),
        _ => unreachable!("the planner declines {dtype}"),
    }
}

fn decode(dtype: DType, from: &[u8]) -> f64 {
    match (dtype, from) {
        (DType::F16, &[a, b]) => f16::from_ne_bytes([a, b]).into(),
        (DType::BF16, &[a, b]) => bf16::from_ne_bytes([a, b]).into(),
        (DType::I32, &[a, b, c, d]) => i32::from_ne_bytes([a, b, c, d]).into(),
        (DType::F32, &[a, b, c, d]) => f32::from_ne_bytes([a, b, c, d]).into(),
        _ => unreachable!("{dtype} is not an output type"),
    }
}
