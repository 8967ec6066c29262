//! The instruction sets, by the names that callers force and reports show.

use crate::kernel_set::{KernelSet, Types, entry, floats, fp8, integers};
use crate::quantised::kernels::{Kernels, kernels};
use crate::simd::{Plain, Singles};

/// An instruction set. One that is an extension has kernel sets only for the types that it helps.
pub struct Isa {
    pub name: &'static str,
    detect: fn() -> bool,
    sets: &'static [&'static [KernelSet]],
    pub quantised: Kernels,
}

/// The tiles on bf16 dot-product instructions. They serve an instruction set under its own name, since
/// they take over only some of its products and read its packed weights.
pub struct Bf16Dots {
    pub extends: &'static str,
    pub set: &'static KernelSet,
}

/// Those of this CPU, if it has the instructions and gains by them.
pub fn bf16_dots() -> Option<Bf16Dots> {
    target::bf16_dots()
}

/// Makes the set for [`Bf16Dots`] on vectors `$vector`, with an extension that `$enable` adds to `$base`.
#[allow(unused_macros)]
macro_rules! bf16_set {
    (#[$enable:meta] $base:ty, $vector:ty) => {{
        use $crate::kernel_set::{Flushing, KernelSet, bf16_pairs};
        use $crate::kernels::underflow::{self, Rows};
        use $crate::simd::bf16_pairs::{Bf16Pairs, Unpaired};
        entry!(Extended, registers: 32, #[$enable]);
        #[$enable]
        unsafe fn least_exponent(rows: &Rows) -> u16 {
            // SAFETY: the kernel's contract is the caller's.
            unsafe { underflow::least_exponent(rows) }
        }
        static CAREFUL: KernelSet = bf16_pairs::<$base, $base, $vector, Unpaired<$vector>>(None);
        static SET: KernelSet = bf16_pairs::<Extended, $base, $vector, Bf16Pairs<$vector>>(Some(
            Flushing { least_exponent, careful: &CAREFUL },
        ));
        &SET
    }};
}

impl Isa {
    /// The set for these types. It may run only if this came from [`supported`].
    pub fn kernel_set(&self, [a, b, acc]: Types) -> Option<&'static KernelSet> {
        let mut sets = self.sets.iter().copied().flatten();
        sets.find(|set| set.inputs == [a, b] && set.outputs[0].dtype == acc)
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
    sets: &[
        &floats::<Portable, [f32; 4], [f64; 2]>(),
        &fp8::<Portable, [f32; 4]>(),
        &integers::<Portable, Portable, Plain<[i32; 4]>, Singles<[i32; 4]>>(),
    ],
    quantised: kernels!(#[inline(never)] [i32; 4]; exact: nr = 8, tiles = [1 x 2]),
};

#[cfg(target_arch = "x86_64")]
mod target {
    use std::arch::is_x86_feature_detected as has;
    use std::arch::x86_64::{__m256, __m256d, __m256i, __m512, __m512d, __m512i};

    use super::{Bf16Dots, Isa, entry, floats, fp8, integers, kernels};
    use crate::kernel_set::with_half_vectors;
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

    /// Only AMD's cores multiply pairs faster than f32.
    pub fn bf16_dots() -> Option<Bf16Dots> {
        let is_amd = std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() == *b"Auth";
        let set = bf16_set!(
            #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,bmi2,avx512bf16")]
            Avx512,
            __m512
        );
        (is_amd && avx512() && has!("avx512bf16")).then_some(Bf16Dots { extends: "avx512", set })
    }

    pub static ALL: &[Isa] = &[
        Isa {
            name: "avx512-vnni",
            detect: || avx512() && has!("avx512vnni"),
            sets: &[&integers::<Avx512Vnni, Avx512, Quads<__m512i>, Quads<__m512i>>()],
            quantised: kernels!(
                #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,bmi2,avx512vnni")] __m512i;
                int8: Quads<__m512i>, tiles = [1 x 4, 2 x 4, 4 x 4, 8 x 2]
            ),
        },
        Isa {
            name: "avx512",
            detect: avx512,
            sets: &[
                &with_half_vectors::<Avx512, __m256, __m256d>(floats::<Avx512, __m512, __m512d>()),
                &fp8::<Avx512, __m512>(),
                &integers::<Avx512, Avx512, Pairs<__m512i>, Pairs<__m512i>>(),
            ],
            quantised: kernels!(
                #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,bmi2")] __m512i;
                exact: nr = 64, tiles = [1 x 4, 2 x 4, 4 x 2, 8 x 2]
            ),
        },
        Isa {
            name: "avx2-vnni",
            detect: || avx2() && has!("avxvnni"),
            sets: &[&integers::<Avx2Vnni, Avx2, Quads<__m256i>, Quads<__m256i>>()],
            quantised: kernels!(
                #[target_feature(enable = "avx2,fma,f16c,avxvnni")] __m256i;
                int8: Quads<__m256i>, tiles = [1 x 4, 2 x 4, 4 x 2]
            ),
        },
        Isa {
            name: "avx2",
            detect: avx2,
            sets: &[
                &floats::<Avx2, __m256, __m256d>(),
                &fp8::<Avx2, __m256>(),
                &integers::<Avx2, Avx2, Pairs<__m256i>, Pairs<__m256i>>(),
            ],
            quantised: kernels!(
                #[target_feature(enable = "avx2,fma,f16c")] __m256i;
                exact: nr = 16, tiles = [1 x 4, 2 x 2, 4 x 2];
                int8: Pairs<__m256i>, tiles = [1 x 2, 2 x 2, 4 x 2]
            ),
        },
    ];
}

#[cfg(all(target_arch = "aarch64", target_endian = "little"))]
mod target {
    use std::arch::aarch64::{float32x4_t, float64x2_t, int32x4_t};
    use std::arch::is_aarch64_feature_detected as has;

    use super::{Bf16Dots, Isa, entry, floats, fp8, integers, kernels};
    use crate::simd::{Plain, Quads, Singles};

    entry!(Neon, registers: 32, #[target_feature(enable = "neon")]);
    entry!(NeonDot, registers: 32, #[target_feature(enable = "neon,dotprod")]);

    /// Apple's cores multiply pairs no faster than f32.
    pub fn bf16_dots() -> Option<Bf16Dots> {
        let set = bf16_set!(
            #[target_feature(enable = "neon,bf16")]
            Neon,
            float32x4_t
        );
        (has!("bf16") && !cfg!(target_vendor = "apple"))
            .then_some(Bf16Dots { extends: "neon", set })
    }

    pub static ALL: &[Isa] = &[
        Isa {
            name: "neon-dot",
            detect: || has!("dotprod"),
            sets: &[&integers::<NeonDot, Neon, Quads<int32x4_t>, Quads<int32x4_t>>()],
            quantised: kernels!(
                #[target_feature(enable = "neon,dotprod")] int32x4_t;
                int8: Quads<int32x4_t>, tiles = [1 x 4, 2 x 4, 4 x 4]
            ),
        },
        Isa {
            name: "neon",
            detect: || has!("neon"),
            sets: &[
                &floats::<Neon, float32x4_t, float64x2_t>(),
                &fp8::<Neon, float32x4_t>(),
                &integers::<Neon, Neon, Plain<int32x4_t>, Singles<int32x4_t>>(),
            ],
            quantised: kernels!(
                #[target_feature(enable = "neon")] int32x4_t;
                exact: nr = 16, tiles = [1 x 4, 2 x 4, 4 x 2]
            ),
        },
    ];
}

#[cfg(not(any(target_arch = "x86_64", all(target_arch = "aarch64", target_endian = "little"))))]
mod target {
    pub static ALL: &[super::Isa] = &[];

    pub fn bf16_dots() -> Option<super::Bf16Dots> {
        None
    }
}
