//! 16-bit weights in NZ, the layout of L1, which TLOAD copies in long bursts with no conversion.
//!
//! A k×n matrix is cut into strips of 16 columns. Each strip is row-major, and zeros pad both sides to
//! multiples of 16.

use crossgemm_api::backend::{Buffer as _, Operand, Spec};
use crossgemm_api::quant::ScaleType;
use crossgemm_api::{DType, Error, Result};

use super::{Form, Weights, columns, zeros};
use crate::acl::Context;

const FRACTAL: usize = 16;

/// TLOAD counts the rows that it skips in a strip in 16 bits.
const MAX_K: usize = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Nz {
    dtype: DType,
    pub n: usize,
    pub k: usize,
}

impl Nz {
    /// That of a call's packed dense weights.
    pub fn of(spec: &Spec) -> Self {
        Self { dtype: spec.b().dtype(), n: columns(spec), k: spec.k() }
    }

    pub fn check(self) -> Result<()> {
        match matches!(self.dtype, DType::F16 | DType::BF16) && self.k <= MAX_K {
            true => Ok(()),
            false => {
                Err(Error::unsupported(format!("only f16 and bf16 are packed, up to k = {MAX_K}")))
            }
        }
    }

    /// The rows of a strip.
    pub fn height(&self) -> usize {
        self.k.next_multiple_of(FRACTAL)
    }

    pub fn matrix_bytes(&self) -> usize {
        self.n.next_multiple_of(FRACTAL).saturating_mul(2 * self.height())
    }

    fn offset(&self, column: usize, p: usize) -> usize {
        2 * ((column / FRACTAL * self.height() + p) * FRACTAL + column % FRACTAL)
    }

    fn bits(&self, matrix: &[u8], column: usize, p: usize) -> u16 {
        let at = self.offset(column, p);
        u16::from_ne_bytes([matrix[at], matrix[at + 1]])
    }

    pub(super) fn weight(&self, matrix: &[u8], column: usize, p: usize) -> f32 {
        let kind = if self.dtype == DType::F16 { ScaleType::F16 } else { ScaleType::BF16 };
        kind.decode(self.bits(matrix, column, p).into())
    }
}

impl Weights {
    /// # Safety
    ///
    /// The elements of `b` can be read in host memory.
    pub unsafe fn pack_nz(context: &Context, b: Operand) -> Result<Self> {
        let layout = b.layout();
        let (nz, matrices) =
            (Nz { dtype: b.dtype(), n: layout.cols(), k: layout.rows() }, layout.batch());
        nz.check()?;
        let mut buffer = context.buffer(matrices.saturating_mul(nz.matrix_bytes()))?;
        let mut matrix = zeros::<u8>(nz.matrix_bytes())?;
        for item in 0..matrices {
            for strip in (0..nz.n).step_by(FRACTAL) {
                for p in 0..nz.k {
                    let row =
                        item as isize * layout.batch_stride() + p as isize * layout.row_stride();
                    for column in strip..nz.n.min(strip + FRACTAL) {
                        let at = row + column as isize * layout.col_stride();
                        // SAFETY: the caller's promise, and that is an element of `b`.
                        let bytes = unsafe { b.ptr().cast::<[u8; 2]>().offset(at).read() };
                        matrix[nz.offset(column, p)..][..2].copy_from_slice(&bytes);
                    }
                }
            }
            buffer.write(item * matrix.len(), &matrix)?;
        }
        Ok(Self { form: Form::Nz(nz), matrices, buffer })
    }

    /// The bits of `count` matrices from `first` on, each column-major.
    pub fn download(&self, first: usize, count: usize) -> Result<Vec<u16>> {
        let Form::Nz(nz) = self.form else {
            return Err(Error::unsupported("quantised weights have no 16-bit form"));
        };
        let (mut matrix, mut all) = (zeros(nz.matrix_bytes())?, zeros(count * nz.n * nz.k)?);
        for (item, bits) in (first..).zip(all.chunks_mut(nz.n * nz.k)) {
            self.buffer.read(item * matrix.len(), &mut matrix)?;
            (0..).zip(bits).for_each(|(at, bits)| *bits = nz.bits(&matrix, at / nz.k, at % nz.k));
        }
        Ok(all)
    }
}
