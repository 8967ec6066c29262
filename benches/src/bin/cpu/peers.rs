//! The libraries that we compare with, each behind one function on dense operands.

use std::path::Path;

use anyhow::Result;
use crossgemm::DType;
use crossgemm_benches::Shape;

use crate::blas;

/// C = A·B for one product of the shape. The pointers must be to operands of the peer's type, laid
/// out as [`crate::suite::layouts`] says.
pub type Multiply = Box<dyn Fn(&Shape, *const u8, *const u8, *mut u8)>;

/// One routine of one library.
pub struct Peer {
    /// The library, and the routine unless that is the general one.
    pub name: String,
    pub dtype: DType,
    /// Whether the routine can compute a shape.
    pub takes: fn(&Shape) -> bool,
    pub multiply: Multiply,
}

/// The peers on `threads` threads, and their versions.
pub fn load(
    openblas: Option<&Path>,
    mkl: Option<&Path>,
    threads: usize,
) -> Result<(Vec<Peer>, Vec<String>)> {
    let (mut peers, mut versions) = (Vec::new(), Vec::new());
    for (found, version) in
        [blas::openblas(openblas, threads)?, blas::mkl(mkl, threads)?].into_iter().flatten()
    {
        peers.extend(found);
        versions.push(version);
    }
    #[cfg(feature = "cpu-peers")]
    {
        peers.extend(crates::all(threads));
        versions.extend(["faer 0.24", "gemm 0.19"].map(String::from));
    }
    #[cfg(not(feature = "cpu-peers"))]
    eprintln!("faer and gemm are left out: build with --features cpu-peers");
    Ok((peers, versions))
}

/// Copies the lower triangle of a dense square to the upper one, in blocks that stay in cache.
///
/// # Safety
///
/// `c` is valid for `side` × `side` elements.
pub unsafe fn mirror<T: Copy>(c: *mut T, side: usize) {
    const BLOCK: usize = 8;
    for top in (0..side).step_by(BLOCK) {
        for left in (top..side).step_by(BLOCK) {
            for row in top..side.min(top + BLOCK) {
                for column in left.max(row + 1)..side.min(left + BLOCK) {
                    // SAFETY: the caller's promise.
                    unsafe { *c.add(row * side + column) = *c.add(column * side + row) };
                }
            }
        }
    }
}

#[cfg(feature = "cpu-peers")]
mod crates {
    use crossgemm::{Element, f16};
    use crossgemm_benches::{BLayout, Shape};
    use faer::linalg::matmul::triangular::{self, BlockStructure};
    use faer::{Accum, MatMut, MatRef, Par};

    use super::{Peer, mirror};
    use crate::suite::is_gram;

    /// The row and column strides of A and of B.
    #[inline]
    fn strides(shape: &Shape) -> [[isize; 2]; 2] {
        let (n, k) = (shape.n as isize, shape.k as isize);
        match shape.b_layout {
            BLayout::Kn if is_gram(shape) => [[1, n], [n, 1]],
            BLayout::Kn => [[k, 1], [n, 1]],
            BLayout::Nk => [[k, 1], [1, k]],
        }
    }

    /// Its `matmul` has paths of its own for vectors.
    fn faer<T, const TRIANGLE: bool>(one: T, threads: usize) -> Peer
    where
        T: Element + faer::traits::ComplexField,
    {
        let parallel = if threads == 1 { Par::Seq } else { Par::rayon(threads) };
        let multiply = move |shape: &Shape, a: *const u8, b: *const u8, to: *mut u8| {
            let (&Shape { m, n, k, .. }, [of_a, of_b]) = (shape, strides(shape));
            // SAFETY: the contract of `Multiply`.
            unsafe {
                let a = MatRef::<T>::from_raw_parts(a.cast(), m, k, of_a[0], of_a[1]);
                let b = MatRef::<T>::from_raw_parts(b.cast(), k, n, of_b[0], of_b[1]);
                let c = MatMut::<T>::from_raw_parts_mut(to.cast(), m, n, n as isize, 1);
                if TRIANGLE {
                    let (lower, all) =
                        (BlockStructure::TriangularLower, BlockStructure::Rectangular);
                    triangular::matmul(c, lower, Accum::Replace, a, all, b, all, one, parallel);
                    mirror::<T>(to.cast(), n);
                } else {
                    faer::linalg::matmul::matmul(c, Accum::Replace, a, b, one, parallel);
                }
            }
        };
        Peer {
            name: if TRIANGLE { "faer triangular" } else { "faer" }.into(),
            dtype: T::DTYPE,
            takes: if TRIANGLE { is_gram } else { |_| true },
            multiply: Box::new(multiply),
        }
    }

    fn gemm<T: Element>(zero: T, one: T, threads: usize) -> Peer {
        let parallel =
            if threads == 1 { gemm::Parallelism::None } else { gemm::Parallelism::Rayon(threads) };
        let multiply = move |shape: &Shape, a: *const u8, b: *const u8, c: *mut u8| {
            let (&Shape { m, n, k, .. }, [of_a, of_b]) = (shape, strides(shape));
            let (a, b, c) = (a.cast(), b.cast(), c.cast());
            // SAFETY: the contract of `Multiply`. This crate's alpha scales C and its beta A·B.
            unsafe {
                gemm::gemm(
                    m, n, k, c, 1, n as isize, false, a, of_a[1], of_a[0], b, of_b[1], of_b[0],
                    zero, one, false, false, false, parallel,
                );
            }
        };
        Peer { name: "gemm".into(), dtype: T::DTYPE, takes: |_| true, multiply: Box::new(multiply) }
    }

    pub fn all(threads: usize) -> [Peer; 7] {
        [
            faer::<_, false>(1f32, threads),
            faer::<_, false>(1f64, threads),
            faer::<_, true>(1f32, threads),
            faer::<_, true>(1f64, threads),
            gemm(0f32, 1.0, threads),
            gemm(0f64, 1.0, threads),
            gemm(f16::ZERO, f16::ONE, threads),
        ]
    }
}
