//! Matrices that stay on a device between calls.

use std::marker::PhantomData;
use std::ops::Range;

use super::storage::Storage;
use super::{Device, Usage};
use crate::strided::{Strides, dense};
use crate::view::{Place, View};
use crate::{DType, Dynamic, Element, Error, ErrorKind, Layout, MatMut, MatRef, Matrix, Result};

/// The most that a copy to or from a strided view stages at a time.
const STAGE_BYTES: usize = 8 << 20;

/// A dense matrix or batch in a device's memory. Dropping it waits for queued work that uses it.
#[derive(Debug)]
pub struct DeviceMatrix<T = Dynamic> {
    storage: Storage,
    dtype: DType,
    layout: Layout,
    usage: Usage,
    element: PhantomData<T>,
}

impl Device {
    /// Copies a host matrix to this device. It stays column-major if it is; otherwise it becomes
    /// row-major.
    pub fn upload<'a, T: 'a>(self, matrix: impl Into<MatRef<'a, T>>) -> Result<DeviceMatrix<T>> {
        let source = matrix.into();
        let Layout { shape: [outer, batch, rows, cols], strides } = source.layout();
        let by_column =
            rows > 1 && cols > 1 && strides[2].unsigned_abs() < strides[3].unsigned_abs();
        let layout = match by_column {
            true => Layout::dense([outer, batch, cols, rows]).t(),
            false => Layout::dense([outer, batch, rows, cols]),
        };
        let mut resident = DeviceMatrix::new(self, source.dtype(), layout)?;
        resident.fill(source.0)?;
        Ok(resident)
    }

    /// A row-major matrix of zeros on this device.
    pub fn zeros<T: Element>(self, rows: usize, cols: usize) -> Result<DeviceMatrix<T>> {
        self.batch_zeros(1, rows, cols)
    }

    /// A batch of row-major matrices of zeros on this device.
    pub fn batch_zeros<T: Element>(
        self,
        batch: usize,
        rows: usize,
        cols: usize,
    ) -> Result<DeviceMatrix<T>> {
        DeviceMatrix::new(self, T::DTYPE, Layout::row_major(rows, cols).stacked(batch))
    }
}

impl<T> DeviceMatrix<T> {
    fn new(device: Device, dtype: DType, layout: Layout) -> Result<Self> {
        let bytes = layout.len().and_then(|len| len.checked_mul(dtype.size()));
        let bytes = bytes.filter(|&bytes| isize::try_from(bytes).is_ok()).ok_or_else(|| {
            let message = format!("{device}: out of memory for a {layout} {dtype} matrix");
            Error::new(ErrorKind::OutOfMemory, message)
        })?;
        let storage = Storage::new(device, bytes)?;
        Ok(Self { storage, dtype, layout, usage: Usage::default(), element: PhantomData })
    }

    /// The device.
    pub fn device(&self) -> Device {
        self.storage.device
    }

    /// The shape and strides.
    pub fn layout(&self) -> Layout {
        self.layout
    }

    /// The address of the first element in the device's memory, for the caller's own kernels.
    pub fn as_ptr(&self) -> *mut std::ffi::c_void {
        self.storage.memory().cast()
    }

    #[inline]
    fn place(&self) -> Place<'_> {
        if self.storage.is_on_host() {
            Place::HostResident(self.device())
        } else {
            Place::Device(self.device(), Some(&self.usage))
        }
    }

    #[inline]
    fn whole(&self) -> View<'_> {
        let first = self.storage.memory().cast();
        View { first, dtype: self.dtype, layout: self.layout, place: self.place(), raw: false }
    }

    /// A view of the whole matrix.
    #[inline]
    pub fn view(&self) -> MatRef<'_, T> {
        MatRef::wrap(self.whole())
    }

    /// A writable view of the whole matrix.
    #[inline]
    pub fn view_mut(&mut self) -> MatMut<'_, T> {
        MatMut::wrap(self.whole())
    }

    /// A view of the transpose; nothing is copied.
    pub fn t(&self) -> MatRef<'_, T> {
        self.view().t()
    }

    /// A view of the stored elements in another layout, which starts `offset` elements in.
    pub fn view_as(&self, offset: usize, layout: Layout) -> Result<MatRef<'_, T>> {
        View::within(self.storage.memory(), self.place(), self.dtype, offset, layout)
            .map(MatRef::wrap)
    }

    /// A writable view of the stored elements in another layout, which starts `offset` elements in.
    pub fn view_mut_as(&mut self, offset: usize, layout: Layout) -> Result<MatMut<'_, T>> {
        self.view_as(offset, layout)?.0.writable().map(MatMut::wrap)
    }

    /// Waits for queued work, then overwrites the matrix with a host matrix of the same shape.
    pub fn copy_from<'a>(&mut self, matrix: impl Into<MatRef<'a, T>>) -> Result<()>
    where
        T: 'a,
    {
        let source = matrix.into().0;
        check_copy(&source, &self.whole())?;
        self.device().synchronize()?;
        self.fill(source)
    }

    /// Waits for queued work, then copies the matrix into a host matrix of the same shape.
    pub fn copy_to<'a>(&self, matrix: impl Into<MatMut<'a, T>>) -> Result<()>
    where
        T: 'a,
    {
        let target = matrix.into().0;
        check_copy(&self.whole(), &target)?;
        target.require_host()?;
        self.device().synchronize()?;
        let (walk, size, mut staged) = (self.walk(&target), self.dtype.size(), Vec::new());
        let back = Strides { from: walk.to, to: walk.from, ..walk };
        for (elements, run) in pieces(walk, &target) {
            let start = elements.start * size;
            // SAFETY: a run is adjacent elements of the exclusively borrowed host view, which holds
            // all the `elements`, as the staged bytes do.
            unsafe {
                if let Some(run) = run {
                    self.storage.read(start, &mut *run)?;
                } else {
                    staged.resize(elements.len() * size, 0);
                    self.storage.read(start, &mut staged)?;
                    back.copy(size, elements, staged.as_ptr().wrapping_sub(start), target.first);
                }
            }
        }
        Ok(())
    }

    fn fill(&mut self, source: View) -> Result<()> {
        source.require_host()?;
        let (walk, size, mut staged) = (self.walk(&source), self.dtype.size(), Vec::new());
        for (elements, run) in pieces(walk, &source) {
            let start = elements.start * size;
            // SAFETY: a run is adjacent elements of the borrowed host view, which holds all the
            // `elements`, as the staged bytes do.
            unsafe {
                if let Some(run) = run {
                    self.storage.write(start, &*run)?;
                } else {
                    staged.resize(elements.len() * size, 0);
                    walk.copy(
                        size,
                        elements,
                        source.first,
                        staged.as_mut_ptr().wrapping_sub(start),
                    );
                    self.storage.write(start, &staged)?;
                }
            }
        }
        Ok(())
    }

    /// The copy from a host view of this shape, in the order that the elements are stored here.
    fn walk(&self, host: &View) -> Strides<4> {
        let Layout { shape, strides } =
            if self.layout.col_stride() == 1 { host.layout } else { host.layout.t() };
        Strides { shape, from: strides, to: dense(shape) }
    }
}

/// The elements of `walk` in pieces to stage, or all at once with their bytes if `host` is dense.
fn pieces(
    walk: Strides<4>,
    host: &View,
) -> impl Iterator<Item = (Range<usize>, Option<*mut [u8]>)> + use<> {
    let (all, size) = (walk.all(), host.dtype.size());
    let is_dense = !all.is_empty() && walk.runs(all.clone()).nth(1).is_none();
    let run = is_dense.then(|| std::ptr::slice_from_raw_parts_mut(host.first, all.end * size));
    let piece = if is_dense { all.end } else { STAGE_BYTES / size };
    all.clone().step_by(piece).map(move |start| (start..all.end.min(start + piece), run))
}

fn check_copy(source: &View, target: &View) -> Result<()> {
    if (source.layout.shape, source.dtype) == (target.layout.shape, target.dtype) {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "cannot copy a {} {} matrix into a {} {} one",
        source.layout, source.dtype, target.layout, target.dtype
    )))
}

impl<T: Element> DeviceMatrix<T> {
    /// Waits for queued work, then copies the matrix to the host.
    pub fn download(&self) -> Result<Matrix<T>> {
        let [outer, batch, rows, cols] = self.layout.shape;
        let mut matrix = Matrix::batch_zeros(outer.saturating_mul(batch), rows, cols)?;
        self.copy_to(MatMut::new(matrix.as_mut_slice(), Layout::dense(self.layout.shape))?)?;
        Ok(matrix)
    }
}

impl<'a, T> From<&'a DeviceMatrix<T>> for MatRef<'a, T> {
    #[inline]
    fn from(matrix: &'a DeviceMatrix<T>) -> Self {
        matrix.view()
    }
}

impl<'a, T> From<&'a mut DeviceMatrix<T>> for MatMut<'a, T> {
    #[inline]
    fn from(matrix: &'a mut DeviceMatrix<T>) -> Self {
        matrix.view_mut()
    }
}
