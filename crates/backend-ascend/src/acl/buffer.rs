//! Device memory. The host only ever holds its address as a number.

use std::ffi::c_void;

use crossgemm_api::{Error, Result, backend};

use super::{Context, acl, sys};

/// An allocation on the device. `aclrtFree` does not wait for queued work, so dropping this does.
pub struct Buffer {
    context: Context,
    address: usize,
    len: usize,
    idle: bool,
}

impl Context {
    /// Allocates `len` bytes, at least one, and leaves them as they are.
    pub fn buffer(&self, len: usize) -> Result<Buffer> {
        let (_current, mut address) = (self.bind()?, std::ptr::null_mut());
        let policy = sys::ACL_MEM_MALLOC_HUGE_FIRST;
        // SAFETY: the pointer is to a local.
        unsafe { acl!(self.runtime(), aclrtMalloc(&mut address, len, policy)) }
            .map_err(|error| error.context(format_args!("allocating {len} bytes")))?;
        Ok(Buffer { context: self.clone(), address: address.addr(), len, idle: false })
    }

    /// Copies `len` bytes, and returns when that is done.
    ///
    /// # Safety
    ///
    /// Both ranges are valid.
    pub unsafe fn copy_to_device(&self, to: usize, from: *const u8, len: usize) -> Result<()> {
        let (_current, kind) = (self.bind()?, sys::ACL_MEMCPY_HOST_TO_DEVICE);
        let to = std::ptr::without_provenance_mut(to);
        // SAFETY: the caller's promise.
        unsafe { acl!(self.runtime(), aclrtMemcpy(to, len, from.cast(), len, kind)) }
    }

    /// Copies `len` bytes, and returns when that is done.
    ///
    /// # Safety
    ///
    /// Both ranges are valid.
    pub unsafe fn copy_to_host(&self, to: *mut u8, from: usize, len: usize) -> Result<()> {
        self.check_health()?;
        let (_current, kind) = (self.bind()?, sys::ACL_MEMCPY_DEVICE_TO_HOST);
        let from = std::ptr::without_provenance(from);
        // SAFETY: the caller's promise.
        unsafe { acl!(self.runtime(), aclrtMemcpy(to.cast(), len, from, len, kind)) }
    }
}

impl Buffer {
    pub fn len(&self) -> usize {
        self.len
    }

    /// Fills it with zeros, and returns when that is done.
    pub fn clear(&mut self) -> Result<()> {
        let (_current, first) = (self.context.bind()?, self.at(0, self.len)?);
        // SAFETY: the range is the allocation.
        unsafe { acl!(self.context.runtime(), aclrtMemset(first, self.len, 0, self.len)) }
    }

    /// Frees it without waiting for the device.
    ///
    /// # Safety
    ///
    /// No queued work uses it.
    pub unsafe fn free_idle(mut self) {
        self.idle = true;
    }

    fn at(&self, offset: usize, len: usize) -> Result<*mut c_void> {
        if offset > self.len || len > self.len - offset {
            let whole = self.len;
            return Err(Error::invalid(format!("{len} bytes at {offset} of a buffer of {whole}")));
        }
        Ok(std::ptr::without_provenance_mut(self.address + offset))
    }
}

impl backend::Buffer for Buffer {
    fn address(&self) -> usize {
        self.address
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        let to = self.at(offset, bytes.len())?.addr();
        // SAFETY: both ranges are valid.
        unsafe { self.context.copy_to_device(to, bytes.as_ptr(), bytes.len()) }
    }

    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let from = self.at(offset, bytes.len())?.addr();
        // SAFETY: both ranges are valid.
        unsafe { self.context.copy_to_host(bytes.as_mut_ptr(), from, bytes.len()) }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if !self.idle {
            // The context keeps a failure for the next caller.
            let _ = self.context.synchronize();
        }
        let Ok(_current) = self.context.bind() else { return };
        let first = std::ptr::without_provenance_mut(self.address);
        // SAFETY: no queued work uses the allocation, and this is its last use.
        let _ = unsafe { acl!(self.context.runtime(), aclrtFree(first)) };
    }
}
