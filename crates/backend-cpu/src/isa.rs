//! The instruction sets, by the names that callers force and reports show.

use crossgemm_api::DType;

use crate::kernel_set::{FloatSets, KernelSet, entry, floats, integers};
use crate::simd::{Plain, Singles};

/// An instruction set. One that is an extension has kernel sets only for the types that it helps.
pub struct Isa {
    pub name: &'static str,
    detect: fn() -> bool,
    floats: Option<&'static FloatSets>,
    i8: Option<&'static KernelSet>,
}

impl Isa {
    /// The kernel set for an input type. Its kernels may run only if this came from [`supported`].
    #[inline]
    pub fn kernel_set(&self, dtype: DType) -> Option<&'static KernelSet> {
        match dtype {
            DType::F16 => Some(&self.floats?.f16),
            DType::BF16 => Some(&self.floats?.bf16),
            DType::F32 => Some(&self.floats?.f32),
            DType::F64 => Some(&self.floats?.f64),
            DType::I8 => self.i8,
            _ => None,
        }
    }
}

/// Those that are compiled in, the fastest first.
pub fn compiled() -> impl Iterator<Item = &'static Isa> {
    target::ALL.iter().chain([&PORTABLE])
}

/// Those that this CPU runs, the fastest first.
pub fn supported() -> Vec<&'static Isa> {
    compiled().filter(|isa| (isa.detect)()).collect()
}

entry!(Portable, registers: 16, #[inline(never)]);

static PORTABLE: Isa = Isa {
    name: "portable",
    detect: || true,
    floats: Some(&floats::<Portable, [f32; 4], [f64; 2]>()),
    i8: Some(&integers::<Portable, Plain<[i32; 4]>, Singles<[i32; 4]>>()),
};

#[cfg(target_arch = "x86_64")]
mod target {
    use std::arch::is_x86_feature_detected as has;
    use std::arch::x86_64::{__m256, __m256d, __m256i, __m512, __m512d, __m512i};

    use super::{Isa, entry, floats, integers};
    use crate::simd::{Pairs, Quads};

    entry!(Avx2, registers: 16, #[target_feature(enable = "avx2,fma,f16c")]);
    entry!(Avx2Vnni, registers: 16, #[target_feature(enable = "avx2,fma,f16c,avxvnni")]);
    entry!(Avx512, registers: 32, #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,bmi2")]);
    entry!(Avx512Vnni, registers: 32, #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,bmi2,avx512vnni")]);

    fn avx2() -> bool {
        has!("avx2") && has!("fma") && has!("f16c")
    }

    fn avx512() -> bool {
        avx2()
            && has!("avx512f")
            && has!("avx512bw")
            && has!("avx512dq")
            && has!("avx512vl")
            && has!("bmi2")
    }

    pub static ALL: &[Isa] = &[
        Isa {
            name: "avx512-vnni",
            detect: || avx512() && has!("avx512vnni"),
            floats: None,
            i8: Some(&integers::<Avx512Vnni, Quads<__m512i>, Quads<__m512i>>()),
        },
        Isa {
            name: "avx512",
            detect: avx512,
            floats: Some(
                &floats::<Avx512, __m512, __m512d>().with_half_vectors::<Avx512, __m256, __m256d>(),
            ),
            i8: Some(&integers::<Avx512, Pairs<__m512i>, Pairs<__m512i>>()),
        },
        Isa {
            name: "avx2-vnni",
            detect: || avx2() && has!("avxvnni"),
            floats: None,
            i8: Some(&integers::<Avx2Vnni, Quads<__m256i>, Quads<__m256i>>()),
        },
        Isa {
            name: "avx2",
            detect: avx2,
            floats: Some(&floats::<Avx2, __m256, __m256d>()),
            i8: Some(&integers::<Avx2, Pairs<__m256i>, Pairs<__m256i>>()),
        },
    ];
}

#[cfg(all(target_arch = "aarch64", target_endian = "little"))]
mod target {
    use std::arch::aarch64::{float32x4_t, float64x2_t, int32x4_t};
    use std::arch::is_aarch64_feature_detected as has;

    use super::{Isa, entry, floats, integers};
    use crate::simd::{Plain, Quads, Singles};

    entry!(Neon, registers: 32, #[target_feature(enable = "neon")]);
    entry!(NeonDot, registers: 32, #[target_feature(enable = "neon,dotprod")]);

    pub static ALL: &[Isa] = &[
        Isa {
            name: "neon-dot",
            detect: || has!("dotprod"),
            floats: None,
            i8: Some(&integers::<NeonDot, Quads<int32x4_t>, Quads<int32x4_t>>()),
        },
        Isa {
            name: "neon",
            detect: || has!("neon"),
            floats: Some(&floats::<Neon, float32x4_t, float64x2_t>()),
            i8: Some(&integers::<Neon, Plain<int32x4_t>, Singles<int32x4_t>>()),
        },
    ];
}

#[cfg(not(any(target_arch = "x86_64", all(target_arch = "aarch64", target_endian = "little"))))]
mod target {
    pub static ALL: &[super::Isa] = &[];
}
