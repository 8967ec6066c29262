//! `sgemm` and `dgemm` of BLAS and CBLAS, computed by [`crossgemm::Gemm::auto`].
//!
//! The library exports these four symbols and no others, so that it can stand in front of a full
//! BLAS. Integers have 32 bits.

mod arguments;
mod failure;
mod multiply;

use std::ffi::{CStr, c_char, c_int};

use arguments::{Arguments, Order, Transpose};
// Even widening alpha depends on the floating-point mode.
use crossgemm_api::float_mode::with_default;
use multiply::multiply;

/// Defines the Fortran and the C entry point for one element type.
macro_rules! routines {
    ($type:ty, $fortran:ident, $fortran_name:literal, $c:ident, $c_name:literal) => {
        /// C = alpha·op(A)·op(B) + beta·C, on column-major matrices.
        ///
        /// The lengths of the two characters, which Fortran passes last, are not needed.
        ///
        /// # Safety
        ///
        /// The pointers are valid as BLAS requires, but need not be aligned.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $fortran(
            trans_a: *const c_char,
            trans_b: *const c_char,
            m: *const c_int,
            n: *const c_int,
            k: *const c_int,
            alpha: *const $type,
            a: *const $type,
            lda: *const c_int,
            b: *const $type,
            ldb: *const c_int,
            beta: *const $type,
            c: *mut $type,
            ldc: *const c_int,
        ) {
            const NAME: &CStr = $fortran_name;
            // SAFETY: the caller's promise.
            unsafe {
                let arguments = Arguments {
                    order: Some(Order::Columns),
                    transposes: [*trans_a, *trans_b].map(Transpose::from_letter),
                    sizes: [m, n, k].map(|size| size.read_unaligned()),
                    pitches: [lda, ldb, ldc].map(|pitch| pitch.read_unaligned()),
                };
                match arguments.layouts() {
                    Ok(layouts) => {
                        let (alpha, beta) = (alpha.read_unaligned(), beta.read_unaligned());
                        with_default(|| multiply(NAME, layouts, alpha, a, b, beta, c))
                    }
                    Err(position) => failure::fortran_argument(NAME, position - 1),
                }
            }
        }

        /// C = alpha·op(A)·op(B) + beta·C, on row-major or column-major matrices.
        ///
        /// # Safety
        ///
        /// The pointers are valid as CBLAS requires, but need not be aligned.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $c(
            order: c_int,
            trans_a: c_int,
            trans_b: c_int,
            m: c_int,
            n: c_int,
            k: c_int,
            alpha: $type,
            a: *const $type,
            lda: c_int,
            b: *const $type,
            ldb: c_int,
            beta: $type,
            c: *mut $type,
            ldc: c_int,
        ) {
            const NAME: &CStr = $c_name;
            let arguments = Arguments {
                order: Order::from_code(order),
                transposes: [trans_a, trans_b].map(Transpose::from_code),
                sizes: [m, n, k],
                pitches: [lda, ldb, ldc],
            };
            match arguments.layouts() {
                // SAFETY: the caller's promise.
                Ok(layouts) => unsafe {
                    with_default(|| multiply(NAME, layouts, alpha, a, b, beta, c))
                },
                Err(position) => failure::c_argument(NAME, position),
            }
        }
    };
}
// The Fortran names are padded to six characters, which old handlers read whatever the length.
routines!(f32, sgemm_, c"SGEMM ", cblas_sgemm, c"cblas_sgemm");
routines!(f64, dgemm_, c"DGEMM ", cblas_dgemm, c"cblas_dgemm");
