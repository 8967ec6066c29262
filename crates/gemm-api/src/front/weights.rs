//! Right operands that are prepared once and multiplied many times.

use std::marker::PhantomData;

use super::call::{SendHandle, call, if_supported};
use super::{Device, DeviceMatrix, aligned};
use crate::backend::{Features, Memory, Operand, Spec};
use crate::view::{Place, View};
use crate::{DType, Dynamic, Layout, MatRef, Result};

/// A k×n right operand on a device, in the form that multiplies fastest there.
#[derive(Debug)]
pub struct Weights<T = Dynamic>(Form<T>);

#[derive(Debug)]
enum Form<T> {
    Packed(Packed, PhantomData<T>),
    Resident(DeviceMatrix<T>),
}

#[derive(Debug)]
struct Packed {
    device: Device,
    handle: SendHandle,
    dtype: DType,
    layout: Layout,
}

impl Device {
    /// Prepares a host matrix for use as B in many products. Pass `w.t()` for weights stored n×k.
    pub fn pack<'a, T: 'a>(self, b: impl Into<MatRef<'a, T>>) -> Result<Weights<T>> {
        let b = b.into();
        let (dtype, layout) = (b.dtype(), b.layout());
        b.0.require_host()?;
        let packable = !layout.is_empty() && layout.outer_batch() == 1;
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
                // These strides mark the view as whole: no transpose or slice of it has them all.
                let layout =
                    Layout::strided(layout.rows(), layout.cols(), 0, 1).batched(layout.batch(), 1);
                let packed = Packed { device: self, handle: SendHandle(handle), dtype, layout };
                return Ok(Weights(Form::Packed(packed, PhantomData)));
            }
        }
        self.upload(b).map(Form::Resident).map(Weights)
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
