//! A call as a back end sees it.

use std::marker::PhantomData;

use super::operand::Side;
use super::{Memory, Operand, Role};
use crate::quant::Scheme;
use crate::{Activation, DType, Error, Precision, Result, abi, validate};

/// The shapes, types, addresses and options of a call: what a planner needs.
///
/// C = activation(alpha·A·B + beta·C + bias) ∘ (alpha·A·up + up_bias) + residual, rounded once.
///
/// Every matrix has the call's batch axes, with a stride of 0 where it is broadcast. The stride
/// of a length-1 axis is that of a dense matrix. Alpha is 0 exactly when k is.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Spec<'a>(pub(crate) abi::Problem, pub(super) PhantomData<&'a str>);

// SAFETY: the only pointers that a spec reads through are shared borrows: a text and a scheme.
unsafe impl Send for Spec<'_> {}
// SAFETY: as above.
unsafe impl Sync for Spec<'_> {}

/// Borrows a role's fields of the C structure: its operand and its outer stride, if it has one.
macro_rules! fields {
    ($role:expr, $($raw:tt)+) => {
        match $role {
            Role::A => ($($raw)+.a, Some($($raw)+.a_outer_stride)),
            Role::B => ($($raw)+.b, Some($($raw)+.b_outer_stride)),
            Role::C => ($($raw)+.c, Some($($raw)+.c_outer_stride)),
            Role::Bias => ($($raw)+.bias, None),
            Role::Residual => ($($raw)+.residual, Some($($raw)+.residual_outer_stride)),
            Role::Up => ($($raw)+.up, Some($($raw)+.up_outer_stride)),
            Role::UpBias => ($($raw)+.up_bias, None),
            Role::AScale => ($($raw)+.a_scale, Some($($raw)+.a_scale_outer_stride)),
            Role::BScale => ($($raw)+.b_scale, Some($($raw)+.b_scale_outer_stride)),
            Role::GroupEnds => ($($raw)+.group_ends, None),
        }
    };
}

impl<'a> Spec<'a> {
    /// C = A·B, if the shapes and types fit.
    #[inline(always)]
    pub fn from_operands(a: Operand, b: Operand, c: Operand) -> Result<Self> {
        validate::shapes(&a.layout, &b.layout, &c.layout)?;
        let mut spec = Self::without_operands(c.layout.shape, a.layout.cols());
        spec.set(Role::A, a);
        spec.set(Role::B, b);
        spec.set(Role::C, c);
        validate::types(&spec).map(|()| spec)
    }

    /// C = A·B for an output of `extent`. The caller sets A, B and C.
    #[inline(always)]
    pub(crate) fn without_operands(extent: [usize; 4], k: usize) -> Self {
        let (size, k) = (size_of::<abi::Problem>() as u64, k as u64);
        let alpha = if k == 0 { 0.0 } else { 1.0 };
        // SAFETY: zeros are null pointers and absent options.
        let raw = abi::Problem { size, k, alpha, ..unsafe { std::mem::zeroed() } };
        let mut spec = Self(raw, PhantomData);
        spec.set_extent(extent);
        spec
    }

    /// Sets the lengths of C's axes, and leaves the operands to the caller.
    #[inline(always)]
    pub(super) fn set_extent(&mut self, extent: [usize; 4]) {
        let [outer, batch, m, n] = extent.map(|len| len as u64);
        // In the C structure an outer batch of 0 stands for one axis, so the batch says "empty".
        self.0.outer_batch = if outer > 1 { outer } else { 0 };
        (self.0.batch, self.0.m, self.0.n) = (if outer == 0 { 0 } else { batch }, m, n);
    }

    /// Puts `operand` in the place of `role`, such as a copy of it in other memory. It must have
    /// the shape of that role, or a length of 1 on batch axes that it is broadcast along.
    #[inline(always)]
    #[must_use]
    pub fn with_operand(mut self, role: Role, operand: Operand) -> Self {
        self.set(role, operand);
        self
    }

    /// [`Spec::with_operand`] in place: moving a spec takes as long as checking it.
    #[inline(always)]
    pub(crate) fn set(&mut self, role: Role, operand: Operand) {
        let (raw, outer_stride) = operand.to_abi();
        let (place, outer_place) = fields!(role, &mut self.0);
        *place = raw;
        match outer_place {
            Some(outer_place) => *outer_place = outer_stride,
            None => place.row_stride = 0,
        }
    }

    /// Takes an operand out of the call.
    pub(crate) fn remove(&mut self, role: Role) {
        let (operand, outer_stride) = fields!(role, &mut self.0);
        // SAFETY: zeros are an absent operand.
        *operand = unsafe { std::mem::zeroed() };
        outer_stride.into_iter().for_each(|stride| *stride = 0);
    }

    /// Borrows a descriptor that came through the C table, if this release knows all its codes.
    ///
    /// # Safety
    ///
    /// Its `kernel` text and its `b_scheme` are valid for `'a`.
    #[inline]
    pub(crate) unsafe fn from_abi(raw: &'a abi::Problem) -> Result<&'a Self> {
        let newer =
            || Error::unsupported("the call uses a type or option newer than this back end");
        for &role in Role::ALL {
            let operand = fields!(role, &raw).0;
            let is_present = operand.dtype != 0 || matches!(role, Role::A | Role::B | Role::C);
            if is_present && !(DType::is_in_abi(operand.dtype) && Memory::has_code(operand.memory))
            {
                return Err(newer());
            }
        }
        // SAFETY: the caller's promise.
        if unsafe { raw.b_scheme.as_ref() }.is_none_or(|scheme| scheme.known().is_some())
            && Precision::has_code(raw.precision)
            && raw.activation.try_into().is_ok_and(Activation::has_code)
        {
            // SAFETY: `Spec` is a transparent wrapper, and the caller vouches for the pointers.
            Ok(unsafe { &*std::ptr::from_ref(raw).cast() })
        } else {
            Err(newer())
        }
    }

    /// Sets alpha and beta. An alpha of 0 makes k 0.
    #[inline]
    #[must_use]
    pub fn with_scalars(mut self, alpha: f64, beta: f64) -> Self {
        if alpha == 0.0 {
            self.0.k = 0;
        }
        self.0.alpha = if self.0.k == 0 { 0.0 } else { alpha };
        self.0.beta = beta;
        self
    }

    /// Adds a 1×n bias.
    #[inline(always)]
    pub fn with_bias(mut self, bias: Operand) -> Result<Self> {
        validate::set_bias(&mut self, bias).map(|()| self)
    }

    /// Adds an m×n residual.
    #[doc(hidden)]
    pub fn with_residual(mut self, residual: Operand) -> Result<Self> {
        validate::set_residual(&mut self, residual).map(|()| self)
    }

    /// Makes the call gated. `up` is like B but for its address, and `up_bias` like the bias. Set
    /// the bias and the scalars first.
    #[doc(hidden)]
    pub fn with_up(self, up: Operand, up_bias: Option<Operand>) -> Result<Self> {
        let gated = self.with_operand(Role::Up, up);
        let gated = up_bias.map_or(gated, |bias| gated.with_operand(Role::UpBias, bias));
        validate::gated(&gated, up, up_bias).map(|()| gated)
    }

    /// The same product with nothing but alpha applied to it, written to `sums`.
    pub(crate) fn without_epilogue(mut self, sums: Operand) -> Self {
        for role in [Role::Bias, Role::Residual, Role::Up, Role::UpBias] {
            self.remove(role);
        }
        if self.b().memory == Memory::Packed {
            self.0.interleaved = 0;
        }
        self.0.beta = 0.0;
        self.set_extent(sums.layout.shape);
        self.with_activation(Activation::None).with_operand(Role::C, sums)
    }

    /// Makes B, and up, quantised weights of this scheme.
    #[doc(hidden)]
    pub fn with_b_scheme(mut self, scheme: &'a abi::Scheme) -> Result<Self> {
        validate::quantised(self.a().dtype)?;
        scheme.known().ok_or_else(|| Error::invalid("the scheme is unknown"))?.check(self.k())?;
        (self.0.b_scheme, self.0.b.memory) = (scheme, Memory::Packed as u32);
        if self.has(Role::Up) {
            self.0.up.memory = Memory::Packed as u32;
        }
        Ok(self)
    }

    /// The call for dense weights, which the caller still has to set.
    #[doc(hidden)]
    #[must_use]
    pub fn without_b_scheme(mut self) -> Self {
        if !self.0.b_scheme.is_null() {
            (self.0.b_scheme, self.0.b_item, self.0.interleaved) = (std::ptr::null(), 0, 0);
        }
        match self.precision() {
            Precision::Int8 | Precision::Fp8 => self.with_precision(Precision::Native),
            _ => self,
        }
    }

    /// Asks that the bits of a row depend on nothing but that row and the weights.
    #[doc(hidden)]
    #[inline]
    #[must_use]
    pub fn with_batch_invariant(mut self, batch_invariant: bool) -> Self {
        self.0.batch_invariant = batch_invariant.into();
        self
    }

    /// Sets the activation.
    #[inline]
    #[must_use]
    pub fn with_activation(mut self, activation: Activation) -> Self {
        self.0.activation = activation as u64;
        self
    }

    /// Sets the precision.
    #[inline]
    #[must_use]
    pub fn with_precision(mut self, precision: Precision) -> Self {
        self.0.precision = precision as u32;
        self
    }

    /// Sets the most host threads; 0 stands for the default.
    #[inline]
    #[must_use]
    pub fn with_threads(mut self, threads: usize) -> Self {
        self.0.threads = threads.try_into().unwrap_or(u32::MAX);
        self
    }

    /// Forces a kernel; an empty name forces none.
    #[inline]
    #[must_use]
    pub fn with_kernel(mut self, name: &'a str) -> Self {
        self.0.kernel = abi::Str::new(name);
        self
    }

    /// Sets the vendor's stream handle.
    #[inline]
    #[must_use]
    pub fn with_stream(mut self, stream: usize) -> Self {
        self.0.stream = stream as u64;
        self
    }

    /// The lengths of C's axes: the outer batch, the batch, m and n.
    #[inline(always)]
    pub fn extent(&self) -> [usize; 4] {
        [self.outer_batch(), self.batch(), self.m(), self.n()]
    }

    /// The number of batches. It is 1 for a back end that does not declare
    /// [`Features::OUTER_BATCH`](super::Features::OUTER_BATCH).
    #[inline]
    pub fn outer_batch(&self) -> usize {
        self.0.outer_batch.max(1) as usize
    }

    /// The number of products in a batch.
    #[inline]
    pub fn batch(&self) -> usize {
        self.0.batch as usize
    }

    /// Rows of A and C.
    #[inline]
    pub fn m(&self) -> usize {
        self.0.m as usize
    }

    /// Columns of B and C.
    #[inline]
    pub fn n(&self) -> usize {
        self.0.n as usize
    }

    /// Columns of A and rows of B. At 0, neither may be read.
    #[inline]
    pub fn k(&self) -> usize {
        self.0.k as usize
    }

    /// Whether C has no elements.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.batch == 0 || self.0.m == 0 || self.0.n == 0
    }

    /// Floating-point operations: 2·k for each element of C; 4·k if it is gated, and 8·k if complex.
    #[inline]
    pub fn flops(&self) -> f64 {
        let each = match self.up() {
            Some(_) => 4.0,
            None if self.c().dtype.is_complex() => 8.0,
            None => 2.0,
        };
        let lengths = &self.extent()[if self.has(Role::GroupEnds) { 2 } else { 0 }..];
        lengths.iter().fold(each, |flops, &len| flops * len as f64) * self.k() as f64
    }

    /// The factor of A·B, to be rounded to the accumulator's type.
    #[inline]
    pub fn alpha(&self) -> f64 {
        self.0.alpha
    }

    /// The factor of the old C. At 0, C may be read only as the residual.
    #[inline]
    pub fn beta(&self) -> f64 {
        self.0.beta
    }

    /// The operand that plays `role`, if the call has one.
    #[inline(always)]
    pub fn operand(&self, role: Role) -> Option<Operand> {
        if self.has(role) { Some(self.present(role)) } else { None }
    }

    #[inline(always)]
    pub(crate) fn has(&self, role: Role) -> bool {
        fields!(role, &self.0).0.dtype != 0
    }

    /// Every operand of the call. Code that goes by this list cannot drop one.
    #[inline(always)]
    pub fn operands(&self) -> impl Iterator<Item = (Role, Operand)> {
        let mut left = self.roles();
        std::iter::from_fn(
            #[inline(always)]
            move || {
                let role = *Role::ALL.get(left.trailing_zeros() as usize)?;
                left &= left - 1;
                Some((role, self.present(role)))
            },
        )
    }

    /// The number of operands: 3 if there are only A, B and C.
    #[doc(hidden)]
    #[inline(always)]
    pub fn operand_count(&self) -> usize {
        self.roles().count_ones() as usize
    }

    /// A bit for each role that the call has. The loop is unrolled, so this is a few comparisons.
    #[inline(always)]
    fn roles(&self) -> u32 {
        let mut bits = 0;
        for &role in Role::ALL {
            bits |= u32::from(self.has(role)) << role as u32;
        }
        bits
    }

    /// Whether any operand is [misaligned](Operand::is_misaligned).
    #[inline(always)]
    pub(super) fn has_misaligned(&self) -> bool {
        let mut addresses = 0;
        for &role in Role::ALL {
            addresses |= fields!(role, &self.0).0.data.addr();
        }
        // No element is wider than the sums. Most calls pass this, and need no operand decoded.
        addresses & (self.c().dtype.accumulator().size() - 1) != 0
            && self.operands().any(|(_, operand)| operand.is_misaligned())
    }

    /// Whether the call reads the elements of `role`.
    #[inline]
    pub fn reads(&self, role: Role) -> bool {
        let has_elements = self.operand(role).is_some_and(|operand| !operand.layout.is_empty());
        has_elements && (role != Role::C || self.beta() != 0.0 || self.adds_in_place())
    }

    /// Whether the residual is C itself. Each element must then be read before it is written.
    #[inline]
    pub fn adds_in_place(&self) -> bool {
        let whole = |it: Operand| (it.first, it.dtype, it.memory, it.layout);
        self.residual().is_some_and(|residual| whole(residual) == whole(self.c()))
    }

    #[inline(always)]
    fn present(&self, role: Role) -> Operand {
        let (raw, outer_stride) = fields!(role, &self.0);
        Operand::from_abi(raw, outer_stride.copied().unwrap_or(0), self.shape(role))
    }

    #[inline(always)]
    pub(crate) fn shape(&self, role: Role) -> [usize; 4] {
        let [rows, cols] = role.row().sides;
        let len = |side| match side {
            Side::M => self.m(),
            Side::N => self.n(),
            Side::K => self.k(),
            Side::KBlocks => self.k().div_ceil(Self::SCALE_BLOCK),
            Side::ColumnBlocks => self.0.b_scale_cols as usize,
            Side::Groups => self.batch(),
            Side::One => 1,
        };
        match rows {
            Side::One if cols == Side::N && self.has(Role::GroupEnds) => {
                [1, self.batch(), 1, self.n()]
            }
            Side::One => [1, 1, 1, len(cols)],
            _ => [self.outer_batch(), self.batch(), len(rows), len(cols)],
        }
    }

    /// The left input, m×k.
    #[inline(always)]
    pub fn a(&self) -> Operand {
        self.present(Role::A)
    }

    /// The right input, k×n, of the same type as A unless both are FP8.
    #[inline(always)]
    pub fn b(&self) -> Operand {
        self.present(Role::B)
    }

    /// How B is quantised, if it is. It is then what
    /// [`Engine::pack_quantised`](super::Engine::pack_quantised) made, the same for every item but
    /// for a group, and its type is the one that its values may be rounded to.
    #[inline]
    pub fn b_scheme(&self) -> Option<Scheme> {
        // SAFETY: it is a `&'a abi::Scheme`, or came with the same promise through `from_abi`.
        unsafe { self.0.b_scheme.as_ref() }?.known()
    }

    /// The output, m×n.
    #[inline(always)]
    pub fn c(&self) -> Operand {
        self.present(Role::C)
    }

    /// The 1×n vector that is added to every row. Each group may have its own.
    #[inline(always)]
    pub fn bias(&self) -> Option<Operand> {
        self.operand(Role::Bias)
    }

    /// The m×n matrix that is added after the activation and the gating.
    #[inline(always)]
    pub fn residual(&self) -> Option<Operand> {
        self.operand(Role::Residual)
    }

    /// The second right input, if the call is gated; beta is then 0. It has B's shape, type, memory
    /// and strides. If B is packed, this is the same pack: B's n columns, and then its own.
    #[inline(always)]
    pub fn up(&self) -> Option<Operand> {
        self.operand(Role::Up)
    }

    /// The bias of A·up, which a gated call with a bias has. It is like the bias but for its address.
    #[inline(always)]
    pub fn up_bias(&self) -> Option<Operand> {
        self.operand(Role::UpBias)
    }

    /// Whether the back end must see to it that the bits of a row do not depend on m, the batch, the
    /// row's place or the threads. Exact sums do that by themselves, so it is false for those.
    #[inline]
    pub fn batch_invariant(&self) -> bool {
        let exact = || self.precision() == Precision::Reproducible || self.c().dtype == DType::I32;
        self.0.batch_invariant != 0 && !exact()
    }

    /// The function applied after the bias.
    #[inline]
    pub fn activation(&self) -> Activation {
        Activation::from_code(self.0.activation as u32).unwrap_or_default()
    }

    /// How the product is rounded on its way.
    #[inline]
    pub fn precision(&self) -> Precision {
        Precision::from_code(self.0.precision).unwrap_or_default()
    }

    /// The most host threads to use; 0 stands for the back end's default.
    #[inline]
    pub fn threads(&self) -> usize {
        self.0.threads as usize
    }

    /// The kernel that the caller forces.
    #[inline]
    pub fn kernel(&self) -> Option<&'a str> {
        // SAFETY: the text is a `&'a str`, or came with the same promise through `from_abi`.
        (self.0.kernel.length != 0).then(|| unsafe { self.0.kernel.get() })
    }

    /// The vendor's stream handle; 0 stands for the device's default stream.
    #[inline]
    pub fn stream(&self) -> usize {
        self.0.stream as usize
    }
}
