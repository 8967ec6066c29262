//! The entry point.

use crossgemm_api::float_mode;

use crate::backend::Spec;
use crate::{
    Device, Element, ErrorKind, MatMut, MatRef, Matrix, Mixture, Precision, Product, Registry,
    Report, Result, Verdict,
};

/// Multiplies matrices, on one device or on the one that suits each call.
#[derive(Clone, Debug)]
pub struct Gemm {
    target: Target,
    precision: Precision,
    threads: usize,
}

#[derive(Clone, Copy, Debug)]
enum Target {
    Auto(&'static Registry),
    Device(Device),
}

impl Gemm {
    /// Picks a device for each call by estimated time, transfers and start-up included.
    ///
    /// `CROSSGEMM_BACKEND` pins it to one device as [`Gemm::on`] does; if that device is missing,
    /// the calls fail. A call with resident operands runs where they are.
    #[inline]
    pub fn auto() -> Self {
        Self::auto_in(Registry::global())
    }

    /// Like [`Gemm::auto`], among the back ends of `registry`.
    #[inline]
    pub fn auto_in(registry: &'static Registry) -> Self {
        Self { target: Target::Auto(registry), precision: Precision::Native, threads: 0 }
    }

    /// Uses the device `name`, such as `cpu` or `cuda:1`, or fails. It never falls back.
    pub fn on(name: &str) -> Result<Self> {
        if name.trim().eq_ignore_ascii_case("auto") {
            return Ok(Self::auto());
        }
        Registry::global().device(name).map(Self::from)
    }

    /// Sets the precision of calls that do not name one.
    #[must_use]
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// Sets the most host threads for calls that do not name a number; 0 stands for the default.
    #[must_use]
    pub fn threads(self, threads: usize) -> Self {
        Self { threads, ..self }
    }

    /// A·B as a new host matrix. Two batch axes come back as one.
    pub fn run<'a, T: Element>(
        &self,
        a: impl Into<MatRef<'a, T>>,
        b: impl Into<MatRef<'a, T>>,
    ) -> Result<Matrix<T::Output>> {
        self.run_as(a, b)
    }

    /// A·B as a new host matrix of another type, such as f32 from 16-bit inputs.
    pub fn run_as<'a, T: Element, C: Element>(
        &self,
        a: impl Into<MatRef<'a, T>>,
        b: impl Into<MatRef<'a, T>>,
    ) -> Result<Matrix<C>> {
        let (a, b) = (a.into(), b.into());
        let out = a.layout().product(b.layout())?;
        let matrices = out.outer_batch().saturating_mul(out.batch());
        let mut c = Matrix::batch_zeros(matrices, out.rows(), out.cols())?;
        self.execute(Product::new(a, b, MatMut::new(c.as_mut_slice(), out)?))?;
        Ok(c)
    }

    /// Writes A·B into `c`.
    #[inline]
    pub fn run_into<'a, T: 'a, C: 'a>(
        &self,
        a: impl Into<MatRef<'a, T>>,
        b: impl Into<MatRef<'a, T>>,
        c: impl Into<MatMut<'a, C>>,
    ) -> Result<Report> {
        self.execute(Product::new(a, b, c))
    }

    /// Runs the general call.
    ///
    /// If every operand is resident, this may return once the work is queued; reading the output
    /// back waits for it. Otherwise it returns when the result is there.
    ///
    /// ```
    /// use crossgemm::{Gemm, Matrix, Product};
    ///
    /// let a = Matrix::from_vec(1, 2, vec![1f32, 2.])?;
    /// let mut c = Matrix::from_vec(1, 1, vec![100f32])?;
    /// Gemm::auto().execute(Product::new(&a, a.t(), &mut c).alpha(2.0).beta(1.0))?;
    /// assert_eq!(c.as_slice(), [110.]);
    /// # Ok::<(), crossgemm::Error>(())
    /// ```
    #[inline]
    pub fn execute(&self, mut product: Product) -> Result<Report> {
        product.set_defaults(self.precision, self.threads);
        self.dispatch(&mut product)
    }

    #[inline(never)]
    fn dispatch(&self, product: &mut Product) -> Result<Report> {
        #[cfg(feature = "cpu")]
        if let Some(outcome) = self.device_for_tiny().and_then(|it| crate::tiny::run(it, product)) {
            return outcome;
        }
        self.launch(product)
    }

    /// Not inlined, so that the tiny door has the registers to itself.
    #[inline(never)]
    fn launch(&self, product: &mut Product) -> Result<Report> {
        // SAFETY: the spec is this product's own, and the product is borrowed exclusively.
        product.with_spec(|spec| unsafe {
            match self.target {
                Target::Device(device) => device.launch(product, spec),
                Target::Auto(registry) => registry.launch(product, spec),
            }
        })
    }

    #[cfg(feature = "cpu")]
    #[inline(always)]
    fn device_for_tiny(&self) -> Option<Device> {
        match self.target {
            Target::Device(device) => Some(device),
            Target::Auto(registry) => registry.device_for_tiny(),
        }
    }

    /// Runs a mixture-of-experts layer. It picks a device for its first product, moves on from one that
    /// fails, and returns as [`Gemm::execute`] does.
    pub fn mix(&self, mut mixture: Mixture) -> Result<Report> {
        mixture.set_defaults(self.precision, self.threads);
        match self.target {
            Target::Device(device) => device.mix(mixture),
            Target::Auto(registry) => float_mode::with_default(|| registry.mix(&mut mixture)),
        }
    }

    /// Where `product` would run now, and why not elsewhere. The chosen device comes first.
    pub fn explain(&self, mut product: Product) -> Result<Vec<Verdict>> {
        product.set_defaults(self.precision, self.threads);
        self.verdicts(product.device(), &product.spec()?)
    }

    /// Like [`Gemm::explain`], for operands that need not exist yet.
    #[doc(hidden)]
    pub fn explain_spec(&self, spec: &Spec) -> Result<Vec<Verdict>> {
        self.verdicts(None, spec)
    }

    fn verdicts(&self, resident: Option<Device>, spec: &Spec) -> Result<Vec<Verdict>> {
        float_mode::with_default(|| match self.target {
            Target::Device(device) => Ok(vec![Verdict::required(device, spec)]),
            Target::Auto(registry) => registry.explain(resident, spec),
        })
    }

    /// Pays the one-off costs now, so that no later call stalls: on each device that this `Gemm`
    /// uses while none fails, it compiles the kernels that the cache lacks and opens the context.
    pub fn warm(&self) -> Result<()> {
        let devices = match self.target {
            Target::Device(device) => vec![device],
            Target::Auto(registry) => registry.candidates()?,
        };
        let one = Matrix::<f32>::zeros(1, 1)?;
        for device in devices {
            let arch = device.describe()?.get("arch").map(ToString::to_string);
            device.library().warm(arch.as_deref(), None, &mut |_| {})?;
            match device.execute(Product::new(&one, &one, &mut one.clone())) {
                Err(error) if error.kind() != ErrorKind::Unsupported => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }

    /// The device to keep matrices on: the pinned one, or else the fastest for resident work.
    /// [`Device::execute`] on it has this `Gemm`'s precision and threads.
    ///
    /// ```
    /// use crossgemm::{Gemm, Matrix, Product};
    ///
    /// let gemm = Gemm::auto();
    /// let device = gemm.device()?;
    /// let weights = device.pack(&Matrix::from_vec(2, 1, vec![3f32, 4.])?)?;
    /// let x = device.upload(&Matrix::from_vec(1, 2, vec![1f32, 2.])?)?;
    /// let mut y = device.zeros::<f32>(1, 1)?;
    /// let stream = device.stream()?;
    /// gemm.execute(Product::new(&x, &weights, &mut y).stream(&stream))?;
    /// assert_eq!(y.download()?.as_slice(), [11.]);
    /// # Ok::<(), crossgemm::Error>(())
    /// ```
    pub fn device(&self) -> Result<Device> {
        let device = match self.target {
            Target::Device(device) => device,
            Target::Auto(registry) => float_mode::with_default(|| registry.fastest())?,
        };
        Ok(device.with_defaults(self.precision, self.threads))
    }
}

impl From<Device> for Gemm {
    fn from(device: Device) -> Self {
        let (precision, threads) = device.defaults();
        Self { target: Target::Device(device), precision, threads }
    }
}

impl Default for Gemm {
    fn default() -> Self {
        Self::auto()
    }
}
