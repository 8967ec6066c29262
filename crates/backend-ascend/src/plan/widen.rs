//! Launches of the `widen` kernel, and the panels that keep its output in L2.

use crossgemm_api::backend::Spec;
use crossgemm_api::quant::{ScaleType, Shift};
use crossgemm_api::{DType, Layout, f16};

use super::array::{Address, Array, Base, Scale};
use super::cube::Slots;
use super::{Plan, model};
use crate::kernel::{Call, SEGMENT, WIDEN_TILE, WidenArgs};
use crate::weights::quantised::{CODEBOOK_BYTES, Packing, codebook};

/// The share of L2 that a panel may take, beside its codes, A and C.
const L2_SHARE: usize = 2;

type Decode = fn(u8) -> f32;

/// The 8-bit types, in the order of their codebooks at [`Base::Codebooks`], and a code's value.
const CODES: [(DType, Decode); 3] = [
    (DType::I8, |code| (code as i8).into()),
    (DType::F8E4M3, |code| ScaleType::E4M3.decode(code.into())),
    (DType::F8E5M2, |code| f16::from_bits(u16::from(code) << 8).to_f32()),
];

pub fn codebooks() -> Vec<u8> {
    CODES.into_iter().flat_map(|(_, value)| codebook(value)).collect()
}

/// Codes that stand for a matrix of k × some lines: B, or Aᵀ.
#[derive(Clone, Copy)]
pub(super) struct Coded {
    /// Bytes, with adjacent columns unless `k_runs_across`.
    codes: Array,
    k_runs_across: bool,
    codes_per_byte: usize,
    k: usize,
    codebooks: Address,
    scale: Option<Scale>,
    scale_length: usize,
    /// What kind the shifts are, and the bytes from each scale to its shift.
    shift: (Shift, usize),
    wide: DType,
}

impl Coded {
    /// The quantised weights `b`, from matrix `first` on.
    pub fn packed(packing: Packing, b: Array, first: usize, wide: DType) -> Self {
        let Packing { scheme, n, k, codes_per_byte, matrix_bytes, .. } = packing;
        let part = |dtype: DType, offset: usize, rows| {
            let pitch = if b.layout.batch_stride() == 0 { 0 } else { matrix_bytes / dtype.size() };
            let layout = Layout::row_major(rows, n).batched(b.layout.batch(), pitch as isize);
            Array {
                address: b.address.plus((packing.start_of(first) + offset) as isize),
                dtype,
                layout,
            }
        };
        Self {
            codes: part(DType::I8, packing.codes, k.div_ceil(codes_per_byte)),
            k_runs_across: false,
            codes_per_byte,
            k,
            codebooks: b.address,
            scale: Some(Scale::new(part(DType::F32, 0, k.div_ceil(scheme.group)), [0, 1, 1])),
            scale_length: scheme.group.min(k),
            shift: (scheme.shift, packing.shifts),
            wide,
        }
    }

    pub fn lines(&self) -> usize {
        self.codes.layout.cols()
    }

    /// Whether every item of the batch has the same values.
    fn is_shared(&self) -> bool {
        self.codes.item_pitch() == 0 && self.scale.is_none_or(|it| it.array.item_pitch() == 0)
    }

    fn columns(self, start: usize, count: usize) -> Self {
        let scale = self.scale.map(|scale| scale.starting_at(start));
        Self { codes: self.codes.columns(start, count), scale, ..self }
    }

    /// The layout of `items` widened matrices.
    fn layout(&self, items: usize) -> Layout {
        let dense = if self.k_runs_across { Layout::col_major } else { Layout::row_major };
        let dense = dense(self.k, self.lines());
        if self.is_shared() { dense.batched(items, 0) } else { dense.stacked(items) }
    }
}

impl Plan {
    /// An 8-bit operand with its scales, to be widened into `wide`.
    pub(super) fn coded(&mut self, operand: Array, scale: Option<Scale>, wide: DType) -> Coded {
        let index = CODES.iter().position(|&(dtype, _)| dtype == operand.dtype);
        let offset = index.expect("a scaled input has 8 bits") * CODEBOOK_BYTES;
        let (bytes, k) = (Array { dtype: DType::I8, ..operand }, operand.layout.rows());
        let is_one_line = bytes.layout.cols() == 1;
        let k_runs_across = bytes.t().rows().is_some() && (is_one_line || bytes.rows().is_none());
        let lines = bytes.layout.cols();
        Coded {
            codes: if k_runs_across { bytes } else { self.by_rows(bytes) },
            k_runs_across,
            codes_per_byte: 1,
            k,
            codebooks: Address { base: Base::Codebooks, offset: offset as isize },
            scale: scale.map(|it| if k_runs_across { it } else { self.for_columns(it, lines) }),
            scale_length: if scale.is_some_and(|it| it.varies_along_k()) {
                Spec::SCALE_BLOCK
            } else {
                k
            },
            shift: (Shift::None, 0),
            wide,
        }
    }

    /// All of `coded`, widened.
    pub(super) fn widened(&mut self, coded: Coded) -> Array {
        let layout = coded.layout(coded.codes.layout.batch());
        let items = if coded.is_shared() { 1 } else { layout.batch() };
        let out = self.allocate(coded.wide, items * coded.k * coded.lines(), layout);
        self.widen(coded, None, out);
        out
    }

    /// Widens B, for the product `c`, one panel after another into the same memory. `multiply` gets
    /// each with its first column and, if it holds only some groups' matrices, their slots.
    pub(super) fn in_panels(
        &mut self,
        b: Coded,
        ends: Option<Array>,
        c: Layout,
        mut multiply: impl FnMut(&mut Self, Array, usize, Option<Slots>),
    ) {
        let ends = ends.filter(|_| !b.is_shared());
        let columns_in_l2 = self.target.chip.l2_bytes / L2_SHARE / (b.k * b.wide.size());
        let (slots, matrices) = match ends {
            Some(_) => {
                let slots = Slots::all(c).count;
                (slots, (columns_in_l2 / b.lines()).clamp(1, slots))
            }
            None => (1, if b.is_shared() { 1 } else { c.batch() }),
        };
        // Panels are equally wide, in whole tiles, and within the pitch that TLOAD can follow.
        let grain = WIDEN_TILE[1];
        let widest = (columns_in_l2 / matrices / grain * grain).clamp(grain, SEGMENT);
        let width = b.lines().div_ceil(b.lines().div_ceil(widest)).next_multiple_of(grain);
        let width = width.min(b.lines());
        let memory = self.allocate(b.wide, matrices * b.k * width, c);
        for first in (0..slots).step_by(matrices) {
            let slots = ends.map(|_| Slots { first, count: matrices.min(slots - first) });
            for start in (0..b.lines()).step_by(width) {
                let part = b.columns(start, width.min(b.lines() - start));
                let layout = part.layout(slots.map_or(c.batch(), |slots| slots.count));
                let panel = Array { layout, ..memory };
                self.widen(
                    part,
                    ends.zip(slots).map(|(ends, slots)| (ends, slots, c.rows())),
                    panel,
                );
                multiply(self, panel, start, slots);
            }
        }
    }

    /// `groups` has the ends, the slots to widen and the rows of A.
    fn widen(&mut self, coded: Coded, groups: Option<(Array, Slots, usize)>, out: Array) {
        let Coded { codes, k_runs_across, codes_per_byte, k, scale, scale_length, .. } = coded;
        let rows = |array: Array| if k_runs_across { array.t() } else { array }.row_major();
        let [batch, matrices] =
            [codes, out].map(|it| if coded.is_shared() { 1 } else { it.layout.batch() });
        let [deep, wide] = if k_runs_across { [WIDEN_TILE[1], WIDEN_TILE[0]] } else { WIDEN_TILE };
        let down = k.div_ceil(scale_length) * scale_length.div_ceil(codes_per_byte * deep);
        let tiles = matrices * down * coded.lines().div_ceil(wide);
        let args = WidenArgs {
            batch: batch as i64,
            k: k as i64,
            lines: coded.lines() as i64,
            groups: groups.map(|(ends, slots, _)| slots.with(Some(ends))).unwrap_or_default(),
            m: groups.map_or(1, |(.., m)| m as i64),
            codes: rows(codes),
            out: rows(out),
            scale: scale.map(Scale::layout).unwrap_or_default(),
            k_runs_across: k_runs_across.into(),
            codes_per_byte: codes_per_byte as i64,
            scale_length: scale_length as i64,
            blocks: self.target.chip.cores.min(tiles) as i64,
        };
        let (scales, (shift, distance)) = (scale.map(|it| it.array.address), coded.shift);
        let shifts = |kind| scales.filter(|_| shift == kind).map(|it| it.plus(distance as isize));
        let addresses = [
            Some(codes.address),
            Some(coded.codebooks),
            scales,
            shifts(Shift::ZeroPoint),
            shifts(Shift::Offset),
            groups.map(|(ends, ..)| ends.address),
            Some(out.address),
        ];
        let loads = 1 + usize::from(scale.is_some()) + usize::from(shift != Shift::None);
        let values = matrices * k * coded.lines();
        let seconds = model::widen_seconds(
            values,
            codes_per_byte,
            coded.wide,
            tiles,
            loads,
            &self.target.chip,
        );
        self.push(Call::Widen(args), addresses, seconds);
    }
}
