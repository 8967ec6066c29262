//! Stream-ordered scratch memory for a GPU without memory pools, such as some virtual ones.

use std::sync::Mutex;

use crossgemm_accelerator::lock;
use crossgemm_api::{ErrorKind, Result};

use super::sys::{self, Status};
use super::{Current, Memory, check};

/// The driver maps memory in pages of this size, and rounding to them lets more calls share a block.
const PAGE_BYTES: usize = 2 << 20;

/// Keeps the blocks that calls have given back, the oldest first, while their work may still run.
#[derive(Debug)]
pub(super) struct Recycler {
    idle: Mutex<Vec<Block>>,
    kept_bytes: usize,
}

#[derive(Debug)]
pub(super) struct Block {
    pub memory: Memory,
    /// The stream that last used it, and an event at the end of that use.
    stream: usize,
    released: usize,
}

impl Recycler {
    pub fn new(kept_bytes: usize) -> Self {
        Self { idle: Mutex::default(), kept_bytes }
    }

    /// # Safety
    ///
    /// `stream` is a live stream of the context, which is not being captured.
    pub unsafe fn take(&self, current: &Current, stream: usize, bytes: usize) -> Result<Block> {
        let mut idle = lock(&self.idle);
        // A block that another stream still uses would make this one wait for it.
        let usable = idle.iter().enumerate().filter(|(_, block)| {
            block.memory.bytes >= bytes && (block.stream == stream || block.is_released())
        });
        let best = usable.min_by_key(|(_, block)| block.memory.bytes).map(|(index, _)| index);
        let found = best.map(|index| idle.remove(index));
        drop(idle);
        let mut block = found.map_or_else(|| self.allocate(current, bytes), Ok)?;
        // Equal handles need not be one stream: the driver reuses those of destroyed streams.
        // SAFETY: both handles are alive.
        let status = unsafe { sys::cuStreamWaitEvent(stream as _, block.released as _, 0) };
        block.stream = stream;
        check(status, "reuse scratch memory").map(|()| block)
    }

    fn allocate(&self, current: &Current, bytes: usize) -> Result<Block> {
        let bytes = bytes.checked_next_multiple_of(PAGE_BYTES).unwrap_or(bytes);
        let memory = Memory::new(current, bytes).or_else(|error| match error.kind() {
            ErrorKind::OutOfMemory if self.trim(0) => Memory::new(current, bytes),
            _ => Err(error),
        })?;
        let (mut event, flags) =
            (std::ptr::null_mut(), sys::CUevent_flags::CU_EVENT_DISABLE_TIMING);
        // SAFETY: the context is current.
        check(unsafe { sys::cuEventCreate(&mut event, flags as u32) }, "create an event")?;
        Ok(Block { memory, stream: 0, released: event as usize })
    }

    /// # Safety
    ///
    /// The stream that the block was taken for is still alive.
    pub unsafe fn give_back(&self, current: &Current, block: Block) {
        // SAFETY: both handles are alive.
        unsafe {
            if sys::cuEventRecord(block.released as _, block.stream as _) != Status::SUCCESS {
                let _ = current.finish(block.stream);
            }
        }
        lock(&self.idle).push(block);
        self.trim(self.kept_bytes);
    }

    /// Frees the oldest idle blocks, down to `kept_bytes`, and says whether there were any.
    pub fn trim(&self, kept_bytes: usize) -> bool {
        let (mut idle, mut freed) = (lock(&self.idle), Vec::new());
        while idle.iter().map(|block| block.memory.bytes).sum::<usize>() > kept_bytes {
            freed.push(idle.remove(0));
        }
        // Freeing waits, which other threads need not.
        drop(idle);
        !freed.is_empty()
    }
}

impl Block {
    fn is_released(&self) -> bool {
        // SAFETY: the event is alive.
        unsafe { sys::cuEventQuery(self.released as _) == Status::SUCCESS }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: the event is alive, and this is its last use.
        unsafe {
            let _ = sys::cuEventSynchronize(self.released as _);
            let _ = sys::cuEventDestroy_v2(self.released as _);
        }
    }
}
