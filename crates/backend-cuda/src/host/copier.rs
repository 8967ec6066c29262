//! Moving pageable memory to and from the device. One thread cannot fill the link, so several each
//! take pieces through a pinned buffer and a stream of their own.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, OnceLock};

use crossgemm_accelerator::{Staging, Transfer, UNPADDED, lock};
use crossgemm_api::backend::{self, Buffer, Operand, Queue};
use crossgemm_api::{DType, Error, Layout, Result};
use rayon_core::{ThreadPool, ThreadPoolBuilder};

use crate::driver::{Context, Current, Memory, Pinned, Stream, check, sys};

const MOST_THREADS: usize = 12;
/// A piece is large enough to be worth a call into the driver, and small enough to stay in cache.
const PIECE_BYTES: std::ops::RangeInclusive<usize> = 256 << 10..=2 << 20;
/// What a thread must have to move for waking it to pay.
const BYTES_PER_THREAD: usize = 512 << 10;

#[derive(Debug)]
pub(crate) struct Copier {
    context: Context,
    /// `None` if no thread could be started; the caller then copies alone.
    pool: OnceLock<Option<ThreadPool>>,
    idle: Mutex<Vec<Lane>>,
}

#[derive(Debug)]
struct Lane {
    // Dropped first, which waits for any copy that uses the buffer.
    stream: Stream,
    buffer: Pinned,
}

/// The threads for `bytes`, if the caller allows `limit`, where 0 sets no limit.
fn threads(bytes: usize, limit: usize) -> usize {
    static CORES: OnceLock<usize> = OnceLock::new();
    let cores = *CORES.get_or_init(|| std::thread::available_parallelism().map_or(1, usize::from));
    let limit = if limit == 0 { MOST_THREADS } else { limit.min(MOST_THREADS) };
    (bytes / BYTES_PER_THREAD).clamp(1, limit.min(cores))
}

/// The time of a call's copies, from figures measured on an H100 behind PCIe 5.
pub(super) fn seconds(bytes: f64, limit: usize) -> f64 {
    const ROUND_TRIP: f64 = 45e-6;
    const THREAD_RATE: f64 = 10e9;
    const LINK_RATE: f64 = 25e9;
    let threads = threads((bytes / 2.0) as usize, limit) as f64;
    ROUND_TRIP + bytes / (threads * THREAD_RATE) + bytes / LINK_RATE
}

impl Copier {
    pub fn new(context: Context) -> Self {
        Self { context, pool: OnceLock::new(), idle: Mutex::default() }
    }

    fn pool(&self) -> Option<&ThreadPool> {
        let name = |index| format!("crossgemm-copy{index}");
        let builder = || ThreadPoolBuilder::new().thread_name(name).stack_size(2 << 20);
        self.pool
            .get_or_init(|| builder().num_threads(threads(usize::MAX, 0)).build().ok())
            .as_ref()
    }

    /// Returns when the operands are on the device.
    ///
    /// # Safety
    ///
    /// Each operand can be read, and its place on the device written.
    pub(super) unsafe fn upload(&self, transfers: &[Transfer], limit: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.transfer::<true>(transfers, limit) }
    }

    /// # Safety
    ///
    /// Each operand can be written, and its place on the device read.
    pub unsafe fn download(&self, transfers: &[Transfer], limit: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.transfer::<false>(transfers, limit) }
    }

    /// Uploads while this thread runs `other`.
    ///
    /// # Safety
    ///
    /// As for [`Copier::upload`].
    pub(super) unsafe fn upload_during(
        &self,
        transfers: &[Transfer],
        limit: usize,
        other: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        let upload = || unsafe { self.upload(transfers, limit) };
        let Some(pool) = (!transfers.is_empty() && limit != 1).then(|| self.pool()).flatten()
        else {
            return upload().and(other());
        };
        let mut uploaded = Ok(());
        let done = pool.in_place_scope(|scope| {
            scope.spawn(|_| uploaded = upload());
            other()
        });
        done.and(uploaded)
    }

    unsafe fn transfer<const UP: bool>(&self, transfers: &[Transfer], limit: usize) -> Result<()> {
        let bytes = transfers.iter().map(|(staging, _)| staging.bytes()).sum();
        let threads = threads(bytes, limit);
        let piece = (bytes / threads)
            .next_multiple_of(4096)
            .clamp(*PIECE_BYTES.start(), *PIECE_BYTES.end());
        let pieces: Vec<_> = transfers
            .iter()
            .flat_map(|transfer| {
                (0..transfer.0.bytes()).step_by(piece).map(move |start| (transfer, start))
            })
            .collect();
        let (next, failure) = (AtomicUsize::new(0), OnceLock::<Error>::new());
        let take =
            || pieces.get(next.fetch_add(1, Ordering::Relaxed)).filter(|_| failure.get().is_none());
        let work = || {
            let Some(first) = take() else { return };
            let outcome = self.with_lane(|lane| {
                let mut own = std::iter::once(first).chain(std::iter::from_fn(take));
                // SAFETY: the caller's promise, and no two threads take one piece.
                own.try_for_each(|&(transfer, start)| unsafe {
                    lane.copy::<UP>(transfer, start, piece)
                })
            });
            if let Err(error) = outcome {
                let _ = failure.set(error);
            }
        };
        match (threads > 1).then(|| self.pool()).flatten() {
            Some(pool) => pool.in_place_scope(|scope| {
                (1..threads).for_each(|_| scope.spawn(|_| work()));
                work();
            }),
            None => work(),
        }
        failure.into_inner().map_or(Ok(()), Err)
    }

    /// Lends `body` a stream that nothing else uses meanwhile.
    pub fn with_stream<T>(&self, body: impl FnOnce(usize) -> Result<T>) -> Result<T> {
        self.with_lane(|lane| body(lane.stream.raw()))
    }

    fn with_lane<T>(&self, body: impl FnOnce(&mut Lane) -> Result<T>) -> Result<T> {
        let current = self.context.enter()?;
        let spare = lock(&self.idle).pop();
        let mut lane = spare.map_or_else(|| Lane::new(&current), Ok)?;
        let outcome = body(&mut lane)?;
        lock(&self.idle).push(lane);
        Ok(outcome)
    }
}

impl Lane {
    fn new(current: &Current) -> Result<Self> {
        Ok(Self {
            stream: Stream::new(current)?,
            buffer: Pinned::new(current, *PIECE_BYTES.end())?,
        })
    }

    /// Moves up to `piece` bytes of a valid transfer. The context is current.
    unsafe fn copy<const UP: bool>(
        &mut self,
        (staging, address): &Transfer,
        start: usize,
        piece: usize,
    ) -> Result<()> {
        let range = start..staging.bytes().min(start + piece);
        let (buffer, device, stream) =
            (self.buffer.as_mut_ptr(), (address + start) as u64, self.stream.raw());
        // SAFETY: the buffer holds a piece, and the copy ends before the buffer is used again.
        unsafe {
            if UP {
                staging.gather(range.clone(), buffer);
                let status =
                    sys::cuMemcpyHtoDAsync_v2(device, buffer.cast(), range.len(), stream as _);
                check(status, "copy to the device")?;
                self.stream.synchronize()
            } else {
                let status =
                    sys::cuMemcpyDtoHAsync_v2(buffer.cast(), device, range.len(), stream as _);
                check(status, "copy from the device")?;
                self.stream.synchronize().map(|()| staging.scatter(range, buffer))
            }
        }
    }
}

/// The memory of a resident matrix.
pub(crate) struct Resident {
    pub memory: Memory,
    pub copier: &'static Copier,
}

impl Resident {
    fn transfer(&self, offset: usize, first: *mut u8, bytes: usize) -> Result<Transfer> {
        if offset.checked_add(bytes).is_none_or(|end| end > self.memory.bytes) {
            return Err(Error::invalid("a copy reaches past the end of a device buffer"));
        }
        let host =
            Operand::new(DType::I8, Layout::row_major(1, bytes)).at(first, backend::Memory::Host);
        Ok((Staging::of(host, UNPADDED), self.memory.address + offset))
    }
}

impl Drop for Resident {
    fn drop(&mut self) {
        // Any stream may have work that uses the memory.
        let _ = self.memory.context.enter().and_then(|current| current.synchronize());
    }
}

impl Buffer for Resident {
    fn address(&self) -> usize {
        self.memory.address
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        let transfer = self.transfer(offset, bytes.as_ptr().cast_mut(), bytes.len())?;
        // SAFETY: the slice is only read, and the range is within the allocation.
        unsafe { self.copier.upload(&[transfer], 0) }
    }

    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let transfer = self.transfer(offset, bytes.as_mut_ptr(), bytes.len())?;
        // SAFETY: the slice is ours to write, and the range is within the allocation.
        unsafe { self.copier.download(&[transfer], 0) }
    }
}
