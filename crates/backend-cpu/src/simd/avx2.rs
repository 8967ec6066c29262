//! AVX2 with FMA and F16C, and the AVX-VNNI extension.

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::transmute;

use super::{
    Bf16, ByteDot, Codes, E4M3, E5M2, F16, Float, MAX_LANES, Multiply, Pairs, Quads, Sink, Source,
    Vector,
};

/// A mask of the 32-bit lanes within the first `bytes` bytes.
#[inline(always)]
unsafe fn mask(bytes: usize) -> __m256i {
    // SAFETY: the module's contract gives AVX2.
    unsafe {
        _mm256_cmpgt_epi32(
            __m256i::splat(bytes as i32),
            _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28),
        )
    }
}

/// Stores the first `bytes` bytes, which are whole 32-bit lanes.
#[inline(always)]
unsafe fn store_pieces(raw: __m256i, mut to: *mut u8, bytes: usize) {
    // SAFETY: the module's contract gives AVX2, and the pieces add up to `bytes`.
    unsafe {
        let mut rest = _mm256_castsi256_si128(raw);
        if bytes >= 16 {
            if bytes == 32 {
                return raw.store(to);
            }
            _mm_storeu_si128(to.cast(), rest);
            (rest, to) = (_mm256_extracti128_si256::<1>(raw), to.add(16));
        }
        if bytes & 8 != 0 {
            _mm_storeu_si64(to, rest);
            (rest, to) = (_mm_unpackhi_epi64(rest, rest), to.add(8));
        }
        if bytes & 4 != 0 {
            _mm_storeu_si32(to, rest);
        }
    }
}

/// Masked moves work in whole 32-bit lanes; other lengths go through memory. A masked store takes
/// AMD's cores some 20 cycles, so `store_bytes` stores up to three pieces instead.
macro_rules! masked_moves {
    () => {
        const SHUFFLES: bool = true;
        methods! {
            fn load_after(from: *const u8, skipped: usize) -> Self {
                let raw = _mm256_maskload_epi32(from.cast(), _mm256_xor_si256(mask(skipped), __m256i::splat(-1)));
                Self::load((&raw const raw).cast())
            }
            fn permute(self, places: Self) -> Self {
                let raw = _mm256_permutevar8x32_ps(__m256::load((&raw const self).cast()), __m256i::load((&raw const places).cast()));
                Self::load((&raw const raw).cast())
            }
            fn load_bytes(from: *const u8, bytes: usize) -> Self {
                if bytes.is_multiple_of(4) {
                    let raw = _mm256_maskload_epi32(from.cast(), mask(bytes));
                    Self::load((&raw const raw).cast())
                } else {
                    super::load_through_memory(from, bytes)
                }
            }
            fn store_bytes(self, to: *mut u8, bytes: usize) {
                let raw = __m256i::load((&raw const self).cast());
                if bytes.is_multiple_of(4) {
                    store_pieces(raw, to, bytes)
                } else {
                    to.copy_from_nonoverlapping((&raw const raw).cast(), bytes)
                }
            }
            fn store_masked(self, to: *mut u8, bytes: usize) {
                _mm256_maskstore_epi32(to.cast(), mask(bytes), __m256i::load((&raw const self).cast()))
            }
        }
    };
}

impl Vector for __m256 {
    type Lane = f32;
    masked_moves!();
    methods! {
        fn every_second(from: *const u8) -> Self {
            let even = _mm256_set1_epi64x(0xffff_ffff);
            let [low, high] = [_mm256_maskload_ps(from.cast(), even), _mm256_maskload_ps(from.add(32).cast(), even)];
            let pairs = _mm256_castps_pd(_mm256_shuffle_ps::<0x88>(low, high));
            _mm256_castpd_ps(_mm256_permute4x64_pd::<0xd8>(pairs))
        }
        fn splat(value: f32) -> Self { _mm256_set1_ps(value) }
        fn add(self, other: Self) -> Self { _mm256_add_ps(self, other) }
        fn mul(self, other: Self) -> Self { _mm256_mul_ps(self, other) }
        fn mul_add(self, factor: Self, addend: Self) -> Self { _mm256_fmadd_ps(self, factor, addend) }
        fn add_pairs(self, next: Self) -> Self {
            let sums = _mm256_shuffle_ps::<0x88>(self, next).add(_mm256_shuffle_ps::<0xdd>(self, next));
            _mm256_castpd_ps(_mm256_permute4x64_pd::<0xd8>(_mm256_castps_pd(sums)))
        }
        fn sum(self) -> f32 {
            let four = _mm_add_ps(_mm256_castps256_ps128(self), _mm256_extractf128_ps::<1>(self));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
        fn sum_each(v: [Self; 4]) -> [f32; 4] {
            let first = _mm256_unpacklo_ps(v[0], v[1]).add(_mm256_unpackhi_ps(v[0], v[1]));
            let second = _mm256_unpacklo_ps(v[2], v[3]).add(_mm256_unpackhi_ps(v[2], v[3]));
            let all = _mm256_shuffle_ps::<0x44>(first, second).add(_mm256_shuffle_ps::<0xee>(first, second));
            transmute(_mm_add_ps(_mm256_castps256_ps128(all), _mm256_extractf128_ps::<1>(all)))
        }
        fn transpose(rows: &mut [Self; MAX_LANES]) {
            let mut t = *rows;
            for g in 0..2 {
                let r = &rows[4 * g..];
                let (low01, high01) = (_mm256_unpacklo_ps(r[0], r[1]), _mm256_unpackhi_ps(r[0], r[1]));
                let (low23, high23) = (_mm256_unpacklo_ps(r[2], r[3]), _mm256_unpackhi_ps(r[2], r[3]));
                t[4 * g] = _mm256_shuffle_ps::<0x44>(low01, low23);
                t[4 * g + 1] = _mm256_shuffle_ps::<0xee>(low01, low23);
                t[4 * g + 2] = _mm256_shuffle_ps::<0x44>(high01, high23);
                t[4 * g + 3] = _mm256_shuffle_ps::<0xee>(high01, high23);
            }
            for i in 0..4 {
                rows[i] = _mm256_permute2f128_ps::<0x20>(t[i], t[i + 4]);
                rows[i + 4] = _mm256_permute2f128_ps::<0x31>(t[i], t[i + 4]);
            }
        }
    }
}

impl Vector for __m256d {
    type Lane = f64;
    masked_moves!();
    methods! {
        fn every_second(from: *const u8) -> Self {
            let even = _mm256_setr_epi64x(-1, 0, -1, 0);
            let [low, high] = [_mm256_maskload_pd(from.cast(), even), _mm256_maskload_pd(from.add(32).cast(), even)];
            _mm256_permute4x64_pd::<0xd8>(_mm256_unpacklo_pd(low, high))
        }
        fn splat(value: f64) -> Self { _mm256_set1_pd(value) }
        fn add(self, other: Self) -> Self { _mm256_add_pd(self, other) }
        fn mul(self, other: Self) -> Self { _mm256_mul_pd(self, other) }
        fn mul_add(self, factor: Self, addend: Self) -> Self { _mm256_fmadd_pd(self, factor, addend) }
        fn add_pairs(self, next: Self) -> Self {
            _mm256_permute4x64_pd::<0xd8>(_mm256_unpacklo_pd(self, next).add(_mm256_unpackhi_pd(self, next)))
        }
        fn sum(self) -> f64 {
            let two = _mm_add_pd(_mm256_castpd256_pd128(self), _mm256_extractf128_pd::<1>(self));
            _mm_cvtsd_f64(_mm_add_sd(two, _mm_unpackhi_pd(two, two)))
        }
        fn sum_each(v: [Self; 4]) -> [f64; 4] {
            let first = _mm256_unpacklo_pd(v[0], v[1]).add(_mm256_unpackhi_pd(v[0], v[1]));
            let second = _mm256_unpacklo_pd(v[2], v[3]).add(_mm256_unpackhi_pd(v[2], v[3]));
            transmute(_mm256_permute2f128_pd::<0x20>(first, second).add(_mm256_permute2f128_pd::<0x31>(first, second)))
        }
        fn transpose(rows: &mut [Self; MAX_LANES]) {
            let (low01, high01) = (_mm256_unpacklo_pd(rows[0], rows[1]), _mm256_unpackhi_pd(rows[0], rows[1]));
            let (low23, high23) = (_mm256_unpacklo_pd(rows[2], rows[3]), _mm256_unpackhi_pd(rows[2], rows[3]));
            rows[0] = _mm256_permute2f128_pd::<0x20>(low01, low23);
            rows[1] = _mm256_permute2f128_pd::<0x20>(high01, high23);
            rows[2] = _mm256_permute2f128_pd::<0x31>(low01, low23);
            rows[3] = _mm256_permute2f128_pd::<0x31>(high01, high23);
        }
    }
}

impl Vector for __m256i {
    type Lane = i32;
    masked_moves!();
    methods! {
        fn splat(value: i32) -> Self { _mm256_set1_epi32(value) }
        fn add(self, other: Self) -> Self { _mm256_add_epi32(self, other) }
        fn mul(self, other: Self) -> Self { _mm256_mullo_epi32(self, other) }
        fn mul_add(self, factor: Self, addend: Self) -> Self { self.mul(factor).add(addend) }
        fn sum(self) -> i32 {
            let four = _mm_add_epi32(_mm256_castsi256_si128(self), _mm256_extracti128_si256::<1>(self));
            let two = _mm_add_epi32(four, _mm_unpackhi_epi64(four, four));
            _mm_cvtsi128_si32(_mm_add_epi32(two, _mm_shuffle_epi32::<1>(two)))
        }
        fn transpose(rows: &mut [Self; MAX_LANES]) {
            __m256::transpose(&mut *(&raw mut *rows).cast())
        }
    }
}

// `max` and `min` return their second operand when either is NaN.
impl Float for __m256 {
    methods! {
        fn sub(self, other: Self) -> Self { _mm256_sub_ps(self, other) }
        fn div(self, other: Self) -> Self { _mm256_div_ps(self, other) }
        fn abs(self) -> Self { _mm256_andnot_ps(Self::splat(-0.0), self) }
        fn at_least(self, floor: Self) -> Self { _mm256_max_ps(floor, self) }
        fn at_most(self, ceiling: Self) -> Self { _mm256_min_ps(ceiling, self) }
        fn shift_into_exponent(self) -> Self {
            _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(self)))
        }
    }
}

impl Float for __m256d {
    methods! {
        fn sub(self, other: Self) -> Self { _mm256_sub_pd(self, other) }
        fn div(self, other: Self) -> Self { _mm256_div_pd(self, other) }
        fn abs(self) -> Self { _mm256_andnot_pd(Self::splat(-0.0), self) }
        fn at_least(self, floor: Self) -> Self { _mm256_max_pd(floor, self) }
        fn at_most(self, ceiling: Self) -> Self { _mm256_min_pd(ceiling, self) }
        fn shift_into_exponent(self) -> Self {
            _mm256_castsi256_pd(_mm256_slli_epi64::<52>(_mm256_castpd_si256(self)))
        }
    }
}

impl Source for F16<__m256> {
    type Vector = __m256;
    type Element = u16;
    methods! { fn load(from: *const u8) -> __m256 { _mm256_cvtph_ps(_mm_loadu_si128(from.cast())) } }
}

impl Sink for F16<__m256> {
    methods! {
        fn store(vector: __m256, to: *mut u8) {
            _mm_storeu_si128(to.cast(), _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(vector))
        }
    }
}

impl Source for Bf16<__m256> {
    type Vector = __m256;
    type Element = u16;
    methods! {
        fn load(from: *const u8) -> __m256 {
            _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()))))
        }
    }
}

impl Sink for Bf16<__m256> {
    methods! {
        fn store(vector: __m256, to: *mut u8) {
            let bits = _mm256_castps_si256(vector);
            let odd = _mm256_and_si256(_mm256_srli_epi32::<16>(bits), __m256i::splat(1));
            let rounded = bits.add(odd).add(__m256i::splat(0x7fff));
            let nan = _mm256_castps_si256(_mm256_cmp_ps::<_CMP_UNORD_Q>(vector, vector));
            let quiet = _mm256_or_si256(bits, __m256i::splat(0x40_0000));
            let result = _mm256_srli_epi32::<16>(_mm256_blendv_epi8(rounded, quiet, nan));
            let halves = _mm_packus_epi32(_mm256_castsi256_si128(result), _mm256_extracti128_si256::<1>(result));
            _mm_storeu_si128(to.cast(), halves)
        }
    }
}

impl Source for E4M3<__m256> {
    type Vector = __m256;
    type Element = u8;
    methods! {
        fn load(from: *const u8) -> __m256 {
            let shifted = _mm_slli_epi16::<7>(_mm_cvtepi8_epi16(_mm_loadu_si64(from)));
            let flip = _mm_and_si128(_mm_add_epi16(shifted, _mm_set1_epi16(0x80)), _mm_set1_epi16(0x4000));
            _mm256_cvtph_ps(_mm_xor_si128(shifted, flip))
        }
    }
}

impl Source for E5M2<__m256> {
    type Vector = __m256;
    type Element = u8;
    methods! {
        fn load(from: *const u8) -> __m256 {
            _mm256_cvtph_ps(_mm_unpacklo_epi8(_mm_setzero_si128(), _mm_loadu_si64(from)))
        }
    }
}

impl Source for Pairs<__m256i> {
    type Vector = __m256i;
    type Element = i8;
    const K_GROUP: usize = 2;
    methods! {
        fn load(from: *const u8) -> __m256i { _mm256_cvtepi8_epi16(_mm_loadu_si128(from.cast())) }
        fn load_across(from: *const u8, row_stride: isize) -> __m256i {
            let (first, second) = (_mm_loadu_si64(from), _mm_loadu_si64(from.offset(row_stride)));
            _mm256_cvtepi8_epi16(_mm_unpacklo_epi8(first, second))
        }
    }
}

// `vpmaddwd` on widened bytes cannot saturate, unlike `vpmaddubsw`.
impl Multiply for Pairs<__m256i> {
    type Vector = __m256i;
    const UNROLLS: bool = false;
    methods! {
        fn accumulate(acc: __m256i, a: __m256i, b: __m256i) -> __m256i { acc.add(_mm256_madd_epi16(a, b)) }
    }
}

impl Source for Quads<__m256i> {
    type Vector = __m256i;
    type Element = i8;
    const K_GROUP: usize = 4;
    methods! {
        fn load(from: *const u8) -> __m256i { __m256i::load(from) }
        fn load_across(from: *const u8, row_stride: isize) -> __m256i {
            let first = _mm_unpacklo_epi8(_mm_loadu_si64(from), _mm_loadu_si64(from.offset(row_stride)));
            let from = from.offset(2 * row_stride);
            let second = _mm_unpacklo_epi8(_mm_loadu_si64(from), _mm_loadu_si64(from.offset(row_stride)));
            _mm256_set_m128i(_mm_unpackhi_epi16(first, second), _mm_unpacklo_epi16(first, second))
        }
    }
}

impl Multiply for Quads<__m256i> {
    type Vector = __m256i;
    const OFFSET_B: bool = true;
    methods! {
        fn accumulate(acc: __m256i, a: __m256i, b: __m256i) -> __m256i { _mm256_dpbusd_avx_epi32(acc, b, a) }
        fn encode_b(b: __m256i) -> __m256i { _mm256_xor_si256(b, _mm256_set1_epi8(-128)) }
    }
}

impl Codes for __m256i {
    type Floats = __m256;
    methods! {
        fn widen(from: *const u8) -> Self { _mm256_cvtepu8_epi32(_mm_loadu_si64(from)) }
        fn and(self, other: Self) -> Self { _mm256_and_si256(self, other) }
        fn or(self, other: Self) -> Self { _mm256_or_si256(self, other) }
        fn shift_left(self, bits: u32) -> Self { _mm256_sllv_epi32(self, Self::splat(bits as i32)) }
        fn shift_right(self, bits: u32) -> Self { _mm256_srlv_epi32(self, Self::splat(bits as i32)) }
        fn shift_right_signed(self, bits: u32) -> Self { _mm256_srav_epi32(self, Self::splat(bits as i32)) }
        fn byte(self, index: u32) -> Self {
            // A place with its top bit set gives a zero.
            let places = _mm256_setr_epi32(0, 4, 8, 12, 0, 4, 8, 12).add(Self::splat(index as i32 - 256));
            _mm256_shuffle_epi8(settled(self), places)
        }
        fn to_floats(self) -> __m256 { _mm256_cvtepi32_ps(self) }
        fn look_up_floats(self, table: &[f32; 16]) -> __m256 {
            let (low, high) = (__m256::load(table.as_ptr().cast()), __m256::load(table[8..].as_ptr().cast()));
            let is_high = self.shift_left(28).as_floats();
            _mm256_blendv_ps(_mm256_permutevar8x32_ps(low, self), _mm256_permutevar8x32_ps(high, self), is_high)
        }
        fn look_up_bytes(self, table: &[u8; 16]) -> Self {
            _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast())), self)
        }
    }
}

/// Keeps the compiler from regrouping the steps before and after into more than there are registers for.
#[inline]
#[target_feature(enable = "avx")]
fn settled(mut sum: __m256i) -> __m256i {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {} */", inout(ymm_reg) sum, options(pure, nomem, nostack, preserves_flags)) };
    sum
}

// `vpmaddubsw` adds two products in 16 bits. Those of 4-bit codes can stay so narrow for a whole sum,
// and those of 6-bit codes for one step. 8-bit codes would saturate, unless A takes their sign.
impl ByteDot for Pairs<__m256i> {
    type Words = __m256i;
    const SIGNED: bool = true;
    methods! {
        fn start(bits: u32, from: __m256i) -> __m256i { if bits == 4 { __m256i::zero() } else { from } }
        fn accumulate(bits: u32, mut sum: __m256i, codes: [__m256i; 2], a: [__m256i; 2]) -> __m256i {
            let ones = _mm256_set1_epi16(1);
            if bits == 8 {
                for i in 0..2 {
                    let signed = _mm256_xor_si256(codes[i], _mm256_set1_epi8(-128));
                    let pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(signed), _mm256_sign_epi8(a[i], signed));
                    sum = settled(sum.add(_mm256_madd_epi16(pairs, ones)));
                }
                return sum;
            }
            let pairs = _mm256_add_epi16(_mm256_maddubs_epi16(codes[0], a[0]), _mm256_maddubs_epi16(codes[1], a[1]));
            settled(if bits == 4 { _mm256_add_epi16(sum, pairs) } else { sum.add(_mm256_madd_epi16(pairs, ones)) })
        }
        fn finish(bits: u32, sum: __m256i, from: __m256i) -> __m256i {
            if bits == 4 { _mm256_madd_epi16(sum, _mm256_set1_epi16(1)).add(from) } else { sum }
        }
    }
}

impl ByteDot for Quads<__m256i> {
    type Words = __m256i;
    const SIGNED: bool = false;
    methods! {
        fn accumulate(_: u32, sum: __m256i, codes: [__m256i; 2], a: [__m256i; 2]) -> __m256i {
            _mm256_dpbusd_avx_epi32(_mm256_dpbusd_avx_epi32(sum, codes[0], a[0]), codes[1], a[1])
        }
    }
}
