//! AVX-512 F, BW, DQ and VL, and the VNNI and BF16 extensions.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::bf16_pairs::PairDot;
use super::{
    Bf16, ByteDot, Codes, E4M3, E5M2, F16, Float, MAX_LANES, Multiply, Pairs, Quads, Sink, Source,
    Vector,
};

/// Masked moves do not touch the bytes that the mask leaves out.
macro_rules! masked_moves {
    () => {
        const SHUFFLES: bool = true;
        const JOINS: bool = true;
        methods! {
            fn join(self, next: Self, places: Self) -> Self {
                let [low, high] = [__m512::load((&raw const self).cast()), __m512::load((&raw const next).cast())];
                let raw = _mm512_permutex2var_ps(low, __m512i::load((&raw const places).cast()), high);
                Self::load((&raw const raw).cast())
            }
            fn load_after(from: *const u8, skipped: usize) -> Self {
                let raw = _mm512_maskz_loadu_epi8(!0 << skipped, from.cast());
                Self::load((&raw const raw).cast())
            }
            fn permute(self, places: Self) -> Self {
                let raw = _mm512_permutexvar_ps(__m512i::load((&raw const places).cast()), __m512::load((&raw const self).cast()));
                Self::load((&raw const raw).cast())
            }
            fn load_bytes(from: *const u8, bytes: usize) -> Self {
                let raw = _mm512_maskz_loadu_epi8(_bzhi_u64(!0, bytes as u32), from.cast());
                Self::load((&raw const raw).cast())
            }
            fn store_bytes(self, to: *mut u8, bytes: usize) {
                let raw = __m512i::load((&raw const self).cast());
                _mm512_mask_storeu_epi8(to.cast(), _bzhi_u64(!0, bytes as u32), raw)
            }
        }
    };
}

/// Transposes the 128-bit quarters of four vectors.
#[inline(always)]
unsafe fn transpose_quarters([a, b, c, d]: [__m512; 4]) -> [__m512; 4] {
    // SAFETY: the module's contract gives AVX-512.
    unsafe {
        let (ab_even, ab_odd) =
            (_mm512_shuffle_f32x4::<0x88>(a, b), _mm512_shuffle_f32x4::<0xdd>(a, b));
        let (cd_even, cd_odd) =
            (_mm512_shuffle_f32x4::<0x88>(c, d), _mm512_shuffle_f32x4::<0xdd>(c, d));
        [
            _mm512_shuffle_f32x4::<0x88>(ab_even, cd_even),
            _mm512_shuffle_f32x4::<0x88>(ab_odd, cd_odd),
            _mm512_shuffle_f32x4::<0xdd>(ab_even, cd_even),
            _mm512_shuffle_f32x4::<0xdd>(ab_odd, cd_odd),
        ]
    }
}

impl Vector for __m512 {
    type Lane = f32;
    masked_moves!();
    methods! {
        fn every_second(from: *const u8) -> Self {
            let (low, high) = (_mm512_maskz_loadu_ps(0x5555, from.cast()), _mm512_maskz_loadu_ps(0x5555, from.add(64).cast()));
            _mm512_permutex2var_ps(low, _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30), high)
        }
        fn splat(value: f32) -> Self { _mm512_set1_ps(value) }
        fn add(self, other: Self) -> Self { _mm512_add_ps(self, other) }
        fn mul(self, other: Self) -> Self { _mm512_mul_ps(self, other) }
        fn mul_add(self, factor: Self, addend: Self) -> Self { _mm512_fmadd_ps(self, factor, addend) }
        fn add_pairs(self, next: Self) -> Self {
            let even = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
            let odd = even.add(__m512i::splat(1));
            _mm512_permutex2var_ps(self, even, next).add(_mm512_permutex2var_ps(self, odd, next))
        }
        fn sum(self) -> f32 {
            _mm512_castps512_ps256(self).add(_mm512_extractf32x8_ps::<1>(self)).sum()
        }
        fn sum_each(v: [Self; 4]) -> [f32; 4] {
            let first = _mm512_unpacklo_ps(v[0], v[1]).add(_mm512_unpackhi_ps(v[0], v[1]));
            let second = _mm512_unpacklo_ps(v[2], v[3]).add(_mm512_unpackhi_ps(v[2], v[3]));
            let all = _mm512_shuffle_ps::<0x44>(first, second).add(_mm512_shuffle_ps::<0xee>(first, second));
            let half = _mm512_castps512_ps256(all).add(_mm512_extractf32x8_ps::<1>(all));
            transmute(_mm_add_ps(_mm256_castps256_ps128(half), _mm256_extractf128_ps::<1>(half)))
        }
        fn transpose(rows: &mut [Self; MAX_LANES]) {
            let mut t = *rows;
            for g in 0..4 {
                let r = &rows[4 * g..];
                let (low01, high01) = (_mm512_unpacklo_ps(r[0], r[1]), _mm512_unpackhi_ps(r[0], r[1]));
                let (low23, high23) = (_mm512_unpacklo_ps(r[2], r[3]), _mm512_unpackhi_ps(r[2], r[3]));
                t[4 * g] = _mm512_shuffle_ps::<0x44>(low01, low23);
                t[4 * g + 1] = _mm512_shuffle_ps::<0xee>(low01, low23);
                t[4 * g + 2] = _mm512_shuffle_ps::<0x44>(high01, high23);
                t[4 * g + 3] = _mm512_shuffle_ps::<0xee>(high01, high23);
            }
            for i in 0..4 {
                [rows[i], rows[i + 4], rows[i + 8], rows[i + 12]] =
                    transpose_quarters([t[i], t[i + 4], t[i + 8], t[i + 12]]);
            }
        }
    }
}

impl Vector for __m512d {
    type Lane = f64;
    masked_moves!();
    methods! {
        fn every_second(from: *const u8) -> Self {
            let (low, high) = (_mm512_maskz_loadu_pd(0x55, from.cast()), _mm512_maskz_loadu_pd(0x55, from.add(64).cast()));
            _mm512_permutex2var_pd(low, _mm512_setr_epi64(0, 2, 4, 6, 8, 10, 12, 14), high)
        }
        fn splat(value: f64) -> Self { _mm512_set1_pd(value) }
        fn add(self, other: Self) -> Self { _mm512_add_pd(self, other) }
        fn mul(self, other: Self) -> Self { _mm512_mul_pd(self, other) }
        fn mul_add(self, factor: Self, addend: Self) -> Self { _mm512_fmadd_pd(self, factor, addend) }
        fn add_pairs(self, next: Self) -> Self {
            let (even, odd) = (_mm512_setr_epi64(0, 2, 4, 6, 8, 10, 12, 14), _mm512_setr_epi64(1, 3, 5, 7, 9, 11, 13, 15));
            _mm512_permutex2var_pd(self, even, next).add(_mm512_permutex2var_pd(self, odd, next))
        }
        fn sum(self) -> f64 {
            _mm512_castpd512_pd256(self).add(_mm512_extractf64x4_pd::<1>(self)).sum()
        }
        fn sum_each(v: [Self; 4]) -> [f64; 4] {
            let mut halves = [__m256d::zero(); 4];
            for i in 0..4 {
                halves[i] = _mm512_castpd512_pd256(v[i]).add(_mm512_extractf64x4_pd::<1>(v[i]));
            }
            __m256d::sum_each(halves)
        }
        fn transpose(rows: &mut [Self; MAX_LANES]) {
            let mut t = [[_mm512_setzero_ps(); 4]; 2];
            for g in 0..4 {
                t[0][g] = _mm512_castpd_ps(_mm512_unpacklo_pd(rows[2 * g], rows[2 * g + 1]));
                t[1][g] = _mm512_castpd_ps(_mm512_unpackhi_pd(rows[2 * g], rows[2 * g + 1]));
            }
            for i in 0..2 {
                [rows[i], rows[i + 2], rows[i + 4], rows[i + 6]] =
                    transmute::<[__m512; 4], [Self; 4]>(transpose_quarters(t[i]));
            }
        }
    }
}

impl Vector for __m512i {
    type Lane = i32;
    masked_moves!();
    methods! {
        fn splat(value: i32) -> Self { _mm512_set1_epi32(value) }
        fn add(self, other: Self) -> Self { _mm512_add_epi32(self, other) }
        fn mul(self, other: Self) -> Self { _mm512_mullo_epi32(self, other) }
        fn mul_add(self, factor: Self, addend: Self) -> Self { self.mul(factor).add(addend) }
        fn sum(self) -> i32 { _mm512_reduce_add_epi32(self) }
        fn transpose(rows: &mut [Self; MAX_LANES]) {
            __m512::transpose(&mut *(&raw mut *rows).cast())
        }
    }
}

// `max` and `min` return their second operand when either is NaN.
impl Float for __m512 {
    methods! {
        fn sub(self, other: Self) -> Self { _mm512_sub_ps(self, other) }
        fn div(self, other: Self) -> Self { _mm512_div_ps(self, other) }
        fn abs(self) -> Self { _mm512_abs_ps(self) }
        fn at_least(self, floor: Self) -> Self { _mm512_max_ps(floor, self) }
        fn at_most(self, ceiling: Self) -> Self { _mm512_min_ps(ceiling, self) }
        fn shift_into_exponent(self) -> Self {
            _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(self)))
        }
    }
}

impl Float for __m512d {
    methods! {
        fn sub(self, other: Self) -> Self { _mm512_sub_pd(self, other) }
        fn div(self, other: Self) -> Self { _mm512_div_pd(self, other) }
        fn abs(self) -> Self { _mm512_abs_pd(self) }
        fn at_least(self, floor: Self) -> Self { _mm512_max_pd(floor, self) }
        fn at_most(self, ceiling: Self) -> Self { _mm512_min_pd(ceiling, self) }
        fn shift_into_exponent(self) -> Self {
            _mm512_castsi512_pd(_mm512_slli_epi64::<52>(_mm512_castpd_si512(self)))
        }
    }
}

impl Source for F16<__m512> {
    type Vector = __m512;
    type Element = u16;
    methods! {
        fn load(from: *const u8) -> __m512 { _mm512_cvtph_ps(__m256i::load(from)) }
        fn every_second(from: *const u8) -> __m512 {
            _mm512_cvtph_ps(_mm512_cvtepi32_epi16(_mm512_maskz_loadu_epi16(0x5555_5555, from.cast())))
        }
    }
}

impl Sink for F16<__m512> {
    methods! {
        fn store(vector: __m512, to: *mut u8) {
            _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(vector).store(to)
        }
    }
}

impl Source for Bf16<__m512> {
    type Vector = __m512;
    type Element = u16;
    methods! {
        fn load(from: *const u8) -> __m512 {
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(__m256i::load(from))))
        }
        fn every_second(from: *const u8) -> __m512 {
            _mm512_maskz_loadu_epi16(0x5555_5555, from.cast()).shift_left(16).as_floats()
        }
    }
}

// Rounded in integers, because `vcvtneps2bf16` flushes subnormals.
impl Sink for Bf16<__m512> {
    methods! {
        fn store(vector: __m512, to: *mut u8) {
            let bits = _mm512_castps_si512(vector);
            let odd = _mm512_and_si512(_mm512_srli_epi32::<16>(bits), __m512i::splat(1));
            let rounded = bits.add(odd).add(__m512i::splat(0x7fff));
            let nan = _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(vector, vector);
            let result = _mm512_mask_or_epi32(rounded, nan, bits, __m512i::splat(0x40_0000));
            _mm512_cvtepi32_epi16(_mm512_srli_epi32::<16>(result)).store(to)
        }
    }
}

impl PairDot for __m512 {
    methods! {
        fn interleave(first: *const u8, second: *const u8) -> Self {
            let (low, high) = (_mm512_cvtepu16_epi32(__m256i::load(first)), _mm512_cvtepu16_epi32(__m256i::load(second)));
            low.or(high.shift_left(16)).as_floats()
        }
        fn unpair(self) -> [Self; 2] {
            let words = _mm512_castps_si512(self);
            [words.shift_left(16).as_floats(), words.and(__m512i::splat(!0xffff)).as_floats()]
        }
        fn dot(acc: Self, a: Self, b: Self) -> Self {
            _mm512_dpbf16_ps(acc, transmute::<Self, __m512bh>(a), transmute::<Self, __m512bh>(b))
        }
    }
}

impl Source for E4M3<__m512> {
    type Vector = __m512;
    type Element = u8;
    methods! {
        fn load(from: *const u8) -> __m512 {
            let shifted = _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(_mm_loadu_si128(from.cast())));
            let flip = _mm256_add_epi16(shifted, _mm256_set1_epi16(0x80)).and(_mm256_set1_epi16(0x4000));
            _mm512_cvtph_ps(_mm256_xor_si256(shifted, flip))
        }
    }
}

impl Source for E5M2<__m512> {
    type Vector = __m512;
    type Element = u8;
    methods! {
        fn load(from: *const u8) -> __m512 {
            _mm512_cvtph_ps(_mm256_slli_epi16::<8>(_mm256_cvtepu8_epi16(_mm_loadu_si128(from.cast()))))
        }
    }
}

impl Source for Pairs<__m512i> {
    type Vector = __m512i;
    type Element = i8;
    const K_GROUP: usize = 2;
    methods! {
        fn load(from: *const u8) -> __m512i { _mm512_cvtepi8_epi16(__m256i::load(from)) }
        fn load_across(from: *const u8, row_stride: isize) -> __m512i {
            let (first, second) = (_mm_loadu_si128(from.cast()), _mm_loadu_si128(from.offset(row_stride).cast()));
            let pairs = _mm256_set_m128i(_mm_unpackhi_epi8(first, second), _mm_unpacklo_epi8(first, second));
            _mm512_cvtepi8_epi16(pairs)
        }
    }
}

// `vpmaddwd` on widened bytes cannot saturate, unlike `vpmaddubsw`.
impl Multiply for Pairs<__m512i> {
    type Vector = __m512i;
    const UNROLLS: bool = false;
    methods! {
        fn accumulate(acc: __m512i, a: __m512i, b: __m512i) -> __m512i { acc.add(_mm512_madd_epi16(a, b)) }
    }
}

impl Source for Quads<__m512i> {
    type Vector = __m512i;
    type Element = i8;
    const K_GROUP: usize = 4;
    methods! {
        fn load(from: *const u8) -> __m512i { __m512i::load(from) }
        fn load_across(from: *const u8, row_stride: isize) -> __m512i {
            let mut words = __m512i::zero();
            for row in 0..4 {
                let bytes = _mm512_cvtepu8_epi32(_mm_loadu_si128(from.offset(row * row_stride).cast()));
                words = _mm512_or_si512(words, _mm512_sllv_epi32(bytes, __m512i::splat(8 * row as i32)));
            }
            words
        }
    }
}

impl Multiply for Quads<__m512i> {
    type Vector = __m512i;
    const OFFSET_B: bool = true;
    methods! {
        fn accumulate(acc: __m512i, a: __m512i, b: __m512i) -> __m512i { _mm512_dpbusd_epi32(acc, b, a) }
        fn encode_b(b: __m512i) -> __m512i { _mm512_xor_si512(b, _mm512_set1_epi8(-128)) }
    }
}

impl Codes for __m512i {
    type Floats = __m512;
    const LOOKS_UP_FAST: bool = true;
    methods! {
        fn widen(from: *const u8) -> Self { _mm512_cvtepu8_epi32(_mm_loadu_si128(from.cast())) }
        fn and(self, other: Self) -> Self { _mm512_and_si512(self, other) }
        fn or(self, other: Self) -> Self { _mm512_or_si512(self, other) }
        fn shift_left(self, bits: u32) -> Self { _mm512_sllv_epi32(self, Self::splat(bits as i32)) }
        fn shift_right(self, bits: u32) -> Self { _mm512_srlv_epi32(self, Self::splat(bits as i32)) }
        fn shift_right_signed(self, bits: u32) -> Self { _mm512_srav_epi32(self, Self::splat(bits as i32)) }
        fn to_floats(self) -> __m512 { _mm512_cvtepi32_ps(self) }
        fn look_up_floats(self, table: &[f32; 16]) -> __m512 {
            _mm512_permutexvar_ps(self, __m512::load(table.as_ptr().cast()))
        }
        fn look_up_bytes(self, table: &[u8; 16]) -> Self {
            _mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast())), self)
        }
    }
}

impl ByteDot for Quads<__m512i> {
    type Words = __m512i;
    const SIGNED: bool = false;
    methods! {
        fn accumulate(_: u32, sum: __m512i, codes: [__m512i; 2], a: [__m512i; 2]) -> __m512i {
            _mm512_dpbusd_epi32(_mm512_dpbusd_epi32(sum, codes[0], a[0]), codes[1], a[1])
        }
    }
}
