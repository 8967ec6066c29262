//! Host memory for what the front end does in a back end's stead.

use half::{bf16, f16};

use super::{Device, gate};
use crate::backend::{Memory, Operand, Spec};
use crate::strided::{self, Strides};
use crate::{DType, Error, ErrorKind, Layout, Result};

/// Dense matrices in host memory.
pub(super) struct Dense {
    dtype: DType,
    pub shape: [usize; 4],
    words: Vec<u64>,
}

impl Dense {
    pub fn new(dtype: DType, shape: [usize; 4]) -> Result<Self> {
        let bytes = shape.into_iter().fold(dtype.size(), usize::saturating_mul);
        let words = bytemuck::try_zeroed_vec(bytes.div_ceil(8)).map_err(|()| {
            Error::new(
                ErrorKind::OutOfMemory,
                format!("no host memory for {bytes} bytes of scratch"),
            )
        })?;
        Ok(Self { dtype, shape, words })
    }

    /// A copy of an operand with one batch axis.
    ///
    /// # Safety
    ///
    /// As for [`copy`].
    pub unsafe fn fetch(device: Device, call: &Spec, operand: Operand) -> Result<Self> {
        let mut dense = Self::new(operand.dtype, operand.layout.shape)?;
        // SAFETY: the caller's promise, and the copy has the operand's type and shape.
        unsafe { copy(device, call, operand, dense.operand()) }.map(|()| dense)
    }

    pub fn operand(&mut self) -> Operand {
        let layout = Layout { shape: self.shape, strides: strided::dense(self.shape) };
        Operand::new(self.dtype, layout).at(self.words.as_mut_ptr().cast(), Memory::Host)
    }

    #[inline]
    pub fn get(&self, index: usize) -> f64 {
        match self.dtype {
            DType::F16 => bytemuck::cast_slice::<_, f16>(&self.words)[index].to_f32().into(),
            DType::BF16 => bytemuck::cast_slice::<_, bf16>(&self.words)[index].to_f32().into(),
            DType::F32 => bytemuck::cast_slice::<_, f32>(&self.words)[index].into(),
            DType::F64 => f64::from_bits(self.words[index]),
            DType::I8 => bytemuck::cast_slice::<_, i8>(&self.words)[index].into(),
            DType::I32 => bytemuck::cast_slice::<_, i32>(&self.words)[index].into(),
        }
    }

    /// Rounds as an accumulator is rounded. A zero loses its sign, as it may in a copy by a device.
    #[inline]
    pub fn set(&mut self, index: usize, value: f64) {
        fn put<T: bytemuck::Pod + PartialEq>(words: &mut [u64], index: usize, value: T) {
            let value = if value == T::zeroed() { T::zeroed() } else { value };
            bytemuck::cast_slice_mut(words)[index] = value;
        }
        match self.dtype {
            DType::F16 => put(&mut self.words, index, f16::from_f32(value as f32)),
            DType::BF16 => put(&mut self.words, index, bf16::from_f32(value as f32)),
            DType::F32 => put(&mut self.words, index, value as f32),
            DType::F64 => put(&mut self.words, index, value),
            DType::I8 | DType::I32 => unreachable!("no i8 product is composed"),
        }
    }
}

/// Copies between operands of one type and shape, with one batch axis. The table has no way to copy
/// at a caller's own device address, but every back end can multiply by one.
///
/// # Safety
///
/// One operand is scratch memory. The other is of `call`, for which all that a `Problem` proves holds
/// on `device`.
pub(super) unsafe fn copy(device: Device, call: &Spec, from: Operand, to: Operand) -> Result<()> {
    if from.memory == Memory::Host && to.memory == Memory::Host {
        let (shape, size) = (from.layout.shape, from.dtype.size());
        let walk = Strides { shape, from: from.layout.strides, to: to.layout.strides };
        // SAFETY: the caller's promise.
        unsafe { walk.copy(size, walk.all(), from.first, to.first) };
        return Ok(());
    }
    let mut one = Dense::new(from.dtype, [1; 4])?;
    one.set(0, 1.0);
    // Each row becomes a matrix of one column.
    let columns = |mut operand: Operand| {
        operand.layout.shape.rotate_left(1);
        operand.layout.strides.rotate_left(1);
        operand
    };
    let product = Spec::from_operands(columns(from), one.operand(), columns(to))?;
    let product = product.with_stream(call.stream()).with_threads(call.threads());
    // SAFETY: the caller's promise. With a host operand, the call is done when it returns.
    gate::folded_first(&product, |product| unsafe { device.multiply(product) }).map(drop)
}
