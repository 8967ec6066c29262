//! What a back end implements.
//!
//! A [`Backend`] finds devices and opens each as an [`Engine`], whose one required method is
//! [`Engine::gemm`]. [`export_backend!`](crate::export_backend) makes it a plugin, and
//! [`Library::built_in`](crate::Library::built_in) links it in; both go through the same C table.

mod copying;
mod export;
mod features;
mod groups;
mod operand;
mod panics;
mod problem;
mod reshape;
mod scales;
mod spec;

use std::any::Any;
use std::path::Path;

pub use copying::Copying;
#[doc(hidden)]
pub use export::plugin_table;
pub(crate) use export::{guarded, table};
pub use features::Features;
pub use groups::Mixing;
pub use operand::{Memory, Operand, Role};
pub use problem::Problem;
pub use spec::Spec;

use crate::quant::Reader;
use crate::{Error, Facts, Result};

/// A family of devices.
pub trait Backend: 'static {
    /// The name that selects it: lower-case letters, digits, `-` and `_`.
    const NAME: &'static str;
    /// The back end's own version.
    const VERSION: &'static str;
    /// Keeps `Gemm::auto()` from ever choosing it, as a simulator must.
    const EXPLICIT_ONLY: bool = false;
    /// What it implements; nothing by default.
    const FEATURES: Features = Features::empty();
    /// About how long [`Backend::device_count`] and [`Backend::open`] take the first time.
    /// `Gemm::auto()` does not look for these devices until that could pay.
    const PROBE_SECONDS: f64 = 0.0;

    /// One open device.
    type Engine: Engine;

    /// The number of devices, or an error that says why there is none and what would help.
    fn device_count() -> Result<u32>;

    /// Opens a device, once for the life of the process. Slow start-up belongs in the first call
    /// that needs it, and in [`Estimate::with_startup`].
    fn open(ordinal: u32) -> Result<Self::Engine>;

    /// How the C table opens a device. An engine that trusts device addresses or streams overrides
    /// this and refuses [`Backend::open`], so that safe code cannot hand it another engine's.
    ///
    /// # Safety
    ///
    /// The engine is given only problems whose device memory and stream are its own device's.
    unsafe fn open_for_table(ordinal: u32) -> Result<Self::Engine> {
        Self::open(ordinal)
    }

    /// How `spec` would run on the architecture `arch`, or on a typical one. Needs no hardware.
    fn plan(arch: Option<&str>, spec: &Spec) -> Result<Facts> {
        let _ = (arch, spec);
        Err(Error::unsupported("this back end has no planner"))
    }

    /// Compiles every kernel for `arch` into `out`, or into the cache, and tells `progress` of each
    /// one. Needs no hardware. A back end with nothing to compile succeeds at once.
    fn warm(arch: Option<&str>, out: Option<&Path>, progress: &mut dyn FnMut(&str)) -> Result<()> {
        let _ = (arch, out, progress);
        Ok(())
    }
}

/// One open device. Any thread may call it, and several at once.
pub trait Engine: Send + Sync + 'static {
    /// Computes the problem and names the kernel that it used.
    ///
    /// With every operand in device memory it may return once the work is queued on
    /// [`Spec::stream`]. Otherwise it runs after the work on that stream, and returns when done.
    /// What it does not implement (a type, a precision, an epilogue, a forced kernel that does
    /// not fit) it declines with [`Error::unsupported`], before it touches C.
    fn gemm(&self, problem: &Problem) -> Result<&'static str>;

    /// The part of `gemm` that is short enough to be inlined into a caller; `None` if it did nothing.
    #[doc(hidden)]
    fn gemm_in_place(&self, _: &Problem) -> Option<&'static str> {
        None
    }

    /// Queues a whole mixture-of-experts layer, and names a kernel. It gets only layers whose products
    /// it declares the features for. If it declines, the host routes the tokens.
    fn mix(&self, layer: &Mixing) -> Result<&'static str> {
        let _ = layer;
        Err(Error::unsupported("this device does not route tokens"))
    }

    /// What the device is. The usual keys are `model`, `arch` and `memory_bytes`.
    fn describe(&self) -> Facts {
        Facts::new()
    }

    /// The names that [`Spec::kernel`] may force.
    fn kernels(&self) -> Vec<&'static str> {
        Vec::new()
    }

    /// How long `spec` would take, transfers of host operands included. It must be cheap.
    /// `Gemm::auto()` chooses a device without estimates only if no other can do the call.
    fn estimate(&self, spec: &Spec) -> Result<Estimate> {
        let _ = spec;
        Ok(Estimate::new(f64::INFINITY))
    }

    /// Waits for all the work queued on the device.
    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    /// Allocates `bytes` (never 0) of zeroed device memory. If this is unsupported, resident
    /// matrices stay in host memory and reach [`Engine::gemm`] as host operands.
    fn allocate(&self, bytes: usize) -> Result<Box<dyn Buffer>> {
        let _ = bytes;
        Err(Error::unsupported("this device has no memory of its own"))
    }

    /// Queues a copy within the device's memory, which keeps every bit. If it declines, even after
    /// queueing a part, the front end copies through the host.
    fn copy(&self, copying: &Copying) -> Result<()> {
        let _ = copying;
        Err(Error::unsupported("this device does not copy within its memory"))
    }

    /// Creates a stream. If this is unsupported, every call gets stream 0.
    fn create_stream(&self) -> Result<Box<dyn Queue>> {
        Err(Error::unsupported("this device has no streams"))
    }

    /// Copies the host operand B of `problem` into a form that multiplies faster; it comes back
    /// through [`Problem::packed_b`]. The problem has m = 0, so A and C hold nothing. If this is
    /// unsupported, weights are ordinary resident matrices.
    fn pack(&self, problem: &Problem) -> Result<Box<dyn Any + Send + Sync>> {
        let _ = problem;
        Err(Error::unsupported("this device does not pack weights"))
    }

    /// Copies quantised weights into a form of its own, which comes back through
    /// [`Problem::packed_b`], and tells how many bytes that takes. It may decline a scheme, for which
    /// it is then given decoded weights. It needs [`Features::QUANTISED`] and [`Engine::unpack`].
    fn pack_quantised(&self, weights: Reader) -> Result<(Box<dyn Any + Send + Sync>, usize)> {
        let _ = weights;
        Err(Error::unsupported("this device does not pack quantised weights"))
    }

    /// Writes whole columns of a B that it has packed, one after another from column `first` on.
    /// With [`Features::STACKED`], the columns of each matrix follow those of the one before.
    fn unpack(
        &self,
        packed: &(dyn Any + Send + Sync),
        first: usize,
        values: &mut [f32],
    ) -> Result<()> {
        let _ = (packed, first, values);
        Err(Error::unsupported("this device cannot read packed weights back"))
    }
}

/// Device memory. Dropping it waits for queued work that may use it, then frees it.
pub trait Buffer: Send + Sync {
    /// The device address of the first byte, aligned for every element type.
    fn address(&self) -> usize;

    /// Copies `bytes` in at `offset`, and returns when they have arrived.
    fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()>;

    /// Copies `bytes` out from `offset`. The front end has already waited for queued work.
    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()>;
}

/// A stream of the device. Dropping it waits for its work.
pub trait Queue: Send + Sync {
    /// The vendor's handle, which comes back as [`Spec::stream`]; never 0.
    fn raw(&self) -> usize;

    /// Waits for the work queued on it.
    fn synchronize(&self) -> Result<()>;
}

/// The predicted cost of a call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Estimate {
    seconds: f64,
    startup_seconds: f64,
}

impl Estimate {
    /// A call that takes `seconds` once the device is warm.
    pub fn new(seconds: f64) -> Self {
        Self { seconds, startup_seconds: 0.0 }
    }

    /// Adds what is still to be paid once: opening a context, compiling a kernel.
    #[must_use]
    pub fn with_startup(self, startup_seconds: f64) -> Self {
        Self { startup_seconds, ..self }
    }

    /// The time of a warm call.
    pub fn seconds(&self) -> f64 {
        self.seconds
    }

    /// The time that is still to be paid once.
    pub fn startup_seconds(&self) -> f64 {
        self.startup_seconds
    }
}

/// Exports a [`Backend`] as the entry point of a plugin. Use it once, in a `cdylib` crate.
///
/// A panic in the back end reaches the caller as an [`ErrorKind::Plugin`](crate::ErrorKind::Plugin)
/// error, so leave the crate's panic strategy at `unwind`.
#[macro_export]
macro_rules! export_backend {
    ($backend:ty) => {
        /// The entry point of this crossgemm plugin.
        #[unsafe(no_mangle)]
        pub extern "C" fn crossgemm_backend_v1() -> *const ::core::ffi::c_void {
            ::core::ptr::from_ref($crate::backend::plugin_table::<$backend>()).cast()
        }
    };
}
