//! Copies between views, each on the host or on one device.

use super::call::{call, if_supported};
use super::scratch::Dense;
use super::{Device, Storage, Stream};
use crate::backend::{Copying, Memory, Operand};
use crate::strided::Strides;
use crate::view::{Place, View};
use crate::{Error, Layout, MatMut, MatRef, Result, validate};

/// The most of a device's buffer that is staged on the host at a time.
const STAGE_BYTES: usize = 8 << 20;
/// Gaps of this many bytes in all take less time to move than another call of the driver does.
const GAP_BYTES: usize = 64 << 10;

impl Device {
    /// Copies the bits of `source` into `target`, which has the same shape and type. Each has any
    /// strides, and is on the host or on this device.
    ///
    /// With both on the device, this may return once the copy is queued. Otherwise it waits for the
    /// device, and returns when the copy is done.
    pub fn copy<'a, T: 'a>(
        self,
        source: impl Into<MatRef<'a, T>>,
        target: impl Into<MatMut<'a, T>>,
    ) -> Result<()> {
        self.copy_views(source.into().0, target.into().0, None)
    }

    fn copy_views(self, source: View, target: View, stream: Option<&Stream>) -> Result<()> {
        let (from, to) = ends(&source, &target)?;
        if (source.raw || target.raw) && validate::collide(&source, &target) {
            return Err(validate::overlap_error("the source"));
        }
        let views = [&source, &target].into_iter();
        // A copy from or to the host waits for all streams, and leaves no work on any.
        match from.is_on_device() && to.is_on_device() {
            true => self.admit(views, &target, stream)?,
            false => self.require_own(views, stream)?,
        }
        if source.layout.is_empty() {
            return Ok(());
        }
        // SAFETY: the views are borrowed, the target exclusively. They are apart, and each is on the
        // host or on this device, as the stream is.
        unsafe { self.copy_between(from, to, stream.map_or(0, Stream::raw)) }
    }

    /// # Safety
    ///
    /// As for [`through_buffers`]. The ends have elements, and they and the stream are this device's.
    unsafe fn copy_between(self, from: End, to: End, stream: usize) -> Result<()> {
        let (dtype, shape) = (from.operand.dtype, from.operand.layout.shape);
        let is_within = from.is_on_device() && to.is_on_device();
        let dense = Operand::new(dtype, Layout::dense(shape));
        // SAFETY: the caller's promise. What stands between the ends is new memory of their shape,
        // which outlives its use: a buffer waits for queued work before it goes.
        unsafe {
            if is_within && self.queue_copy(from.operand, to.operand, stream)? {
                Ok(())
            } else if is_within {
                if from.is_raw() || to.is_raw() {
                    let why = "cannot make this copy at a caller's own device address";
                    return Err(Error::unsupported(why).context(self.name()));
                }
                let mut host = Dense::new(dtype, shape)?;
                let between = End { operand: host.operand(), storage: None };
                self.copy_between(from, between, stream)?;
                through_buffers(between, to)
            } else if from.is_raw() || to.is_raw() {
                // The host reaches only buffers, so the elements pass through one.
                let storage = Storage::new(self, shape.iter().product::<usize>() * dtype.size())?;
                let operand = dense.at(storage.memory().cast(), Memory::Device);
                let between = End { operand, storage: Some(&storage) };
                self.copy_between(from, between, stream)?;
                self.copy_between(between, to, stream)?;
                self.synchronize()
            } else {
                self.synchronize()?;
                through_buffers(from, to)
            }
        }
    }

    /// Gives the back end a copy within its memory, and tells whether it took it.
    ///
    /// # Safety
    ///
    /// But for its batch axes, all that a [`Copying`] proves holds for the copy.
    unsafe fn queue_copy(self, source: Operand, target: Operand, stream: usize) -> Result<bool> {
        let Some(copy) = self.table().copy else { return Ok(false) };
        // The parts of a complex element are a fifth axis, of real elements.
        let dtype = source.dtype.real();
        let parts = source.dtype.size() / dtype.size();
        let [from, to] = [target, source].map(|it| {
            let [outer, batch, row, col] = it.layout.strides.map(|it| it.wrapping_mul(parts as _));
            [outer, batch, row, col, 1]
        });
        let [outer, batch, rows, cols] = source.layout.shape;
        let walk = Strides { shape: [outer, batch, rows, cols, parts], from, to };
        let walk = walk.in_source_order().merged();
        for piece in 0..walk.shape[0] * walk.shape[1] {
            let at = [piece / walk.shape[1], piece % walk.shape[1]].map(|index| index as isize);
            let operands = [(source, walk.to), (target, walk.from)].map(|(it, strides)| {
                let ([.., batch, rows, cols], [.., next, down, along]) = (walk.shape, strides);
                let layout = Layout::strided(rows, cols, down, along).batched(batch, next);
                let offset = (at[0] * strides[0] + at[1] * strides[1]) * dtype.size() as isize;
                Operand::new(dtype, layout).at(it.first.wrapping_offset(offset), it.memory)
            });
            let raw = Copying::to_abi(operands, stream);
            // SAFETY: the caller's promise, and the engine is this table's.
            let queued = call(self.name(), |text| unsafe { copy(self.engine(), &raw, text) });
            if if_supported(queued)?.is_none() {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

impl Stream {
    /// [`Device::copy`], in order with the rest of this stream's work.
    pub fn copy<'a, T: 'a>(
        &self,
        source: impl Into<MatRef<'a, T>>,
        target: impl Into<MatMut<'a, T>>,
    ) -> Result<()> {
        self.device().copy_views(source.into().0, target.into().0, Some(self))
    }
}

/// The source or the target of a copy.
#[derive(Clone, Copy)]
pub(super) struct End<'a> {
    operand: Operand,
    /// The device's buffer that holds it, if any.
    storage: Option<&'a Storage>,
}

/// The ends of a copy between these views, if they fit each other.
pub(super) fn ends<'a>(source: &View<'a>, target: &View<'a>) -> Result<(End<'a>, End<'a>)> {
    if (source.layout.shape, source.dtype) != (target.layout.shape, target.dtype) {
        return Err(Error::invalid(format!(
            "cannot copy a {} {} matrix into a {} {} one",
            source.layout, source.dtype, target.layout, target.dtype
        )));
    }
    Ok((End::of(source)?, End::of(target)?))
}

impl<'a> End<'a> {
    fn of(view: &View<'a>) -> Result<Self> {
        if let Place::Packed(..) | Place::Quantised(..) = view.place {
            return Err(Error::invalid("packed weights cannot be copied"));
        }
        Ok(Self { operand: validate::operand(view)?, storage: view.storage() })
    }

    fn is_on_device(self) -> bool {
        self.operand.memory == Memory::Device
    }

    /// Whether it is at a caller's own device address.
    fn is_raw(self) -> bool {
        self.is_on_device() && self.storage.is_none()
    }
}

/// Copies by reading or writing the buffer of the one end that may have one. The other is on the host.
///
/// # Safety
///
/// The ends have one shape and type, and are apart. `from` can be read, and `to` written along with
/// the rest of its buffer. No queued work is in the way.
pub(super) unsafe fn through_buffers(from: End, to: End) -> Result<()> {
    let (storage, is_upload) = (to.storage.or(from.storage), to.storage.is_some());
    // SAFETY: the caller's promise.
    unsafe {
        match storage {
            _ if from.operand.layout.is_empty() => Ok(()),
            Some(storage) => {
                let [host, resident] = if is_upload { [from, to] } else { [to, from] };
                Exchange { storage, is_upload, staged: Vec::new() }
                    .run(host.operand, resident.operand)
            }
            None => {
                on_host(from.operand, to.operand);
                Ok(())
            }
        }
    }
}

/// The operands are in host memory, and are as [`through_buffers`] needs its ends.
unsafe fn on_host(from: Operand, to: Operand) {
    let back = Strides::between(to.layout, from.layout).in_source_order();
    let walk = Strides { from: back.to, to: back.from, ..back };
    // SAFETY: the caller's promise.
    unsafe { walk.copy(from.dtype.size(), walk.all(), from.first, to.first) };
}

/// A copy between the host and a buffer, which moves only whole ranges of bytes.
struct Exchange<'a> {
    storage: &'a Storage,
    is_upload: bool,
    staged: Vec<u8>,
}

impl Exchange<'_> {
    /// The operands have elements, and are as [`through_buffers`] needs its ends.
    unsafe fn run(&mut self, host: Operand, resident: Operand) -> Result<()> {
        let (layout, size) = (resident.layout, resident.dtype.size());
        let (span, walk) =
            (layout.span().unwrap_or_default(), Strides::between(layout, host.layout));
        let (bytes, own) = (span.len() * size, walk.all().end * size);
        let below = span.start.unsigned_abs() * size;
        let start = resident.first.addr() - below - self.storage.memory().addr();

        if walk.in_source_order().runs(walk.all()).nth(1).is_none() {
            let run = std::ptr::slice_from_raw_parts_mut(host.first, own);
            // SAFETY: the caller's promise, and the elements are adjacent on both sides.
            return unsafe {
                match self.is_upload {
                    true => self.storage.write(start, &*run),
                    false => self.storage.read(start, &mut *run),
                }
            };
        }
        if bytes > STAGE_BYTES.min(own.saturating_mul(8).saturating_add(GAP_BYTES)) {
            let stride =
                |axis: &usize| (layout.shape[*axis] > 1, layout.strides[*axis].unsigned_abs());
            let axis = (0..4).max_by_key(stride).unwrap_or_default();
            let len = layout.shape[axis];
            let step = len.div_ceil(bytes.div_ceil(STAGE_BYTES).max(2));
            return (0..len).step_by(step).try_for_each(|at| {
                let [host, resident] =
                    [host, resident].map(|it| it.slice(axis, at..len.min(at + step)));
                // SAFETY: the caller's promise covers every part.
                unsafe { self.run(host, resident) }
            });
        }

        self.staged.resize(bytes, 0);
        // An upload writes the gaps back as they were.
        if !self.is_upload || own < bytes {
            self.storage.read(start, &mut self.staged)?;
        }
        let staged = resident.at(self.staged.as_mut_ptr().wrapping_add(below), Memory::Host);
        // SAFETY: the caller's promise, and the staged bytes hold the whole span.
        unsafe {
            if self.is_upload {
                on_host(host, staged);
                return self.storage.write(start, &self.staged);
            }
            on_host(staged, host);
        }
        Ok(())
    }
}
