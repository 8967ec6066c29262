//! The CUDA driver under owning types. cudarc's wrappers bind a context for good and track streams
//! with events, which a guest in another's process must not do.

mod context;
mod device;
mod memory;
mod module;
mod recycler;
mod scratch;
pub(crate) mod sys;

use std::ffi::CStr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

pub(crate) use context::{Context, Current, Stream};
use crossgemm_accelerator::with_large_stack;
use crossgemm_api::{Error, ErrorKind, Result};
pub(crate) use device::Device;
pub(crate) use memory::{Memory, Pinned};
pub(crate) use module::{Function, Geometry};
pub(crate) use scratch::{Scratch, ScratchPool};
use sys::Status;

/// CUDA 12.0, the first with every function that is called here.
const OLDEST_DRIVER: u32 = 12_000;

/// Turns a status into a result whose error says what was being done.
#[inline]
pub(crate) fn check(status: Status, doing: &str) -> Result<()> {
    if status == Status::SUCCESS { Ok(()) } else { Err(failure(status, doing)) }
}

#[cold]
fn failure(status: Status, doing: &str) -> Error {
    let mut text = std::ptr::null();
    // SAFETY: the driver gives a static string or none.
    let text = unsafe {
        let _ = sys::cuGetErrorString(status, &mut text);
        if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
    };
    let out_of_memory = status == Status::OUT_OF_MEMORY;
    let kind = if out_of_memory { ErrorKind::OutOfMemory } else { ErrorKind::Device };
    Error::new(
        kind,
        format!("cannot {doing}: {} (CUDA error {})", text.to_string_lossy(), status.0),
    )
}

/// Fails in a child of the process that started the driver, or was starting it.
pub(crate) fn check_process() -> Result<()> {
    static PROCESS: AtomicU32 = AtomicU32::new(0);
    let this = std::process::id();
    if PROCESS.compare_exchange(0, this, SeqCst, SeqCst).is_err_and(|first| first != this) {
        return Err(Error::unsupported(
            "CUDA cannot be used after a fork; spawn the process instead",
        ));
    }
    Ok(())
}

/// Loads and starts the driver, and gives its CUDA version as major·1000 + minor·10.
pub(crate) fn version() -> Result<u32> {
    static STARTED: OnceLock<Result<u32>> = OnceLock::new();
    if !matches!(STARTED.get(), Some(Err(_))) {
        check_process()?;
    }
    STARTED.get_or_init(|| with_large_stack(start)).clone()
}

fn start() -> Result<u32> {
    let unavailable = |message: String| Error::new(ErrorKind::Unavailable, message);
    let mut version = 0;
    // SAFETY: the pointer is to a local.
    unsafe {
        if !sys::load() {
            return Err(unavailable(
                "the NVIDIA driver (libcuda.so.1) is not installed; install it, or in a container \
                 pass the GPU through"
                    .to_owned(),
            ));
        }
        let _ = sys::cuDriverGetVersion(&mut version);
        if (1..OLDEST_DRIVER).contains(&(version as u32)) {
            let version = version_text(version as u32);
            return Err(unavailable(format!(
                "the NVIDIA driver supports CUDA {version}, but 12.0 is needed; upgrade to driver 525 or later"
            )));
        }
        let status = sys::cuInit(0);
        if status == Status::STUB_LIBRARY {
            return Err(unavailable(
                "the libcuda that was found is the toolkit's stub; install the NVIDIA driver, or \
                 take the `stubs` folder off LD_LIBRARY_PATH"
                    .to_owned(),
            ));
        }
        check(status, "start the NVIDIA driver").map_err(|error| {
            unavailable(match std::env::var("CUDA_VISIBLE_DEVICES") {
                Ok(list) => format!("{error}; check CUDA_VISIBLE_DEVICES, which is `{list}`"),
                Err(_) => format!("{error}; check that `nvidia-smi` lists a GPU"),
            })
        })?;
    }
    Ok(version as u32)
}

pub(crate) fn version_text(version: u32) -> String {
    format!("{}.{}", version / 1000, version % 1000 / 10)
}

pub(crate) fn device_count() -> Result<u32> {
    version()?;
    let mut count = 0;
    // SAFETY: the driver is started.
    check(unsafe { sys::cuDeviceGetCount(&mut count) }, "count the GPUs")?;
    Ok(count as u32)
}

/// The ordinal of the GPU that `address`, of device or managed memory, was allocated for.
pub fn device_of(address: usize) -> Result<u32> {
    version()?;
    let (mut ordinal, attribute) =
        (0i32, sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
    // SAFETY: the attribute is an `int`, and the driver only looks the address up.
    let status =
        unsafe { sys::cuPointerGetAttribute((&raw mut ordinal).cast(), attribute, address as u64) };
    check(status, "find the GPU that owns an array")?;
    u32::try_from(ordinal).map_err(|_| Error::invalid("no GPU owns this array"))
}
