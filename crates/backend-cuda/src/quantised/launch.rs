//! Queues the kernels of quantised weights.

use std::ops::Range;

use crossgemm_accelerator::{Output, Staging, UNPADDED};
use crossgemm_api::backend::{Memory, Operand, Problem, Spec};
use crossgemm_api::{DType, Error, ErrorKind, Layout, Result};

use super::plan::{panel, row_bytes};
use super::weights::{STEP, STRIP};
use super::{FUSED, Plan, Weights};
use crate::call::Call;
use crate::driver::Geometry;
use crate::host::Copier;
use crate::kernel::{Math, Variant};
use crate::launch::Launcher;
use crate::params::{DecodeParams, Divisor, MmaParams};

/// The weights that are read back at a time, unless one row has more.
const UNPACKED: usize = 4 << 20;

impl Launcher<'_> {
    /// # Safety
    ///
    /// As for [`Launcher::multiply`], and B is quantised.
    pub(crate) unsafe fn multiply_quantised(&self, spec: &Spec) -> Result<&'static str> {
        // SAFETY: the caller's promise.
        let (problem, [n, k]) = (unsafe { Problem::new(*spec) }, [spec.n(), spec.k()]);
        let halves = 1 + spec.up().iter().len();
        let fits = |it: &&Weights| {
            it.n == halves * n
                && [0, it.params.k as usize].contains(&k)
                && Some(it.scheme) == spec.b_scheme()
        };
        let weights = problem.packed_b().and_then(|packed| packed.downcast_ref()).filter(fits);
        let weights =
            weights.ok_or_else(|| Error::invalid("the weights are not this GPU's pack of B"))?;
        match Plan::new(self.live.chip(), spec)? {
            Plan::Fused { tiles, passes, size } => {
                let Call { math, inputs: [mut a, _], epilogue, .. } = Call::new(spec)?;
                a.vectors &= u32::from(a.k_stride == 1 && weights.params.order == 0);
                let params = MmaParams {
                    weights: weights.params,
                    a,
                    epilogue,
                    passes: Divisor::new(passes),
                };
                // SAFETY: the call's memory is valid, and the geometry is the plan's for it.
                unsafe {
                    self.run(
                        Variant::QuantisedMma { math, codes: weights.codes, tiles },
                        size,
                        &params,
                    )
                }
                .map(|()| FUSED)
            }
            Plan::Panels { columns } => Output::watch(|output| {
                let (memory, mut name) =
                    (self.scratch(halves * columns * row_bytes(spec))?, "none");
                for left in (0..n).step_by(columns) {
                    let (width, dtype) = (columns.min(n - left), spec.a().dtype());
                    // SAFETY: the caller's promise, and the scratch memory holds both halves' rows.
                    unsafe {
                        for half in (0..halves).filter(|_| k > 0) {
                            let (first, to) =
                                (half * n + left, memory.address + half * width * row_bytes(spec));
                            self.decode(weights, first..first + width, dtype, to)?;
                        }
                        let outcome =
                            self.multiply(&panel(spec, left..left + width, memory.address));
                        if !outcome
                            .as_ref()
                            .is_err_and(|error| error.kind() == ErrorKind::Unsupported)
                        {
                            output.touch();
                        }
                        name = outcome?;
                    }
                }
                Ok(name)
            }),
        }
    }

    /// The `rows` are within the weights, and `to` has room for them in whole steps of `dtype`.
    unsafe fn decode(
        &self,
        weights: &Weights,
        rows: Range<usize>,
        dtype: DType,
        to: usize,
    ) -> Result<()> {
        let warps = (rows.end.div_ceil(STRIP) - rows.start / STRIP) * weights.params.steps as usize;
        let params = DecodeParams {
            weights: weights.params,
            to,
            first: rows.start as u32,
            rows: rows.len() as u32,
        };
        let variant = Variant::QuantisedDecode { math: Math::of(dtype)?, codes: weights.codes };
        // SAFETY: the caller's promise.
        unsafe { self.run(variant, Geometry::plain(warps.div_ceil(8) as u32, 256), &params) }
    }

    /// Writes whole rows of the weights, from row `first` on.
    pub(crate) fn unpack(
        &self,
        copier: &Copier,
        weights: &Weights,
        first: usize,
        values: &mut [f32],
    ) -> Result<()> {
        let (k, pitch) = (weights.params.k as usize, weights.params.steps as usize * STEP);
        if first > weights.n || values.len() / k > weights.n - first {
            return Err(Error::invalid(format!("the weights have only {} rows", weights.n)));
        }
        let most = (UNPACKED / pitch).min(values.len() / k).max(1);
        let (memory, mut padded) = (self.scratch(4 * most * pitch)?, vec![0f32; most * pitch]);
        for (top, values) in (first..).step_by(most).zip(values.chunks_mut(most * k)) {
            let rows = values.len() / k;
            let host = Operand::new(DType::F32, Layout::row_major(1, rows * pitch))
                .at(padded.as_mut_ptr().cast(), Memory::Host);
            // SAFETY: the rows are within the weights, and both memories have room for them.
            unsafe {
                self.decode(weights, top..top + rows, DType::F32, memory.address)?;
                self.finish()?;
                copier.download(&[(Staging::of(host, UNPADDED), memory.address)], 0)?;
            }
            values
                .chunks_exact_mut(k)
                .zip(padded.chunks(pitch))
                .for_each(|(to, from)| to.copy_from_slice(&from[..k]));
        }
        Ok(())
    }
}
