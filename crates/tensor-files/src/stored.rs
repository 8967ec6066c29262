//! The element types that files hold, and NumPy's promotion among them.

use std::fmt;
use std::ops::RangeInclusive;

use crossgemm_api::DType;

/// The type of the elements in a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stored {
    /// A type that crossgemm computes with.
    Native(DType),
    /// NumPy's `V2`: two bytes without a type, which is how it saves bf16. It is read as bf16.
    Untyped,
    /// One byte that is true unless it is 0.
    Bool,
    /// Any other signed integer, of this many bytes.
    Signed(u8),
    /// An unsigned integer of this many bytes.
    Unsigned(u8),
}

impl Stored {
    /// NumPy's integer types, in the order in which it promotes them.
    pub const INTEGERS: [Self; 9] = [
        Self::Bool,
        Self::Native(DType::I8),
        Self::Unsigned(1),
        Self::Signed(2),
        Self::Unsigned(2),
        Self::Native(DType::I32),
        Self::Unsigned(4),
        Self::Signed(8),
        Self::Unsigned(8),
    ];

    /// Bytes per element.
    pub fn size(self) -> usize {
        match self {
            Self::Native(dtype) => dtype.size(),
            Self::Untyped => 2,
            Self::Bool => 1,
            Self::Signed(size) | Self::Unsigned(size) => size.into(),
        }
    }

    /// The crossgemm type with the same bits, if there is one.
    pub fn dtype(self) -> Option<DType> {
        match self {
            Self::Native(dtype) => Some(dtype),
            Self::Untyped => Some(DType::BF16),
            _ => None,
        }
    }

    /// Whether it is c64 or c128.
    pub fn is_complex(self) -> bool {
        self != self.real()
    }

    /// The type of a complex number's parts; any other type itself.
    pub fn real(self) -> Self {
        if let Self::Native(dtype) = self { dtype.real().into() } else { self }
    }

    /// Its values, if it is an integer type or bool.
    pub fn range(self) -> Option<RangeInclusive<i128>> {
        let half = || 1i128 << (8 * self.size() - 1);
        match self {
            Self::Bool => Some(0..=1),
            Self::Unsigned(_) => Some(0..=2 * half() - 1),
            Self::Signed(_) | Self::Native(DType::I8 | DType::I32) => Some(-half()..=half() - 1),
            Self::Native(_) | Self::Untyped => None,
        }
    }

    /// The value of a little-endian `element` of an integer type or bool.
    pub fn integer(self, element: &[u8]) -> i128 {
        let value = element.iter().rev().fold(0, |value, &byte| value << 8 | i128::from(byte));
        let unused = 128 - 8 * element.len();
        match self {
            Self::Bool => (value != 0).into(),
            Self::Unsigned(_) => value,
            _ => value << unused >> unused,
        }
    }

    /// The type that NumPy promotes two integer types to: the narrowest that holds both, or f64.
    pub fn promote_integers(self, other: Self) -> Option<Self> {
        let (x, y) = (self.range()?, other.range()?);
        let ends = [x.start(), x.end(), y.start(), y.end()];
        let holds = |it: &Self| it.range().is_some_and(|it| ends.iter().all(|&x| it.contains(x)));
        Some(Self::INTEGERS.into_iter().find(holds).unwrap_or(Self::Native(DType::F64)))
    }

    /// Its type, if others may be promoted to that. FP8 is promoted as an 8-bit integer is.
    fn float(self) -> Option<DType> {
        self.dtype().filter(|dtype| dtype.is_float())
    }

    /// Whether the float type `dtype` holds all its values, or as many of them as any type does.
    pub fn fits(self, dtype: DType) -> bool {
        self.promote(Self::Native(dtype)) == Some(dtype)
    }

    /// The type that NumPy promotes the two to, if crossgemm multiplies in it. As in `ml_dtypes`,
    /// f16 and bf16 meet in f32.
    pub fn promote(self, other: Self) -> Option<DType> {
        if self.is_complex() || other.is_complex() {
            let parts = self.real().promote(other.real())?;
            return Some(if parts == DType::F64 { DType::C128 } else { DType::C64 });
        }
        // A float holds an integer's values if it has twice the bytes.
        let needs =
            |stored: Self| stored.float().map_or(2 * stored.size(), |dtype| dtype.size()).min(8);
        match (self.float(), other.float(), needs(self).max(needs(other))) {
            (None, None, _) => match (self, other) {
                (Self::Native(DType::I8), Self::Native(DType::I8) | Self::Bool)
                | (Self::Bool, Self::Native(DType::I8)) => Some(DType::I8),
                _ => None,
            },
            (_, _, 8) => Some(DType::F64),
            (Some(x), Some(y), _) if x != y => Some(DType::F32),
            (x, y, 2) => x.or(y),
            _ => Some(DType::F32),
        }
    }
}

impl fmt::Display for Stored {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Native(dtype) => dtype.fmt(f),
            Self::Untyped => f.pad("V2"),
            Self::Bool => f.pad("bool"),
            Self::Signed(_) => write!(f, "i{}", 8 * self.size()),
            Self::Unsigned(_) => write!(f, "u{}", 8 * self.size()),
        }
    }
}

impl From<DType> for Stored {
    fn from(dtype: DType) -> Self {
        Self::Native(dtype)
    }
}

#[cfg(test)]
mod tests {
    use super::DType::*;
    use super::Stored::*;

    #[test]
    fn promotion_is_numpys() {
        for (x, y, promoted) in [
            (Native(F16), Native(F16), Some(F16)),
            (Native(F16), Native(BF16), Some(F32)),
            (Native(BF16), Native(F32), Some(F32)),
            (Native(F16), Native(F64), Some(F64)),
            (Native(I8), Native(F16), Some(F16)),
            (Unsigned(1), Native(BF16), Some(BF16)),
            (Bool, Native(F32), Some(F32)),
            (Signed(2), Native(F16), Some(F32)),
            (Native(I32), Native(F32), Some(F64)),
            (Unsigned(8), Native(F16), Some(F64)),
            (Native(I8), Native(I8), Some(I8)),
            (Native(I8), Bool, Some(I8)),
            (Native(I8), Unsigned(1), None),
            (Native(F8E4M3), Native(BF16), Some(BF16)),
            (Native(F8E5M2), Native(I8), None),
            (Signed(8), Signed(8), None),
            (Native(C64), Native(F16), Some(C64)),
            (Native(C64), Signed(2), Some(C64)),
            (Native(C64), Native(I32), Some(C128)),
            (Native(C64), Native(F64), Some(C128)),
        ] {
            assert_eq!((x.promote(y), y.promote(x)), (promoted, promoted), "{x} and {y}");
        }
    }
}
