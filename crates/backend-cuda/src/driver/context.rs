//! A GPU's primary context, which is current per thread, and its streams.

use std::marker::PhantomData;

use crossgemm_api::Result;
use crossgemm_api::backend::Queue;

use super::{Device, check, check_process, sys};

/// The primary context, which the CUDA runtime and PyTorch also use. It is never released.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Context {
    raw: usize,
    pub device: Device,
}

/// Proves that the context is current on this thread, and that the thread may allocate, load and wait
/// for a stream during a graph capture. Dropping it restores the caller's own settings.
#[derive(Debug)]
pub(crate) struct Current {
    pub context: Context,
    pushed: bool,
    _relaxed: Relaxed,
}

/// The relaxed capture mode. In the default one, such calls fail and end any thread's capture.
#[derive(Debug)]
struct Relaxed {
    earlier: sys::CUstreamCaptureMode,
    thread_bound: PhantomData<*const ()>,
}

impl Relaxed {
    #[inline]
    fn enter() -> Result<Self> {
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: this only swaps a setting of the thread.
        check(unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) }, "bind the context")?;
        Ok(Self { earlier: mode, thread_bound: PhantomData })
    }
}

impl Drop for Relaxed {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: this only swaps a setting of the thread.
        let _ = unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut self.earlier) };
    }
}

impl Context {
    pub fn retain(device: Device) -> Result<Self> {
        let (mut raw, _relaxed) = (std::ptr::null_mut(), Relaxed::enter()?);
        // SAFETY: the device is valid.
        check(unsafe { sys::cuDevicePrimaryCtxRetain(&mut raw, device.raw) }, "open a context")?;
        Ok(Self { raw: raw as usize, device })
    }

    #[inline]
    pub fn enter(self) -> Result<Current> {
        // In a child of `fork` the driver refuses every call, and does not say why.
        self.bind().map_err(|error| check_process().err().unwrap_or(error))
    }

    #[inline]
    fn bind(self) -> Result<Current> {
        let _relaxed = Relaxed::enter()?;
        let (own, mut current) = (self.raw as sys::CUcontext, std::ptr::null_mut());
        // SAFETY: the context is retained for the life of the process.
        unsafe {
            check(sys::cuCtxGetCurrent(&mut current), "bind the context")?;
            if current != own {
                check(sys::cuCtxPushCurrent_v2(own), "bind the context")?;
            }
        }
        Ok(Current { context: self, pushed: current != own, _relaxed })
    }
}

impl Current {
    /// Waits for every stream. In any mode, this fails and ends a graph capture in progress.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the context is current.
        check(unsafe { sys::cuCtxSynchronize() }, "finish the queued work")
    }

    /// # Safety
    ///
    /// `stream` is a live stream of this context, or 0.
    pub unsafe fn finish(&self, stream: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        check(unsafe { sys::cuStreamSynchronize(stream as _) }, "finish the queued work")
    }
}

impl Drop for Current {
    #[inline]
    fn drop(&mut self) {
        if self.pushed {
            // SAFETY: this pops what `enter` pushed on this thread.
            let _ = unsafe { sys::cuCtxPopCurrent_v2(&mut std::ptr::null_mut()) };
        }
    }
}

/// A stream that does not wait for the default one.
#[derive(Debug)]
pub(crate) struct Stream {
    context: Context,
    raw: usize,
}

impl Stream {
    pub fn new(current: &Current) -> Result<Self> {
        let (mut raw, flags) = (std::ptr::null_mut(), sys::CUstream_flags::CU_STREAM_NON_BLOCKING);
        // SAFETY: the context is current.
        check(unsafe { sys::cuStreamCreate(&mut raw, flags as u32) }, "create a stream")?;
        Ok(Self { context: current.context, raw: raw as usize })
    }
}

impl Queue for Stream {
    fn raw(&self) -> usize {
        self.raw
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        unsafe { self.context.enter()?.finish(self.raw) }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if let Ok(current) = self.context.enter() {
            // SAFETY: the stream is alive, and this is its last use.
            unsafe {
                let _ = current.finish(self.raw);
                let _ = sys::cuStreamDestroy_v2(self.raw as _);
            }
        }
    }
}
