//! Cutting a call into panels, and the order of their steps. No choice made here changes a bit.

use std::ops::Range;

use crossgemm_api::backend::{Memory, Operand, Role, Spec};
use crossgemm_api::{Activation, DType, Error, ErrorKind, Facts, Layout, Precision, Result};

use crate::{Array, Epilogue, Lines, Partners, Scheme, Slices, Stages, Sums};

/// The most products of slices that an i32 takes on top of a reduced sum.
const MAX_KC: usize = (1 << 17) - (1 << 10);
/// From this k on, the squares that measure a line could overflow a u64.
const K_LIMIT: u64 = 1 << 48;
/// Panels are cut at multiples of this, to keep the tiles of the int8 kernels whole.
const PANEL_MULTIPLE: usize = 256;
/// No side of a panel is longer, so that no size in bytes overflows and kernels count in 32 bits.
const MAX_SIDE: usize = 1 << 24;
/// Fewer elements in a row than this are not worth the host's vector loops.
const MIN_VECTOR_RUN: usize = 16;
/// The most lines on the short side of a thin panel, past which slices are as fast, and the most
/// elements in them.
pub(crate) const HOST_PARTNERS: usize = 4;
const DEVICE_PARTNERS: usize = 8;
const MAX_PARTNER_ELEMENTS: usize = 1 << 22;
/// The kernel that a thin panel reports.
const DOTS: &str = "reproducible-dots";

/// Whether a call needs this crate. An int8 product is reproducible as it is.
#[inline]
pub fn applies(spec: &Spec) -> bool {
    spec.precision() == Precision::Reproducible && spec.c().dtype() != DType::I32
}

/// How one reproducible call runs. If C is column-major, it is planned as Cᵀ = Bᵀ·Aᵀ.
#[derive(Clone, Copy, Debug)]
pub struct Plan<'a> {
    spec: Spec<'a>,
    scheme: &'static Scheme,
    /// Both inputs, as lines × k.
    inputs: [Array; 2],
    epilogue: Epilogue,
    /// Where the scratch memory is.
    memory: Memory,
    /// Items, rows, columns and k: of the call, and of its largest panel.
    whole: [usize; 4],
    cut: [usize; 4],
}

/// Where the parts of a panel lie in scratch memory.
struct Panel {
    lines: [Lines; 2],
    slices: [Slices; 2],
    sums: Sums,
}

impl<'a> Plan<'a> {
    /// Plans `spec` for about `budget` bytes, at most, of scratch in `memory`.
    pub fn new(spec: &Spec<'a>, memory: Memory, budget: usize) -> Result<Self> {
        Self::with_b(spec, Array::of(spec.b()).transposed(), memory, budget)
    }

    /// The same, with Bᵀ read from `b`. That is how packed weights come in.
    pub fn with_b(spec: &Spec<'a>, b: Array, memory: Memory, budget: usize) -> Result<Self> {
        let activation = spec.activation();
        if !matches!(activation, Activation::None | Activation::Relu) {
            return Err(Error::unsupported(format!(
                "{activation} has no reproducible form; use relu, or native precision"
            )));
        }
        for (role, operand) in spec.operands() {
            let known = matches!(role, Role::A | Role::B | Role::C | Role::Bias);
            let dtype = operand.dtype();
            if !known || !dtype.is_float() {
                return Err(Error::unsupported(format!(
                    "an operand {role:?} of {dtype} has no reproducible form"
                )));
            }
        }
        if spec.k() as u64 >= K_LIMIT {
            return Err(Error::unsupported("a reproducible product needs k below 2^48"));
        }
        let [a, b, c] = [Array::of(spec.a()), b, Array::of(spec.c())]
            .map(|array| array.with_inner_batch(spec.batch()));
        let items = spec.outer_batch().saturating_mul(spec.batch());
        let (mut inputs, mut whole) = ([a, b], [items, spec.m(), spec.n(), spec.k()]);
        let bias = spec.bias().map(|bias| {
            let layout = Layout::strided(2, spec.n(), 0, bias.layout().col_stride());
            Array::of(Operand::new(bias.dtype(), layout).at(bias.ptr(), bias.memory()))
        });
        let (alpha, beta, relu) = (spec.alpha(), spec.beta(), activation == Activation::Relu);
        let mut epilogue = Epilogue { c, bias, alpha, beta, relu };
        if !c.is_by_rows() {
            inputs.reverse();
            whole.swap(1, 2);
            epilogue =
                Epilogue { c: c.transposed(), bias: bias.map(Array::transposed), ..epilogue };
        }
        let scheme = Scheme::of(spec.a().dtype(), c.dtype());
        let mut cut = whole.map(|length| length.clamp(1, MAX_SIDE));
        cut[3] = spec.k().div_ceil(spec.k().div_ceil(MAX_KC).max(1));
        let mut plan = Self { spec: *spec, scheme, inputs, epilogue, memory, whole, cut };
        plan.cut[0] = plan.cut[0].min(plan.period(0));
        while plan.rough_bytes() > budget.min(1 << 31) as f64 && plan.halve() {}
        Ok(plan)
    }

    /// The widths and moduli.
    pub fn scheme(&self) -> &'static Scheme {
        self.scheme
    }

    /// The input that gives a panel's rows (0) or columns (1), as lines × k.
    pub fn input(&self, side: usize) -> Array {
        self.inputs[side]
    }

    /// The length of every line.
    pub fn k(&self) -> usize {
        self.whole[3]
    }

    /// The output and what is applied on the way to it.
    pub fn epilogue(&self) -> &Epilogue {
        &self.epilogue
    }

    /// The scratch memory that [`Plan::run`] needs.
    pub fn scratch_bytes(&self) -> usize {
        let sums = self.largest().sums;
        if self.k() == 0 { 0 } else { sums.offset + sums.bytes(self.scheme) }
    }

    /// The largest int8 product, for a planner, and how many such the call amounts to.
    pub fn int8_work(&self) -> Result<(Spec<'a>, f64)> {
        let count = (0..4).map(|axis| self.whole[axis] as f64 / self.cut[axis].max(1) as f64);
        let count = if self.is_thin() { 0.0 } else { count.product() };
        Ok((self.product(&self.largest(), std::ptr::null_mut(), false)?, count))
    }

    /// Whether the panels have so few rows or columns that they go through [`Stages::dots`], and
    /// need no int8 product.
    pub fn is_thin(&self) -> bool {
        self.partners(&self.largest().lines).is_some()
    }

    /// The elements that are sliced, and those that are combined, each times the moduli.
    pub fn other_work(&self) -> [f64; 2] {
        let [batch, m, n, k] = self.whole.map(|length| length as f64);
        let [_, down, across, deep] = self.counts().map(|count| count as f64);
        let left = batch * m * if down * deep > 1.0 { across } else { 1.0 };
        let right = if self.shares_columns() { n } else { batch * n };
        let right = right * if deep > 1.0 { down } else { 1.0 };
        [(left + right) * k, batch * m * n].map(|count| count * self.scheme.moduli().len() as f64)
    }

    /// Adds this plan to the facts of its int8 product.
    pub fn describe(&self, facts: Facts) -> Facts {
        let [items, rows, cols, depth] = self.cut;
        let facts = match self.is_thin() {
            true => Facts::new().with("kernel", DOTS),
            false => facts.with("int8_products", self.scheme.moduli().len()),
        };
        facts
            .with("panel", format!("{items}x{rows}x{cols}x{depth}"))
            .with("scratch_bytes", self.scratch_bytes())
    }

    /// Carries out the call. It names the last int8 kernel, if k is not 0.
    ///
    /// # Safety
    ///
    /// All that a `Problem` proves holds for the plan's spec, in memory that `stages` reaches.
    /// `scratch` is [`Plan::scratch_bytes`] long and aligned to 64, and `stages` was made for both.
    pub unsafe fn run(
        &self,
        scratch: *mut u8,
        stages: &mut dyn Stages,
    ) -> Result<Option<&'static str>> {
        let parts = |axis: usize| {
            let (length, step) = (self.whole[axis], self.cut[axis].max(1));
            let period = self.period(axis);
            (0..length).step_by(period).flat_map(move |first| {
                let end = first + period;
                (first..end).step_by(step).map(move |start| start..end.min(start + step))
            })
        };
        let (mut kernel, mut touched) = (None, false);
        let (mut measured, mut sliced) = ([None, None], [None, None]);
        let mut run_panel = |ranges: [Range<usize>; 3]| -> Result<()> {
            let Panel { lines, sums, .. } = self.panel(&ranges, 0..0);
            let (mut held, mut depths) = (0, Some(parts(3)));
            if let Some(partners) = self.partners(&lines) {
                // SAFETY: the caller's promise, and the panel lies within the call and the scratch.
                unsafe { stages.dots(&lines, partners, &sums) }?;
                (kernel, measured, depths) = (Some(DOTS), [None, None], None);
            }
            for depth in depths.into_iter().flatten() {
                let panel = self.panel(&ranges, depth.clone());
                // SAFETY: as above.
                unsafe {
                    for (side, (lines, slices)) in panel.lines.iter().zip(&panel.slices).enumerate()
                    {
                        if measured[side].replace(lines.clone()).as_ref() != Some(lines) {
                            sliced[side] = None;
                            stages.measure(lines)?;
                        }
                        if sliced[side].replace(slices.clone()).as_ref() != Some(slices) {
                            stages.slice(lines, slices)?;
                        }
                    }
                    if held + depth.len() > MAX_KC {
                        stages.reduce(&panel.lines, &panel.sums)?;
                        held = 0;
                    }
                    let product = self.product(&panel, scratch, depth.start > 0)?;
                    kernel = Some(stages.multiply(&product)?);
                }
                held += depth.len();
            }
            // SAFETY: as above.
            unsafe { stages.combine(&lines, &sums) }
        };
        for items in parts(0) {
            for cols in parts(2) {
                for rows in parts(1) {
                    let outcome = run_panel([items.clone(), rows, cols.clone()]);
                    outcome.map_err(|error| if touched { partly_written(error) } else { error })?;
                    touched = true;
                }
            }
        }
        Ok(kernel)
    }

    /// The few lines of a panel, if it is thin. A forced kernel is always an int8 one.
    fn partners(&self, lines: &[Lines; 2]) -> Option<Partners> {
        let count = |side: usize| lines[side].count() / lines[1].items.len();
        let side = usize::from(count(1) < count(0));
        let elements = lines[side].count().saturating_mul(self.k().max(MIN_VECTOR_RUN));
        let most = match self.memory {
            Memory::Host => HOST_PARTNERS,
            _ if self.scheme.width() < 32 => DEVICE_PARTNERS,
            _ => 0,
        };
        let few = count(side) <= most && elements <= MAX_PARTNER_ELEMENTS;
        let wanted = self.k() > 0 && self.spec.kernel().is_none();
        (few && wanted).then_some(Partners { side, count: count(side) })
    }

    /// No panel crosses a multiple of this. A device's kernels know only one batch axis.
    fn period(&self, axis: usize) -> usize {
        let inner = axis == 0 && self.memory == Memory::Device;
        if inner { self.spec.batch() } else { self.whole[axis] }.max(1)
    }

    fn counts(&self) -> [usize; 4] {
        std::array::from_fn(|axis| self.whole[axis].div_ceil(self.cut[axis].max(1)))
    }

    /// Whether the items of a panel are one tall product.
    fn shares_columns(&self) -> bool {
        self.inputs[1].is_shared()
    }

    /// The scratch memory of the largest panel, from above, in a type that cannot overflow.
    fn rough_bytes(&self) -> f64 {
        let [items, rows, cols, depth] = self.cut;
        let lines = |side: usize, count: usize| match self.is_along_k(side) {
            true => count as f64 * pitch(depth) as f64,
            false => pitch(count) as f64 * depth as f64,
        };
        let (items, right) = (items as f64, if self.shares_columns() { 1.0 } else { items as f64 });
        let sums = 4.0 * items * rows as f64 * cols.next_multiple_of(4) as f64;
        let slices = items * lines(0, rows) + right * lines(1, cols);
        let shifts = 4.0 * (items * rows as f64 + right * cols as f64);
        self.scheme.moduli().len() as f64 * (slices + sums) + shifts
    }

    /// Shrinks the panels, if they can shrink. The columns' slices are kept while the rows change,
    /// so panels are wide; k is cut last, since that keeps neither.
    fn halve(&mut self) -> bool {
        let [items, rows, cols, depth] = self.cut;
        let axis = match () {
            () if items > 1 => 0,
            () if depth > 16 * rows.max(cols) => 3,
            () if rows > 1 && 2 * rows > cols => 1,
            () => 2,
        };
        let (old, half) = (self.cut[axis], self.cut[axis].div_ceil(2));
        self.cut[axis] = if axis > 0 && half > PANEL_MULTIPLE {
            half.next_multiple_of(PANEL_MULTIPLE)
        } else {
            half
        };
        old > 1
    }

    /// Whether the slices of an input are contiguous along k. Matrix units want that, but the host
    /// slices fastest in the order of the input.
    pub(crate) fn is_along_k(&self, side: usize) -> bool {
        let tall = side == 0 && self.whole[0] > 1 && self.shares_columns();
        let input = self.inputs[side];
        let (lines, k) = (self.whole[1 + side], self.k());
        self.memory == Memory::Device
            || tall
            || lines < MIN_VECTOR_RUN
            || (input.is_by_rows() && k >= MIN_VECTOR_RUN)
    }

    fn largest(&self) -> Panel {
        self.panel(&[0, 1, 2].map(|axis| 0..self.cut[axis]), 0..self.cut[3])
    }

    fn panel(&self, [items, rows, cols]: &[Range<usize>; 3], depth: Range<usize>) -> Panel {
        let right = if self.shares_columns() { 0..1 } else { items.clone() };
        let (items, lines) = ([items.clone(), right], [rows, cols]);
        let strides = |side: usize, [items, lines, depth]: [usize; 3]| {
            let [line, step, item] = match self.is_along_k(side) {
                true => [pitch(depth), 1, lines * pitch(depth)],
                false => [1, pitch(lines), depth * pitch(lines)],
            };
            [items * item, item, line, step]
        };
        // Every panel starts each part where the largest one does.
        let most = |side: usize| {
            let items = if side == 1 && self.shares_columns() { 1 } else { self.cut[0] };
            [items, self.cut[1 + side], self.cut[3]]
        };
        let mut end = 0usize;
        let mut take = |bytes: usize| {
            let start = end;
            end += bytes.next_multiple_of(256);
            start
        };
        let shifts = [0, 1].map(|side| take(4 * most(side)[0] * most(side)[1]));
        let moduli = self.scheme.moduli().len();
        let offsets = [0, 1].map(|side| take(moduli * strides(side, most(side))[0]));
        let pitch = cols.len().next_multiple_of(4);
        Panel {
            lines: [0, 1].map(|side| Lines {
                side,
                items: items[side].clone(),
                lines: lines[side].clone(),
                shifts: shifts[side],
            }),
            slices: [0, 1].map(|side| Slices {
                depth: depth.clone(),
                offset: offsets[side],
                strides: strides(side, [items[side].len(), lines[side].len(), depth.len()]),
            }),
            sums: Sums { offset: take(0), pitch, plane: items[0].len() * rows.len() * pitch },
        }
    }

    /// The int8 product of a panel: a batch over the moduli, and over items that share nothing.
    fn product(&self, panel: &Panel, scratch: *mut u8, adds: bool) -> Result<Spec<'a>> {
        let Panel { lines, slices, sums } = panel;
        let items = lines[1].items.len();
        let (batch, depth) = (self.scheme.moduli().len() * items, slices[0].depth.len());
        let sides = [lines[0].count() / items, lines[1].lines.len()];
        let operand = |dtype, layout, offset| {
            Operand::new(dtype, layout).at(scratch.wrapping_add(offset), self.memory)
        };
        let [a, b] = [0, 1].map(|side| {
            let [plane, _, line, step] = slices[side].strides.map(|stride| stride as isize);
            Layout::strided(sides[side], depth, line, step).batched(batch, plane / items as isize)
        });
        let c = Layout::strided(sides[0], sides[1], sums.pitch as isize, 1);
        let product = Spec::from_operands(
            operand(DType::I8, a, slices[0].offset),
            operand(DType::I8, b.t(), slices[1].offset),
            operand(DType::I32, c.batched(batch, (sums.plane / items) as isize), sums.offset),
        )?;
        Ok(product
            .with_scalars(1.0, if adds { 1.0 } else { 0.0 })
            .with_kernel(self.spec.kernel().unwrap_or_default())
            .with_threads(self.spec.threads())
            .with_stream(self.spec.stream()))
    }
}

/// The bytes from one row of slices to the next. A long row starts on a line of a GPU's cache.
fn pitch(length: usize) -> usize {
    length.next_multiple_of(if length > 512 { 128 } else { 16 })
}

/// "Unsupported" promises an untouched C, and a lack of memory invites a second attempt.
fn partly_written(error: Error) -> Error {
    match error.kind() {
        ErrorKind::Unsupported | ErrorKind::OutOfMemory => {
            Error::new(ErrorKind::Device, format!("with C partly written, {error}"))
        }
        _ => error,
    }
}
