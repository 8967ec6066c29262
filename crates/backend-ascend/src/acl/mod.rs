//! Owning types over the ACL runtime.
//!
//! A [`Runtime`] opens a [`Device`], which gives a [`Context`]. Each [`Stream`], [`Event`] and
//! [`Buffer`] keeps its context alive, so they are torn down in the order that ACL asks for.

mod buffer;
mod context;
mod stream;
#[allow(warnings, missing_docs, unsafe_op_in_unsafe_fn, clippy::all)]
#[allow(clippy::undocumented_unsafe_blocks)]
pub mod sys;

use std::ffi::{CStr, c_char};
use std::sync::OnceLock;

pub use buffer::Buffer;
pub use context::Context;
use crossgemm_accelerator::{ForkGuard, Inside, with_large_stack};
use crossgemm_api::{Error, ErrorKind, Result};
pub use stream::{Entry, Event, Stream, StreamRef};

/// Calls an ACL function and turns its status into a result. It needs an `unsafe` block.
macro_rules! acl {
    ($runtime:expr, $function:ident($($argument:expr),*)) => {
        match &$runtime.acl.$function {
            Ok(function) => $runtime.check(stringify!($function), function($($argument),*)),
            Err(_) => Err($crate::acl::too_old(stringify!($function))),
        }
    };
}
pub(crate) use acl;

/// Enters the code that takes locks: this crate's, the runtime's and the simulator's.
pub fn enter() -> Result<Inside<'static>> {
    static GUARD: ForkGuard = ForkGuard::new();
    let message = "another thread was using an NPU when this process was forked; spawn it instead";
    GUARD.enter().ok_or_else(|| Error::new(ErrorKind::Unavailable, message).with_output_untouched())
}

/// Runs a call from outside the back end, whatever its thread's stack and its process's past.
pub fn guarded<T>(call: impl FnOnce() -> Result<T>) -> Result<T> {
    let _inside = enter()?;
    with_large_stack(call)
}

/// The ACL library. Other code in the process may use ACL too, so it is never
/// finalised or unloaded.
pub struct Runtime {
    pub acl: sys::Acl,
    started: OnceLock<Result<()>>,
}

impl Runtime {
    /// # Safety
    ///
    /// Those functions of `sys` that `library` exports behave as ACL documents them.
    pub unsafe fn new(library: libloading::Library) -> Result<&'static Self> {
        // SAFETY: the caller's promise.
        let acl = unsafe { sys::Acl::from_library(library) };
        let acl = acl.map_err(|error| Error::new(ErrorKind::Unavailable, error.to_string()))?;
        Ok(Box::leak(Box::new(Self { acl, started: OnceLock::new() })))
    }

    /// Initialises ACL. Only the first `aclInit` of a process reads its settings, and torch_npu
    /// needs its own, so this waits until a device is opened.
    fn start(&self) -> Result<()> {
        // SAFETY: a null path stands for the default settings.
        let init = || unsafe { acl!(self, aclInit(std::ptr::null())) };
        self.started.get_or_init(init).clone().map_err(|error| {
            let remedy = "check `npu-smi info`, and that CANN matches the driver";
            Error::new(ErrorKind::Unavailable, format!("{error}; {remedy}"))
        })
    }

    /// The number of devices that this process may see.
    pub fn device_count(&self) -> Result<u32> {
        let mut count = 0;
        // SAFETY: the pointer is to a local.
        unsafe { acl!(self, aclrtGetDeviceCount(&mut count)) }?;
        Ok(count)
    }

    /// The version of the interface, as `1.16.0`.
    pub fn version(&self) -> Option<String> {
        let (mut major, mut minor, mut patch) = (0, 0, 0);
        // SAFETY: the pointers are to locals.
        unsafe { acl!(self, aclrtGetVersion(&mut major, &mut minor, &mut patch)) }.ok()?;
        Some(format!("{major}.{minor}.{patch}"))
    }

    /// Turns the status that `function` returned into a result.
    pub fn check(&self, function: &str, status: sys::aclError) -> Result<()> {
        if status == sys::ACL_SUCCESS || status == sys::ACL_ERROR_REPEAT_INITIALIZE {
            return Ok(());
        }
        let (kind, meaning) = match status as u32 {
            _ if status == sys::ACL_ERROR_BAD_ALLOC => OUT_OF_MEMORY,
            sys::ACL_ERROR_RT_MEMORY_ALLOCATION => OUT_OF_MEMORY,
            sys::ACL_ERROR_RT_CONTEXT_NULL => (ErrorKind::Device, " (no context)"),
            sys::ACL_ERROR_RT_STREAM_CONTEXT => {
                (ErrorKind::InvalidInput, " (the stream belongs to another context)")
            }
            sys::ACL_ERROR_RT_STREAM_CAPTURED | sys::ACL_ERROR_RT_CAPTURE_MODE_NOT_SUPPORT => {
                (ErrorKind::Unavailable, " (a graph is being captured)")
            }
            sys::ACL_ERROR_RT_AICORE_TIMEOUT
            | sys::ACL_ERROR_RT_VECTOR_CORE_TIMEOUT
            | sys::ACL_ERROR_RT_FFTS_PLUS_TIMEOUT => (ErrorKind::Device, " (a kernel timed out)"),
            sys::ACL_ERROR_RT_AICORE_EXCEPTION
            | sys::ACL_ERROR_RT_VECTOR_CORE_EXCEPTION
            | sys::ACL_ERROR_RT_FFTS_PLUS_EXCEPTION => (ErrorKind::Device, " (a kernel faulted)"),
            _ => (ErrorKind::Device, ""),
        };
        let detail = self.take_message().map(|text| format!(": {text}")).unwrap_or_default();
        Err(Error::new(kind, format!("{function} returned {status}{meaning}{detail}")))
    }

    /// Reads and clears the calling thread's error message.
    fn take_message(&self) -> Option<String> {
        let recent = self.acl.aclGetRecentErrMsg.as_ref().ok()?;
        // SAFETY: the text is null, or valid until this thread's next call.
        unsafe { text(recent()) }
    }
}

const OUT_OF_MEMORY: (ErrorKind, &str) = (ErrorKind::OutOfMemory, " (out of memory)");

pub fn too_old(function: &str) -> Error {
    let message = format!("libascendcl lacks {function}; install CANN 9.1");
    Error::new(ErrorKind::Unavailable, message)
}

/// # Safety
///
/// `pointer` is null or a C string.
unsafe fn text(pointer: *const c_char) -> Option<String> {
    // SAFETY: the caller's promise.
    (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }.to_string_lossy().trim().into())
}
