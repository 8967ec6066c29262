//! The product behind every entry point.

use std::ops::Range;

use crossgemm::{
    Error, ErrorKind, Gemm, Layout, MatMut, MatRef, Matrix, Precision, Product, Result, c128,
};
use once_cell::race::OnceBox;

use crate::number::Number;

/// A matrix, or a batch of them, in the caller's memory.
#[derive(Clone, Copy)]
pub(crate) struct Raw<T> {
    pub first: *const T,
    pub layout: Layout,
}

impl<T: Copy> Raw<T> {
    pub fn t(self) -> Self {
        Self { layout: self.layout.t(), ..self }
    }

    /// The address of an element of the first matrix.
    pub fn at(self, row: usize, col: usize) -> *const T {
        let Self { first, layout } = self;
        first.wrapping_offset(
            row as isize * layout.row_stride() + col as isize * layout.col_stride(),
        )
    }

    /// A part of the first matrix.
    pub fn block(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        let (down, along) = (self.layout.row_stride(), self.layout.col_stride());
        let layout = Layout::strided(rows.len(), cols.len(), down, along);
        Self { first: self.at(rows.start, cols.start), layout }
    }

    /// One matrix of the batch.
    fn item(self, index: usize) -> Self {
        let first = self.first.wrapping_offset(index as isize * self.layout.batch_stride());
        Self { first, layout: self.layout.batched(1, 0) }
    }

    /// The addresses of the first matrix's elements, row after row.
    fn elements(self) -> impl Iterator<Item = *const T> {
        let (rows, cols) = (self.layout.rows(), self.layout.cols());
        (0..rows).flat_map(move |row| (0..cols).map(move |col| self.at(row, col)))
    }
}

/// C = alpha·A·B + beta·C.
#[derive(Clone, Copy)]
pub(crate) struct Call<T> {
    pub a: Raw<T>,
    pub b: Raw<T>,
    pub c: Raw<T>,
    /// Whether A and B are conjugated.
    pub conjugated: [bool; 2],
    pub alpha: c128,
    pub beta: c128,
}

impl<T: Number> Call<T> {
    /// Whether A and B are not read, so that they may be null.
    #[inline(always)]
    fn only_scales(&self) -> bool {
        self.alpha == c128::ZERO || self.a.layout.cols() == 0
    }

    /// The same call as Cᵀ = Bᵀ·Aᵀ.
    #[inline(always)]
    pub fn transposed(self) -> Self {
        let conjugated = [self.conjugated[1], self.conjugated[0]];
        Self { a: self.b.t(), b: self.a.t(), c: self.c.t(), conjugated, ..self }
    }

    #[inline(always)]
    pub fn changes_nothing(&self) -> bool {
        self.c.layout.is_empty() || (self.only_scales() && self.beta == c128::ONE)
    }

    /// # Safety
    ///
    /// The elements that BLAS would use are valid in these layouts.
    #[inline(always)]
    pub unsafe fn run(mut self) -> Result<()> {
        if self.changes_nothing() {
            return Ok(());
        }
        if self.only_scales() {
            self.a.layout = Layout::row_major(self.c.layout.rows(), 0);
            self.b.layout = Layout::row_major(0, self.c.layout.cols());
        }
        // Row-major matrices have the shortest path to the kernels.
        if self.c.layout.col_stride() != 1 {
            self = self.transposed();
        }
        // SAFETY: the caller's promise.
        unsafe { self.in_place().unwrap_or_else(|| self.in_order()) }
    }

    /// `None` if C is misaligned or may overlap something, and is untouched. Blocks of one array may
    /// interleave in ways that cannot be told from an overlap.
    #[inline(always)]
    unsafe fn in_place(&self) -> Option<Result<()>> {
        // SAFETY: the promise of `run`, and C is aligned.
        let outcome = self.c.first.is_aligned().then(|| unsafe { self.execute() });
        outcome.filter(|it| !it.as_ref().is_err_and(|error| error.kind() == ErrorKind::Overlap))
    }

    /// One matrix after the other, each in a copy of C if it must be.
    #[cold]
    unsafe fn in_order(self) -> Result<()> {
        (0..self.c.layout.batch()).try_for_each(|index| {
            let [a, b, c] = [self.a, self.b, self.c].map(|operand| operand.item(index));
            let item = Self { a, b, c, ..self };
            // SAFETY: the promise of `run` covers each item.
            unsafe { item.in_place().unwrap_or_else(|| item.through_copy_of_c()) }
        })
    }

    unsafe fn through_copy_of_c(self) -> Result<()> {
        let mut copy = Matrix::<T>::zeros(self.c.layout.rows(), self.c.layout.cols())?;
        // SAFETY: the promise of `run`. The copy outlives the product, and C is written after it.
        unsafe {
            if self.beta != c128::ZERO {
                for (to, from) in copy.as_mut_slice().iter_mut().zip(self.c.elements()) {
                    *to = from.read_unaligned();
                }
            }
            let (layout, first) = (copy.view().layout(), copy.as_mut_slice().as_mut_ptr());
            Self { c: Raw { first, layout }, ..self }.execute()?;
            for (to, &from) in self.c.elements().zip(copy.as_slice()) {
                to.cast_mut().write_unaligned(from);
            }
        }
        Ok(())
    }

    /// The inputs are readable, and C is writable and aligned.
    #[inline(always)]
    unsafe fn execute(&self) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            if self.c.layout.batch() == 1 {
                self.execute_as::<false>()
            } else {
                self.execute_as::<true>()
            }
        }
    }

    /// Most of the views' checks compile away for a single matrix.
    #[inline(never)]
    unsafe fn execute_as<const IS_BATCH: bool>(&self) -> Result<()> {
        let Self { ref a, ref b, ref c, conjugated: [conj_a, conj_b], alpha, beta } = *self;
        let layout = |Raw { layout: it, .. }: &Raw<T>| {
            let one = Layout::strided(it.rows(), it.cols(), it.row_stride(), it.col_stride());
            if IS_BATCH { one.batched(it.batch(), it.batch_stride()) } else { one }
        };
        let precision = precision()?;
        // SAFETY: the caller's promise, and an overlap is refused before anything is written.
        let product = unsafe {
            Product::new(
                MatRef::from_raw_unaligned(a.first.cast(), T::DTYPE, layout(a))?,
                MatRef::from_raw_unaligned(b.first.cast(), T::DTYPE, layout(b))?,
                MatMut::from_raw(c.first.cast_mut().cast(), T::DTYPE, layout(c), None)?,
            )
        };
        let product = match T::DTYPE.is_complex() {
            true => product.complex_alpha(alpha).complex_beta(beta).conj_a(conj_a).conj_b(conj_b),
            false => product.alpha(alpha.re).beta(beta.re),
        };
        Gemm::auto().precision(precision).execute(product).map(drop)
    }
}

/// The precision that the environment asks for at the first call.
#[inline]
fn precision() -> Result<Precision> {
    const SETTING: &str = "CROSSGEMM_BLAS_PRECISION";
    static PRECISION: OnceBox<Precision> = OnceBox::new();
    let read = || {
        let text = std::env::var_os(SETTING).unwrap_or_default();
        let text = text.to_string_lossy();
        match text.parse() {
            _ if text.trim().is_empty() => Ok(Precision::Native),
            Ok(it @ (Precision::Native | Precision::Tf32 | Precision::Reproducible)) => Ok(it),
            _ => {
                Err(Error::invalid(format!("{SETTING}={text} is not native, tf32 or reproducible")))
            }
        }
    };
    PRECISION.get_or_try_init(|| read().map(Box::new)).copied()
}
