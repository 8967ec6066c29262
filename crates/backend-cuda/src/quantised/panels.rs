//! Decodes quantised weights into memory: a panel at a time for a dense kernel, or for the host.

use std::ops::Range;

use crossgemm_accelerator::{Output, Staging, UNPADDED};
use crossgemm_api::backend::{Memory, Operand, Role, Spec};
use crossgemm_api::{DType, Error, ErrorKind, Facts, Result};

use super::Weights;
use super::weights::{Layout, STEP};
use crate::call::Call;
use crate::chip::Chip;
use crate::driver::Geometry;
use crate::host::Copier;
use crate::kernel::{Math, Variant};
use crate::launch::Launcher;
use crate::params::quantised::DecodeParams;
use crate::plan;

/// The most scratch memory for a panel of decoded weights, unless 256 columns take more.
const PANEL_BYTES: usize = 32 << 20;

/// The weights that are read back at a time, unless one row has more.
const UNPACKED: usize = 4 << 20;

/// The bytes between the decoded rows of the weights.
fn row_bytes(spec: &Spec) -> usize {
    spec.k().next_multiple_of(STEP) * spec.a().dtype().size()
}

/// The columns of C in each panel. They depend on nothing but the weights, as batch invariance needs.
fn columns(spec: &Spec) -> usize {
    let (n, halves) = (spec.n(), 1 + spec.up().iter().len());
    let most = (PANEL_BYTES / halves / row_bytes(spec).max(1) / 256).max(1) * 256;
    n.div_ceil(n.div_ceil(most)).next_multiple_of(256).min(n)
}

/// The dense call for some `columns` of C, whose weights are decoded at `address`: the gate's, then up's.
fn panel<'a>(spec: &Spec<'a>, columns: Range<usize>, address: usize) -> Spec<'a> {
    let ([outer, batch, m, _], dtype) = (spec.extent(), spec.a().dtype());
    let decoded = |spec: Spec<'a>| {
        let pitch = (row_bytes(&spec) / dtype.size()) as isize;
        let lines = crossgemm_api::Layout::strided(spec.k(), spec.n(), 1, pitch);
        let roles = [Role::B, Role::Up].into_iter().filter(|&role| spec.operand(role).is_some());
        roles.enumerate().fold(spec, |dense, (half, role)| {
            let first =
                std::ptr::without_provenance_mut(address + half * spec.n() * row_bytes(&spec));
            dense.with_operand(role, Operand::new(dtype, lines).at(first, Memory::Device))
        })
    };
    // Packed weights cannot be cut, so the whole is dense first.
    decoded(decoded(spec.without_b_scheme()).part([0..outer, 0..batch, 0..m, columns]))
}

/// The facts of the dense plan, and the time with each panel written and read once.
pub(super) fn describe(chip: &Chip, spec: &Spec, layout: &Layout) -> Result<(Facts, f64)> {
    let shape = Call::new(&panel(spec, 0..columns(spec), 256))?.shape();
    let (dense, panels) =
        (plan::choose(chip, &shape, spec.kernel())?, spec.n().div_ceil(columns(spec)));
    let decoding = 2.0 * layout.n as f64 * row_bytes(spec) as f64 / chip.bandwidth;
    let seconds = decoding + panels as f64 * dense.seconds;
    let facts = dense.describe(chip, &shape).with("decoded_panels", panels);
    Ok((facts.with("modelled_seconds", seconds), seconds))
}

impl Launcher<'_> {
    /// # Safety
    ///
    /// As for [`Launcher::multiply`], and the layout is that of the call's live weights.
    pub(super) unsafe fn multiply_by_panels(
        &self,
        spec: &Spec,
        layout: &Layout,
    ) -> Result<&'static str> {
        let (n, columns, halves) = (spec.n(), columns(spec), 1 + spec.up().iter().len());
        Output::watch(|output| {
            let (memory, mut name) = (self.scratch(halves * columns * row_bytes(spec))?, "none");
            for left in (0..n).step_by(columns) {
                let width = columns.min(n - left);
                // SAFETY: the caller's promise, and the scratch memory holds both halves' rows.
                let outcome = unsafe {
                    for half in (0..halves).filter(|_| spec.k() > 0) {
                        let (first, to) =
                            (half * n + left, memory.address + half * width * row_bytes(spec));
                        self.decode(layout, first..first + width, spec.a().dtype(), to)?;
                    }
                    self.multiply(&panel(spec, left..left + width, memory.address))
                };
                if !outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unsupported) {
                    output.touch();
                }
                name = outcome?;
            }
            Ok(name)
        })
    }

    /// The `rows` are within the weights, and `to` has room for them in whole steps of `dtype`.
    unsafe fn decode(
        &self,
        layout: &Layout,
        rows: Range<usize>,
        dtype: DType,
        to: usize,
    ) -> Result<()> {
        let (weights, first) = (layout.params, rows.start as u32);
        let warps = rows.len().div_ceil(8) * (weights.k as usize).div_ceil(STEP);
        let params = DecodeParams { weights, to, first, rows: rows.len() as u32 };
        let variant = Variant::QuantisedDecode { math: Math::of(dtype)?, codes: layout.codes };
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
        let (weights, k) = (&weights.layout, weights.layout.params.k as usize);
        let pitch = k.next_multiple_of(STEP);
        if first > weights.n || values.len() / k > weights.n - first {
            return Err(Error::invalid(format!("the weights have only {} rows", weights.n)));
        }
        let most = (UNPACKED / pitch).min(values.len() / k).max(1);
        let (memory, mut padded) = (self.scratch(4 * most * pitch)?, vec![0f32; most * pitch]);
        for (top, values) in (first..).step_by(most).zip(values.chunks_mut(most * k)) {
            let rows = values.len() / k;
            let host = Operand::new(DType::F32, crossgemm_api::Layout::row_major(1, rows * pitch))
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
