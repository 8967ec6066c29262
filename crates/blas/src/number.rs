//! BLAS's four types.

use std::ops::{Add, Mul};

use crossgemm::{Complex, Element, Result, c128};

use crate::call::Call;
use crate::small_complex;

pub(crate) trait Number: Element + Add<Output = Self> + Mul<Output = Self> {
    /// A scalar as it was passed.
    fn narrow(scalar: c128) -> Self;

    /// Runs `call` if this type has a shorter way for it. The contract is that of [`Call::run`].
    #[inline(always)]
    unsafe fn run_small(_call: &Call<Self>) -> Option<Result<()>> {
        None
    }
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

            #[inline(always)]
            unsafe fn run_small(call: &Call<Self>) -> Option<Result<()>> {
                // SAFETY: the caller's promise.
                unsafe { small_complex::run(call) }
            }
        }
    )+};
}
numbers!(f32, f64);
