//! A call as a back end sees it.

use std::any::Any;
use std::marker::PhantomData;
use std::ops::Deref;

use crate::{Activation, DType, Error, Layout, Precision, Result, abi, validate};

crate::options::named_enum! {
    /// Where an operand's elements are.
    Memory, "memory" {
        /// Ordinary memory of this process.
        Host = 0, "host";
        /// Memory of the device that gets the call.
        Device = 1, "device";
        /// What [`Engine::pack`](super::Engine::pack) made; see [`Problem::packed_b`].
        Packed = 2, "packed";
    }
}

/// The address, type and layout of one matrix of a call. By itself it grants no access.
#[derive(Clone, Copy, Debug)]
pub struct Operand {
    first: *mut u8,
    dtype: DType,
    memory: Memory,
    layout: Layout,
}

// SAFETY: the pointer is only a number here; reading through it takes an `unsafe` block.
unsafe impl Send for Operand {}
// SAFETY: as above.
unsafe impl Sync for Operand {}

impl Operand {
    /// An operand for planning: in device memory, at the fully aligned address 0.
    #[inline]
    pub fn new(dtype: DType, layout: Layout) -> Self {
        Self { first: std::ptr::null_mut(), dtype, memory: Memory::Device, layout }
    }

    /// The same operand with element (0, 0, 0) at `first` in `memory`.
    #[inline]
    #[must_use]
    pub fn at(self, first: *mut u8, memory: Memory) -> Self {
        Self { first, memory, ..self }
    }

    /// The address of element (0, 0, 0). Only C may be written.
    #[inline]
    pub fn ptr(&self) -> *mut u8 {
        self.first
    }

    /// The element type.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Where the elements are.
    #[inline]
    pub fn memory(&self) -> Memory {
        self.memory
    }

    /// The shape and strides.
    #[inline]
    pub fn layout(&self) -> Layout {
        self.layout
    }

    #[inline]
    fn to_abi(self) -> abi::Operand {
        let [batch_stride, row_stride, col_stride] =
            self.layout.canonical().strides.map(|s| s as _);
        let (data, dtype, memory) = (self.first.cast(), self.dtype as u32, self.memory as u32);
        abi::Operand { data, dtype, memory, batch_stride, row_stride, col_stride }
    }

    #[inline]
    fn from_abi(raw: &abi::Operand, shape: [u64; 3]) -> Self {
        let strides = [raw.batch_stride, raw.row_stride, raw.col_stride].map(|s| s as isize);
        Self {
            first: raw.data.cast(),
            dtype: DType::from_code(raw.dtype).unwrap_or(DType::F32),
            memory: Memory::from_code(raw.memory).unwrap_or(Memory::Host),
            layout: Layout { shape: shape.map(|len| len as usize), strides },
        }
    }
}

/// The shapes, types, addresses and options of a call: what a planner needs.
///
/// Every operand has the call's batch, with a batch stride of 0 where it is broadcast. The stride
/// of a length-1 axis is that of a dense matrix. Alpha is 0 exactly when k is.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Spec<'a>(pub(crate) abi::Problem, PhantomData<&'a str>);

// SAFETY: the only pointer that a spec reads through is its `&'a str`.
unsafe impl Send for Spec<'_> {}
// SAFETY: as above.
unsafe impl Sync for Spec<'_> {}

const NO_OPERAND: abi::Operand = abi::Operand {
    data: std::ptr::null_mut(),
    dtype: 0,
    memory: 0,
    batch_stride: 0,
    row_stride: 0,
    col_stride: 0,
};

impl<'a> Spec<'a> {
    /// C = A·B, if the shapes and types fit.
    #[inline(always)]
    pub fn from_operands(a: Operand, b: Operand, c: Operand) -> Result<Self> {
        validate::operands(&a, &b, &c)?;
        Ok(Self::unchecked(a, b, c))
    }

    /// C = A·B, for operands that are known to fit.
    #[inline(always)]
    pub(crate) fn unchecked(a: Operand, b: Operand, c: Operand) -> Self {
        let ([batch, m, n], k) = (c.layout.shape.map(|len| len as u64), a.layout.cols() as u64);
        let raw = abi::Problem {
            size: size_of::<abi::Problem>() as u64,
            batch,
            m,
            n,
            k,
            alpha: if k == 0 { 0.0 } else { 1.0 },
            beta: 0.0,
            a: a.to_abi(),
            b: b.to_abi(),
            c: c.to_abi(),
            kernel: abi::Str { data: std::ptr::null(), length: 0 },
            stream: 0,
            threads: 0,
            precision: 0,
            bias: NO_OPERAND,
            activation: 0,
        };
        Self(raw, PhantomData)
    }

    /// Borrows a descriptor that came through the C table, if this release knows all its codes.
    ///
    /// # Safety
    ///
    /// Its `kernel` text is valid for `'a`.
    #[inline]
    pub(crate) unsafe fn from_abi(raw: &'a abi::Problem) -> Result<&'a Self> {
        let known = |operand: &abi::Operand| {
            DType::has_code(operand.dtype) && Memory::has_code(operand.memory)
        };
        if known(&raw.a)
            && known(&raw.b)
            && known(&raw.c)
            && (raw.bias.dtype == 0 || known(&raw.bias))
            && Precision::has_code(raw.precision)
            && raw.activation.try_into().is_ok_and(Activation::has_code)
        {
            // SAFETY: `Spec` is a transparent wrapper, and the caller vouches for the text.
            Ok(unsafe { &*std::ptr::from_ref(raw).cast() })
        } else {
            Err(Error::unsupported("the call uses a type or option newer than this back end"))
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
        validate::bias(bias, self.c())?;
        self.0.bias = abi::Operand { row_stride: 0, ..bias.to_abi() };
        Ok(self)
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

    /// The number of products.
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

    /// Floating-point operations: 2·batch·m·n·k.
    #[inline]
    pub fn flops(&self) -> f64 {
        2.0 * self.batch() as f64 * self.m() as f64 * self.n() as f64 * self.k() as f64
    }

    /// The factor of A·B, to be rounded to the accumulator's type.
    #[inline]
    pub fn alpha(&self) -> f64 {
        self.0.alpha
    }

    /// The factor of the old C. At 0, C may not be read.
    #[inline]
    pub fn beta(&self) -> f64 {
        self.0.beta
    }

    /// The left input, m×k.
    #[inline]
    pub fn a(&self) -> Operand {
        Operand::from_abi(&self.0.a, [self.0.batch, self.0.m, self.0.k])
    }

    /// The right input, k×n, of the same type as A.
    #[inline]
    pub fn b(&self) -> Operand {
        Operand::from_abi(&self.0.b, [self.0.batch, self.0.k, self.0.n])
    }

    /// The output, m×n.
    #[inline]
    pub fn c(&self) -> Operand {
        Operand::from_abi(&self.0.c, [self.0.batch, self.0.m, self.0.n])
    }

    /// The 1×n vector that is added to every row.
    #[inline]
    pub fn bias(&self) -> Option<Operand> {
        (self.0.bias.dtype != 0).then(|| Operand::from_abi(&self.0.bias, [1, 1, self.0.n]))
    }

    /// The function applied last, before the rounding.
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

/// A [`Spec`] whose memory is real. Holding one proves that, until it is dropped:
///
/// - batch, m and n are at least 1, except in [`Engine::pack`](super::Engine::pack);
/// - every element of A, B and the bias can be read, and every element of C read and written, in
///   the memory that its operand names, at an address aligned to its type (but see
///   [`READS_UNALIGNED`](super::Backend::READS_UNALIGNED));
/// - no element of C shares an address with another, or with an input;
/// - the stream is alive and belongs to the device.
///
/// It is not `Sync`, so that safe code cannot run it twice at once. Share the `Spec` with workers.
///
/// Safe code can wrap any engine that [`Backend::open`](super::Backend::open) returns, and hand it
/// a problem that was meant for another call. Such an engine must therefore stay sound with an empty
/// problem, with another engine's device addresses and streams, and with the pack of another matrix.
#[derive(Debug)]
#[repr(transparent)]
pub struct Problem<'a>(Spec<'a>, PhantomData<std::cell::Cell<()>>);

impl<'a> Problem<'a> {
    /// A problem of the back end's own making, such as one panel of a larger one.
    ///
    /// # Safety
    ///
    /// All that [`Problem`] proves must hold for `spec`, for every engine that is given it.
    #[inline]
    pub unsafe fn new(spec: Spec<'a>) -> Self {
        Self(spec, PhantomData)
    }

    /// What [`Engine::pack`](super::Engine::pack) returned, if B is in [`Memory::Packed`].
    #[inline]
    pub fn packed_b(&self) -> Option<&(dyn Any + Send + Sync)> {
        let b = self.b();
        // SAFETY: the address of a packed operand is the box that `packed_create` leaked, which
        // the caller's weights keep alive during the call.
        (b.memory == Memory::Packed).then(|| unsafe { &**b.first.cast::<super::export::Packed>() })
    }
}

impl<'a> Deref for Problem<'a> {
    type Target = Spec<'a>;

    #[inline]
    fn deref(&self) -> &Spec<'a> {
        &self.0
    }
}
