//! Host memory for what the front end does in a back end's stead.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::{Device, gate};
use crate::backend::{Memory, Operand, Spec};
use crate::strided::{self, Strides};
use crate::{DType, Error, ErrorKind, Layout, Result, f8e4m3, f8e5m2};

/// Dense matrices in host memory.
pub(super) struct Dense {
    pub dtype: DType,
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
        let size = operand.dtype.size();
        if operand.memory == Memory::Host || (size > 1 && operand.dtype != DType::I32) {
            // SAFETY: the caller's promise, and the copy has the operand's type and shape.
            return unsafe { copy(device, call, operand, dense.operand()) }.map(|()| dense);
        }
        // No product keeps these types, but one of i8 widens each of their bytes.
        let (mut bytes, mut wide) = (operand, Self::new(DType::I32, dense.shape)?);
        bytes.dtype = DType::I8;
        bytes.layout.strides = bytes.layout.strides.map(|it| it.wrapping_mul(size as isize));
        for byte in 0..size {
            let from = bytes.at(bytes.first.wrapping_add(byte), bytes.memory);
            // SAFETY: the caller's promise covers each byte of the operand.
            unsafe { copy(device, call, from, wide.operand())? };
            let places = dense.as_mut_slice::<u8>().iter_mut().skip(byte).step_by(size);
            places.zip(wide.as_slice::<i32>()).for_each(|(to, &from)| *to = from as u8);
        }
        Ok(dense)
    }

    /// The elements, as a type of their size.
    pub fn as_slice<T: bytemuck::Pod>(&self) -> &[T] {
        let bytes = self.shape.iter().product::<usize>() * self.dtype.size();
        &bytemuck::cast_slice(&self.words)[..bytes / size_of::<T>()]
    }

    pub fn as_mut_slice<T: bytemuck::Pod>(&mut self) -> &mut [T] {
        let len = self.as_slice::<T>().len();
        &mut bytemuck::cast_slice_mut(&mut self.words)[..len]
    }

    /// A matrix of these rows.
    pub fn gather(&self, rows: impl ExactSizeIterator<Item = usize>) -> Result<Self> {
        let mut gathered = Self::new(self.dtype, [1, 1, rows.len(), self.shape[3]])?;
        let bytes = self.shape[3] * self.dtype.size();
        for (to, row) in gathered.as_mut_slice::<u8>().chunks_mut(bytes.max(1)).zip(rows) {
            to.copy_from_slice(&self.as_slice()[row * bytes..][..bytes]);
        }
        Ok(gathered)
    }

    /// [`Dense::get`] for a whole row of f16, bf16 or f32.
    pub fn read_row(&self, row: usize, values: &mut [f32]) {
        let own = row * values.len()..(row + 1) * values.len();
        match self.dtype {
            DType::F16 => self.as_slice::<f16>()[own].convert_to_f32_slice(values),
            DType::BF16 => self.as_slice::<bf16>()[own].convert_to_f32_slice(values),
            _ => values.copy_from_slice(&self.as_slice()[own]),
        }
    }

    /// The reverse, with rounding.
    pub fn write_row(&mut self, row: usize, values: &[f32]) {
        let own = row * values.len()..(row + 1) * values.len();
        match self.dtype {
            DType::F16 => self.as_mut_slice::<f16>()[own].convert_from_f32_slice(values),
            DType::BF16 => self.as_mut_slice::<bf16>()[own].convert_from_f32_slice(values),
            _ => self.as_mut_slice()[own].copy_from_slice(values),
        }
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
            DType::F8E4M3 => bytemuck::cast_slice::<_, f8e4m3>(&self.words)[index].to_f32().into(),
            DType::F8E5M2 => bytemuck::cast_slice::<_, f8e5m2>(&self.words)[index].to_f32().into(),
            DType::C64 | DType::C128 => unreachable!("complex calls are real ones by now"),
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
            DType::I8 => put(&mut self.words, index, value as i8),
            DType::I32 => put(&mut self.words, index, value as i32),
            DType::F8E4M3 | DType::F8E5M2 => unreachable!("FP8 is no output"),
            DType::C64 | DType::C128 => unreachable!("complex calls are real ones by now"),
        }
    }
}

/// Copies between operands of one type and shape, with one batch axis. The table has no way to copy
/// between the host and a caller's own device address, but every back end can multiply by one.
///
/// # Safety
///
/// One operand is scratch memory. The other is of `call`, for which all that a `Problem` proves holds
/// on `device`.
pub(super) unsafe fn copy(device: Device, call: &Spec, from: Operand, to: Operand) -> Result<()> {
    if from.layout.is_empty() {
        return Ok(());
    }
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
