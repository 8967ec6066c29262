//! Device memory. The host only ever holds its address as a number.

use std::ffi::c_void;
use std::ops::Range;

use crossgemm_accelerator::{Staging, Transfer};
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

    /// # Safety
    ///
    /// The host operand can be read, and its unpadded copy on the device written.
    pub unsafe fn upload(&self, (staging, address): &Transfer) -> Result<()> {
        // SAFETY: the caller's promise, and a chunk holds its bytes.
        unsafe {
            in_chunks(staging, |host, bytes, gathered| {
                if gathered {
                    staging.gather(bytes.clone(), host);
                }
                self.copy_to_device(address + bytes.start, host, bytes.len())
            })
        }
    }

    /// # Safety
    ///
    /// The host operand can be written, and its unpadded copy on the device read.
    pub unsafe fn download(&self, (staging, address): &Transfer) -> Result<()> {
        // SAFETY: the caller's promise, and a chunk holds its bytes.
        unsafe {
            in_chunks(staging, |host, bytes, gathered| {
                self.copy_to_host(host, address + bytes.start, bytes.len())?;
                if gathered {
                    staging.scatter(bytes, host);
                }
                Ok(())
            })
        }
    }
}

/// Gives `copy` each range of a staged operand's bytes, and host memory for it: the operand's own
/// where its runs are long, and otherwise a chunk that short ones are gathered in.
fn in_chunks(
    staging: &Staging,
    copy: impl Fn(*mut u8, Range<usize>, bool) -> Result<()>,
) -> Result<()> {
    const CHUNK_BYTES: usize = 8 << 20;
    let (whole, chunk) = (staging.bytes(), staging.bytes().min(CHUNK_BYTES));
    if staging.runs().next().is_some_and(|(.., run)| run >= chunk) {
        return staging
            .runs()
            .try_for_each(|(host, start, run)| copy(host, start..start + run, false));
    }
    let mut host = vec![0; chunk];
    (0..whole)
        .step_by(chunk)
        .try_for_each(|start| copy(host.as_mut_ptr(), start..whole.min(start + chunk), true))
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
        // SAFETY: this is its last use, and `idle` is the promise of `free_idle`.
        unsafe {
            match self.idle {
                true => self.context.free(self.address),
                false => self.context.free_when_idle(self.address),
            }
        }
    }
}
