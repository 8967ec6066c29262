//! The entry points: each routine in four types, for two languages, under four families of names.
//!
//! Their pointers must be valid as BLAS requires, but need not be aligned. The lengths of the
//! letters, which Fortran passes last, are not needed.

use std::ffi::c_int;

use crossgemm::{c64, c128};
// Even widening alpha depends on the floating-point mode.
use crossgemm_api::float_mode::with_default;

use crate::arguments::{Argument, COLUMN_MAJOR, Storage};
use crate::failure::{Family, Language, Routine};
use crate::gemm::{self, Gemm};
use crate::gemv::Gemv;
use crate::syrk::Syrk;

/// Exports one function, whose symbol is `$name` between `$start` and `$end`.
macro_rules! export {
    ([$start:expr, $end:expr], $name:literal, ($($parameter:ident: $type:ty),+) $body:block) => {
        const _: () = {
            #[unsafe(export_name = concat!($start, $name, $end))]
            unsafe extern "C" fn entry($($parameter: $type),+) {
                // SAFETY: the caller's pointers are valid as BLAS requires.
                if let Err(fault) = with_default(|| unsafe { $body }) {
                    Routine { family: &FAMILY, language: LANGUAGE, letter: LETTER, name: $name }
                        .report(fault);
                }
            }
        };
    };
}

/// Exports every routine for the elements `T`. `Flag`, `Size` and `Scalar` are how the language passes
/// an option, an integer and alpha or beta; its arrays hold `FlagItem`, `Integer` and `T`.
macro_rules! routines {
    ($symbol:tt, $($order:ident)? => $code:expr) => {
        export!($symbol, "gemm", (
            $($order: c_int,)? trans_a: Flag, trans_b: Flag, m: Size, n: Size, k: Size,
            alpha: Scalar, a: *const T, lda: Size, b: *const T, ldb: Size,
            beta: Scalar, c: *const T, ldc: Size
        ) {
            let (sizes, pitches) = ([m, n, k], [lda, ldb, ldc]);
            Gemm::new(storage(&FAMILY, $code), [trans_a, trans_b], sizes, pitches, [alpha, beta])
                .run([a, b, c])
        });

        export!($symbol, "gemm_batch_strided", (
            $($order: c_int,)? trans_a: Flag, trans_b: Flag, m: Size, n: Size, k: Size,
            alpha: Scalar, a: *const T, lda: Size, stride_a: Size,
            b: *const T, ldb: Size, stride_b: Size,
            beta: Scalar, c: *const T, ldc: Size, stride_c: Size, count: Size
        ) {
            let (sizes, pitches) = ([m, n, k], [lda, ldb, ldc]);
            let strides = [stride_a.value(), stride_b.value(), stride_c.value()];
            Gemm::new(storage(&FAMILY, $code), [trans_a, trans_b], sizes, pitches, [alpha, beta])
                .run_strided([a, b, c], strides, count.value())
        });

        export!($symbol, "gemm_batch", (
            $($order: c_int,)? trans_a: *const FlagItem, trans_b: *const FlagItem,
            m: *const Integer, n: *const Integer, k: *const Integer,
            alpha: *const T, a: *const *const T, lda: *const Integer,
            b: *const *const T, ldb: *const Integer,
            beta: *const T, c: *const *const T, ldc: *const Integer,
            groups: Size, counts: *const Integer
        ) {
            let group = |at: usize| {
                let ops = [trans_a, trans_b].map(|array| array.add(at));
                let [sizes, pitches] =
                    [[m, n, k], [lda, ldb, ldc]].map(|arrays| arrays.map(|array| array.add(at)));
                let scalars = [alpha, beta].map(|array| array.add(at));
                let gemm = Gemm::new(storage(&FAMILY, $code), ops, sizes, pitches, scalars);
                (gemm, counts.add(at).value())
            };
            gemm::run_groups(groups.value(), &group, [a, b, c])
        });

        export!($symbol, "gemv", (
            $($order: c_int,)? trans: Flag, m: Size, n: Size,
            alpha: Scalar, a: *const T, lda: Size, x: *const T, inc_x: Size,
            beta: Scalar, y: *const T, inc_y: Size
        ) {
            let gemv = Gemv {
                storage: storage(&FAMILY, $code),
                op: trans.value(),
                sizes: [m.value(), n.value()],
                pitch: lda.value(),
                steps: [inc_x.value(), inc_y.value()],
                scalars: [alpha.value(), beta.value()],
            };
            gemv.run([a, x, y])
        });

        export!($symbol, "syrk", (
            $($order: c_int,)? uplo: Flag, trans: Flag, n: Size, k: Size,
            alpha: Scalar, a: *const T, lda: Size, beta: Scalar, c: *const T, ldc: Size
        ) {
            let syrk = Syrk {
                storage: storage(&FAMILY, $code),
                triangle: uplo.value(),
                op: trans.value(),
                sizes: [n.value(), k.value()],
                pitches: [lda.value(), ldc.value()],
                scalars: [alpha.value(), beta.value()],
            };
            syrk.run(a, c)
        });
    };
}

fn storage(family: &Family, order: c_int) -> Storage {
    // SAFETY: it is passed by value.
    Storage { order: unsafe { order.value() }, least_pitch: family.least_pitch }
}

/// Exports the routines of one type for Fortran and for C, which passes alpha and beta as `$scalar`.
macro_rules! languages {
    ([$prefix:literal, $suffix:literal], $letter:literal, $element:ty, $scalar:ty) => {
        const _: () = {
            const LETTER: char = $letter;
            type T = $element;
            const _: () = {
                const LANGUAGE: Language = Language::Fortran;
                type FlagItem = u8;
                type Flag = *const u8;
                type Size = *const Integer;
                type Scalar = *const T;
        routines!([concat!($prefix, $letter), concat!("_", $suffix)], => COLUMN_MAJOR);
            };
            const _: () = {
                const LANGUAGE: Language = Language::C;
                type FlagItem = c_int;
                type Flag = c_int;
                type Size = Integer;
                type Scalar = $scalar;
        routines!([concat!($prefix, "cblas_", $letter), $suffix], order => order);
            };
        };
    };
}

macro_rules! family {
    ($prefix:literal, $suffix:literal, $integer:ty, least_pitch: $least_pitch:literal) => {
        const _: () = {
            type Integer = $integer;
            const FAMILY: Family = Family {
                prefix: $prefix,
                suffix: $suffix,
                is_ilp64: size_of::<Integer>() == 8,
                least_pitch: $least_pitch,
            };
            languages!([$prefix, $suffix], 's', f32, f32);
            languages!([$prefix, $suffix], 'd', f64, f64);
            languages!([$prefix, $suffix], 'c', c64, *const c64);
            languages!([$prefix, $suffix], 'z', c128, *const c128);
        };
    };
}

// The standard names, and those of OpenBLAS as the wheels of NumPy 1, SciPy and NumPy 2 build it.
family!("", "", i32, least_pitch: 1);
family!("", "64_", i64, least_pitch: 0);
family!("scipy_", "", i32, least_pitch: 0);
family!("scipy_", "64_", i64, least_pitch: 0);
