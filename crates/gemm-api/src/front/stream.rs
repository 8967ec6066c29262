//! Streams, and keeping the uses of a matrix on different streams in order.

use std::sync::atomic::{AtomicUsize, Ordering};

use super::Device;
use super::call::{SendHandle, call, if_supported};
use crate::Result;
use crate::view::View;

/// An ordered queue of work on one device. Dropping it waits for that work.
///
/// A resident matrix may move between streams: a call that could race with its earlier use waits
/// for the device first. On a device without streams, every call is done when it returns.
#[derive(Debug)]
pub struct Stream {
    device: Device,
    raw: usize,
    origin: Origin,
}

#[derive(Debug)]
enum Origin {
    Created(SendHandle),
    /// The device has no streams.
    Absent,
    /// The caller's own.
    Borrowed,
}

impl Device {
    /// Creates a stream.
    pub fn stream(self) -> Result<Stream> {
        let (mut handle, mut raw) = (std::ptr::null_mut(), 0);
        if let Some(create) = self.table().stream_create {
            // SAFETY: the engine is this table's.
            let create = |message| unsafe { create(self.engine(), &mut handle, &mut raw, message) };
            if if_supported(call(self.name(), create))?.is_some() {
                let origin = Origin::Created(SendHandle(handle));
                return Ok(Stream { device: self, raw: raw as usize, origin });
            }
        }
        Ok(Stream { device: self, raw: 0, origin: Origin::Absent })
    }
}

impl Stream {
    /// Wraps the caller's own `CUstream` or `aclrtStream`, without taking it over.
    ///
    /// # Safety
    ///
    /// `raw` is a stream of `device` (of its primary context, on CUDA) that outlives the result.
    /// The caller orders the work queued on it against other uses of the same matrices.
    pub unsafe fn from_raw(device: Device, raw: usize) -> Self {
        Self { device, raw, origin: Origin::Borrowed }
    }

    /// The device.
    #[inline]
    pub fn device(&self) -> Device {
        self.device
    }

    /// The vendor's handle, for queueing the caller's own work or capturing a graph.
    #[inline]
    pub fn raw(&self) -> usize {
        self.raw
    }

    /// Waits for the work queued on it, and reports any failure of that work.
    pub fn synchronize(&self) -> Result<()> {
        match (&self.origin, self.device.table().stream_synchronize) {
            (Origin::Created(handle), Some(synchronize)) => {
                // SAFETY: the handle is this table's and alive.
                call(self.device.name(), |message| unsafe { synchronize(handle.0, message) })
            }
            _ => self.device.synchronize(),
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if let (Origin::Created(handle), Some(destroy)) =
            (&self.origin, self.device.table().stream_destroy)
        {
            // SAFETY: the handle is this table's, and this is its last use.
            unsafe { destroy(handle.0) };
        }
    }
}

/// The streams that may still be using a resident matrix, each as its handle plus one.
#[derive(Debug, Default)]
pub(super) struct Usage {
    writer: AtomicUsize,
    reader: AtomicUsize,
}

const NOBODY: usize = 0;
const SEVERAL: usize = usize::MAX;

/// Records a call's use of its resident matrices, after waiting for the device if another
/// stream may still be writing one of them, or reading its output.
pub(super) fn order<'a>(
    device: Device,
    views: impl Iterator<Item = &'a View<'a>> + Clone,
    output: &View,
    stream: Option<&Stream>,
) -> Result<()> {
    let this = match stream {
        Some(Stream { origin: Origin::Borrowed, .. }) => return Ok(()),
        stream => stream.map_or(0, Stream::raw).saturating_add(1),
    };
    fn usage<'a>(view: &View<'a>) -> Option<&'a Usage> {
        view.storage().map(|storage| &storage.usage)
    }
    let elsewhere = |user: &AtomicUsize| ![NOBODY, this].contains(&user.load(Ordering::Acquire));
    let all = || views.clone().filter_map(usage);
    let output = usage(output);

    if all().any(|usage| elsewhere(&usage.writer)) || output.is_some_and(|c| elsewhere(&c.reader)) {
        device.synchronize()?;
        // The product borrows these matrices, so no new writer can have come since.
        all().for_each(|usage| usage.writer.store(NOBODY, Ordering::Release));
    }
    for usage in all() {
        let add = |old| (old != this).then_some(if old == NOBODY { this } else { SEVERAL });
        let _ = usage.reader.fetch_update(Ordering::AcqRel, Ordering::Acquire, add);
    }
    if let Some(usage) = output {
        usage.writer.store(this, Ordering::Release);
        usage.reader.store(NOBODY, Ordering::Release);
    }
    Ok(())
}
