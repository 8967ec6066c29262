//! Changing the type of a run of elements.

use std::ops::Range;

use bytemuck::{Pod, bytes_of, pod_read_unaligned};
use crossgemm_api::{DType, Error, Result, f8e4m3, f8e5m2};
use half::{bf16, f16};

use crate::Stored;

/// Elements that pass through f64 at a time.
const CHUNK: usize = 256;

/// Converts the little-endian elements of `source`, and puts them `step` elements apart in
/// `target`. Floats are rounded once, to nearest; a value that an integer cannot hold is an error.
pub(crate) fn convert(
    source: &[u8],
    from: Stored,
    target: &mut [u8],
    to: DType,
    step: usize,
) -> Result<()> {
    if from.dtype() == Some(to) {
        match to.size() {
            _ if step == 1 => target[..source.len()].copy_from_slice(source),
            1 => scatter(elements::<u8>(source), target, step),
            2 => scatter(elements::<u16>(source), target, step),
            4 => scatter(elements::<u32>(source), target, step),
            8 => scatter(elements::<u64>(source), target, step),
            _ => scatter(elements::<u128>(source), target, step),
        }
        return Ok(());
    }
    if from.is_complex() || to.is_complex() {
        return convert_complex(source, from, target, to, step);
    }
    let mut values = [0f64; CHUNK];
    for (index, source) in source.chunks(CHUNK * from.size()).enumerate() {
        let values = &mut values[..source.len() / from.size()];
        decode(source, from, values);
        encode(values, &mut target[index * CHUNK * step * to.size()..], to, step)?;
    }
    Ok(())
}

/// [`convert`], where either type is complex. No imaginary part is dropped.
fn convert_complex(
    source: &[u8],
    from: Stored,
    target: &mut [u8],
    to: DType,
    step: usize,
) -> Result<()> {
    if !to.is_complex() {
        return Err(Error::invalid(format!("holds complex numbers, which {to} cannot")));
    }
    let parts = from.size() / from.real().size();
    let (mut both, mut one) = ([0f64; 2 * CHUNK], [0f64; CHUNK]);
    for (index, source) in source.chunks(CHUNK * from.size()).enumerate() {
        let count = source.len() / from.size();
        decode(source, from.real(), &mut both[..parts * count]);
        for part in 0..2 {
            let given = both.chunks(parts).map(|number| number.get(part).map_or(0.0, |&it| it));
            one.iter_mut().zip(given).for_each(|(value, given)| *value = given);
            let first = index * CHUNK * step * to.size() + part * to.real().size();
            encode(&one[..count], &mut target[first..], to.real(), 2 * step)?;
        }
    }
    Ok(())
}

/// Rounds each of `values` once, to the dense elements of `target`.
pub fn round_into(values: &[f64], target: &mut [u8], dtype: DType) -> Result<()> {
    encode(values, target, dtype, 1)
}

/// Whether rounding to `dtype` changes none of `values`.
pub(crate) fn holds(dtype: DType, values: &[f64]) -> Result<bool> {
    let (mut narrow, mut back) = (vec![0; values.len() * dtype.size()], values.to_vec());
    round_into(values, &mut narrow, dtype)?;
    decode(&narrow, Stored::Native(dtype), &mut back);
    Ok(values.iter().zip(back).all(|(&value, back)| value == back || value.is_nan()))
}

/// Replaces each integer by these `bits` of its magnitude, shifted down and with its sign.
pub(crate) fn keep_bits(elements: &mut [u8], stored: Stored, bits: &Range<u32>) {
    for element in elements.chunks_exact_mut(stored.size()) {
        let value = stored.integer(element);
        let digit = value.signum() * ((value.abs() & ((1 << bits.end) - 1)) >> bits.start);
        element.copy_from_slice(&digit.to_le_bytes()[..stored.size()]);
    }
}

fn elements<T: Pod>(bytes: &[u8]) -> impl Iterator<Item = T> {
    bytes.chunks_exact(size_of::<T>()).map(pod_read_unaligned)
}

fn scatter<T: Pod>(values: impl Iterator<Item = T>, target: &mut [u8], step: usize) {
    let put = |(slot, value): (&mut [u8], T)| {
        slot[..size_of::<T>()].copy_from_slice(bytes_of(&value));
    };
    if step == 1 {
        target.chunks_exact_mut(size_of::<T>()).zip(values).for_each(put);
    } else {
        target.chunks_mut(step * size_of::<T>()).zip(values).for_each(put);
    }
}

fn decode(source: &[u8], from: Stored, values: &mut [f64]) {
    fn each<T: Pod>(source: &[u8], values: &mut [f64], widen: impl Fn(T) -> f64) {
        values.iter_mut().zip(elements(source)).for_each(|(value, x)| *value = widen(x));
    }
    match from {
        Stored::Native(DType::F16) => each(source, values, f16::to_f64),
        Stored::Native(DType::BF16) | Stored::Untyped => each(source, values, bf16::to_f64),
        Stored::Native(DType::F32) => each(source, values, |x: f32| x.into()),
        Stored::Native(DType::F64) => each(source, values, |x: f64| x),
        Stored::Native(DType::F8E4M3) => each(source, values, |x: f8e4m3| x.to_f32().into()),
        Stored::Native(DType::F8E5M2) => each(source, values, |x: f8e5m2| x.to_f32().into()),
        Stored::Bool => each(source, values, |x: u8| (x != 0).into()),
        Stored::Unsigned(1) => each(source, values, |x: u8| x.into()),
        Stored::Unsigned(2) => each(source, values, |x: u16| x.into()),
        Stored::Unsigned(4) => each(source, values, |x: u32| x.into()),
        Stored::Unsigned(_) => each(source, values, |x: u64| x as f64),
        Stored::Native(_) | Stored::Signed(_) => match from.size() {
            1 => each(source, values, |x: i8| x.into()),
            2 => each(source, values, |x: i16| x.into()),
            4 => each(source, values, |x: i32| x.into()),
            _ => each(source, values, |x: i64| x as f64),
        },
    }
}

fn encode(values: &[f64], target: &mut [u8], to: DType, step: usize) -> Result<()> {
    let values = values.iter().copied();
    let holds = |narrow: fn(f64) -> f64| match values.clone().find(|&x| narrow(x) != x) {
        Some(x) => Err(Error::invalid(format!("holds {x}, which is not an {to} value"))),
        None => Ok(()),
    };
    match to {
        DType::F16 => scatter(values.map(|x| f16::from_f32(round_to_odd(x))), target, step),
        DType::BF16 => scatter(values.map(|x| bf16::from_f32(round_to_odd(x))), target, step),
        DType::F32 => scatter(values.map(|x| x as f32), target, step),
        DType::F64 => scatter(values, target, step),
        DType::I8 => {
            holds(|x| (x as i8).into())?;
            scatter(values.map(|x| x as i8), target, step);
        }
        DType::I32 => {
            holds(|x| (x as i32).into())?;
            scatter(values.map(|x| x as i32), target, step);
        }
        _ => return Err(Error::unsupported(format!("cannot be converted to {to}"))),
    }
    Ok(())
}

/// The f32 towards zero, with its last bit set if anything was cut. Rounding that to a narrower
/// type gives what rounding `x` itself would.
fn round_to_odd(x: f64) -> f32 {
    let nearest = x as f32;
    if f64::from(nearest) == x || x.is_nan() {
        return nearest;
    }
    let away = f64::from(nearest).abs() > x.abs();
    f32::from_bits((nearest.to_bits() - u32::from(away)) | 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn to_f16(x: f64) -> f64 {
        let mut bits = [0; 2];
        convert(&x.to_le_bytes(), Stored::Native(DType::F64), &mut bits, DType::F16, 1).unwrap();
        f16::from_le_bytes(bits).to_f64()
    }

    #[test]
    fn narrowing_rounds_once() {
        assert_eq!(to_f16(2049.0), 2048.0);
        assert_eq!(to_f16(2049.000000001), 2050.0);
        assert_eq!(to_f16(-2050.999999999), -2050.0);
        assert_eq!(to_f16(1e300), f64::INFINITY);
        assert_eq!(to_f16(-1e-300).to_bits(), (-0f64).to_bits());
        assert!(to_f16(f64::NAN).is_nan());
    }
}
