//! Element types, at run time and at compile time, and the products that they make.

use half::{bf16, f16};
use num_complex::Complex;

use crate::backend::Features;
use crate::{f8e4m3, f8e5m2};

crate::options::named_enum! {
    /// The type of a matrix's elements.
    DType, "element type" {
        /// IEEE binary16.
        F16 = 1, "f16";
        /// bfloat16.
        BF16 = 2, "bf16";
        /// IEEE binary32.
        F32 = 3, "f32";
        /// IEEE binary64.
        F64 = 4, "f64";
        /// 8-bit signed integer; an input only.
        I8 = 5, "i8";
        /// 32-bit signed integer; the output of `i8` inputs.
        I32 = 6, "i32";
        /// FP8 with 4 exponent bits, no infinity and a greatest value of 448; an input only.
        F8E4M3 = 7, "f8e4m3";
        /// FP8 with 5 exponent bits: the high byte of an f16. An input only.
        F8E5M2 = 8, "f8e5m2";
        /// A real and an imaginary part of f32: NumPy's complex64. No back end is given it.
        C64 = 9, "c64";
        /// A real and an imaginary part of f64: NumPy's complex128. No back end is given it.
        C128 = 10, "c128";
    }
}

/// A complex number of 64 bits, with parts of `f32`.
#[allow(non_camel_case_types)]
pub type c64 = Complex<f32>;

/// A complex number of 128 bits, with parts of `f64`.
#[allow(non_camel_case_types)]
pub type c128 = Complex<f64>;

/// What a type's numbers are.
#[derive(Clone, Copy)]
enum Kind {
    Integer,
    Fp8,
    /// Floating point, of 16 bits or more.
    Float,
    /// Two parts of this type.
    Complex(DType),
}

impl DType {
    /// The size, the usual output, the accumulator and the kind. No arm stands for types to come.
    #[inline]
    const fn traits(self) -> (usize, Self, Self, Kind) {
        match self {
            Self::F16 => (2, Self::F16, Self::F32, Kind::Float),
            Self::BF16 => (2, Self::BF16, Self::F32, Kind::Float),
            Self::F32 => (4, Self::F32, Self::F32, Kind::Float),
            Self::F64 => (8, Self::F64, Self::F64, Kind::Float),
            Self::I8 => (1, Self::I32, Self::I32, Kind::Integer),
            Self::I32 => (4, Self::I32, Self::I32, Kind::Integer),
            Self::F8E4M3 | Self::F8E5M2 => (1, Self::F32, Self::F32, Kind::Fp8),
            Self::C64 => (8, Self::C64, Self::C64, Kind::Complex(Self::F32)),
            Self::C128 => (16, Self::C128, Self::C128, Kind::Complex(Self::F64)),
        }
    }

    /// Whether it is c64 or c128.
    #[inline]
    pub const fn is_complex(self) -> bool {
        matches!(self.traits().3, Kind::Complex(_))
    }

    /// The type of a complex number's parts; any other type itself. Elements are aligned to its size.
    #[inline]
    pub const fn real(self) -> Self {
        if let Kind::Complex(part) = self.traits().3 { part } else { self }
    }

    /// Whether `code` is that of a type which a back end may be given.
    #[inline]
    pub(crate) fn is_in_abi(code: u32) -> bool {
        Self::has_code(code) && code != Self::C64 as u32 && code != Self::C128 as u32
    }

    /// Whether it is E4M3 or E5M2.
    #[doc(hidden)]
    #[inline]
    pub const fn is_fp8(self) -> bool {
        matches!(self.traits().3, Kind::Fp8)
    }

    /// Whether it is f16, bf16, f32 or f64: floating point that needs no scale.
    #[doc(hidden)]
    #[inline]
    pub const fn is_float(self) -> bool {
        matches!(self.traits().3, Kind::Float)
    }

    /// Whether it is f16, bf16 or f32, which are what a model's activations may be.
    #[doc(hidden)]
    #[inline]
    pub const fn is_half_or_single(self) -> bool {
        self.is_float() && matches!(self.accumulator(), Self::F32)
    }

    /// Bytes per element.
    #[inline]
    pub const fn size(self) -> usize {
        self.traits().0
    }

    /// The output type that inputs of this type give unless another is asked for.
    pub const fn output(self) -> Self {
        self.traits().1
    }

    /// The type in which products of this type are summed.
    #[inline]
    pub const fn accumulator(self) -> Self {
        self.traits().2
    }
}

/// Types of A and B that can be multiplied.
pub(crate) struct Signature {
    pub inputs: [DType; 2],
    /// The types of C, and of what is added to it.
    pub outputs: &'static [DType],
    /// A new row gets a new feature, which keeps it from the back ends that do not know it. A complex
    /// row has that of the real products which it is made of.
    pub feature: Features,
}

const FLOATS: &[DType] = &[DType::F16, DType::BF16, DType::F32];

/// Every product that there is.
pub(crate) const SIGNATURES: [Signature; 12] = [
    Signature { inputs: [DType::F32; 2], outputs: FLOATS, feature: Features::F32 },
    Signature { inputs: [DType::F64; 2], outputs: &[DType::F64], feature: Features::F64 },
    Signature { inputs: [DType::F16; 2], outputs: FLOATS, feature: Features::F16 },
    Signature { inputs: [DType::BF16; 2], outputs: FLOATS, feature: Features::BF16 },
    Signature { inputs: [DType::I8; 2], outputs: &[DType::I32], feature: Features::I8 },
    Signature::scaled(DType::I8, DType::I8),
    Signature::scaled(DType::F8E4M3, DType::F8E4M3),
    Signature::scaled(DType::F8E4M3, DType::F8E5M2),
    Signature::scaled(DType::F8E5M2, DType::F8E4M3),
    Signature::scaled(DType::F8E5M2, DType::F8E5M2),
    Signature { inputs: [DType::C64; 2], outputs: &[DType::C64], feature: Features::F32 },
    Signature { inputs: [DType::C128; 2], outputs: &[DType::C128], feature: Features::F64 },
];

impl Signature {
    const fn scaled(a: DType, b: DType) -> Self {
        Self { inputs: [a, b], outputs: FLOATS, feature: Features::SCALED }
    }

    #[inline(always)]
    pub fn find(a: DType, b: DType, c: DType) -> Option<&'static Self> {
        SIGNATURES.get(usize::from(ROWS[a as usize][b as usize][c as usize]))
    }
}

/// One more than the greatest code of a type.
const CODES: usize = DType::ALL[DType::ALL.len() - 1] as usize + 1;

/// The row of [`SIGNATURES`] for each type of A, B and C, or else a number past the last.
static ROWS: [[[u8; CODES]; CODES]; CODES] = {
    let (mut rows, mut row) = ([[[u8::MAX; CODES]; CODES]; CODES], 0);
    while row < SIGNATURES.len() {
        let Signature { inputs: [a, b], mut outputs, .. } = SIGNATURES[row];
        while let [c, others @ ..] = outputs {
            rows[a as usize][b as usize][*c as usize] = row as u8;
            outputs = others;
        }
        row += 1;
    }
    rows
};

mod sealed {
    pub trait Sealed {}
}

/// A Rust type that matrices can hold. It cannot be implemented outside this crate.
pub trait Element: sealed::Sealed + bytemuck::Pod + std::fmt::Debug + Send + Sync {
    /// The type's tag at run time.
    const DTYPE: DType;
    /// The element type of a product of two such matrices.
    type Output: Element;
}

macro_rules! elements {
    ($($type:ty: $dtype:ident => $output:ty),+) => {$(
        impl sealed::Sealed for $type {}
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
            type Output = $output;
        }
    )+};
}
elements!(f16: F16 => f16, bf16: BF16 => bf16, f32: F32 => f32, f64: F64 => f64, i8: I8 => i32, i32: I32 => i32);
elements!(f8e4m3: F8E4M3 => f32, f8e5m2: F8E5M2 => f32, c64: C64 => c64, c128: C128 => c128);

/// Stands in for the element type of a view whose [`DType`] is known only at run time.
#[derive(Clone, Copy, Debug)]
pub enum Dynamic {}
