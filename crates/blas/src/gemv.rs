//! GEMV: y = alpha·op(A)·x + beta·y.

use crossgemm::{Layout, c128};

use crate::arguments::{Op, Position, Storage, size};
use crate::call::{Call, Raw};
use crate::failure::Fault;
use crate::number::Number;

/// The arguments besides the arrays, unchecked.
pub(crate) struct Gemv {
    pub storage: Storage,
    pub op: Option<Op>,
    /// The rows and the columns of A.
    pub sizes: [isize; 2],
    /// The leading dimension of A.
    pub pitch: isize,
    /// The increments of x and y.
    pub steps: [isize; 2],
    /// Alpha and beta.
    pub scalars: [c128; 2],
}

impl Gemv {
    /// # Safety
    ///
    /// A, x and y are valid as BLAS requires.
    #[inline(never)]
    pub unsafe fn run<T: Number>(&self, [a, x, y]: [*const T; 3]) -> Result<(), Fault> {
        self.storage.order.ok_or(1)?;
        let (op, [alpha, beta]) = (self.op.ok_or(2)?, self.scalars);
        let sides = [size(self.sizes[0], 3)?, size(self.sizes[1], 4)?];
        let a = Raw { first: a, layout: self.storage.layout(sides, false, self.pitch).ok_or(7)? };
        // The product is yᵀ = xᵀ·op(A)ᵀ.
        let b = if op.transposes { a } else { a.t() };
        let a = row(x, b.layout.rows(), self.steps[0], 9)?;
        let c = row(y, b.layout.cols(), self.steps[1], 12)?;
        // Unlike GEMM, it does not scale y when there is nothing to add.
        if b.layout.is_empty() {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        Ok(unsafe { Call { a, b, c, conjugated: [false, op.conjugates], alpha, beta }.run() }?)
    }
}

/// A vector as a row. BLAS passes its lowest address, so with a negative step that is its end.
fn row<T>(
    lowest: *const T,
    len: usize,
    step: isize,
    position: Position,
) -> Result<Raw<T>, Position> {
    let first = lowest.wrapping_offset((1 - len as isize) * step.min(0));
    let layout = Layout::strided(1, len, len as isize * step, step);
    if step == 0 { Err(position) } else { Ok(Raw { first, layout }) }
}
