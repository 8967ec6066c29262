//! Operands in host memory, surrounded by guards.

use std::ops::Range;

use crossgemm_api::{
    DType, Layout, MatMut, MatRef, Matrix, Result, bf16, c128, f8e4m3, f8e5m2, f16,
};

use crate::placement::Spacing;

/// Guards are whole multiples of this many bytes, so that they leave alignment as it is.
const ALIGNMENT: usize = 256;

const _: () = assert!(DType::ALL.len() == 10, "give the new type an arm in the matches below");

/// The bits of `value`, rounded as an accumulator is rounded to `dtype`.
pub(crate) fn encode(dtype: DType, value: f64) -> u64 {
    match dtype {
        DType::F16 => f16::from_f32(value as f32).to_bits().into(),
        DType::BF16 => bf16::from_f32(value as f32).to_bits().into(),
        DType::F32 => (value as f32).to_bits().into(),
        DType::I8 => (value as i8 as u8).into(),
        DType::I32 => (value as i32 as u32).into(),
        DType::F64 => value.to_bits(),
        DType::F8E4M3 | DType::F8E5M2 if value.is_nan() => 0x7f,
        // Cases give only values that FP8 holds, and the codes of magnitudes rise with them.
        DType::F8E4M3 | DType::F8E5M2 => {
            let codes: [u8; 0x7f] = std::array::from_fn(|code| code as u8);
            let code = codes.partition_point(|&code| decode(dtype, code.into()) < value.abs());
            code as u64 | u64::from(value < 0.0) << 7
        }
        _ => unreachable!(),
    }
}

pub(crate) fn decode(dtype: DType, bits: u64) -> f64 {
    match dtype {
        DType::F16 => f16::from_bits(bits as u16).to_f32().into(),
        DType::BF16 => bf16::from_bits(bits as u16).to_f32().into(),
        DType::F32 => f32::from_bits(bits as u32).into(),
        DType::I8 => (bits as i8).into(),
        DType::I32 => (bits as i32).into(),
        DType::F64 => f64::from_bits(bits),
        DType::F8E4M3 => f8e4m3::from_bits(bits as u8).to_f32().into(),
        DType::F8E5M2 => f8e5m2::from_bits(bits as u8).to_f32().into(),
        _ => unreachable!(),
    }
}

pub(crate) fn round(dtype: DType, value: f64) -> f64 {
    decode(dtype, encode(dtype, value))
}

/// A signalling NaN, which any arithmetic changes; for integers, a large odd number.
pub(crate) fn guard(dtype: DType) -> u64 {
    match dtype {
        DType::F16 => 0x7d5a,
        DType::BF16 => 0x7fa5,
        DType::F32 | DType::I32 => 0x7fa5_5aa5,
        DType::I8 => 0x65,
        DType::F8E4M3 | DType::F8E5M2 => 0x7f,
        DType::F64 => 0x7ff5_5aa5_5aa5_5aa5,
        _ => unreachable!(),
    }
}

/// One operand within its allocation.
pub(crate) struct Buffer {
    pub dtype: DType,
    pub layout: Layout,
    /// The index of element (0, 0, 0).
    pub offset: usize,
    /// Elements in all, guards included.
    pub len: usize,
    storage: Vec<i8>,
    start: usize,
}

impl Buffer {
    /// A buffer of nothing but guards, or an error if there is no memory for it.
    pub fn guarded(dtype: DType, layout: Layout, spacing: Spacing) -> Result<Self> {
        let span = layout.span().expect("every case fits the address space");
        let pitch = layout.row_stride().unsigned_abs().max(layout.col_stride().unsigned_abs());
        let margin = match spacing {
            Spacing::Bare => 0,
            _ => (4 * pitch + 1).min(1 << 16).next_multiple_of(ALIGNMENT / dtype.size()),
        };
        let before = margin + usize::from(spacing == Spacing::Shifted);
        let (offset, len) = (before + span.start.unsigned_abs(), before + span.len() + margin);
        let mut buffer = Self::zeroed(dtype, layout, offset, len)?;
        let block = len.min(1024);
        let parts = block * dtype.size() / dtype.real().size();
        (0..parts).for_each(|index| buffer.set(index, guard(dtype.real())));
        let (block, rest) = buffer.bytes_mut().split_at_mut(block * dtype.size());
        for chunk in rest.chunks_mut(block.len().max(1)) {
            chunk.copy_from_slice(&block[..chunk.len()]);
        }
        Ok(buffer)
    }

    fn zeroed(dtype: DType, layout: Layout, offset: usize, len: usize) -> Result<Self> {
        let storage = Matrix::<i8>::zeros(1, len * dtype.size() + ALIGNMENT)?.into_vec();
        let start = storage.as_ptr().addr().wrapping_neg() % ALIGNMENT;
        Ok(Self { dtype, layout, offset, len, storage, start })
    }

    pub fn try_clone(&self) -> Result<Self> {
        let mut copy = Self::zeroed(self.dtype, self.layout, self.offset, self.len)?;
        copy.bytes_mut().copy_from_slice(self.bytes());
        Ok(copy)
    }

    /// Sets the operand's elements.
    pub fn filled(mut self, value: impl Fn(usize, usize, usize) -> f64) -> Self {
        let Self { layout, offset, dtype, .. } = self;
        visit(layout, offset, |[item, row, col], index| {
            self.set(index, encode(dtype, value(item, row, col)));
        });
        self
    }

    pub fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(&self.storage[self.start..][..self.len * self.dtype.size()])
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        bytemuck::cast_slice_mut(&mut self.storage[self.start..][..self.len * self.dtype.size()])
    }

    /// The bits of a real number. A complex element counts as two of them.
    #[inline]
    pub fn get(&self, index: usize) -> u64 {
        let size = self.dtype.real().size();
        let bytes = &self.storage[self.start + index * size..];
        fn read<T: bytemuck::Pod + Into<u64>>(bytes: &[i8]) -> u64 {
            bytemuck::pod_read_unaligned::<T>(bytemuck::cast_slice(&bytes[..size_of::<T>()])).into()
        }
        match size {
            1 => read::<u8>(bytes),
            2 => read::<u16>(bytes),
            4 => read::<u32>(bytes),
            _ => read::<u64>(bytes),
        }
    }

    pub fn set_complex(&mut self, index: usize, value: c128) {
        self.set(2 * index, encode(self.dtype.real(), value.re));
        self.set(2 * index + 1, encode(self.dtype.real(), value.im));
    }

    #[inline]
    fn set(&mut self, index: usize, bits: u64) {
        let size = self.dtype.real().size();
        let bytes: &mut [u8] =
            bytemuck::cast_slice_mut(&mut self.storage[self.start + index * size..][..size]);
        match size {
            1 => bytes[0] = bits as u8,
            2 => bytes.copy_from_slice(&(bits as u16).to_ne_bytes()),
            4 => bytes.copy_from_slice(&(bits as u32).to_ne_bytes()),
            _ => bytes.copy_from_slice(&bits.to_ne_bytes()),
        }
    }

    /// The operand.
    pub fn view(&self) -> Result<MatRef<'_>> {
        MatRef::from_bytes(self.bytes(), self.dtype, self.offset, self.layout)
    }

    pub fn view_mut(&mut self) -> Result<MatMut<'_>> {
        let Self { dtype, offset, layout, .. } = *self;
        MatMut::from_bytes(self.bytes_mut(), dtype, offset, layout)
    }

    /// The operand and its guards as one row.
    pub fn whole(&self) -> Result<MatRef<'_>> {
        MatRef::from_bytes(self.bytes(), self.dtype, 0, Layout::row_major(1, self.len))
    }

    pub fn whole_mut(&mut self) -> Result<MatMut<'_>> {
        let Self { dtype, len, .. } = *self;
        MatMut::from_bytes(self.bytes_mut(), dtype, 0, Layout::row_major(1, len))
    }
}

/// Part `part` of `0..len` cut into `parts`.
pub(crate) fn share(len: usize, part: usize, parts: usize) -> Range<usize> {
    len * part / parts..len * (part + 1) / parts
}

/// Calls `each` with the position and index of every element, the nearest in memory first. Items
/// are counted through both batch axes.
#[inline]
pub(crate) fn visit(layout: Layout, offset: usize, each: impl FnMut([usize; 3], usize)) {
    visit_part(layout, offset, [0, 1], each);
}

/// Like [`visit`], for one [`share`] of the lines.
#[inline]
pub(crate) fn visit_part(
    layout: Layout,
    offset: usize,
    [part, parts]: [usize; 2],
    mut each: impl FnMut([usize; 3], usize),
) {
    let by_columns = layout.row_stride().abs() < layout.col_stride().abs();
    let lines = if by_columns { layout.t() } else { layout };
    for number in share(lines.outer_batch() * lines.batch() * lines.rows(), part, parts) {
        let (item, line) = (number / lines.rows(), number % lines.rows());
        let first = (item / lines.batch()) as isize * lines.outer_stride()
            + (item % lines.batch()) as isize * lines.batch_stride()
            + line as isize * lines.row_stride();
        for at in 0..lines.cols() {
            let index = offset.wrapping_add_signed(first + at as isize * lines.col_stride());
            each(if by_columns { [item, at, line] } else { [item, line, at] }, index);
        }
    }
}
