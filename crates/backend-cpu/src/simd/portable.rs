//! Short arrays, which the compiler maps to whatever vectors the target has.

use std::array::from_fn;

use half::{bf16, f16};

use super::{Bf16, Codes, E4M3, E5M2, F16, Float, MAX_LANES, Singles, Sink, Source, Vector};

macro_rules! vector {
    ($lane:ty, $lanes:literal, $add:path, $mul:path) => {
        impl Vector for [$lane; $lanes] {
            type Lane = $lane;
            methods! {
                fn splat(value: $lane) -> Self { [value; $lanes] }
                fn add(self, other: Self) -> Self { from_fn(|i| $add(self[i], other[i])) }
                fn mul(self, other: Self) -> Self { from_fn(|i| $mul(self[i], other[i])) }
                // Not fused: without the instruction, that is a slow library call.
                fn mul_add(self, factor: Self, addend: Self) -> Self { self.mul(factor).add(addend) }
                fn sum(self) -> $lane { self[1..].iter().copied().fold(self[0], $add) }
                fn transpose(rows: &mut [Self; MAX_LANES]) {
                    let columns: [Self; $lanes] = from_fn(|i| from_fn(|j| rows[j][i]));
                    rows[..$lanes].copy_from_slice(&columns);
                }
            }
        }
    };
}

vector!(f32, 4, std::ops::Add::add, std::ops::Mul::mul);
vector!(f64, 2, std::ops::Add::add, std::ops::Mul::mul);
vector!(i32, 4, i32::wrapping_add, i32::wrapping_mul);

macro_rules! float {
    ($lane:ident, $lanes:literal) => {
        impl Float for [$lane; $lanes] {
            methods! {
                fn sub(self, other: Self) -> Self { from_fn(|i| self[i] - other[i]) }
                fn div(self, other: Self) -> Self { from_fn(|i| self[i] / other[i]) }
                fn abs(self) -> Self { self.map($lane::abs) }
                fn at_least(self, floor: Self) -> Self {
                    from_fn(|i| if self[i] < floor[i] { floor[i] } else { self[i] })
                }
                fn at_most(self, ceiling: Self) -> Self {
                    from_fn(|i| if self[i] > ceiling[i] { ceiling[i] } else { self[i] })
                }
                fn shift_into_exponent(self) -> Self {
                    self.map(|x| $lane::from_bits(x.to_bits() << ($lane::MANTISSA_DIGITS - 1)))
                }
            }
        }
    };
}

float!(f32, 4);
float!(f64, 2);

macro_rules! half_width {
    ($marker:ident, $element:ident) => {
        impl Source for $marker<[f32; 4]> {
            type Vector = [f32; 4];
            type Element = u16;
            methods! {
                fn load(from: *const u8) -> [f32; 4] {
                    from.cast::<[$element; 4]>().read_unaligned().map($element::to_f32)
                }
            }
        }

        impl Sink for $marker<[f32; 4]> {
            methods! {
                fn store(vector: [f32; 4], to: *mut u8) {
                    to.cast::<[$element; 4]>().write_unaligned(vector.map($element::from_f32))
                }
            }
        }
    };
}

half_width!(F16, f16);
half_width!(Bf16, bf16);

impl Source for E4M3<[f32; 4]> {
    type Vector = [f32; 4];
    type Element = u8;
    methods! {
        fn load(from: *const u8) -> [f32; 4] {
            let shifted = from.cast::<[i8; 4]>().read().map(|code| (code as u16) << 7);
            shifted.map(|bits| f16::from_bits(bits ^ (bits.wrapping_add(0x80) & 0x4000)).to_f32())
        }
    }
}

impl Source for E5M2<[f32; 4]> {
    type Vector = [f32; 4];
    type Element = u8;
    methods! {
        fn load(from: *const u8) -> [f32; 4] {
            from.cast::<[u8; 4]>().read().map(|code| f16::from_bits(u16::from(code) << 8).to_f32())
        }
    }
}

impl Source for Singles<[i32; 4]> {
    type Vector = [i32; 4];
    type Element = i8;
    methods! { fn load(from: *const u8) -> [i32; 4] { from.cast::<[i8; 4]>().read().map(i32::from) } }
}

impl Codes for [i32; 4] {
    type Floats = [f32; 4];
    methods! {
        fn widen(from: *const u8) -> Self { from.cast::<[u8; 4]>().read().map(i32::from) }
        fn and(self, other: Self) -> Self { from_fn(|i| self[i] & other[i]) }
        fn or(self, other: Self) -> Self { from_fn(|i| self[i] | other[i]) }
        fn shift_left(self, bits: u32) -> Self { self.map(|lane| lane << bits) }
        fn shift_right(self, bits: u32) -> Self { self.map(|lane| (lane as u32 >> bits) as i32) }
        fn shift_right_signed(self, bits: u32) -> Self { self.map(|lane| lane >> bits) }
        fn to_floats(self) -> [f32; 4] { self.map(|lane| lane as f32) }
        fn look_up_floats(self, table: &[f32; 16]) -> [f32; 4] { self.map(|lane| table[lane as usize % 16]) }
        fn look_up_bytes(self, table: &[u8; 16]) -> Self {
            self.map(|lane| i32::from_le_bytes(lane.to_le_bytes().map(|byte| table[usize::from(byte % 16)])))
        }
    }
}
