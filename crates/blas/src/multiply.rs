//! The product behind all four entry points.

use std::ffi::CStr;

use crossgemm::{Element, ErrorKind, Gemm, Layout, MatMut, MatRef, Matrix, Product, Result};

use crate::failure;

/// A matrix in the caller's memory.
#[derive(Clone, Copy)]
struct Raw<T> {
    first: *const T,
    layout: Layout,
}

impl<T: Element> Raw<T> {
    fn t(self) -> Self {
        Self { layout: self.layout.t(), ..self }
    }

    /// The addresses of the elements, row after row.
    fn elements(self) -> impl Iterator<Item = *const T> {
        let Self { first, layout } = self;
        (0..layout.rows() as isize).flat_map(move |row| {
            let first = first.wrapping_offset(row * layout.row_stride());
            (0..layout.cols() as isize)
                .map(move |col| first.wrapping_offset(col * layout.col_stride()))
        })
    }

    /// The elements are readable.
    unsafe fn copy(self) -> Result<Matrix<T>> {
        let mut copy = Matrix::zeros(self.layout.rows(), self.layout.cols())?;
        for (to, from) in copy.as_mut_slice().iter_mut().zip(self.elements()) {
            // SAFETY: the caller's promise.
            *to = unsafe { from.read_unaligned() };
        }
        Ok(copy)
    }
}

/// C = alpha·A·B + beta·C, or the end of the process.
///
/// # Safety
///
/// The elements that BLAS would use are valid in these layouts.
#[inline(always)]
pub(crate) unsafe fn multiply<T: Element + Into<f64>>(
    routine: &CStr,
    layouts: [Layout; 3],
    alpha: T,
    a: *const T,
    b: *const T,
    beta: T,
    c: *mut T,
) {
    let (alpha, beta) = (alpha.into(), beta.into());
    let raw = |first, index: usize| Raw { first, layout: layouts[index] };
    let (mut a, mut b, mut c) = (raw(a, 0), raw(b, 1), raw(c.cast_const(), 2));
    let scales_only = alpha == 0.0 || a.layout.cols() == 0;
    if c.layout.is_empty() || (scales_only && beta == 1.0) {
        return;
    }
    if scales_only {
        // A and B are not read, so they may be null.
        a.layout = Layout::row_major(c.layout.rows(), 0);
        b.layout = Layout::row_major(0, c.layout.cols());
    }
    // Row-major matrices have the shortest path to the kernels, and Cᵀ = Bᵀ·Aᵀ.
    if c.layout.col_stride() != 1 {
        (a, b, c) = (b.t(), a.t(), c.t());
    }
    // SAFETY: the caller's promise.
    let outcome = unsafe {
        match c.first.is_aligned().then(|| execute([a, b, c], alpha, beta)) {
            // Blocks of one array may interleave in ways that cannot be told from an overlap.
            Some(outcome) if !outcome.as_ref().is_err_and(|e| e.kind() == ErrorKind::Overlap) => {
                outcome
            }
            _ => through_copy_of_c([a, b, c], alpha, beta),
        }
    };
    outcome.unwrap_or_else(|error| failure::fatal(routine, error));
}

/// The inputs are readable, and C is writable and aligned.
#[inline(always)]
unsafe fn execute<T: Element>([a, b, c]: [Raw<T>; 3], alpha: f64, beta: f64) -> Result<()> {
    // SAFETY: the caller's promise, and an overlap is refused before anything is written.
    let product = unsafe {
        Product::new(
            MatRef::from_raw_unaligned(a.first.cast(), T::DTYPE, a.layout)?,
            MatRef::from_raw_unaligned(b.first.cast(), T::DTYPE, b.layout)?,
            MatMut::from_raw(c.first.cast_mut().cast(), T::DTYPE, c.layout, None)?,
        )
    };
    Gemm::auto().execute(product.alpha(alpha).beta(beta)).map(drop)
}

/// As [`execute`], for a C that is misaligned or may overlap an input.
#[cold]
unsafe fn through_copy_of_c<T: Element>(
    [a, b, c]: [Raw<T>; 3],
    alpha: f64,
    beta: f64,
) -> Result<()> {
    // SAFETY: the caller's promise. The copy outlives the product, and C is written after it.
    unsafe {
        let mut copy =
            if beta == 0.0 { Matrix::zeros(c.layout.rows(), c.layout.cols())? } else { c.copy()? };
        let (layout, first) = (copy.view().layout(), copy.as_mut_slice().as_mut_ptr());
        execute([a, b, Raw { first, layout }], alpha, beta)?;
        for (to, &from) in c.elements().zip(copy.as_slice()) {
            to.cast_mut().write_unaligned(from);
        }
    }
    Ok(())
}
