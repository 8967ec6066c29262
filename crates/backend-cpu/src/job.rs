//! A product in bytes and addresses, with its types erased.

use crossgemm_api::DType;
use crossgemm_api::backend::{Operand, Spec};

use crate::kernels::epilogue::Epilogue;
use crate::strided::Strided;

/// `C = epilogue(A * B)` for each item of a batch.
#[derive(Clone, Copy)]
pub struct Job {
    pub batch: usize,
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub a: Strided,
    pub b: Strided,
    pub c: Strided,
    /// Bytes from one item to the next in A, B and C.
    pub steps: [isize; 3],
    /// If B is packed weights, the bytes between their panels. `b` is then the first panel.
    pub b_panel: Option<usize>,
    pub output: DType,
    pub epilogue: Epilogue,
}

// SAFETY: a job holds addresses as numbers; using them takes an `unsafe` block.
unsafe impl Sync for Job {}

/// The first matrix of an operand with elements of `size` bytes, and the bytes to the next.
#[inline(always)]
pub fn locate(operand: Operand, size: usize) -> (Strided, isize) {
    let layout = operand.layout();
    let bytes = |stride: isize| stride.wrapping_mul(size as isize);
    let (row, column) = (bytes(layout.row_stride()), bytes(layout.col_stride()));
    (Strided { origin: operand.ptr(), row, column }, bytes(layout.batch_stride()))
}

impl Job {
    #[inline]
    pub fn new(spec: &Spec) -> Self {
        let locate = |operand: Operand| locate(operand, operand.dtype().size());
        let ((a, a_step), (b, b_step)) = (locate(spec.a()), locate(spec.b()));
        let (c, c_step) = locate(spec.c());
        let bias = spec.bias().map(|bias| (bias.dtype(), Strided { row: 0, ..locate(bias).0 }));
        let (alpha, beta, activation) = (spec.alpha(), spec.beta(), spec.activation());
        Self {
            batch: spec.batch(),
            m: spec.m(),
            n: spec.n(),
            k: spec.k(),
            a,
            b,
            c,
            steps: [a_step, b_step, c_step],
            b_panel: None,
            output: spec.c().dtype(),
            epilogue: Epilogue { alpha, beta, bias, activation },
        }
    }

    /// Makes one tall product of a batch that shares B, if its rows are evenly spaced.
    #[inline]
    pub fn fold_batch(&mut self) {
        let [a_step, b_step, c_step] = self.steps;
        if self.batch == 1 || b_step != 0 {
            return;
        }
        let follows = |matrix: Strided, step| matrix.row.checked_mul(self.m as isize) == Some(step);
        if self.m == 1 {
            (self.a.row, self.c.row) = (a_step, c_step);
        } else if !(follows(self.a, a_step) && follows(self.c, c_step)) {
            return;
        }
        (self.m, self.batch) = (self.m.saturating_mul(self.batch), 1);
    }

    /// The same product as `Cᵀ = Bᵀ * Aᵀ`. B must not be packed.
    #[inline]
    pub fn transposed(&self) -> Self {
        let [a_step, b_step, c_step] = self.steps;
        Self {
            m: self.n,
            n: self.m,
            a: self.b.transposed(),
            b: self.a.transposed(),
            c: self.c.transposed(),
            steps: [b_step, a_step, c_step],
            epilogue: self.epilogue.transposed(),
            ..*self
        }
    }

    /// One product of the batch.
    #[inline]
    pub fn item(&self, index: usize) -> Self {
        let [a, b, c] = self.steps.map(|step| step.wrapping_mul(index as isize));
        Self { batch: 1, a: self.a.shifted(a), b: self.b.shifted(b), c: self.c.shifted(c), ..*self }
    }

    /// The bytes in A, B and C, with inputs of `size` bytes.
    #[inline]
    pub fn bytes(&self, size: usize) -> f32 {
        let [batch, m, n, k] = [self.batch, self.m, self.n, self.k].map(|side| side as f32);
        batch * ((m + n) * k * size as f32 + m * n * self.output.size() as f32)
    }

    /// Whether the kernels can keep their accumulators, lanes of `lane` bytes, in C itself.
    #[inline]
    pub fn can_accumulate_in_c(&self, lane: usize) -> bool {
        self.output.size() == lane && self.c.column == lane as isize
    }
}
