//! The description of one call.

use crate::backend::{Features, Problem, Role, Spec};
use crate::view::View;
use crate::{Activation, Device, Error, MatMut, MatRef, Precision, Result, Stream, c128, validate};

/// C = activation(alpha·A·B + beta·C + bias) + residual, and how to compute it.
///
/// A is m×k, B is k×n and C is m×n. An input with a batch of 1 is used for every matrix of C, and
/// likewise along an outer batch.
#[derive(Debug)]
#[must_use = "a product does nothing until it is executed"]
pub struct Product<'a> {
    pub(crate) a: View<'a>,
    pub(crate) b: View<'a>,
    pub(crate) c: View<'a>,
    pub(crate) bias: Option<View<'a>>,
    pub(crate) residual: Option<View<'a>>,
    pub(crate) gated: bool,
    pub(crate) batch_invariant: bool,
    pub(crate) alpha: f64,
    pub(crate) beta: f64,
    pub(crate) activation: Activation,
    pub(crate) precision: Option<Precision>,
    pub(crate) threads: Option<usize>,
    pub(crate) kernel: &'a str,
    pub(crate) stream: Option<&'a Stream>,
    pub(crate) extras: Option<Box<Extras<'a>>>,
}

/// The options that would make every product slower to move, the tiny ones too.
#[derive(Clone, Debug)]
pub(crate) struct Extras<'a> {
    pub a_scale: Option<View<'a>>,
    pub b_scale: Option<View<'a>>,
    pub group_ends: Option<View<'a>>,
    pub interleaved: bool,
    /// Whether A and B are conjugated.
    pub conj: [bool; 2],
    /// The imaginary parts of alpha and beta.
    pub imaginary: [f64; 2],
}

static NO_EXTRAS: Extras = Extras {
    a_scale: None,
    b_scale: None,
    group_ends: None,
    interleaved: false,
    conj: [false; 2],
    imaginary: [0.0; 2],
};

impl Default for Extras<'_> {
    fn default() -> Self {
        NO_EXTRAS.clone()
    }
}

impl<'a> Product<'a> {
    /// C = A·B.
    #[inline]
    pub fn new<A: 'a, B: 'a, C: 'a>(
        a: impl Into<MatRef<'a, A>>,
        b: impl Into<MatRef<'a, B>>,
        c: impl Into<MatMut<'a, C>>,
    ) -> Self {
        Self {
            a: a.into().0,
            b: b.into().0,
            c: c.into().0,
            bias: None,
            residual: None,
            gated: false,
            batch_invariant: false,
            alpha: 1.0,
            beta: 0.0,
            activation: Activation::None,
            precision: None,
            threads: None,
            kernel: "",
            stream: None,
            extras: None,
        }
    }

    /// Scales A·B; 1 by default. At 0, neither A nor B is read.
    #[inline]
    pub fn alpha(self, alpha: f64) -> Self {
        self.complex_alpha(alpha.into())
    }

    /// Scales the old C; 0 by default. At 0, C is not read.
    #[inline]
    pub fn beta(self, beta: f64) -> Self {
        self.complex_beta(beta.into())
    }

    /// [`Product::alpha`] with an imaginary part, which must be 0 unless the matrices are complex.
    #[inline]
    pub fn complex_alpha(mut self, alpha: c128) -> Self {
        self.alpha = alpha.re;
        self.with_extra(alpha.im, |extras| &mut extras.imaginary[0])
    }

    /// [`Product::beta`] with an imaginary part, which must be 0 unless the matrices are complex.
    #[inline]
    pub fn complex_beta(mut self, beta: c128) -> Self {
        self.beta = beta.re;
        self.with_extra(beta.im, |extras| &mut extras.imaginary[1])
    }

    /// Multiplies by the complex conjugate of A; for Aᴴ, pass `a.t()` too. A real A is its own.
    #[inline]
    pub fn conj_a(self, conj: bool) -> Self {
        self.with_extra(conj, |extras| &mut extras.conj[0])
    }

    /// The same for B.
    #[inline]
    pub fn conj_b(self, conj: bool) -> Self {
        self.with_extra(conj, |extras| &mut extras.conj[1])
    }

    /// Sets one of the extras, without allocating them for its default value.
    #[inline]
    fn with_extra<T: Default + PartialEq>(
        mut self,
        value: T,
        field: impl for<'e> FnOnce(&'e mut Extras<'a>) -> &'e mut T,
    ) -> Self {
        if value != T::default() || self.extras.is_some() {
            *field(self.extras.get_or_insert_default()) = value;
        }
        self
    }

    #[inline(always)]
    pub(crate) fn extras(&self) -> &Extras<'a> {
        self.extras.as_deref().unwrap_or(&NO_EXTRAS)
    }

    /// Alpha and beta.
    pub(crate) fn scalars(&self) -> [c128; 2] {
        let [alpha, beta] = self.extras().imaginary;
        [c128::new(self.alpha, alpha), c128::new(self.beta, beta)]
    }

    /// Adds a vector of n elements, 1×n or n×1, to every row. With [groups](Self::groups) it may be a
    /// matrix with a row for each.
    pub fn bias<T: 'a>(mut self, bias: impl Into<MatRef<'a, T>>) -> Self {
        let bias = bias.into();
        let is_column = matches!(bias.0.layout.shape, [1, 1, n, 1] if n == self.b.layout.cols());
        self.bias = Some(if is_column { bias.t().0 } else { bias.0 });
        self
    }

    /// Adds an m×n matrix after the activation, before the one rounding. It is broadcast as an input
    /// is, and has any type that C could have. A view from `from_raw` may be exactly C.
    pub fn residual<T: 'a>(mut self, residual: impl Into<MatRef<'a, T>>) -> Self {
        self.residual = Some(residual.into().0);
        self
    }

    /// Makes C = activation(gate) ∘ up, as in SwiGLU and GeGLU, where the gate is the first half of
    /// the columns of alpha·A·B + bias and up is the second. B and the bias then have twice the
    /// columns of C, and beta must be 0.
    #[inline]
    pub fn gated(mut self) -> Self {
        self.gated = true;
        self
    }

    /// As [`Product::gated`], where the columns of the gate and of up alternate, as in gpt-oss.
    pub fn gated_interleaved(mut self) -> Self {
        self.extras.get_or_insert_default().interleaved = true;
        self.gated()
    }

    /// Multiplies an i8 or FP8 A by f32 scales: 1×1, m×1, or m×⌈k/128⌉ for blocks of 128 along k. They
    /// are broadcast as an input is.
    pub fn a_scale<T: 'a>(mut self, scale: impl Into<MatRef<'a, T>>) -> Self {
        self.extras.get_or_insert_default().a_scale = Some(scale.into().0);
        self
    }

    /// The same for B: 1×1, 1×n, ⌈k/128⌉×n, or ⌈k/128⌉×⌈n/128⌉ for blocks of 128×128.
    pub fn b_scale<T: 'a>(mut self, scale: impl Into<MatRef<'a, T>>) -> Self {
        self.extras.get_or_insert_default().b_scale = Some(scale.into().0);
        self
    }

    /// Cuts the rows of A and C into groups, each of which meets its own matrix of the batch B. `ends`
    /// is a vector of i32, with the row at which each group ends.
    ///
    /// Ends on the host must rise to m. Those on the device are not read back: each counts as no less
    /// than the one before and no more than m, and the rows after the last are left as they are.
    pub fn groups<T: 'a>(mut self, ends: impl Into<MatRef<'a, T>>) -> Self {
        let ends = ends.into();
        let row = if ends.layout().cols() == 1 { ends.t() } else { ends };
        self.extras.get_or_insert_default().group_ends = Some(row.0);
        self
    }

    /// Asks that on one device the bits of a row of C depend on that row's inputs and the weights,
    /// and not on m, the batch, the row's place or the number of threads.
    #[inline]
    pub fn batch_invariant(mut self, batch_invariant: bool) -> Self {
        self.batch_invariant = batch_invariant;
        self
    }

    /// Applies a function to each element before its one rounding.
    #[inline]
    pub fn activation(mut self, activation: Activation) -> Self {
        self.activation = activation;
        self
    }

    /// Chooses how the product is rounded on its way.
    #[inline]
    pub fn precision(mut self, precision: Precision) -> Self {
        self.precision = Some(precision);
        self
    }

    /// Uses at most this many host threads; 0 stands for the default.
    #[inline]
    pub fn threads(mut self, threads: usize) -> Self {
        self.threads = Some(threads);
        self
    }

    /// Forces one of [`Device::kernels`]. If it cannot do this product, the call is unsupported.
    #[inline]
    pub fn kernel(mut self, name: &'a str) -> Self {
        self.kernel = name;
        self
    }

    /// Queues the product on `stream` instead of the device's default one.
    #[inline]
    pub fn stream(mut self, stream: &'a Stream) -> Self {
        self.stream = Some(stream);
        self
    }

    /// Fills in the options that the caller has not set.
    #[doc(hidden)]
    #[inline]
    pub fn set_defaults(&mut self, precision: Precision, threads: usize) {
        self.precision.get_or_insert(precision);
        self.threads.get_or_insert(threads);
    }

    /// The device that the operands or the stream tie this product to, if any.
    #[inline(always)]
    pub fn device(&self) -> Option<Device> {
        let mut resident = None;
        self.any_view(|_, view| {
            resident = view.device();
            resident.is_some()
        });
        resident.or(self.stream.map(Stream::device))
    }

    /// Checks the product and describes it for planners and estimates.
    pub fn spec(&self) -> Result<Spec<'a>> {
        validate::product(self, |spec| Ok(*spec))
    }

    /// Checks the product, and calls `launch` with its spec in the default floating-point mode.
    #[doc(hidden)]
    #[inline(always)]
    pub fn with_spec<T>(&self, launch: impl FnOnce(&Spec<'a>) -> Result<T>) -> Result<T> {
        crate::float_mode::with_default(|| validate::product(self, launch))
    }

    /// Checks a product of host operands and makes it a problem that can be handed straight to an
    /// [`Engine`](crate::backend::Engine); `None` if the output is empty.
    pub fn into_problem(self) -> Result<Option<Problem<'a>>> {
        if let Some(device) = self.device() {
            return Err(Error::invalid(format!("this product can run only through {device}")));
        }
        let spec = self.spec()?;
        if self.c.dtype.is_complex() {
            return Err(Error::invalid("a complex product can run only through a device"));
        }
        if !Features::ALWAYS_OFFERED.contains(spec.features()) {
            let lacking = (spec.features() - Features::ALWAYS_OFFERED).names();
            return Err(Error::invalid(format!("{lacking} can be used only through a device")));
        }
        // SAFETY: the spec is validated, and its operands are host views that stay borrowed for 'a.
        Ok((!spec.is_empty()).then(|| unsafe { Problem::new(spec) }))
    }

    /// Whether `test` holds for a view of the product. Code that goes by this cannot drop one. It
    /// compiles to straight code, which a search through [`Product::views`] does not.
    #[inline(always)]
    pub(crate) fn any_view<'p>(&'p self, mut test: impl FnMut(Role, &'p View<'a>) -> bool) -> bool {
        let Self { a, b, c, bias, residual, extras, .. } = self;
        macro_rules! any {
            ($($role:ident: $view:expr),+) => {
                $(matches!($view, Some(view) if test(Role::$role, view)))||+
            };
        }
        any!(A: Some(a), B: Some(b), C: Some(c), Bias: bias, Residual: residual)
            || matches!(extras, Some(it)
                if any!(AScale: &it.a_scale, BScale: &it.b_scale, GroupEnds: &it.group_ends))
    }

    /// Every view of the product.
    #[inline]
    pub(crate) fn views(&self) -> impl Iterator<Item = (Role, &View<'a>)> + Clone {
        let (mut views, mut count) = ([(Role::A, &self.a); Role::COUNT], 0);
        self.any_view(|role, view| {
            (views[count], count) = ((role, view), count + 1);
            false
        });
        views.into_iter().take(count)
    }
}
