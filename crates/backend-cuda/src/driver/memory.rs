//! Device memory and pinned host memory.

use crossgemm_api::Result;
use crossgemm_api::backend::Queue;

use super::{Context, Current, Stream, check, sys};

/// Uninitialised device memory. Whoever queues work on it waits for that before dropping it, since
/// the driver promises no wait of its own in freeing.
#[derive(Debug)]
pub(crate) struct Memory {
    pub context: Context,
    pub address: usize,
    pub bytes: usize,
}

impl Memory {
    pub fn new(current: &Current, bytes: usize) -> Result<Self> {
        let mut address = 0;
        // SAFETY: the context is current.
        let status = unsafe { sys::cuMemAlloc_v2(&mut address, bytes) };
        check(status, &format!("allocate {bytes} bytes of device memory"))?;
        Ok(Self { context: current.context, address: address as usize, bytes })
    }

    /// Returns when every byte is 0.
    pub fn clear(&self, current: &Current) -> Result<()> {
        // The default stream is out of bounds while a stream that it waits for is being captured.
        let stream = Stream::new(current)?;
        // SAFETY: the range is this allocation, and the stream is alive.
        let status =
            unsafe { sys::cuMemsetD8Async(self.address as u64, 0, self.bytes, stream.raw() as _) };
        check(status, "clear device memory").and_then(|()| stream.synchronize())
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if let Ok(_current) = self.context.enter() {
            // SAFETY: the allocation is ours, and its owner has waited for the work that used it.
            let _ = unsafe { sys::cuMemFree_v2(self.address as u64) };
        }
    }
}

/// Host memory that the GPU's copy engines reach directly.
#[derive(Debug)]
pub(crate) struct Pinned {
    context: Context,
    address: usize,
}

impl Pinned {
    pub fn new(current: &Current, bytes: usize) -> Result<Self> {
        let mut address = std::ptr::null_mut();
        // SAFETY: the context is current.
        let status = unsafe { sys::cuMemHostAlloc(&mut address, bytes, 0) };
        check(status, "allocate pinned host memory")?;
        Ok(Self { context: current.context, address: address as usize })
    }

    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        self.address as *mut u8
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        if let Ok(_current) = self.context.enter() {
            // SAFETY: the allocation is ours, and its user waits for each copy that it starts.
            let _ = unsafe { sys::cuMemFreeHost(self.address as _) };
        }
    }
}
