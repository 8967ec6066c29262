//! A product in bytes and addresses, with its types erased.

use crossgemm_api::backend::{Memory, Operand, Role, Spec};
use crossgemm_api::{Error, Result};

use crate::kernel_set::{KernelSet, Output};
use crate::kernels::activation;
use crate::kernels::epilogue::{Epilogue, Term};
use crate::kernels::scaled::SCALE_BLOCK;
use crate::scales::Scaling;
use crate::strided::Strided;

/// Bytes from one item of a batch to the next, along the outer axis and the inner one.
pub type Steps = [isize; 2];

/// `C = epilogue(A * B)` for each item of a batch.
#[derive(Clone, Copy)]
pub struct Job {
    /// The items in all, and along the inner axis.
    pub batch: usize,
    pub inner_batch: usize,
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub a: Strided,
    pub b: Strided,
    pub c: Strided,
    /// Of A, B and C.
    pub steps: [Steps; 3],
    pub residual_steps: Steps,
    /// If the job is gated, where A and B start for its second half, up.
    pub up: Option<[*mut u8; 2]>,
    /// B is packed weights in which the columns of the gate and of up alternate.
    pub alternates: bool,
    pub scaling: Scaling,
    /// Each element is to be summed in an order that only k decides.
    pub batch_invariant: bool,
    /// C is symmetric, so only its upper triangle is to be computed, and then mirrored.
    pub symmetric: bool,
    /// If B is packed weights, the bytes between their panels. `b` is then the first panel.
    pub b_panel: Option<usize>,
    pub output: &'static Output,
    pub epilogue: Epilogue,
}

// SAFETY: a job holds addresses as numbers; using them takes an `unsafe` block.
unsafe impl Sync for Job {}

/// The first matrix of an operand with elements of `size` bytes, and the way to the others.
#[inline(always)]
pub fn locate(operand: Operand, size: usize) -> (Strided, Steps) {
    let layout = operand.layout();
    let bytes = |stride: isize| stride.wrapping_mul(size as isize);
    let (row, column) = (bytes(layout.row_stride()), bytes(layout.col_stride()));
    (
        Strided { origin: operand.ptr(), row, column },
        [bytes(layout.outer_stride()), bytes(layout.batch_stride())],
    )
}

/// Something to add to C. One row, as a bias is, serves every row of C.
#[inline(always)]
fn term(set: &KernelSet, operand: Option<Operand>) -> Result<Option<Term>> {
    let Some(operand) = operand else { return Ok(None) };
    let matrix = locate(operand, set.output(operand.dtype())?.size).0;
    let row = if operand.layout().rows() == 1 { 0 } else { matrix.row };
    Ok(Some((operand.dtype(), Strided { row, ..matrix })))
}

impl Job {
    /// Declines an operand, a type or an activation that the kernels of `set` would not honour.
    #[inline(always)]
    pub fn new(set: &KernelSet, spec: &Spec) -> Result<Self> {
        let output = set.output(spec.c().dtype())?;
        let ((a, a_steps), (b, b_steps)) =
            (locate(spec.a(), set.a_size), locate(spec.b(), set.b_size));
        let (c, c_steps) = locate(spec.c(), output.size);
        let (alpha, beta, activation) =
            (spec.alpha(), spec.beta(), activation::known(spec.activation())?);
        let later_roles = &Role::ALL[Role::BScale as usize + 1..];
        if let Some(role) = later_roles.iter().find(|&&role| spec.operand(role).is_some()) {
            return Err(Error::unsupported(format!("no kernel takes a {role:?}")));
        }
        let epilogue = Epilogue {
            alpha,
            beta,
            activation,
            bias: term(set, spec.bias())?,
            up: None,
            up_bias: term(set, spec.up_bias())?,
            residual: term(set, spec.residual())?,
        };
        Ok(Self {
            batch: spec.outer_batch().saturating_mul(spec.batch()),
            inner_batch: spec.batch(),
            m: spec.m(),
            n: spec.n(),
            k: spec.k(),
            a,
            b,
            c,
            steps: [a_steps, b_steps, c_steps],
            residual_steps: spec.residual().map_or([0; 2], |it| locate(it, it.dtype().size()).1),
            up: spec.up().map(|up| [a.origin, up.ptr()]),
            alternates: spec.is_interleaved() && spec.b().memory() == Memory::Packed,
            scaling: if set.scaled.is_some() { Scaling::of(spec) } else { Scaling::None },
            batch_invariant: spec.batch_invariant(),
            symmetric: false,
            b_panel: None,
            output,
            epilogue,
        })
    }

    /// Whether B is A's own memory, transposed, and nothing is added that could differ between the
    /// two triangles of C.
    #[inline]
    pub fn is_symmetric(&self, set: &KernelSet) -> bool {
        let Self { a, b, epilogue, .. } = self;
        (a.origin, a.row, a.column) == (b.origin, b.column, b.row)
            && self.m == self.n
            && (self.batch == 1 || self.steps[0] == self.steps[1])
            && self.b_panel.is_none()
            && self.up.is_none()
            && set.scaled.is_none()
            && epilogue.beta == 0.0
            && epilogue.bias.is_none()
            && epilogue.residual.is_none()
    }

    /// Whether A and B can change places.
    #[inline]
    pub fn can_transpose(&self) -> bool {
        self.b_panel.is_none() && self.scaling == Scaling::None
    }

    #[inline]
    pub fn scales_by_block(&self) -> bool {
        self.scaling == Scaling::ByBlock
    }

    /// What every cut along k is a multiple of.
    #[inline]
    pub fn k_unit(&self, set: &KernelSet) -> usize {
        if self.scales_by_block() { SCALE_BLOCK } else { set.lanes * set.k_group }
    }

    /// The same product as `Cᵀ = Bᵀ * Aᵀ`.
    #[inline]
    pub fn transposed(&self) -> Self {
        let [a_steps, b_steps, c_steps] = self.steps;
        Self {
            m: self.n,
            n: self.m,
            a: self.b.transposed(),
            b: self.a.transposed(),
            c: self.c.transposed(),
            steps: [b_steps, a_steps, c_steps],
            up: self.up.map(|[a, b]| [b, a]),
            epilogue: self.epilogue.transposed(),
            ..*self
        }
    }

    /// A, B and C of one product of the batch.
    #[inline(always)]
    pub fn matrices(&self, index: usize) -> [Strided; 3] {
        let at =
            |matrix: Strided, role: usize| matrix.shifted(self.offset(self.steps[role], index));
        [at(self.a, 0), at(self.b, 1), at(self.c, 2)]
    }

    /// The bytes to item `index` of an operand that has these `steps`.
    #[inline(always)]
    pub fn offset(&self, steps: Steps, index: usize) -> isize {
        let inner = self.inner_batch;
        let [i, j] = if index < inner { [0, index] } else { [index / inner, index % inner] };
        steps[0].wrapping_mul(i as isize).wrapping_add(steps[1].wrapping_mul(j as isize))
    }

    /// One product of the batch.
    #[inline]
    pub fn item(&self, index: usize) -> Self {
        let [a, b, c] = self.matrices(index);
        Self { batch: 1, a, b, c, epilogue: self.epilogue_of(index), ..*self }
    }

    /// The epilogue of one product of the batch.
    #[inline(always)]
    pub fn epilogue_of(&self, index: usize) -> Epilogue {
        let mut epilogue = self.epilogue;
        if let Some((_, residual)) = &mut epilogue.residual {
            *residual = residual.shifted(self.offset(self.residual_steps, index));
        }
        epilogue
    }

    /// The products behind each element of C.
    #[inline]
    pub fn halves(&self) -> usize {
        1 + usize::from(self.up.is_some())
    }

    /// The bytes in A, B and C.
    #[inline]
    pub fn bytes(&self, set: &KernelSet) -> f32 {
        let [batch, m, n, k] = [self.batch, self.m, self.n, self.k].map(|side| side as f32);
        self.halves() as f32
            * batch
            * ((m * set.a_size as f32 + n * set.b_size as f32) * k
                + m * n * self.output.size as f32)
    }

    #[inline]
    pub fn c_is_column_major(&self) -> bool {
        self.c.column != self.output.size as isize && self.c.row == self.output.size as isize
    }

    /// Whether the kernels can keep their accumulators in C itself. They then apply alpha and beta
    /// themselves, in each k block, and overwrite a residual that is C.
    #[inline]
    pub fn can_accumulate_in_c(&self, set: &KernelSet) -> bool {
        self.epilogue.residual.is_none()
            && self.up.is_none()
            && self.scaling == Scaling::None
            && !self.batch_invariant
            && self.output.dtype == set.outputs[0].dtype
            && self.c.column == set.acc_size as isize
    }
}
