//! SYRK: one triangle of C = alpha·op(A)·op(A)ᵀ + beta·C. The other is neither read nor written.
//!
//! The triangle is halved into a rectangle, which is a plain product, and two triangles. A small one
//! is computed as a square in scratch memory.

use std::ops::Range;

use crossgemm::{Error, ErrorKind, Layout, Result, c128};

use crate::arguments::{Op, Order, Storage, Triangle, size};
use crate::call::{Call, Raw};
use crate::failure::Fault;
use crate::number::Number;

/// The arguments besides the matrices, unchecked.
pub(crate) struct Syrk {
    pub storage: Storage,
    pub triangle: Option<Triangle>,
    pub op: Option<Op>,
    /// n and k.
    pub sizes: [isize; 2],
    /// The leading dimensions of A and C.
    pub pitches: [isize; 2],
    /// Alpha and beta.
    pub scalars: [c128; 2],
}

impl Syrk {
    /// # Safety
    ///
    /// A and C are valid as BLAS requires.
    #[inline(never)]
    pub unsafe fn run<T: Number>(&self, a: *const T, c: *const T) -> Result<(), Fault> {
        let (order, triangle) = (self.storage.order.ok_or(1)?, self.triangle.ok_or(2)?);
        // A complex matrix times its conjugate is HERK's.
        let op = self.op.filter(|op| !(op.conjugates && T::DTYPE.is_complex())).ok_or(3)?;
        let (n, k) = (size(self.sizes[0], 4)?, size(self.sizes[1], 5)?);
        let layout = self.storage.layout([n, k], op.transposes, self.pitches[0]).ok_or(8)?;
        let a = Raw { first: a, layout };
        let layout = self.storage.layout([n, n], false, self.pitches[1]).ok_or(11)?;
        // One triangle of a column-major C is the other of a row-major one.
        let is_upper = (triangle == Triangle::Upper) == (order == Order::Rows);
        let c = Raw { first: c, layout: if order == Order::Rows { layout } else { layout.t() } };

        let [alpha, beta] = self.scalars;
        let whole = Call { a, b: a.t(), c, conjugated: [false; 2], alpha, beta };
        if whole.changes_nothing() {
            return Ok(());
        }
        let side = n.min(largest_square::<T>(k));
        let mut scratch = scratch::<T>(side * side)?;
        let update = Update { whole, is_upper, side, scratch: scratch.as_mut_ptr() };
        // SAFETY: the caller's promise.
        Ok(unsafe { update.triangle(0..n) }?)
    }
}

/// The side of the squares on the diagonal. Larger ones make fewer and faster products, but more of C
/// passes through scratch memory, which only a long k hides. The CPU computes half of a real square
/// and mirrors it; of a complex one, half is wasted.
fn largest_square<T: Number>(k: usize) -> usize {
    if T::DTYPE.is_complex() { 32 } else { k.saturating_mul(4).clamp(128, 512) }
}

struct Update<T> {
    /// The product for both triangles. The rows of its C are contiguous.
    whole: Call<T>,
    is_upper: bool,
    /// The side of the largest square that `scratch` has room for.
    side: usize,
    scratch: *mut T,
}

/// Its methods need the whole call to be valid, but for the other triangle of C.
impl<T: Number> Update<T> {
    fn block(&self, rows: Range<usize>, cols: Range<usize>) -> Call<T> {
        let Call { a, b, c, .. } = self.whole;
        let k = a.layout.cols();
        let (a, b) = (a.block(rows.clone(), 0..k), b.block(0..k, cols.clone()));
        Call { a, b, c: c.block(rows, cols), ..self.whole }
    }

    /// Updates the triangle whose diagonal is `range`.
    unsafe fn triangle(&self, range: Range<usize>) -> Result<()> {
        /// The halves start at whole vectors.
        const GRAIN: usize = 16;
        if range.len() <= self.side {
            // SAFETY: the caller's promise, and the square fits the scratch memory.
            return unsafe { self.through_square(range) };
        }
        let middle = range.start + (range.len() / 2).next_multiple_of(GRAIN);
        let (first, second) = (range.start..middle, middle..range.end);
        let (rows, cols) = if self.is_upper { (&first, &second) } else { (&second, &first) };
        // SAFETY: the caller's promise, and all three parts lie within the triangle.
        unsafe {
            self.triangle(first.clone())?;
            self.block(rows.clone(), cols.clone()).run()?;
            self.triangle(second)
        }
    }

    unsafe fn through_square(&self, range: Range<usize>) -> Result<()> {
        let (n, call) = (range.len(), self.block(range.clone(), range));
        let square = Raw { first: self.scratch.cast_const(), layout: Layout::row_major(n, n) };
        // SAFETY: the caller's promise. At beta = 0, the scratch memory is only written.
        unsafe { Call { c: square, beta: c128::ZERO, ..call }.run() }?;
        let beta = T::narrow(call.beta);
        for row in 0..n {
            let (start, len) = if self.is_upper { (row, n - row) } else { (0, row + 1) };
            let (from, to) = (square.at(row, start), call.c.at(row, start).cast_mut());
            // SAFETY: the square has been written, and this part of C's row is in the triangle. C
            // need not be aligned.
            unsafe {
                let pairs = (0..len).map(|col| (from.add(col).read(), to.add(col)));
                match call.beta {
                    c128::ZERO => to.cast::<u8>().copy_from(from.cast(), len * size_of::<T>()),
                    c128::ONE => pairs.for_each(|(x, c)| c.write_unaligned(x + c.read_unaligned())),
                    _ => pairs.for_each(|(x, c)| c.write_unaligned(x + beta * c.read_unaligned())),
                }
            }
        }
        Ok(())
    }
}

/// An empty vector with room for `len` elements.
fn scratch<T>(len: usize) -> Result<Vec<T>> {
    let mut scratch = Vec::new();
    match scratch.try_reserve_exact(len) {
        Ok(()) => Ok(scratch),
        Err(_) => Err(Error::new(ErrorKind::OutOfMemory, "no host memory for scratch")),
    }
}
