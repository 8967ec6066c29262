//! The FP8 numbers of the Open Compute Project, as elements of matrices.

use half::f16;

use crate::quant::{Codebook, ScaleType, Scheme};

macro_rules! fp8 {
    ($(#[$doc:meta])* $name:ident: $value:expr) => {
        $(#[$doc])*
        #[allow(non_camel_case_types, reason = "it stands beside `f16` and `f32`")]
        #[derive(Clone, Copy, Default)]
        #[repr(transparent)]
        pub struct $name(u8);

        // SAFETY: it is a transparent byte, and every byte is a number or a NaN.
        unsafe impl bytemuck::Zeroable for $name {}
        // SAFETY: as above.
        unsafe impl bytemuck::Pod for $name {}

        impl $name {
            /// The number that has these bits.
            pub const fn from_bits(bits: u8) -> Self {
                Self(bits)
            }

            /// Its bits.
            pub const fn to_bits(self) -> u8 {
                self.0
            }

            /// Its value, which f32 holds exactly.
            pub fn to_f32(self) -> f32 {
                $value(self.0)
            }
        }

        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.to_f32().fmt(f)
            }
        }
    };
}

fp8! {
    /// An element of [`DType::F8E4M3`](crate::DType::F8E4M3): PyTorch's `float8_e4m3fn`.
    f8e4m3: |bits| Scheme::new(8, Codebook::E4M3, 1, ScaleType::F32).value(bits)
}
fp8! {
    /// An element of [`DType::F8E5M2`](crate::DType::F8E5M2): PyTorch's `float8_e5m2`.
    f8e5m2: |bits| f16::from_bits(u16::from(bits) << 8).to_f32()
}
