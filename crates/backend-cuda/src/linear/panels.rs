//! Decodes quantised weights into memory: a panel at a time for a dense kernel, or for the host.

use std::ops::Range;

use crossgemm_accelerator::{Output, Staging, UNPADDED};
use crossgemm_api::backend::{Memory, Operand, Role, Spec};
use crossgemm_api::quant::each_matrix;
use crossgemm_api::{DType, ErrorKind, Facts, Result};

use super::Weights;
use super::plan::Tiling;
use super::weights::{Layout, STEP};
use super::work::Work;
use crate::call::Call;
use crate::chip::Chip;
use crate::driver::Geometry;
use crate::host::Copier;
use crate::kernel::{Math, Variant};
use crate::launch::Launcher;
use crate::params::linear::DecodeParams;
use crate::plan;

/// The most scratch memory for a panel of decoded weights, unless 256 columns take more.
const PANEL_BYTES: usize = 32 << 20;

/// The weights that are read back at a time, unless one row has more.
const UNPACKED: usize = 4 << 20;

/// The bytes between the decoded rows of the weights.
fn row_bytes(spec: &Spec) -> usize {
    spec.k().next_multiple_of(STEP) * spec.a().dtype().size()
}

/// The matrices that each panel is taken from.
pub(super) fn matrices(spec: &Spec) -> usize {
    spec.group_ends().map_or(1, |_| spec.batch())
}

/// The columns of C in each panel. They depend on nothing but the weights, as batch invariance needs.
fn columns(spec: &Spec) -> usize {
    let (n, lines) = (spec.n(), (1 + spec.up().iter().len()) * matrices(spec));
    let grain = if matrices(spec) > 1 { 8 } else { 256 };
    let most = (PANEL_BYTES / lines / row_bytes(spec).max(1) / grain).max(1) * grain;
    n.div_ceil(n.div_ceil(most)).next_multiple_of(grain).min(n)
}

/// The dense call for some `columns` of C, whose weights are decoded at `address`: the gates', then up's.
fn panel<'a>(spec: &Spec<'a>, columns: Range<usize>, address: usize) -> Spec<'a> {
    let ([outer, batch, m, _], dtype) = (spec.extent(), spec.a().dtype());
    let decoded = |spec: Spec<'a>| {
        let (pitch, count) = (row_bytes(&spec) / dtype.size(), matrices(&spec));
        let lines = crossgemm_api::Layout::strided(spec.k(), spec.n(), 1, pitch as isize);
        let lines = lines.batched(count, (spec.n() * pitch) as isize);
        let roles = [Role::B, Role::Up].into_iter().filter(|&role| spec.operand(role).is_some());
        roles.enumerate().fold(spec, |dense, (half, role)| {
            let first = address + half * count * spec.n() * row_bytes(&spec);
            let first = std::ptr::without_provenance_mut(first);
            dense.with_operand(role, Operand::new(dtype, lines).at(first, Memory::Device))
        })
    };
    // Packed weights cannot be cut, so the whole is dense first.
    decoded(decoded(spec.without_b_scheme()).part([0..outer, 0..batch, 0..m, columns]))
}

/// The facts of a panel's plan, and the time with each panel written and read once.
pub(super) fn describe(
    chip: &Chip,
    spec: &Spec,
    layout: &Layout,
    choose: impl FnOnce(&Work) -> Result<Tiling>,
) -> Result<(Facts, f64)> {
    let (panel, panels) = (panel(spec, 0..columns(spec), 256), spec.n().div_ceil(columns(spec)));
    let (facts, each) = if spec.group_ends().is_some() {
        super::plan::describe(chip, &panel, choose)?
    } else {
        let shape = Call::new(&panel)?.shape();
        let dense = plan::choose(chip, &shape, spec.kernel())?;
        (dense.describe(chip, &shape), dense.seconds)
    };
    let decoding =
        2.0 * (matrices(spec) * layout.n) as f64 * row_bytes(spec) as f64 / chip.bandwidth;
    let seconds = decoding + panels as f64 * each;
    Ok((facts.with("decoded_panels", panels).with("modelled_seconds", seconds), seconds))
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
            let column_bytes = layout.matrices * row_bytes(spec);
            let (memory, mut name) = (self.scratch(halves * columns * column_bytes)?, "none");
            let (step, to_up) = if spec.is_interleaved() { (2, 1) } else { (1, n) };
            for left in (0..n).step_by(columns) {
                let width = columns.min(n - left);
                // SAFETY: the caller's promise, and the scratch memory holds both halves' rows.
                let outcome = unsafe {
                    for half in (0..halves).filter(|_| spec.k() > 0) {
                        let (first, to) = (
                            half * to_up + left * step,
                            memory.address + half * width * column_bytes,
                        );
                        self.decode(layout, [first, step, width], spec.a().dtype(), to)?;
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

    /// Decodes so many `rows` of each matrix, `step` apart. They are within the weights, and `to` has room
    /// for them in whole steps of `dtype`.
    unsafe fn decode(
        &self,
        layout: &Layout,
        [first, step, rows]: [usize; 3],
        dtype: DType,
        to: usize,
    ) -> Result<()> {
        let warps = layout.matrices * rows.div_ceil(8) * (layout.params.k as usize).div_ceil(STEP);
        let [first, step, rows, matrices] =
            [first, step, rows, layout.matrices].map(|it| it as u32);
        let params = DecodeParams { weights: layout.params, to, first, step, rows, matrices };
        let variant = Variant::QuantisedDecode { math: Math::of(dtype)?, codes: layout.codes };
        // SAFETY: the caller's promise.
        unsafe { self.run(variant, Geometry::plain(warps.div_ceil(8) as u32, 256), &params) }
    }

    /// Writes whole rows of the weights, from row `first` of the stack on.
    pub(crate) fn unpack(
        &self,
        copier: &Copier,
        weights: &Weights,
        first: usize,
        values: &mut [f32],
    ) -> Result<()> {
        let (n, k) = (weights.layout.n, weights.layout.params.k as usize);
        let pitch = k.next_multiple_of(STEP);
        let most = (UNPACKED / pitch).min(values.len() / k).max(1);
        let (memory, mut padded) = (self.scratch(4 * most * pitch)?, vec![0f32; most * pitch]);
        each_matrix([weights.layout.matrices, n, k], first, values, |index, first, values| {
            let matrix = weights.layout.part(index, 1).expect("the stack has that matrix");
            for (first, own) in (first..).step_by(most).zip(values.chunks_mut(most * k)) {
                let rows = own.len() / k;
                let host =
                    Operand::new(DType::F32, crossgemm_api::Layout::row_major(1, rows * pitch))
                        .at(padded.as_mut_ptr().cast(), Memory::Host);
                // SAFETY: the rows are within the weights, and both memories have room for them.
                unsafe {
                    self.decode(&matrix, [first, 1, rows], DType::F32, memory.address)?;
                    self.finish()?;
                    copier.download(&[(Staging::of(host, UNPADDED), memory.address)], 0)?;
                }
                own.chunks_exact_mut(k)
                    .zip(padded.chunks(pitch))
                    .for_each(|(to, from)| to.copy_from_slice(&from[..k]));
            }
            Ok(())
        })
    }
}
