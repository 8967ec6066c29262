//! Random quantised weights of any scheme.

use crossgemm_api::Result;
use crossgemm_api::quant::{Codebook, Rows, ScaleType, Scheme, Shift, Source};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

/// n×k weights whose values are up to about 1. The same row always has the same ones.
#[derive(Clone, Copy, Debug)]
pub struct RandomWeights {
    /// n and k.
    pub shape: [usize; 2],
    /// Their encoding.
    pub scheme: Scheme,
}

impl Source for RandomWeights {
    fn shape(&self) -> [usize; 2] {
        self.shape
    }

    fn scheme(&self) -> Scheme {
        self.scheme
    }

    fn read(&self, first: usize, rows: Rows) -> Result<()> {
        let (k, scheme) = (self.shape[1], self.scheme);
        // FP8 without the top bit of its exponent is finite, and below 2.
        let is_fp8 = matches!(scheme.codebook, Codebook::E4M3 | Codebook::E5M2);
        let mask = if is_fp8 { 0xbf } else { u8::MAX >> (8 - scheme.bits) };
        let largest = (0..=mask).map(|code| scheme.value(code & mask).abs()).fold(1.0, f32::max);
        let sizes = match scheme.super_groups {
            Some(level) if level.divides => [32.0, 32.0, 64.0 * largest, 1.0],
            Some(_) => [32.0, 32.0, 1.0 / 64.0 / largest, -1.0 / 128.0],
            None => [1.0 / largest, -0.5, 1.0, 1.0],
        };
        for (row, codes) in rows.codes.chunks_mut(k).enumerate() {
            let mut random = Xoshiro256PlusPlus::seed_from_u64((first + row) as u64);
            random.fill(codes);
            codes.iter_mut().for_each(|code| *code &= mask);
            for (index, (kind, each)) in scheme.numbers(k).into_iter().enumerate() {
                for number in &mut rows.numbers[index][row * each..][..each] {
                    *number = match (index, scheme.shift) {
                        (1, Shift::ZeroPoint) => (random.random::<u8>() & mask).into(),
                        _ => rounded(kind, sizes[index] * random.random_range(1.0..1.9)),
                    };
                }
            }
        }
        Ok(())
    }
}

fn rounded(kind: ScaleType, value: f32) -> f32 {
    kind.decode(kind.encode(value))
}
