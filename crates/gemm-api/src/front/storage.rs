//! The bytes behind a resident matrix.

use std::ptr::NonNull;

use super::Device;
use super::call::{SendHandle, call, if_supported};
use super::stream::Usage;
use crate::{Error, ErrorKind, Result};

/// A cache line: the unit of storage for a device that computes on host memory.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Line([u8; 64]);

/// Zeroed memory of a device, or of the host if the device has none of its own.
#[derive(Debug)]
pub(crate) struct Storage {
    pub device: Device,
    pub(super) usage: Usage,
    address: SendHandle,
    len: usize,
    buffer: Option<SendHandle>,
}

impl Storage {
    pub fn new(device: Device, len: usize) -> Result<Self> {
        let (table, usage) = (device.table(), Usage::default());
        if let (Some(create), Some(_), Some(_), Some(_)) =
            (table.buffer_create, table.buffer_write, table.buffer_read, table.buffer_destroy)
        {
            let (mut buffer, mut address) = (std::ptr::null_mut(), std::ptr::null_mut());
            let bytes = len.max(1) as u64;
            // SAFETY: the engine is this table's, and the size is not 0.
            let create =
                |text| unsafe { create(device.engine(), bytes, &mut buffer, &mut address, text) };
            if if_supported(call(device.name(), create))?.is_some() {
                let (address, buffer) = (SendHandle(address), Some(SendHandle(buffer)));
                return Ok(Self { device, usage, address, len, buffer });
            }
        }
        // SAFETY: the layout holds at least one line.
        let allocate = |layout| NonNull::new(unsafe { std::alloc::alloc_zeroed(layout) });
        let address = host_layout(len).and_then(allocate).ok_or_else(|| {
            Error::new(ErrorKind::OutOfMemory, format!("{device}: out of memory for {len} bytes"))
        })?;
        Ok(Self { device, usage, address: SendHandle(address.as_ptr().cast()), len, buffer: None })
    }

    pub fn is_on_host(&self) -> bool {
        self.buffer.is_none()
    }

    /// The bytes, at their address in the memory that holds them.
    pub fn memory(&self) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(self.address.0.cast(), self.len)
    }

    /// Copies `bytes` into the device's buffer at `offset`.
    ///
    /// # Safety
    ///
    /// Nothing else is using the storage, not even queued work.
    pub unsafe fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let (buffer, write) = self.buffer_for(self.device.table().buffer_write, offset, bytes);
        // SAFETY: the caller's promise, and the buffer is this table's and holds the range.
        call(self.device.name(), |message| unsafe {
            write(buffer.0, offset as u64, bytes.as_ptr(), bytes.len() as u64, message)
        })
    }

    /// Copies `bytes` out of the device's buffer from `offset`. No queued work may be writing it.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let (buffer, read) = self.buffer_for(self.device.table().buffer_read, offset, bytes);
        // SAFETY: the buffer is this table's and holds the range.
        call(self.device.name(), |message| unsafe {
            read(buffer.0, offset as u64, bytes.as_mut_ptr(), bytes.len() as u64, message)
        })
    }

    /// The buffer, which holds `bytes` at `offset`, and a `function` that every table with buffers has.
    fn buffer_for<F>(&self, function: Option<F>, offset: usize, bytes: &[u8]) -> (SendHandle, F) {
        assert!(offset + bytes.len() <= self.len);
        self.buffer.zip(function).expect("host memory is copied directly")
    }
}

fn host_layout(len: usize) -> Option<std::alloc::Layout> {
    std::alloc::Layout::array::<Line>(len.div_ceil(size_of::<Line>()).max(1)).ok()
}

impl Drop for Storage {
    fn drop(&mut self) {
        match (self.buffer, self.device.table().buffer_destroy, host_layout(self.len)) {
            // SAFETY: the buffer is this table's, and this is its last use.
            (Some(buffer), Some(destroy), _) => unsafe { destroy(buffer.0) },
            // SAFETY: `new` allocated this address with this layout.
            (None, _, Some(layout)) => unsafe {
                std::alloc::dealloc(self.address.0.cast(), layout)
            },
            _ => {}
        }
    }
}
