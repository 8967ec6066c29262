//! Device memory, copies within it, and pinned host memory.

use std::ptr::{null, null_mut};

use crossgemm_api::backend::{Copying, Queue};
use crossgemm_api::strided::Strides;
use crossgemm_api::{Error, Result};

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

/// The greatest pitch of a 2D copy: `CU_DEVICE_ATTRIBUTE_MAX_PITCH` is an `int`.
const MAX_PITCH: isize = i32::MAX as isize;
/// A copy that takes more calls of the driver than this is left to the host.
const MOST_CALLS: usize = 1 << 14;

impl Current {
    /// Queues the copy as the driver's 2D copies: lines of adjacent bytes, a pitch apart.
    pub fn copy(&self, copying: &Copying) -> Result<()> {
        let (source, target) = (copying.source(), copying.target());
        let size = source.dtype().size();
        // The axes that no 2D copy covers are left in this walk.
        let mut rest = Strides::between(source.layout(), target.layout());
        let is_adjacent = [rest.from[3], rest.to[3]] == [1; 2];
        let width = size * if is_adjacent { std::mem::replace(&mut rest.shape[3], 1) } else { 1 };
        let pitches =
            |axis: usize| [rest.from, rest.to].map(|it| it[axis].saturating_mul(size as _));
        let fits = |pitch: &isize| (width as isize..=MAX_PITCH).contains(pitch);
        let down = (0..4).filter(|&axis| pitches(axis).iter().all(fits));
        let (height, [from_pitch, to_pitch]) = match down.max_by_key(|&axis| rest.shape[axis]) {
            Some(axis) => {
                let pitches = pitches(axis);
                (std::mem::replace(&mut rest.shape[axis], 1), pitches)
            }
            None => (1, [0; 2]),
        };
        if rest.all().end > MOST_CALLS {
            return Err(Error::unsupported("the copy has too many pieces"));
        }

        let (device, stream) = (sys::CUmemorytype::CU_MEMORYTYPE_DEVICE, copying.stream() as _);
        let address = |first: *mut u8, at: isize| first.wrapping_offset(at * size as isize) as u64;
        for (from, to, _) in rest.all().flat_map(|call| rest.lines(call..call + 1)) {
            let (from, to) = (address(source.ptr(), from), address(target.ptr(), to));
            let lines = sys::CUDA_MEMCPY2D {
                srcXInBytes: 0,
                srcY: 0,
                srcMemoryType: device,
                srcHost: null(),
                srcDevice: from,
                srcArray: null_mut(),
                srcPitch: from_pitch as usize,
                dstXInBytes: 0,
                dstY: 0,
                dstMemoryType: device,
                dstHost: null_mut(),
                dstDevice: to,
                dstArray: null_mut(),
                dstPitch: to_pitch as usize,
                WidthInBytes: width,
                Height: height,
            };
            // SAFETY: the context is current, and a `Copying` proves that its stream is alive and
            // that these lines, which are elements of its operands, are valid and apart.
            let status = unsafe {
                match height {
                    1 => sys::cuMemcpyDtoDAsync_v2(to, from, width, stream),
                    _ => sys::cuMemcpy2DAsync_v2(&lines, stream),
                }
            };
            // CUDA promises to take only the pitches that its own allocator chose.
            if height > 1 && status == sys::Status::INVALID_VALUE {
                return Err(Error::unsupported("the driver refuses the copy's pitch"));
            }
            check(status, "copy within the device")?;
        }
        Ok(())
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
        let mut address = null_mut();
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
