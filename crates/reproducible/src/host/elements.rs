//! Reading and writing runs of elements as f64.

use crossgemm_api::{DType, bf16, f16};

use crate::Array;

/// The axis along which a run goes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Axis {
    Rows = 1,
    Columns = 2,
}

impl Array {
    /// Reads the elements from `start` on.
    ///
    /// # Safety
    ///
    /// They can be read. They need not be aligned.
    #[inline(always)]
    pub(super) unsafe fn load(&self, mut start: [usize; 3], axis: Axis, mut values: &mut [f64]) {
        let step = self.strides()[axis as usize];
        while !values.is_empty() {
            let even = if axis == Axis::Rows { self.even_rows(start[1]) } else { usize::MAX };
            let (part, rest) = values.split_at_mut(even.min(values.len()));
            let first = self.at(start);
            // SAFETY: the caller's promise, and the part is evenly spaced.
            unsafe {
                match self.dtype() {
                    DType::F16 => read(first, step, part, |bits| widen_f16(bits).into()),
                    DType::BF16 => read(first, step, part, |bits| widen_bf16(bits).into()),
                    DType::F32 => read(first, step, part, |value: f32| value.into()),
                    DType::F64 => read(first, step, part, |value: f64| value),
                    _ => unreachable!("a plan has only these types"),
                }
            }
            start[axis as usize] += part.len();
            values = rest;
        }
    }

    /// Rounds and writes part of a row. Every NaN becomes the positive quiet one with no payload.
    ///
    /// # Safety
    ///
    /// The elements can be written.
    #[inline(always)]
    pub(super) unsafe fn store(&self, start: [usize; 3], values: &[f64]) {
        let (first, step) = (self.at(start), self.strides()[2]);
        // SAFETY: the caller's promise.
        unsafe {
            match self.dtype() {
                DType::F16 => write(first, step, values, 0x7e00, |value| {
                    f16::from_f32(round_to_odd(value)).to_bits()
                }),
                DType::BF16 => write(first, step, values, 0x7fc0, |value| {
                    bf16::from_f32(round_to_odd(value)).to_bits()
                }),
                DType::F32 => write(first, step, values, 0x7fc0 << 16, |x| (x as f32).to_bits()),
                DType::F64 => write(first, step, values, 0x7ff8 << 48, f64::to_bits),
                _ => unreachable!("a plan has only these types"),
            }
        }
    }
}

#[inline(always)]
unsafe fn read<T: Copy>(first: *mut u8, step: isize, values: &mut [f64], widen: impl Fn(T) -> f64) {
    let (first, values) = (first.cast::<T>(), values.iter_mut().enumerate());
    // SAFETY: the caller's promise. The first loop is the one that becomes vector code.
    unsafe {
        if step == 1 {
            for (index, value) in values {
                *value = widen(first.add(index).read_unaligned());
            }
        } else {
            for (index, value) in values {
                *value = widen(first.offset(step * index as isize).read_unaligned());
            }
        }
    }
}

#[inline(always)]
unsafe fn write<T: Copy>(
    first: *mut u8,
    step: isize,
    values: &[f64],
    nan: T,
    narrow: impl Fn(f64) -> T,
) {
    let (first, values) = (first.cast::<T>(), values.iter().copied().enumerate());
    let narrow = |value: f64| if value.is_nan() { nan } else { narrow(value) };
    // SAFETY: the caller's promise. The first loop is the one that becomes vector code.
    unsafe {
        if step == 1 {
            for (index, value) in values {
                *first.add(index) = narrow(value);
            }
        } else {
            for (index, value) in values {
                *first.offset(step * index as isize) = narrow(value);
            }
        }
    }
}

/// Unlike the conversions of `half`, these two become vector code.
#[inline(always)]
fn widen_bf16(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

#[inline(always)]
fn widen_f16(bits: u16) -> f32 {
    let (sign, magnitude) = (u32::from(bits & 0x8000) << 16, u32::from(bits & 0x7fff));
    let subnormal = (magnitude as i32 as f32 / 16_777_216.0).to_bits();
    let normal = (magnitude << 13) + if magnitude < 0x7c00 { 112 << 23 } else { 224 << 23 };
    f32::from_bits(sign | if magnitude < 0x400 { subnormal } else { normal })
}

/// Cuts to f32 and marks an inexact result in its last bit. Rounding that to a 16-bit type gives
/// what rounding `value` itself would.
#[inline(always)]
fn round_to_odd(value: f64) -> f32 {
    let nearest = value as f32;
    let (size, wanted) = (f64::from(nearest).abs(), value.abs());
    f32::from_bits((nearest.to_bits() - u32::from(size > wanted)) | u32::from(size != wanted))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_f16_widens_to_its_value() {
        for bits in 0..=u16::MAX {
            let (got, wanted) = (widen_f16(bits), f16::from_bits(bits).to_f32());
            assert!(got.to_bits() == wanted.to_bits() || (got.is_nan() && wanted.is_nan()));
        }
    }
}
