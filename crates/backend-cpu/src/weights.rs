//! A right operand that is laid out in panels once, for many products.
//!
//! Each panel is as wide as the widest tile and runs the whole length of k, so a product reads it
//! in address order. Narrow floats stay narrow: products with few rows are bound by reading them.

use crossgemm_api::backend::{Operand, Problem};
use crossgemm_api::{DType, Error, Result, f8e4m3, f8e5m2};
use crossgemm_reproducible::Array;

use crate::isa::Isa;
use crate::job::{Job, locate};
use crate::kernel_set::{KernelSet, types_of};
use crate::kernels::epilogue::{Epilogue, EpilogueBlock, copy_strided};
use crate::kernels::pack::Pack;
use crate::scratch::Buffer;
use crate::strided::Strided;

/// The sizes of one packed matrix, in bytes.
#[derive(Clone, Copy)]
pub struct Shape {
    word: usize,
    row: usize,
    panel: usize,
    matrix: usize,
}

impl Shape {
    /// Sizes that overflow come out too large to allocate.
    pub fn new(set: &KernelSet, k: usize, n: usize) -> Self {
        let word = if set.widens() { set.b_size } else { set.acc_size };
        let row = word * set.nr();
        let panel = row.saturating_mul(k.div_ceil(set.k_group));
        Self { word, row, panel, matrix: panel.saturating_mul(n.div_ceil(set.nr())) }
    }

    /// Makes the weights at `start` the B of `job`.
    pub fn describe(self, start: *mut u8, job: &mut Job) {
        job.b = Strided::rows(start, self.row, self.word);
        job.b_panel = Some(self.panel);
        job.up = job.up.map(|[a, _]| [a, start]);
        // Packed weights have only the inner batch axis.
        job.steps[1] = [0, if job.steps[1][1] == 0 { 0 } else { self.matrix as isize }];
    }
}

pub struct Weights {
    isa: &'static Isa,
    /// The type, k and n of the B that was packed.
    source: (DType, usize, usize),
    shape: Shape,
    matrices: usize,
    memory: Buffer,
}

impl Weights {
    /// # Safety
    ///
    /// The CPU runs `isa`, `set` is its kernel set for B's type, and B is readable.
    pub unsafe fn new(isa: &'static Isa, set: &KernelSet, b: Operand) -> Result<Self> {
        /// Elements along k that are packed at a time.
        const DEPTH: usize = 128;
        let (layout, (first, [_, step])) = (b.layout(), locate(b, set.b_size));
        let (k, n, columns) = (layout.rows(), layout.cols(), set.nr());
        let matrices = if step == 0 { 1 } else { layout.batch() };
        let shape = Shape::new(set, k, n);
        let memory = Buffer::new(shape.matrix.saturating_mul(matrices))?;
        let wide_row = set.acc_size * columns;
        let wide = Buffer::new(DEPTH * wide_row)?;
        for (item, column) in
            (0..matrices).flat_map(|i| (0..n).step_by(columns).map(move |j| (i, j)))
        {
            let (source, lines) = (first.shifted(step * item as isize), columns.min(n - column));
            let panel = item * shape.matrix + column / columns * shape.panel;
            for top in (0..k).step_by(DEPTH) {
                let depth = DEPTH.min(k - top);
                let from = source.starting_at(top, column).transposed();
                // SAFETY: the block lies within B, and its place within the panel. Widening and
                // rounding back changes no value.
                unsafe {
                    let place = memory.start().add(panel + top / set.k_group * shape.row);
                    if b.dtype().is_fp8() {
                        // No epilogue writes FP8.
                        for row in 0..depth {
                            let to = place.add(row * shape.row);
                            copy_strided::<u8>(from.at(0, row), from.row, to, 1, lines);
                        }
                        continue;
                    }
                    let to = if set.widens() { wide.start() } else { place };
                    (set.pack_b)(&Pack::panel(from, lines, depth, to, wide_row));
                    if set.widens() {
                        (set.output(b.dtype())?.epilogue)(&EpilogueBlock {
                            acc: Strided::rows(to, wide_row, set.acc_size),
                            c: Strided::rows(place, shape.row, shape.word),
                            rows: depth,
                            columns: lines,
                            epilogue: Epilogue::COPY,
                        });
                    }
                }
            }
        }
        Ok(Self { isa, source: (b.dtype(), k, n), shape, matrices, memory })
    }

    /// The problem's B, if that is packed and is read. A back end that wraps this one may have
    /// packed another matrix than the caller's.
    pub fn of<'a>(problem: &'a Problem) -> Result<Option<&'a Self>> {
        let Some(packed) = problem.packed_b().filter(|_| problem.k() > 0) else { return Ok(None) };
        let n = problem.n().saturating_mul(if problem.up().is_some() { 2 } else { 1 });
        let fits = |weights: &&Self| {
            weights.source == (problem.b().dtype(), problem.k(), n)
                && (weights.matrices == 1
                    || problem.b_item().saturating_add(problem.batch()) <= weights.matrices)
        };
        let weights = packed.downcast_ref().filter(fits);
        weights.map(Some).ok_or_else(|| Error::invalid("the weights are not the CPU's pack of B"))
    }

    /// Where matrix `item` starts.
    fn start(&self, item: usize) -> *mut u8 {
        self.memory.start().wrapping_add(item % self.matrices * self.shape.matrix)
    }

    /// The elements of floating-point weights from matrix `item` on, as Bᵀ.
    pub fn elements(&self, item: usize) -> Array {
        let (dtype, k, _) = self.source;
        let Shape { word, row, matrix, .. } = self.shape;
        let item_stride = if self.matrices == 1 { 0 } else { matrix / word };
        Array::packed(self.start(item), dtype, k, row / word, item_stride as isize)
    }

    /// Writes whole columns, matrix after matrix, from column `first` on.
    pub fn unpack(&self, first: usize, values: &mut [f32]) -> Result<()> {
        let ((dtype, k, n), Shape { word, row, panel, .. }) = (self.source, self.shape);
        let all = if self.matrices == 1 { usize::MAX } else { self.matrices * n };
        let is_within = n > 0 && first <= all && values.len() / k.max(1) <= all - first;
        let set = self.isa.kernel_set(types_of(dtype)).filter(|_| is_within);
        let set =
            set.ok_or_else(|| Error::invalid(format!("the weights have only {all} columns")))?;
        for (column, values) in
            (first..).zip(values.chunks_exact_mut(k.max(1))).take_while(|_| k > 0)
        {
            let (start, column) = (self.start(column / n), column % n);
            let top = column / set.nr() * panel + column % set.nr() * word;
            for (index, value) in values.iter_mut().enumerate() {
                let place =
                    top + index / set.k_group * row + index % set.k_group * word / set.k_group;
                // SAFETY: an element of B was packed there. Of a widened i8 this reads the low byte.
                *value = unsafe {
                    let at = start.add(place);
                    match dtype {
                        DType::F16 => at.cast::<half::f16>().read().to_f32(),
                        DType::BF16 => at.cast::<half::bf16>().read().to_f32(),
                        DType::F32 => at.cast::<f32>().read(),
                        DType::F64 => at.cast::<f64>().read() as f32,
                        DType::I8 => ((at.read() ^ u8::from(set.offset_b) << 7) as i8).into(),
                        DType::F8E4M3 => f8e4m3::from_bits(at.read()).to_f32(),
                        DType::F8E5M2 => f8e5m2::from_bits(at.read()).to_f32(),
                        _ => return Err(Error::unsupported(format!("cannot read {dtype} back"))),
                    }
                };
            }
        }
        Ok(())
    }

    /// Makes these weights, from matrix `item` on, the B of `job`, which is to run on `isa`.
    pub fn attach(&self, isa: &Isa, item: usize, job: &mut Job) -> Result<()> {
        if isa.name != self.isa.name {
            let (packed, forced) = (self.isa.name, isa.name);
            return Err(Error::unsupported(format!(
                "the weights are packed for {packed}, not {forced}"
            )));
        }
        if self.matrices == 1 {
            job.steps[1] = [0; 2];
        }
        self.shape.describe(self.start(item), job);
        Ok(())
    }
}
