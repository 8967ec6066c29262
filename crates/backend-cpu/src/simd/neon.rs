//! Armv8 NEON, and its dot-product and BF16 extensions.

use std::arch::aarch64::*;
use std::arch::asm;

use super::bf16_pairs::PairDot;
use super::{
    Bf16, ByteDot, Codes, E4M3, E5M2, F16, Float, MAX_LANES, Multiply, Quads, Singles, Sink,
    Source, Vector,
};

/// NEON has no masks. Whole lanes move as scalars; other lengths go through memory.
macro_rules! partial_moves {
    () => {
        methods! {
            fn load_bytes(from: *const u8, bytes: usize) -> Self {
                let halves: [u64; 2] = match bytes {
                    4 => [from.cast::<u32>().read_unaligned().into(), 0],
                    8 => [from.cast::<u64>().read_unaligned(), 0],
                    12 => [from.cast::<u64>().read_unaligned(), from.add(8).cast::<u32>().read_unaligned().into()],
                    _ => super::load_through_memory(from, bytes),
                };
                Self::load(halves.as_ptr().cast())
            }
            fn store_bytes(self, to: *mut u8, bytes: usize) {
                let from = (&raw const self).cast::<u8>();
                match bytes {
                    4 => to.copy_from_nonoverlapping(from, 4),
                    8 => to.copy_from_nonoverlapping(from, 8),
                    12 => to.copy_from_nonoverlapping(from, 12),
                    _ => to.copy_from_nonoverlapping(from, bytes),
                }
            }
        }
    };
}

impl Vector for float32x4_t {
    type Lane = f32;
    partial_moves!();
    methods! {
        fn splat(value: f32) -> Self { vdupq_n_f32(value) }
        fn add(self, other: Self) -> Self { vaddq_f32(self, other) }
        fn mul(self, other: Self) -> Self { vmulq_f32(self, other) }
        fn mul_add(self, factor: Self, addend: Self) -> Self { vfmaq_f32(addend, self, factor) }
        fn sum(self) -> f32 { vaddvq_f32(self) }
        fn transpose(rows: &mut [Self; MAX_LANES]) {
            let (low02, high02) = (vzip1q_f32(rows[0], rows[2]), vzip2q_f32(rows[0], rows[2]));
            let (low13, high13) = (vzip1q_f32(rows[1], rows[3]), vzip2q_f32(rows[1], rows[3]));
            (rows[0], rows[1]) = (vzip1q_f32(low02, low13), vzip2q_f32(low02, low13));
            (rows[2], rows[3]) = (vzip1q_f32(high02, high13), vzip2q_f32(high02, high13));
        }
    }
}

impl Vector for float64x2_t {
    type Lane = f64;
    partial_moves!();
    methods! {
        fn splat(value: f64) -> Self { vdupq_n_f64(value) }
        fn add(self, other: Self) -> Self { vaddq_f64(self, other) }
        fn mul(self, other: Self) -> Self { vmulq_f64(self, other) }
        fn mul_add(self, factor: Self, addend: Self) -> Self { vfmaq_f64(addend, self, factor) }
        fn sum(self) -> f64 { vaddvq_f64(self) }
        fn transpose(rows: &mut [Self; MAX_LANES]) {
            (rows[0], rows[1]) = (vzip1q_f64(rows[0], rows[1]), vzip2q_f64(rows[0], rows[1]));
        }
    }
}

impl Vector for int32x4_t {
    type Lane = i32;
    partial_moves!();
    methods! {
        fn splat(value: i32) -> Self { vdupq_n_s32(value) }
        fn add(self, other: Self) -> Self { vaddq_s32(self, other) }
        fn mul(self, other: Self) -> Self { vmulq_s32(self, other) }
        fn mul_add(self, factor: Self, addend: Self) -> Self { vmlaq_s32(addend, self, factor) }
        fn sum(self) -> i32 { vaddvq_s32(self) }
        fn transpose(rows: &mut [Self; MAX_LANES]) {
            float32x4_t::transpose(&mut *(&raw mut *rows).cast())
        }
    }
}

impl Float for float32x4_t {
    methods! {
        fn sub(self, other: Self) -> Self { vsubq_f32(self, other) }
        fn div(self, other: Self) -> Self { vdivq_f32(self, other) }
        fn abs(self) -> Self { vabsq_f32(self) }
        fn at_least(self, floor: Self) -> Self { vmaxq_f32(self, floor) }
        fn at_most(self, ceiling: Self) -> Self { vminq_f32(self, ceiling) }
        fn shift_into_exponent(self) -> Self { vreinterpretq_f32_u32(vshlq_n_u32::<23>(vreinterpretq_u32_f32(self))) }
    }
}

impl Float for float64x2_t {
    methods! {
        fn sub(self, other: Self) -> Self { vsubq_f64(self, other) }
        fn div(self, other: Self) -> Self { vdivq_f64(self, other) }
        fn abs(self) -> Self { vabsq_f64(self) }
        fn at_least(self, floor: Self) -> Self { vmaxq_f64(self, floor) }
        fn at_most(self, ceiling: Self) -> Self { vminq_f64(self, ceiling) }
        fn shift_into_exponent(self) -> Self { vreinterpretq_f64_u64(vshlq_n_u64::<52>(vreinterpretq_u64_f64(self))) }
    }
}

// Every Armv8 core converts f16, but the intrinsics ask for the later FP16 extension.
impl Source for F16<float32x4_t> {
    type Vector = float32x4_t;
    type Element = u16;
    methods! {
        fn load(from: *const u8) -> float32x4_t {
            let wide;
            asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) wide, in(vreg) vld1_u8(from), options(pure, nomem, nostack));
            wide
        }
    }
}

impl Sink for F16<float32x4_t> {
    methods! {
        fn store(vector: float32x4_t, to: *mut u8) {
            let narrow: uint8x8_t;
            asm!("fcvtn {:v}.4h, {:v}.4s", lateout(vreg) narrow, in(vreg) vector, options(pure, nomem, nostack));
            vst1_u8(to, narrow)
        }
    }
}

impl Source for Bf16<float32x4_t> {
    type Vector = float32x4_t;
    type Element = u16;
    methods! {
        fn load(from: *const u8) -> float32x4_t {
            vreinterpretq_f32_u32(vshll_n_u16::<16>(vreinterpret_u16_u8(vld1_u8(from))))
        }
    }
}

impl Sink for Bf16<float32x4_t> {
    methods! {
        fn store(vector: float32x4_t, to: *mut u8) {
            let bits = vreinterpretq_u32_f32(vector);
            let odd = vandq_u32(vshrq_n_u32::<16>(bits), vdupq_n_u32(1));
            let rounded = vaddq_u32(vaddq_u32(bits, odd), vdupq_n_u32(0x7fff));
            let result = vbslq_u32(vceqq_f32(vector, vector), rounded, vorrq_u32(bits, vdupq_n_u32(0x40_0000)));
            vst1_u8(to, vreinterpret_u8_u16(vshrn_n_u32::<16>(result)))
        }
    }
}

/// `bfdot`, whose intrinsic is not stable.
#[inline]
#[target_feature(enable = "bf16")]
fn bf16_dot(mut acc: float32x4_t, a: float32x4_t, b: float32x4_t) -> float32x4_t {
    // SAFETY: the instruction is enabled and works on registers alone.
    unsafe {
        asm!(
            "bfdot {:v}.4s, {:v}.8h, {:v}.8h",
            inout(vreg) acc, in(vreg) a, in(vreg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    acc
}

impl PairDot for float32x4_t {
    methods! {
        fn interleave(first: *const u8, second: *const u8) -> Self {
            let (low, high) = (vreinterpret_u16_u8(vld1_u8(first)), vreinterpret_u16_u8(vld1_u8(second)));
            vreinterpretq_f32_u16(vcombine_u16(vzip1_u16(low, high), vzip2_u16(low, high)))
        }
        fn unpair(self) -> [Self; 2] {
            let words = vreinterpretq_s32_f32(self);
            [words.shift_left(16).as_floats(), words.and(int32x4_t::splat(!0xffff)).as_floats()]
        }
        fn dot(acc: Self, a: Self, b: Self) -> Self { bf16_dot(acc, a, b) }
    }
}

#[inline(always)]
unsafe fn four_bytes(from: *const u8) -> int8x8_t {
    // SAFETY: the caller's four bytes are readable.
    unsafe { vcreate_s8(from.cast::<u32>().read_unaligned().into()) }
}

impl Source for E4M3<float32x4_t> {
    type Vector = float32x4_t;
    type Element = u8;
    methods! {
        fn load(from: *const u8) -> float32x4_t {
            let shifted = vget_low_s16(vshll_n_s8::<7>(four_bytes(from)));
            let halves = veor_s16(shifted, vand_s16(vadd_s16(shifted, vdup_n_s16(0x80)), vdup_n_s16(0x4000)));
            F16::<float32x4_t>::load((&raw const halves).cast())
        }
    }
}

impl Source for E5M2<float32x4_t> {
    type Vector = float32x4_t;
    type Element = u8;
    methods! {
        fn load(from: *const u8) -> float32x4_t {
            let halves = vget_low_s16(vshlq_n_s16::<8>(vmovl_s8(four_bytes(from))));
            F16::<float32x4_t>::load((&raw const halves).cast())
        }
    }
}

impl Source for Singles<int32x4_t> {
    type Vector = int32x4_t;
    type Element = i8;
    methods! { fn load(from: *const u8) -> int32x4_t { vmovl_s16(vget_low_s16(vmovl_s8(four_bytes(from)))) } }
}

impl Source for Quads<int32x4_t> {
    type Vector = int32x4_t;
    type Element = i8;
    const K_GROUP: usize = 4;
    methods! {
        fn load(from: *const u8) -> int32x4_t { int32x4_t::load(from) }
        fn load_across(from: *const u8, row_stride: isize) -> int32x4_t {
            let first = vreinterpret_s16_s8(vzip1_s8(four_bytes(from), four_bytes(from.offset(row_stride))));
            let from = from.offset(2 * row_stride);
            let second = vreinterpret_s16_s8(vzip1_s8(four_bytes(from), four_bytes(from.offset(row_stride))));
            vreinterpretq_s32_s16(vcombine_s16(vzip1_s16(first, second), vzip2_s16(first, second)))
        }
    }
}

/// `sdot`, whose intrinsic is not stable.
#[inline]
#[target_feature(enable = "dotprod")]
fn signed_dot(mut acc: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
    // SAFETY: the instruction is enabled and works on registers alone.
    unsafe {
        asm!(
            "sdot {:v}.4s, {:v}.16b, {:v}.16b",
            inout(vreg) acc, in(vreg) a, in(vreg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    acc
}

impl Multiply for Quads<int32x4_t> {
    type Vector = int32x4_t;
    methods! { fn accumulate(acc: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t { signed_dot(acc, a, b) } }
}

impl Codes for int32x4_t {
    type Floats = float32x4_t;
    methods! {
        fn widen(from: *const u8) -> Self {
            vreinterpretq_s32_u32(vmovl_u16(vget_low_u16(vmovl_u8(vreinterpret_u8_s8(four_bytes(from))))))
        }
        fn and(self, other: Self) -> Self { vandq_s32(self, other) }
        fn or(self, other: Self) -> Self { vorrq_s32(self, other) }
        fn shift_left(self, bits: u32) -> Self { vshlq_s32(self, Self::splat(bits as i32)) }
        fn shift_right(self, bits: u32) -> Self {
            vreinterpretq_s32_u32(vshlq_u32(vreinterpretq_u32_s32(self), Self::splat(-(bits as i32))))
        }
        fn shift_right_signed(self, bits: u32) -> Self { vshlq_s32(self, Self::splat(-(bits as i32))) }
        fn to_floats(self) -> float32x4_t { vcvtq_f32_s32(self) }
        fn look_up_floats(self, table: &[f32; 16]) -> float32x4_t {
            // The places of an entry's four bytes.
            let places = self.and(Self::splat(15)).mul_add(Self::splat(0x0404_0404), Self::splat(0x0302_0100));
            vreinterpretq_f32_u8(vqtbl4q_u8(vld1q_u8_x4(table.as_ptr().cast()), vreinterpretq_u8_s32(places)))
        }
        fn look_up_bytes(self, table: &[u8; 16]) -> Self {
            vreinterpretq_s32_u8(vqtbl1q_u8(vld1q_u8(table.as_ptr()), vreinterpretq_u8_s32(self)))
        }
    }
}

impl ByteDot for Quads<int32x4_t> {
    type Words = int32x4_t;
    const SIGNED: bool = true;
    methods! {
        fn accumulate(bits: u32, sum: int32x4_t, codes: [int32x4_t; 2], a: [int32x4_t; 2]) -> int32x4_t {
            let top = int32x4_t::splat(if bits == 8 { 0x8080_8080_u32 as i32 } else { 0 });
            signed_dot(signed_dot(sum, veorq_s32(codes[0], top), a[0]), veorq_s32(codes[1], top), a[1])
        }
    }
}
