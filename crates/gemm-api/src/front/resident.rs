//! Matrices that stay on a device between calls.

use std::marker::PhantomData;

use super::{Device, Storage, copy};
use crate::view::{Place, View};
use crate::{DType, Dynamic, Element, Error, ErrorKind, Layout, MatMut, MatRef, Matrix, Result};

/// A dense matrix or batch in a device's memory. Dropping it waits for queued work that uses it.
#[derive(Debug)]
pub struct DeviceMatrix<T = Dynamic> {
    storage: Storage,
    dtype: DType,
    layout: Layout,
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
        source.0.require_host()?;
        let resident = DeviceMatrix::new(self, source.dtype(), layout)?;
        let (from, to) = copy::ends(&source.0, &resident.whole())?;
        // SAFETY: the source is borrowed and on the host, and nothing else knows the new matrix.
        unsafe { copy::through_buffers(from, to) }?;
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
        Ok(Self { storage, dtype, layout, element: PhantomData })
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
            Place::Device(self.device(), Some(&self.storage))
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
        let source = matrix.into();
        source.0.require_host()?;
        self.device().copy(source, self.view_mut())
    }

    /// Waits for queued work, then copies the matrix into a host matrix of the same shape.
    pub fn copy_to<'a>(&self, matrix: impl Into<MatMut<'a, T>>) -> Result<()>
    where
        T: 'a,
    {
        let target = matrix.into();
        target.0.require_host()?;
        self.device().copy(self.view(), target)
    }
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
