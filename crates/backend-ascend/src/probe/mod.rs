//! A call on data whose result is known exactly, in any layout and memory.

pub mod mixture;
mod quantised;
mod store;

use crossgemm_api::backend::{Memory, Operand, Role, Spec};
use crossgemm_api::quant::{Reader, Scheme};
use crossgemm_api::{Activation, DType, Error, ErrorKind, Layout, Result, activate};

use quantised::Quantised;
use store::{Store, positions, rounded};

use crate::launch::{Entries, Launcher};
use crate::plan::{Job, Target};
use crate::weights::Weights;

/// Rows of A and columns of B repeat with these periods, so the reference costs little. They
/// share no factor with a tile's size, so a misplaced tile still shows.
const ROW_KINDS: usize = 13;
const COL_KINDS: usize = 17;

/// How far the scales of 8-bit inputs reach. Each row of A has its own.
#[derive(Clone, Copy, Debug)]
pub struct Scales {
    /// The columns of B that share one: 1 or 128.
    pub columns: usize,
    /// Whether each block of k has its own.
    pub along_k: bool,
}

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
    /// Its type; it is laid out as C is.
    pub residual: Option<DType>,
    /// Up is laid out as B is. It does not go with a scheme.
    pub gated: bool,
    pub scales: Option<Scales>,
    /// Makes B, which is then not shared, quantised weights.
    pub scheme: Option<Scheme>,
    /// With a scheme, gives each matrix of B a column order of its own.
    pub reordered: bool,
    /// Packs B in NZ. That is then in host memory and not shared, and the call is not gated.
    pub nz: bool,
    /// The groups' ends, if any; see [`Probe::grouped`].
    pub ends: &'static [i32],
    /// Where A, B, the bias and C are. The others are on the device.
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
            residual: None,
            gated: false,
            scales: None,
            scheme: None,
            reordered: false,
            nz: false,
            ends: &[],
            memory: [Memory::Device; 4],
        }
    }

    /// The same with a matrix of B, and a bias, for each group of rows.
    pub fn grouped(self, ends: &'static [i32]) -> Self {
        let [a, c] = [self.a, self.c].map(|layout| layout.batched(ends.len(), 0));
        Self { a, b: self.b.stacked(ends.len()), c, ends, ..self }
    }

    /// Runs the call. The outer error is the device's, and the inner one names a wrong element.
    pub fn run(&self, launcher: &Launcher, target: Target, entries: Entries) -> Result<Result<()>> {
        let [a_memory, b_memory, bias_memory, c_memory] = self.memory;
        let mut inputs = Vec::new();
        let mut input = |dtype, layout, memory, value: &dyn Fn([usize; 3]) -> f64| {
            let mut store = Store::new(dtype, layout, value);
            store.operand(launcher, memory).inspect(|_| inputs.push(store))
        };
        let (m, n, k) = (self.c.rows(), self.c.cols(), self.a.cols());
        let a = input(self.input, self.a, a_memory, &|[item, row, p]| {
            self.a_value(row_kind(item, row), p)
        })?;
        // Up's columns are numbered after the gate's.
        let mut right = |first| {
            let value = |[item, p, col]: [usize; 3]| self.b_value(p, col_kind(item, first + col));
            input(self.input, self.b, b_memory, &value)
        };
        let pack = |scheme| {
            Weights::pack_quantised(&launcher.context, &Reader::new(&Quantised::new(self, scheme))?)
        };
        let mut weights = self.scheme.map(pack).transpose()?;
        if self.nz {
            assert_eq!(b_memory, Memory::Host);
            // SAFETY: the operand lies within a store on the host.
            weights = Some(unsafe { Weights::pack_nz(&launcher.context, right(0)?) }?);
        }
        let packed = weights.as_ref().map(|it| it.as_b(Operand::new(self.input, self.b)));
        let (b, up) =
            (packed.map_or_else(|| right(0), Ok)?, self.gated.then(|| right(n)).transpose()?);
        let mut c = Store::new(self.output, self.c, &|at| self.old_value(at));

        let mut spec = Spec::from_operands(a, b, c.operand(launcher, c_memory)?)?
            .with_scalars(self.alpha.into(), self.beta.into())
            .with_activation(self.activation);
        let groups = self.ends.len();
        if groups > 0 {
            let value = |[.., group]: [usize; 3]| self.ends[group].into();
            let ends = input(DType::I32, Layout::row_major(1, groups), Memory::Device, &value)?;
            spec = spec.with_operand(Role::GroupEnds, ends);
        }
        let biases = [(Role::Bias, 0), (Role::UpBias, n)];
        for (role, first) in biases.into_iter().take(1 + usize::from(self.gated)) {
            let Some((dtype, stride)) = self.bias else { break };
            let layout =
                Layout::strided(1, n, 0, stride).batched(groups.max(1), n as isize * stride);
            let value = |[group, _, col]: [usize; 3]| bias_value(group, first + col);
            spec = spec.with_operand(role, input(dtype, layout, bias_memory, &value)?);
        }
        spec = up.map_or(spec, |up| spec.with_operand(Role::Up, up));
        if let Some(dtype) = self.residual {
            spec = spec.with_residual(input(dtype, self.c, Memory::Device, &addend)?)?;
        }
        if let Some(Scales { columns, along_k }) = self.scales {
            let blocks = if along_k { k.div_ceil(Spec::SCALE_BLOCK) } else { 1 };
            let width = (n * (1 + usize::from(self.gated))).div_ceil(columns);
            let of_a = |[_, row, block]: [usize; 3]| line_scale(row) * k_scale(block);
            let of_b = |[_, block, col]: [usize; 3]| line_scale(col) * k_scale(block);
            let of_a = input(DType::F32, Layout::row_major(m, blocks), Memory::Device, &of_a)?;
            let of_b = input(DType::F32, Layout::row_major(blocks, width), Memory::Device, &of_b)?;
            spec = spec.with_scale(Role::AScale, of_a)?.with_scale(Role::BScale, of_b)?;
        }
        let scheme = self.scheme.map(Into::into);
        spec = scheme.as_ref().map_or(Ok(spec), |scheme| spec.with_b_scheme(scheme))?;

        let job = Job { spec, is_reordered: weights.as_ref().is_some_and(Weights::is_reordered) };
        // SAFETY: each operand lies within memory of its own, which outlives the call.
        unsafe { launcher.run(&job, target, entries) }?;
        launcher.context.synchronize()?;
        c.download()?;
        Ok(self.check(&mut c).map_err(|message| Error::new(ErrorKind::Device, message)))
    }

    fn old_value(&self, at: [usize; 3]) -> f64 {
        if self.beta == 0.0 { f64::NAN } else { addend(at) }
    }

    /// The item that computes an element, unless it lies after the last group.
    fn item_of(&self, [item, row, _]: [usize; 3]) -> Option<usize> {
        match self.ends {
            [] => Some(item),
            ends => ends.iter().position(|&end| i64::from(end) > row as i64),
        }
    }

    fn a_value(&self, kind: usize, p: usize) -> f64 {
        match (kind, p) {
            (2, _) if self.specials && p + 1 == self.a.cols() => f64::INFINITY,
            // This bit is lost if f32 is multiplied in less.
            (_, 0) if self.input == DType::F32 => 1.0 + 1.0 / 4096.0,
            _ => self.small(2 * kind, p),
        }
    }

    /// The column of A that meets place `p` along k of a matrix of B.
    fn column_at(&self, matrix: usize, p: usize) -> usize {
        // A prime that is larger than any probe's k, so that each column comes once.
        const STEP: usize = 1_000_003;
        if self.reordered { (p + matrix + 1) * STEP % self.a.cols() } else { p }
    }

    fn b_value(&self, p: usize, kind: usize) -> f64 {
        let scale = self.scheme.map_or(1.0, |scheme| quantised::scale(p / scheme.group, kind));
        scale * self.small(2 * kind + 1, p)
    }

    /// An integer that looks random: any i8, or one whose sums stay exact in f32.
    fn small(&self, line: usize, p: usize) -> f64 {
        let mixed = ((p * 64 + line + 1) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let mixed = (mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 32;
        if self.input == DType::I8 { (mixed as i8).into() } else { (mixed % 5) as f64 - 2.0 }
    }

    /// The product of each kind of row with each kind of column of a matrix of B.
    fn sums(&self, matrix: usize) -> [[f64; COL_KINDS]; ROW_KINDS] {
        let k = if self.alpha == 0.0 { 0 } else { self.a.cols() };
        let mut sums = [[0.0; COL_KINDS]; ROW_KINDS];
        for p in 0..k {
            let b: [f64; COL_KINDS] = std::array::from_fn(|kind| self.b_value(p, kind));
            let along_k = self.scales.is_some_and(|scales| scales.along_k);
            let scale = if along_k { k_scale(p / Spec::SCALE_BLOCK) } else { 1.0 };
            for (kind, row) in sums.iter_mut().enumerate() {
                let a = self.a_value(kind, self.column_at(matrix, p)) * scale * scale;
                row.iter_mut().zip(b).for_each(|(sum, b)| *sum += a * b);
            }
        }
        sums
    }

    fn check(&self, c: &mut Store) -> Result<(), String> {
        // The matrices have the same kinds of column, and so the same sums, unless their orders differ.
        let orders = if self.reordered { self.b.batch() } else { 1 };
        let sums = Vec::from_iter((0..orders).map(|matrix| self.sums(matrix)));
        let own = |layout: Layout, item| if layout.batch_stride() == 0 { 0 } else { item };
        for at @ [_, row, col] in positions(self.c) {
            let factor = |item, col| {
                let matrix = own(self.b, item);
                let sum =
                    sums[matrix % orders][row_kind(own(self.a, item), row)][col_kind(matrix, col)];
                let scale =
                    self.scales.map_or(1.0, |it| line_scale(row) * line_scale(col / it.columns));
                let group = if self.ends.is_empty() { 0 } else { item };
                f64::from(self.alpha) * scale * sum
                    + self.bias.map_or(0.0, |_| bias_value(group, col))
            };
            let (value, slack) = self.item_of(at).map_or((self.old_value(at), 0.0), |item| {
                let x = factor(item, col) + f64::from(self.beta) * addend(at);
                let up = self.gated.then(|| factor(item, self.c.cols() + col));
                self.finished(x, up, self.residual.map_or(0.0, |_| addend(at)))
            });
            let (found, rounded) = (c.take(at), |value| rounded(self.output, value));
            let is_right = slack == f64::INFINITY
                || (rounded(value - slack)..=rounded(value + slack)).contains(&found)
                || (found.is_nan() && value.is_nan());
            if !is_right {
                return Err(format!("C{at:?} is {found}, not {}", rounded(value)));
            }
        }
        c.check_filler()
    }

    /// The result for the gate `x`, and how far a device may miss it before rounding.
    fn finished(&self, x: f64, up: Option<f64>, residual: f64) -> (f64, f64) {
        let slack = match self.activation {
            Activation::None | Activation::Relu => 0.0,
            // The others tend to 0 there, where their formulas give NaN; anything will do.
            _ if x == f64::NEG_INFINITY => f64::INFINITY,
            _ if !x.is_finite() => 0.0,
            _ => 1e-6 * (x.abs() * up.map_or(1.0, |up| up.abs() + 1.0) + residual.abs()),
        };
        (activate(self.activation, x, up) + residual, slack)
    }
}

fn row_kind(item: usize, row: usize) -> usize {
    (5 * item + row) % ROW_KINDS
}

fn col_kind(item: usize, col: usize) -> usize {
    (3 * item + col) % COL_KINDS
}

fn bias_value(group: usize, col: usize) -> f64 {
    ((group + col) % 19) as f64 - 9.0
}

fn line_scale(line: usize) -> f64 {
    [0.5, 2.0, -1.0][line % 3]
}

fn k_scale(block: usize) -> f64 {
    [1.0, 2.0][block % 2]
}

/// The old C, or the residual.
fn addend([item, row, col]: [usize; 3]) -> f64 {
    ((item + 3 * row + 7 * col) % 23) as f64 - 11.0
}
