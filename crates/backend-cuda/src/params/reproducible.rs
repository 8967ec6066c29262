//! The twins of the structures in `kernels/reproducible_params.cuh`. A panel fits in 2 GiB, so what
//! counts within one fits in 32 bits.

use super::{Epilogue, twins};

pub const MOST_MODULI: usize = 16;

twins! {
    struct Lines {
        data: usize,
        item_stride: i64,
        line_stride: i64,
        k_stride: i64,
        shifts: usize,
        items: u32,
        lines: u32,
    }

    #[derive(Default)]
    struct Partners {
        integers: usize,
        count: u32,
        item_stride: u32,
        pitch: u32,
        depth_log2: u32,
    }

    #[derive(Default)]
    struct Dots {
        sums: usize,
        plane: u32,
        item_stride: u32,
        line_stride: u32,
        partner_stride: u32,
        count: u32,
        moduli: [u32; 8],
    }

    struct Measure {
        input: Lines,
        k: usize,
        lines_log2: u32,
        depth_log2: u32,
        k_major: u32,
        width: i32,
        partners: Partners,
        dots: Dots,
    }

    #[derive(Default)]
    struct Residue {
        places: [u8; 8],
        offset: u32,
        modulus: u32,
        reciprocal: u32,
    }

    struct Slice {
        input: Lines,
        slices: usize,
        plane: u32,
        item_stride: u32,
        pitch: u32,
        depth: u32,
        tiles_down: u32,
        tiles_along: u32,
        k_major: u32,
        count: u32,
        residues: [Residue; MOST_MODULI],
    }

    #[derive(Default)]
    struct Modulus {
        weight: [u64; 2],
        fraction: f64,
        value: u32,
    }

    struct Combine {
        inputs: [Lines; 2],
        epilogue: Epilogue,
        sums: usize,
        k: usize,
        range: [u64; 2],
        plane: u32,
        groups: u32,
        input_type: u32,
        reduces: u32,
        moduli: [Modulus; MOST_MODULI],
    }
}

impl Residue {
    /// For integers of `bits` bits, whose sign bit is flipped.
    pub fn new(modulus: u32, bits: u32) -> Self {
        let power = |exponent: u32| ((1u64 << exponent) % u64::from(modulus)) as u32;
        Self {
            places: std::array::from_fn(|place| power(8 * place as u32) as u8),
            offset: modulus - power(bits - 1) + 128,
            modulus,
            reciprocal: u32::MAX / modulus + 1,
        }
    }
}

#[cfg(test)]
mod tests {
    use crossgemm_api::DType;
    use crossgemm_reproducible::Scheme;

    use super::*;

    #[test]
    fn the_arithmetic_of_the_slicing_kernel_gives_residues() {
        let seeded = (0..2000i64).map(|i| i.wrapping_mul(0x1e37_79b9_7f4a_7c15));
        let numbers: Vec<_> = seeded.chain([i64::MIN, -1, i64::MAX]).collect();
        for modulus in Scheme::of(DType::F64, DType::F64).moduli() {
            for (bits, &wide) in
                [32, 64].into_iter().flat_map(|b| numbers.iter().map(move |n| (b, n)))
            {
                let (r, number) = (Residue::new(modulus.value, bits), wide >> (64 - bits));
                let bytes = (number ^ 1 << (bits - 1)).to_le_bytes().into_iter().zip(r.places);
                let terms = bytes.take(bits as usize / 8).map(|(x, y)| u32::from(x) * u32::from(y));
                let small = terms.sum::<u32>() + r.offset;
                let quotient = ((u64::from(small) * u64::from(r.reciprocal)) >> 32) as u32;
                let slice = ((small - quotient * r.modulus) as u8 ^ 0x80) as i8;
                assert_eq!((i128::from(number) - i128::from(slice)) % i128::from(r.modulus), 0);
            }
        }
    }
}
