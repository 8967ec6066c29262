//! A small complex product as one real product, which takes the short way to the CPU's kernels.
//!
//! The library composes complex products in the same two ways. But it weighs them and cuts panels first,
//! which takes ten times as long as a 4×4 product does.

use std::ops::Neg;

use crossgemm::{Complex, Layout, Precision, Result, c128};

use crate::call::{Call, Raw, precision, scratch};
use crate::number::Number;

/// The greatest m·n·k. Beyond it, the library's own overhead no longer counts.
const MOST_WORK: usize = 1 << 16;

/// `None` if the call is not for this module. The contract is that of [`Call::run`].
#[inline(never)]
pub(crate) unsafe fn run<T>(call: &Call<Complex<T>>) -> Option<Result<()>>
where
    T: Number + Neg<Output = T>,
    Complex<T>: Number,
{
    let Call { a, c, beta, .. } = call;
    let work = c.layout.rows().saturating_mul(c.layout.cols()).saturating_mul(a.layout.cols());
    // The bits of a reproducible product are specified for the library's own way.
    if !(1..=MOST_WORK).contains(&work)
        || c.layout.batch() != 1
        || beta.im != 0.0
        || !precision().is_ok_and(|it| it != Precision::Reproducible)
    {
        return None;
    }
    let call = if c.layout.cols() == 1 { &call.transposed() } else { call };
    // SAFETY: the caller's promise, and the rows that each way needs are contiguous.
    unsafe {
        match call.c.layout.rows() {
            1 if is_contiguous(&call.b) => Some(combined(call)),
            1 => Some(expanded(&call.transposed())),
            _ => is_contiguous(&call.c).then(|| expanded(call)),
        }
    }
}

/// Whether the elements of a row follow one another.
fn is_contiguous<T>(matrix: &Raw<T>) -> bool {
    matrix.layout.col_stride() == 1 || matrix.layout.cols() == 1
}

/// A contiguous m×n matrix as a real m×2n one.
fn interleaved<T>(Raw { first, layout }: Raw<Complex<T>>) -> Raw<T> {
    let layout = Layout::strided(layout.rows(), 2 * layout.cols(), 2 * layout.row_stride(), 1);
    Raw { first: first.cast(), layout }
}

fn conjugated_if<T: Neg<Output = T>>(conjugated: bool, z: Complex<T>) -> Complex<T> {
    if conjugated { Complex { re: z.re, im: -z.im } } else { z }
}

/// The parts of A and of C alternate along their rows, and each element of B becomes the 2×2 matrix that
/// multiplies by it. C is contiguous.
unsafe fn expanded<T>(call: &Call<Complex<T>>) -> Result<()>
where
    T: Number + Neg<Output = T>,
    Complex<T>: Number,
{
    let Call { mut a, b, c, conjugated: [conj_a, conj_b], alpha, beta } = *call;
    let (m, n, k) = (c.layout.rows(), c.layout.cols(), a.layout.cols());
    let mut scratch = scratch::<Complex<T>>(2 * k * n + if is_contiguous(&a) { 0 } else { m * k })?;
    let (blocks, factor) = (scratch.as_mut_ptr(), Complex::<T>::narrow(alpha));
    // SAFETY: the caller's promise covers A, B and C, and the scratch memory has room for the blocks and
    // then for a copy of A. Both are written before they are read.
    unsafe {
        for row in 0..k {
            for col in 0..n {
                let z = conjugated_if(conj_b, b.at(row, col).read_unaligned());
                // A real alpha is left to the real product, lest 0·∞ make a NaN.
                let z = if alpha.im == 0.0 { z } else { factor * z };
                let (re, im) = if conj_a { (z.im, -z.re) } else { (-z.im, z.re) };
                blocks.add(2 * row * n + col).write(z);
                blocks.add((2 * row + 1) * n + col).write(Complex { re, im });
            }
        }
        if !is_contiguous(&a) {
            let copy = blocks.add(2 * k * n);
            for row in 0..m {
                (0..k)
                    .for_each(|col| copy.add(row * k + col).write(a.at(row, col).read_unaligned()));
            }
            a = Raw { first: copy, layout: Layout::row_major(m, k) };
        }
        let b = Raw { first: blocks.cast_const(), layout: Layout::row_major(2 * k, n) };
        let ([a, b, c], alpha) =
            ([a, b, c].map(interleaved), if alpha.im == 0.0 { alpha } else { c128::ONE });
        Call { a, b, c, conjugated: [false; 2], alpha, beta }.run()
    }
}

/// A is one row, whose parts make two real rows. Times the contiguous B, they give the four sums of each
/// element, which are then combined.
#[inline(always)]
unsafe fn combined<T>(call: &Call<Complex<T>>) -> Result<()>
where
    T: Number + Neg<Output = T>,
    Complex<T>: Number,
{
    let Call { a, b, c, conjugated: [conj_a, conj_b], alpha, beta } = *call;
    let (n, k) = (c.layout.cols(), a.layout.cols());
    let mut scratch = scratch::<Complex<T>>(2 * n)?;
    let sums = Raw { first: scratch.as_mut_ptr().cast_const(), layout: Layout::row_major(2, n) };
    let real = Call {
        a: Raw {
            first: a.first.cast(),
            layout: Layout::strided(2, k, 1, 2 * a.layout.col_stride()),
        },
        b: interleaved(b),
        c: interleaved(sums),
        conjugated: [false; 2],
        alpha: if alpha.im == 0.0 { alpha } else { c128::ONE },
        beta: c128::ZERO,
    };
    let (factor, kept) = (Complex::<T>::narrow(alpha), T::narrow(beta));
    // SAFETY: the caller's promise covers A, B and C, and the real product writes all of the sums.
    unsafe {
        real.run()?;
        for col in 0..n {
            // The products with the real and with the imaginary parts of A.
            let [x, y] = [0, 1].map(|row| conjugated_if(conj_b, sums.at(row, col).read()));
            let (re, im) = if conj_a { (y.im, -y.re) } else { (-y.im, y.re) };
            let mut sum = x + Complex { re, im };
            if alpha.im != 0.0 {
                sum = factor * sum;
            }
            let place = c.at(0, col).cast_mut();
            if beta.re != 0.0 {
                let old = place.read_unaligned();
                sum = sum + Complex { re: old.re * kept, im: old.im * kept };
            }
            place.write_unaligned(sum);
        }
    }
    Ok(())
}
