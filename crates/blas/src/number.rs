//! BLAS's four types.

use std::ops::{Add, Mul};

use crossgemm::{Complex, Element, c128};

pub(crate) trait Number: Element + Add<Output = Self> + Mul<Output = Self> {
    /// A scalar as it was passed.
    fn narrow(scalar: c128) -> Self;
}

macro_rules! numbers {
    ($($real:ty),+) => {$(
        impl Number for $real {
            fn narrow(scalar: c128) -> Self {
                scalar.re as $real
            }
        }

        impl Number for Complex<$real> {
            fn narrow(scalar: c128) -> Self {
                Self::new(scalar.re as $real, scalar.im as $real)
            }
        }
    )+};
}
numbers!(f32, f64);
