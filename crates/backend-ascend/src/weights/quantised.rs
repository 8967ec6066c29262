//! Quantised weights on the device, in the one form that `widen` reads.
//!
//! The codebooks come first. Each matrix then has its scales, its shifts if any, and its codes, all
//! with k running down and n across, so that a group's scales are one row for the vector cores.
//! Scales and shifts are f32 with the super-groups' factors applied. A zero point is stored negated.
//! Reordered columns stay in the source's order, and the matrix ends with the picks of [`order`].

use crossgemm_api::Result;
use crossgemm_api::backend::{Buffer as _, Spec};
use crossgemm_api::quant::{Reader, Rows, Scheme, Shift};

use super::{Form, Weights, columns, order, zeros};
use crate::acl::Context;

/// An f32 for each value of a byte.
pub const CODEBOOK_BYTES: usize = 256 * 4;

/// The codebook that gives each byte its `value`.
pub fn codebook(value: impl Fn(u8) -> f32) -> impl Iterator<Item = u8> {
    (0..=u8::MAX).flat_map(move |byte| value(byte).to_ne_bytes())
}

/// Where the parts of n×k weights lie. Offsets count bytes from the start of a matrix.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Packing {
    pub scheme: Scheme,
    pub n: usize,
    pub k: usize,
    pub codes_per_byte: usize,
    pub shifts: usize,
    pub codes: usize,
    /// If the columns are reordered.
    pub picks: Option<usize>,
    pub matrix_bytes: usize,
}

impl Packing {
    pub fn new(scheme: Scheme, n: usize, k: usize, is_reordered: bool) -> Self {
        // No byte is shared by two groups.
        let pairs = scheme.bits <= 4 && (scheme.group >= k || scheme.group.is_multiple_of(2));
        let codes_per_byte = 1 + usize::from(pairs);
        let shifts = k.div_ceil(scheme.group) * n * 4;
        let codes = if scheme.shift == Shift::None { shifts } else { 2 * shifts };
        let end = (codes + k.div_ceil(codes_per_byte) * n).next_multiple_of(32);
        let picks = is_reordered.then_some(end);
        let matrix_bytes = end + picks.map_or(0, |_| order::bytes(k).next_multiple_of(32));
        Self { scheme, n, k, codes_per_byte, shifts, codes, picks, matrix_bytes }
    }

    /// That of a call's weights, if they are quantised.
    pub fn of(spec: &Spec, is_reordered: bool) -> Option<Self> {
        spec.b_scheme().map(|scheme| Self::new(scheme, columns(spec), spec.k(), is_reordered))
    }

    /// The offset of a matrix in the whole.
    pub fn start_of(&self, matrix: usize) -> usize {
        self.codes_per_byte * CODEBOOK_BYTES + matrix * self.matrix_bytes
    }

    /// The offset of a weight's byte, and the lowest bit of its code there.
    fn place(&self, column: usize, p: usize) -> (usize, usize) {
        (self.codes + p / self.codes_per_byte * self.n + column, p % self.codes_per_byte * 4)
    }

    /// The value of the code that starts at bit `low` of `byte`.
    fn value(&self, byte: u8, low: usize) -> f32 {
        self.scheme.value(if self.codes_per_byte == 2 { byte >> low & 15 } else { byte })
    }

    /// Puts the source's `rows`, which are columns here, into a matrix from column `first` on.
    fn fill(&self, matrix: &mut [u8], first: usize, rows: &Rows) {
        let [(_, groups), _, (_, super_groups), _] = self.scheme.numbers(self.k);
        let [scales, shifts, super_scales, super_offsets] = &rows.numbers;
        for p in 0..self.k {
            let (at, low) = self.place(first, p);
            let codes = rows.codes[p..].iter().step_by(self.k);
            matrix[at..].iter_mut().zip(codes).for_each(|(byte, code)| *byte |= code << low);
        }
        for (own, &scale) in scales.iter().enumerate() {
            let (row, group) = (own / groups, own % groups);
            let (mut scale, mut shift) = (scale, shifts.get(own).copied());
            if let Some(level) = self.scheme.super_groups {
                let own = row * super_groups + group * self.scheme.group / level.length;
                scale = if level.divides {
                    scale / super_scales[own]
                } else {
                    scale * super_scales[own]
                };
                shift = shift.map(|shift| shift * super_offsets.get(own).unwrap_or(&1.0));
            }
            let at = (group * self.n + first + row) * 4;
            matrix[at..][..4].copy_from_slice(&scale.to_ne_bytes());
            if let Some(shift) = shift {
                let shift = if self.scheme.shift == Shift::ZeroPoint { -shift } else { shift };
                matrix[self.shifts + at..][..4].copy_from_slice(&shift.to_ne_bytes());
            }
        }
    }

    /// The row of B, and so the column of A, that place `p` along k holds.
    pub(super) fn row_at(&self, matrix: &[u8], p: usize) -> usize {
        self.picks.map_or(p, |picks| order::column(&matrix[picks..], self.k, p))
    }

    /// The weight that the format defines.
    pub(super) fn weight(&self, matrix: &[u8], column: usize, p: usize) -> f32 {
        let number = |start: usize| {
            let at = start + (p / self.scheme.group * self.n + column) * 4;
            f32::from_ne_bytes(std::array::from_fn(|byte| matrix[at + byte]))
        };
        let (at, low) = self.place(column, p);
        let value = self.value(matrix[at], low);
        match self.scheme.shift {
            Shift::ZeroPoint => (value + number(self.shifts)) * number(0),
            Shift::Offset => value.mul_add(number(0), number(self.shifts)),
            _ => value * number(0),
        }
    }
}

impl Weights {
    pub fn pack_quantised(context: &Context, reader: &Reader) -> Result<Self> {
        let ([rows, k], matrices) = (reader.shape(), reader.matrices());
        let is_reordered = reader.column_order().is_some();
        if is_reordered {
            order::check(k)?;
        }
        let packing = Packing::new(reader.scheme(), rows / matrices, k, is_reordered);
        let mut buffer = context.buffer(packing.start_of(matrices))?;
        let parts = 0..packing.codes_per_byte;
        let codebooks = parts.flat_map(|part| codebook(move |byte| packing.value(byte, 4 * part)));
        buffer.write(0, &Vec::from_iter(codebooks))?;
        for (index, mut reader) in reader.split().enumerate() {
            let mut matrix = zeros(packing.matrix_bytes)?;
            for first in (0..packing.n).step_by(Reader::ROWS) {
                let rows = reader.read(first, Reader::ROWS.min(packing.n - first))?;
                packing.fill(&mut matrix, first, &rows);
            }
            if let Some((picks, columns)) = packing.picks.zip(reader.column_order()) {
                order::fill(&mut matrix[picks..], columns);
            }
            buffer.write(packing.start_of(index), &matrix)?;
        }
        Ok(Self { form: Form::Quantised(packing), matrices, buffer })
    }
}
