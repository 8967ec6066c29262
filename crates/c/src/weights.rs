//! Packed and quantised weights.

use std::ffi::c_char;

use crossgemm::formats::{Checkpoint, Weight};
use crossgemm::{DType, Device, Error, Layout, MatMut, MatRef, Matrix, Result};
use crossgemm_api::abi::Status;

use crate::abi::{Tensor, WeightsInfo};
use crate::arguments::{self, characters, destroy, null, read, slot, text, writer};
use crate::device::chosen;
use crate::failure::guard;
use crate::operands::{Home, named_device};

/// A `crossgemm_weights`.
pub struct Weights {
    packed: crossgemm::Weights,
    format: String,
    device: Device,
}

impl Weights {
    /// Packs `weight`, which is rounded to `dtype` if it is dense.
    fn new(weight: &Weight, dtype: Option<DType>, device: Device) -> Result<Self> {
        let dtype = dtype.or(weight.dtype()).unwrap_or(DType::F32);
        let format = if weight.dtype().is_some() { dtype.name() } else { weight.format() };
        Ok(Self { packed: weight.pack_as(device, dtype)?, format: format.to_owned(), device })
    }

    /// Packs n×k matrices in host memory as they are.
    fn dense(view: MatRef, device: Device) -> Result<Self> {
        Ok(Self { packed: device.pack(view.t())?, format: view.dtype().to_string(), device })
    }

    /// The k×n right operand.
    pub fn view(&self) -> MatRef<'_> {
        MatRef::from(&self.packed)
    }

    /// The matrices, n and k.
    fn shape(&self) -> [usize; 3] {
        let layout = self.view().layout();
        [layout.batch(), layout.cols(), layout.rows()]
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn crossgemm_weights_load(
    device: *const c_char,
    path: *const c_char,
    name: *const c_char,
    dtype: u32,
    weights: *mut *mut Weights,
) -> Status {
    // SAFETY: the caller's promise, which includes that the files do not change during the call.
    guard(|| unsafe {
        let (weights, path) = (slot(weights, "weights")?, arguments::path(path)?);
        let name = text(name, "name")?.ok_or_else(|| null("name"))?;
        let dtype = (dtype != 0).then(|| arguments::dtype(dtype)).transpose()?;
        let loaded = Weights::new(&Checkpoint::open(path)?.weight(name)?, dtype, chosen(device)?)?;
        *weights = Box::into_raw(Box::new(loaded));
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn crossgemm_weights_pack(
    device: *const c_char,
    dense: *const Tensor,
    format: *const c_char,
    weights: *mut *mut Weights,
) -> Status {
    // SAFETY: the caller's promise.
    guard(|| unsafe {
        let weights = slot(weights, "weights")?;
        let packed = pack(Home(named_device(device)?), dense, text(format, "format")?)?;
        *weights = Box::into_raw(Box::new(packed));
        Ok(())
    })
}

unsafe fn pack(home: Home, dense: *const Tensor, format: Option<&str>) -> Result<Weights> {
    // SAFETY: the caller's promise.
    let (tensor, view) = unsafe { (read(dense, "dense")?, home.input(dense, "dense")?) };
    let (dtype, layout, device) = (view.dtype(), view.layout(), home.gemm().device()?);
    if !(2..=3).contains(&tensor.rank) {
        return Err(Error::invalid("`dense` must be an n×k matrix, or experts×n×k"));
    }
    let format = format.filter(|&format| format != dtype.name());
    if format.is_none() && view.device().is_none() {
        return Weights::dense(view, device);
    }

    // The rest takes whole rows in host memory.
    let shape = &tensor.shape[..tensor.rank];
    let mut rows = Layout::row_major(layout.rows(), layout.cols());
    if tensor.rank == 3 {
        rows = rows.stacked(layout.batch());
    }
    // The size of every view fits the address space.
    let len = if layout.is_empty() { 0 } else { shape.iter().product::<usize>() * dtype.size() };
    let mut copy;
    let bytes = if view.device().is_none() && layout == rows && len > 0 {
        // SAFETY: these are exactly the view's elements.
        unsafe { std::slice::from_raw_parts(tensor.data.cast(), len) }
    } else {
        // Words of 8 bytes are aligned for any element.
        copy = Matrix::<f64>::zeros(1, len.div_ceil(8))?;
        let bytes = &mut bytemuck::cast_slice_mut(copy.as_mut_slice())[..len];
        device.copy(view, MatMut::from_bytes(bytes, dtype, 0, rows)?)?;
        &*bytes
    };
    match format {
        Some(format) => {
            Weights::new(&Weight::from_bytes(bytes, dtype, shape)?.quantise(format)?, None, device)
        }
        None => Weights::dense(MatRef::from_bytes(bytes, dtype, 0, rows)?, device),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn crossgemm_weights_describe(
    weights: *const Weights,
    info: *mut WeightsInfo,
) -> Status {
    guard(|| {
        // SAFETY: the caller's promise.
        let (weights, write) = unsafe { (weights.as_ref(), writer(info, "info")?) };
        let weights = weights.ok_or_else(|| null("weights"))?;
        let ([experts, n, k], bytes) = (weights.shape(), weights.packed.bytes());
        let (format, device) = (characters(&weights.format), characters(weights.device.name()));
        write(WeightsInfo { size: 0, experts, n, k, bytes, format, device });
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn crossgemm_weights_decode(
    weights: *const Weights,
    values: *mut f32,
    count: usize,
) -> Status {
    guard(|| {
        // SAFETY: the caller's promise.
        let weights = unsafe { weights.as_ref() }.ok_or_else(|| null("weights"))?;
        let [experts, n, k] = weights.shape();
        if count != experts.saturating_mul(n).saturating_mul(k) {
            let message = format!("`count` is {count}, but the weights are {experts}×{n}×{k}");
            return Err(Error::invalid(message));
        }
        if count == 0 {
            return Ok(());
        }
        if values.is_null() || !values.is_aligned() {
            return Err(Error::invalid("`values` is NULL, or not aligned for a float"));
        }
        // SAFETY: there is room for `count` values, which are set before they are borrowed.
        let values = unsafe {
            values.write_bytes(0, count);
            std::slice::from_raw_parts_mut(values, count)
        };
        weights.packed.decode_rows(0, values)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn crossgemm_weights_destroy(weights: *mut Weights) {
    // SAFETY: they are null or from this library, and this is their last use.
    unsafe { destroy(weights) }
}
