//! Right operands that are prepared once and multiplied many times.

use std::marker::PhantomData;

use super::call::{SendHandle, call, if_supported};
use super::scratch::Dense;
use super::{Device, DeviceMatrix, aligned};
use crate::backend::{Features, Memory, Operand, Spec};
use crate::quant::{Compact, Reader, Source, bridge};
use crate::view::{Place, View};
use crate::{DType, Dynamic, Error, Layout, MatMut, MatRef, Matrix, Result, abi, float_mode};

/// A k×n right operand on a device, in the form that multiplies fastest there.
#[derive(Debug)]
pub struct Weights<T = Dynamic>(Form<T>);

#[derive(Debug)]
enum Form<T> {
    Packed(Packed, PhantomData<T>),
    Resident(DeviceMatrix<T>),
    Quantised(Box<Quantised>),
}

#[derive(Debug)]
struct Packed {
    device: Device,
    handle: SendHandle,
    dtype: DType,
    layout: Layout,
}

#[derive(Debug)]
pub(crate) struct Quantised {
    device: Device,
    pub scheme: abi::Scheme,
    pub layout: Layout,
    bytes: usize,
    store: Store,
}

#[derive(Debug)]
enum Store {
    Packed(Packed),
    /// The back end does not multiply this scheme.
    Host(Compact),
}

/// These strides mark a view of packed weights as whole: no transpose or slice of it has them all.
fn whole(k: usize, n: usize, batch: usize) -> Layout {
    Layout::strided(k, n, 0, 1).batched(batch, 1)
}

impl Device {
    /// Prepares a host matrix for use as B in many products. Pass `w.t()` for weights stored n×k.
    pub fn pack<'a, T: 'a>(self, b: impl Into<MatRef<'a, T>>) -> Result<Weights<T>> {
        let b = b.into();
        let (dtype, layout) = (b.dtype(), b.layout());
        b.0.require_host()?;
        let is_known = !dtype.is_fp8() || self.library().features().contains(Features::SCALED);
        let packable =
            !layout.is_empty() && layout.outer_batch() == 1 && is_known && !dtype.is_complex();
        if let (Some(create), true) = (self.table().packed_create, packable) {
            let host = |dtype, layout, first| Operand::new(dtype, layout).at(first, Memory::Host);
            let no_rows = |dtype, cols| {
                host(
                    dtype,
                    Layout::row_major(0, cols).stacked(layout.batch()),
                    std::ptr::null_mut(),
                )
            };
            let (a, c) = (no_rows(dtype, layout.rows()), no_rows(dtype.output(), layout.cols()));
            let spec = Spec::from_operands(a, host(dtype, layout, b.0.first), c)?;
            let mut handle = std::ptr::null_mut();
            let mut create = |spec: &Spec| {
                // SAFETY: the engine is this table's, B is in readable host memory, and m is 0.
                call(self.name(), |text| unsafe {
                    create(self.engine(), &spec.0, &mut handle, text)
                })
            };
            let outcome = self.library().gate(&spec).and_then(|lacking| {
                match lacking.contains(Features::UNALIGNED) {
                    // SAFETY: B is a borrowed host view, and A holds nothing.
                    true => unsafe { aligned::with_copies(&spec, create) },
                    false => create(&spec),
                }
            });
            if if_supported(outcome)?.is_some() {
                let layout = whole(layout.rows(), layout.cols(), layout.batch());
                let packed = Packed { device: self, handle: SendHandle(handle), dtype, layout };
                return Ok(Weights(Form::Packed(packed, PhantomData)));
            }
        }
        self.upload(b).map(Form::Resident).map(Weights)
    }

    /// Prepares quantised n×k weights for use as the k×n B of many products. They stay quantised.
    /// Several [matrices](Source::matrices) become a batch, for [groups](crate::Product::groups).
    ///
    /// A [`Product`](crate::Product) multiplies them by f16, bf16 or f32 whatever `T` is, which only
    /// lets them stand beside an A of that type in `Gemm::run`.
    pub fn pack_quantised<T>(self, weights: &dyn Source) -> Result<Weights<T>> {
        let (reader, table) = (Reader::new(weights)?, self.table());
        let ([n, k], scheme) = (reader.shape(), reader.scheme().into());
        let matrices = reader.matrices();
        let (layout, mut handle, mut bytes) =
            (whole(k, n / matrices, matrices), std::ptr::null_mut(), 0);
        let stack = if matrices > 1 { Features::STACKED } else { Features::empty() };
        let is_declared = self.library().features().contains(Features::QUANTISED | stack);
        let created = table.quantised_create.filter(|_| is_declared).map(|create| {
            if_supported(bridge::lend(&reader, |source| {
                // SAFETY: the engine is this table's, and the source lasts for the call.
                call(self.name(), |text| unsafe {
                    create(self.engine(), source, &mut handle, &mut bytes, text)
                })
            }))
        });
        let (bytes, store) = if created.transpose()?.flatten().is_some() {
            let packed =
                Packed { device: self, handle: SendHandle(handle), dtype: DType::F32, layout };
            (bytes as usize, Store::Packed(packed))
        } else {
            let copy = float_mode::with_default(|| Compact::new(reader))?;
            (copy.bytes(), Store::Host(copy))
        };
        Ok(Weights(Form::Quantised(Box::new(Quantised {
            device: self,
            scheme,
            layout,
            bytes,
            store,
        }))))
    }
}

impl<T> Weights<T> {
    /// The bytes that quantised weights take, or those of the elements of dense ones.
    pub fn bytes(&self) -> usize {
        let view = MatRef::from(self);
        match &self.0 {
            Form::Quantised(weights) => weights.bytes,
            _ => view.layout().len().unwrap_or(0) * view.dtype().size(),
        }
    }

    /// The values as f32, transposed: each matrix is n×k, as `nn.Linear` has it.
    pub fn decode(&self) -> Result<Matrix<f32>> {
        let layout = MatRef::from(self).layout();
        let mut matrix = Matrix::batch_zeros(layout.batch(), layout.cols(), layout.rows())?;
        self.decode_rows(0, matrix.as_mut_slice())?;
        Ok(matrix)
    }

    /// Writes whole rows of what [`Weights::decode`] gives, from `row` of the whole stack on.
    #[doc(hidden)]
    pub fn decode_rows(&self, row: usize, values: &mut [f32]) -> Result<()> {
        let layout = MatRef::from(self).layout();
        let (batch, k, n) = (layout.batch(), layout.rows(), layout.cols());
        let is_readable = match &self.0 {
            Form::Packed(it, _) => it.device.library().features().contains(Features::STACKED),
            _ => true,
        };
        if layout.outer_batch() != 1 || (batch != 1 && !is_readable) {
            return Err(Error::invalid(format!("only one matrix can be decoded, not {layout}")));
        }
        if MatRef::from(self).dtype().is_complex() {
            return Err(Error::invalid("complex weights cannot be decoded to f32"));
        }
        let (count, left) = (values.len(), (batch * n).checked_sub(row));
        if left.is_none_or(|rows| count > rows * k) || !count.is_multiple_of(k) {
            return Err(Error::invalid(format!("{layout} lacks {count} values from row {row} on")));
        }
        float_mode::with_default(|| match &self.0 {
            Form::Packed(packed, _) => packed.read(row, values),
            Form::Quantised(weights) => weights.decode(row, values),
            Form::Resident(resident) => {
                let mut copy = Dense::new(resident.view().dtype(), [1, batch, n, k])?;
                let Operand { first, dtype, layout, .. } = copy.operand();
                let view =
                    View { first, dtype, layout: layout.t(), place: Place::Host, raw: false };
                resident.copy_to(MatMut::wrap(view))?;
                (row * k..).zip(values).for_each(|(index, it)| *it = copy.get(index) as f32);
                Ok(())
            }
        })
    }
}

impl Device {
    /// Writes whole columns of packed weights, from column `first` of the whole stack on.
    ///
    /// # Safety
    ///
    /// `handle` is that of live weights which this device has packed.
    pub(super) unsafe fn read_packed(
        self,
        handle: abi::Handle,
        first: usize,
        values: &mut [f32],
    ) -> Result<()> {
        let (to, count) = (values.as_mut_ptr(), values.len() as u64);
        let missing = || Error::unsupported(format!("{self}: cannot read packed weights back"));
        let read = self.table().packed_read.ok_or_else(missing)?;
        // SAFETY: the engine and the handle are this table's, and the values are whole columns.
        call(self.name(), |text| unsafe {
            read(self.engine(), handle, first as u64, to, count, text)
        })
    }
}

impl Packed {
    fn read(&self, first: usize, values: &mut [f32]) -> Result<()> {
        // SAFETY: the handle is this device's, and lives as long as `self`.
        unsafe { self.device.read_packed(self.handle.0, first, values) }
    }
}

impl Quantised {
    pub(super) fn is_packed(&self) -> bool {
        matches!(self.store, Store::Packed(_))
    }

    /// Writes whole rows of the n×k weights, from row `first` of the whole stack on.
    pub(super) fn decode(&self, first: usize, values: &mut [f32]) -> Result<()> {
        match &self.store {
            Store::Packed(packed) => packed.read(first, values),
            Store::Host(copy) => Reader::new(copy)?.decode(first, values),
        }
    }
}

impl<'a, T> From<&'a Weights<T>> for MatRef<'a, T> {
    #[inline]
    fn from(weights: &'a Weights<T>) -> Self {
        match &weights.0 {
            Form::Resident(matrix) => matrix.view(),
            Form::Packed(Packed { device, handle, dtype, layout }, _) => MatRef::wrap(View {
                first: handle.0.cast(),
                dtype: *dtype,
                layout: *layout,
                place: Place::Packed(*device, layout),
                raw: false,
            }),
            Form::Quantised(weights) => MatRef::wrap(View {
                first: match &weights.store {
                    Store::Packed(packed) => packed.handle.0.cast(),
                    Store::Host(_) => std::ptr::null_mut(),
                },
                dtype: DType::F32,
                layout: weights.layout,
                place: Place::Quantised(weights.device, weights),
                raw: false,
            }),
        }
    }
}

impl Drop for Packed {
    fn drop(&mut self) {
        if let Some(destroy) = self.device.table().packed_destroy {
            // SAFETY: the handle is this table's, and this is its last use.
            unsafe { destroy(self.handle.0) };
        }
    }
}
