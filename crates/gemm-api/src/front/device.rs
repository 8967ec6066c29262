//! One open device, and running a product on it.

use std::fmt;

use once_cell::race::OnceBool;

use super::call::{SendHandle, call, call_for_facts, call_with_sink};
use super::storage::Storage;
use super::{Library, Quantised, Stream, complex, decode, gate, groups, stream};
use crate::abi::{self, Handle, Str, Table};
use crate::backend::{Engine, Estimate, Features, Memory, Problem, Spec};
use crate::view::View;
use crate::{Activation, Error, Facts, Precision, Product, Result, float_mode, validate};

/// An open device, such as `cuda:0`. It is a cheap handle that lasts as long as the process.
///
/// A handle from `Gemm::device` keeps that `Gemm`'s precision and threads for the products that
/// name none. Handles of one device are equal whatever they keep.
#[derive(Clone, Copy)]
pub struct Device {
    open: &'static Open,
    precision: Precision,
    threads: u32,
}

struct Open {
    library: Library,
    ordinal: usize,
    name: String,
    engine: SendHandle,
    has_memory: OnceBool,
}

impl Device {
    pub(super) fn open(library: Library, ordinal: usize) -> Result<Self> {
        let name = format!("{}:{ordinal}", library.name());
        let mut engine = std::ptr::null_mut();
        if let Some(open) = library.table().open {
            // SAFETY: the ordinal is below the back end's own count.
            call(&name, |message| unsafe { open(ordinal as u32, &mut engine, message) })?;
        }
        let (engine, has_memory) = (SendHandle(engine), OnceBool::new());
        let open = Box::leak(Box::new(Open { library, ordinal, name, engine, has_memory }));
        Ok(Self { open, precision: Precision::Native, threads: 0 })
    }

    /// A handle with this precision and these threads for the products that name none.
    #[doc(hidden)]
    pub fn with_defaults(self, precision: Precision, threads: usize) -> Self {
        Self { precision, threads: threads.try_into().unwrap_or(u32::MAX), ..self }
    }

    /// The precision and threads of the products that name none.
    #[doc(hidden)]
    #[inline]
    pub fn defaults(self) -> (Precision, usize) {
        (self.precision, self.threads as usize)
    }

    /// Whether it has memory of its own. The table tells only by allocating some, which would break
    /// a graph capture, so a back end that has a driver to load is taken to have it.
    pub(crate) fn has_memory(self) -> bool {
        self.open.has_memory.get_or_init(|| {
            let has_driver = self.table().probe_seconds > 0.0;
            (has_driver && self.table().buffer_create.is_some())
                || !Storage::new(self, 1).is_ok_and(|storage| storage.is_on_host())
        })
    }

    #[inline]
    pub(super) fn table(self) -> &'static Table {
        self.open.library.table()
    }

    #[inline]
    pub(super) fn engine(self) -> Handle {
        self.open.engine.0
    }

    /// The back end's name and the ordinal, as in `cuda:0`.
    #[inline]
    pub fn name(self) -> &'static str {
        &self.open.name
    }

    /// The back end that drives it.
    pub fn library(self) -> Library {
        self.open.library
    }

    /// Its number within the back end.
    pub fn ordinal(self) -> usize {
        self.open.ordinal
    }

    /// What it is: model, memory, versions.
    pub fn describe(self) -> Result<Facts> {
        let Some(describe) = self.table().describe else { return Ok(Facts::new()) };
        // SAFETY: the engine is this table's.
        call_for_facts(self.name(), |sink, text| unsafe { describe(self.engine(), sink, text) })
    }

    /// The names that [`Product::kernel`] may force.
    pub fn kernels(self) -> Result<Vec<String>> {
        let mut names = Vec::new();
        if let Some(kernels) = self.table().kernels {
            // SAFETY: the engine is this table's.
            let list = |sink, message| unsafe { kernels(self.engine(), sink, message) };
            call_with_sink(self.name(), &mut |_, name| names.push(name.to_string()), list)?;
        }
        Ok(names)
    }

    /// How long the back end expects `spec` to take; infinite if it makes no estimates.
    pub fn estimate(self, spec: &Spec) -> Result<Estimate> {
        if spec.is_empty() {
            return Ok(Estimate::new(0.0));
        }
        gate::folded_first(spec, |spec| {
            let gate::StandIn { spec, calls, composing } = self.library().stand_in(spec)?;
            let mut out = abi::Estimate { seconds: f64::INFINITY, startup_seconds: 0.0 };
            if let Some(estimate) = self.table().estimate {
                // SAFETY: the engine is this table's, and an estimate reads no operand.
                let ask = |message| unsafe { estimate(self.engine(), &spec.0, &mut out, message) };
                call(self.name(), ask)?;
            }
            // A negative time or NaN would win or upset every comparison.
            let sane = |seconds: f64| if seconds >= 0.0 { seconds } else { f64::INFINITY };
            let seconds = sane(out.seconds) * calls as f64 + composing.unwrap_or(0.0);
            Ok(Estimate::new(seconds).with_startup(sane(out.startup_seconds)))
        })
    }

    /// Runs `product` here.
    ///
    /// If every operand is on the device, this may return once the work is queued. Otherwise it
    /// returns when the result is there.
    #[inline]
    pub fn execute(self, mut product: Product) -> Result<Report> {
        product.set_defaults(self.precision, self.threads as usize);
        self.run(&product)
    }

    fn run(self, product: &Product) -> Result<Report> {
        // With none of these options, a tiny product has nothing to fold, to order or to gate.
        if product.bias.is_none()
            && product.activation == Activation::None
            && product.precision == Some(Precision::Native)
            && let Some(spec) = &validate::tiny::<false>(product, self)
        {
            // SAFETY: the spec is valid and not empty, and the product borrows its host operands.
            return float_mode::with_default(|| unsafe { self.call_gemm(spec) });
        }
        // SAFETY: the spec is this product's own, and `execute` owns the product.
        product.with_spec(|spec| unsafe { self.launch(product, spec) })
    }

    /// Runs a product that is already validated, so that it can be offered to several devices.
    ///
    /// # Safety
    ///
    /// `spec` is what [`Product::spec`] returned for `product`, which nothing else runs meanwhile.
    #[doc(hidden)]
    pub unsafe fn launch(self, product: &Product, spec: &Spec) -> Result<Report> {
        // Only another device's matrix can be refused, and only one in our buffers is kept in order.
        let is_foreign = |device: Option<Device>| device.is_some_and(|device| device != self);
        if product.any_view(|_, view| view.storage().is_some() || is_foreign(view.device()))
            || is_foreign(product.stream.map(Stream::device))
        {
            self.admit(product.views().map(|(_, view)| view), &product.c, product.stream)?;
        }
        let weights = product.b.quantised();
        // SAFETY: the product borrows the operands, exclusively for C; they are validated, and they
        // are on the host or on this device.
        unsafe {
            match spec.group_ends() {
                Some(ends) if spec.is_empty() && ends.memory == Memory::Host => {
                    groups::rows_of_groups(self, spec, ends).map(|_| Report::new(self, "none"))
                }
                _ if spec.is_empty() => Ok(Report::new(self, "none")),
                Some(ends)
                    if !self.library().takes_groups(spec)?
                        || weights.is_some_and(|it| !it.is_packed()) =>
                {
                    groups::multiply(self, spec, ends, weights)
                }
                _ if product.c.dtype.is_complex() => complex::multiply(self, product, spec),
                _ => self.compute(spec, weights),
            }
        }
    }

    /// Computes `spec`, whose B may be `weights`.
    ///
    /// # Safety
    ///
    /// All that a `Problem` proves holds for it on this device, but that the weights may not be packed.
    #[inline]
    pub(super) unsafe fn compute(self, spec: &Spec, weights: Option<&Quantised>) -> Result<Report> {
        // SAFETY: the caller's promise. Folding changes no element's address.
        gate::folded_first(spec, |spec| unsafe {
            match weights {
                Some(own)
                    if !own.is_packed()
                        || self.library().gate(spec)?.contains(Features::QUANTISED) =>
                {
                    decode::multiply(self, spec, weights)
                }
                _ => self.multiply(spec),
            }
        })
    }

    /// The door for tiny products, which take less time than the general checks and the C table do.
    /// It hands one straight to `engine`, which is this device's back end linked in. `None` leaves
    /// any other product, valid or not, to the general way.
    #[doc(hidden)]
    #[inline(always)]
    pub fn try_tiny(self, engine: &impl Engine, product: &mut Product) -> Option<Result<Report>> {
        // Ruled out here, a bias, a second type and a batch are compiled out of the inlined checks.
        let is_plain = product.bias.is_none() && product.a.dtype == product.c.dtype;
        let in_place = if is_plain && product.c.layout.batch() == 1 {
            // SAFETY: the spec is valid and not empty, and the product borrows its host operands.
            engine.gemm_in_place(&unsafe { Problem::new(validate::tiny::<false>(product, self)?) })
        } else {
            None
        };
        let kernel = match in_place {
            Some(kernel) => kernel,
            None => match self.tiny_gemm(engine, product)? {
                Ok(kernel) => kernel,
                Err(error) if error.output_untouched() => return None,
                Err(error) => return Some(Err(error.context(self.name()))),
            },
        };
        Some(Ok(Report::new(self, kernel)))
    }

    /// It describes the product anew, so that the description above need never be built in memory.
    #[inline(never)]
    fn tiny_gemm(self, engine: &impl Engine, product: &Product) -> Option<Result<&'static str>> {
        // SAFETY: as in `try_tiny`.
        Some(engine.gemm(&unsafe { Problem::new(validate::tiny::<true>(product, self)?) }))
    }

    /// Calls the table's `gemm`.
    ///
    /// # Safety
    ///
    /// All that a `Problem` proves holds for `spec` on this device, and it lacks no feature here.
    pub(super) unsafe fn call_gemm(self, spec: &Spec) -> Result<Report> {
        let mut kernel = Str::new("none");
        let Some(gemm) = self.table().gemm else { return Ok(Report::new(self, "none")) };
        // SAFETY: the caller's promise.
        match call(self.name(), |text| unsafe { gemm(self.engine(), &spec.0, &mut kernel, text) }) {
            Ok(()) => Ok(Report { device: self, kernel: StaticStr(kernel), composed: false }),
            // SAFETY: the header requires a kernel's name to be static.
            Err(error) if unsafe { kernel.get() } == abi::UNTOUCHED => {
                Err(error.with_output_untouched())
            }
            Err(error) => Err(error),
        }
    }

    /// Checks that a call's resident parts are here, and orders it after their earlier uses.
    #[inline(never)]
    pub(super) fn admit<'a>(
        self,
        views: impl Iterator<Item = &'a View<'a>> + Clone,
        output: &View,
        stream: Option<&Stream>,
    ) -> Result<()> {
        self.require_own(views.clone(), stream)?;
        stream::order(self, views, output, stream)
    }

    /// Refuses the matrices and the stream of another device.
    #[inline]
    pub(super) fn require_own<'a>(
        self,
        views: impl Iterator<Item = &'a View<'a>>,
        stream: Option<&Stream>,
    ) -> Result<()> {
        let mut owners = views.filter_map(View::device).chain(stream.map(Stream::device));
        if let Some(other) = owners.find(|owner| *owner != self) {
            return Err(Error::invalid(format!(
                "the call runs on {self}, but one of its matrices or its stream is on {other}"
            )));
        }
        Ok(())
    }

    /// Waits for all the work queued on the device, and reports any failure of it.
    pub fn synchronize(self) -> Result<()> {
        let Some(synchronize) = self.table().synchronize else { return Ok(()) };
        // SAFETY: the engine is this table's.
        call(self.name(), |message| unsafe { synchronize(self.engine(), message) })
    }
}

impl PartialEq for Device {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.open, other.open)
    }
}

impl Eq for Device {}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Static text of a back end, checked as UTF-8 only if somebody reads it.
#[derive(Clone, Copy)]
struct StaticStr(Str);

// SAFETY: the text is immutable and lasts as long as the process.
unsafe impl Send for StaticStr {}
// SAFETY: as above.
unsafe impl Sync for StaticStr {}

/// Where a product ran.
#[derive(Clone, Copy)]
pub struct Report {
    device: Device,
    kernel: StaticStr,
    composed: bool,
}

impl Report {
    #[inline]
    pub(super) fn new(device: Device, kernel: &'static str) -> Self {
        Self { device, kernel: StaticStr(Str::new(kernel)), composed: false }
    }

    pub(super) fn composed(self) -> Self {
        Self { composed: true, ..self }
    }

    /// Whether the host added the epilogue or decoded the weights, since the kernel does not. That
    /// is much slower, and waits for the device.
    pub fn is_composed(&self) -> bool {
        self.composed
    }

    /// The device.
    pub fn device(&self) -> Device {
        self.device
    }

    /// The kernel's name; `none` for an empty output.
    pub fn kernel(&self) -> &'static str {
        // SAFETY: the header requires a kernel's name to be static.
        unsafe { self.kernel.0.get() }
    }
}

impl fmt::Debug for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Report");
        fields.field("device", &self.device).field("kernel", &self.kernel());
        fields.field("composed", &self.composed).finish()
    }
}
