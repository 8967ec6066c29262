//! Launches of the cube kernel.

use crossgemm_api::{DType, Layout};

use super::array::{Address, Array, MAX_LINE_PITCH};
use super::tiling::{Raster, Shape, Tiling};
use super::widen::Coded;
use super::{Plan, model, search};
use crate::kernel::{Block, Call, GemmArgs, Groups, InputLayout, SEGMENT};
use crate::weights::nz::Nz;

/// The left input of one or several launches, and what those have in common.
pub(super) struct Left {
    lines: (Address, InputLayout),
    pub input: DType,
    k: usize,
    pub ends: Option<Array>,
    forced: Option<Block>,
    may_split: bool,
}

#[derive(Clone, Copy)]
pub(super) enum Right {
    Dense(Array),
    Coded(Coded),
    /// With its columns.
    Nz((Address, InputLayout), usize),
}

impl Right {
    /// The packed weights `b`, from matrix `first` on.
    pub fn nz(nz: Nz, b: Array, first: usize) -> Self {
        let item = nz.matrix_bytes() / b.dtype.size();
        let layout = InputLayout {
            by_columns: 0,
            is_nz: 1,
            line_pitch: nz.height() as i64,
            segment_pitch: 0,
            batch_pitch: if b.item_pitch() == 0 { 0 } else { item as i64 },
        };
        Self::Nz((b.address.plus((first * nz.matrix_bytes()) as isize), layout), nz.n)
    }

    pub fn columns(&self) -> usize {
        match self {
            Self::Dense(array) => array.layout.cols(),
            Self::Coded(coded) => coded.lines(),
            Self::Nz(_, columns) => *columns,
        }
    }
}

/// Where the cube stores: an array for each split of k, `pitch` elements apart.
#[derive(Clone, Copy)]
pub(super) struct Sums {
    pub first: Array,
    pub splits: usize,
    pub pitch: usize,
}

impl Sums {
    pub fn whole(first: Array) -> Self {
        Self { first, splits: 1, pitch: 0 }
    }

    pub fn columns(self, start: usize, count: usize) -> Self {
        Self { first: self.first.columns(start, count), ..self }
    }
}

/// The slots that a launch covers; see `Groups` in `common.hpp`.
#[derive(Clone, Copy)]
pub(super) struct Slots {
    pub first: usize,
    pub count: usize,
}

impl Slots {
    /// The most groups of `c`'s rows that can have any.
    pub fn all(c: Layout) -> Self {
        Self { first: 0, count: c.batch().min(c.rows()) }
    }

    pub fn with(self, ends: Option<Array>) -> Groups {
        ends.map_or(Groups::default(), |ends| Groups {
            ends_pitch: ends.layout.col_stride() as i64,
            first_slot: self.first as i64,
            slots: self.count as i64,
        })
    }
}

impl Left {
    /// The product into `c`. Only the device knows the groups, so their rows count as evenly spread.
    fn shape(&self, c: Layout, slots: Slots, output: DType) -> Shape {
        let (batch, m) = match self.ends {
            Some(_) => (slots.count, c.rows().div_ceil(Slots::all(c).count)),
            None => (c.batch(), c.rows()),
        };
        Shape { batch, m, n: c.cols(), k: self.k, input: self.input, output }
    }
}

impl Plan {
    pub(super) fn left(
        &mut self,
        mut a: Array,
        ends: Option<Array>,
        forced: Option<Block>,
        batch_invariant: bool,
    ) -> Left {
        if ends.is_some() && a.lines().is_none() {
            // A group starts at any row, so its tiles would cross the segments of long columns.
            a = self.by_rows(a);
        }
        let (k, may_split) = (a.layout.cols(), ends.is_none() && !batch_invariant);
        Left { lines: self.loadable(a), input: a.dtype, k, ends, forced, may_split }
    }

    /// The parts to cut k into, for a result like `c`.
    pub(super) fn splits(&self, left: &Left, c: Layout, output: DType) -> usize {
        let shape = left.shape(c, Slots::all(c), output);
        match self.target.tiling {
            _ if !left.may_split => 1,
            Some(_) => shape.k.div_ceil(shape.split(self.target.splits).k),
            None => search::splits(&shape, &self.target.chip, left.forced),
        }
    }

    /// Scratch memory for `splits` arrays in the shape of `like`.
    pub(super) fn sums(&mut self, dtype: DType, like: Layout, splits: usize) -> Sums {
        let (first, index) = (self.dense(dtype, like), self.scratch.len() - 1);
        let pitch = self.scratch[index] / dtype.size();
        self.scratch[index] *= splits;
        Sums { first, splits, pitch }
    }

    /// c = relu?(a·b + bias?).
    pub(super) fn multiply(
        &mut self,
        a: &Left,
        b: Right,
        bias: Option<Array>,
        relu: bool,
        c: Sums,
    ) {
        match b {
            Right::Dense(b) => {
                let b = self.loadable(b);
                self.launch_cube(a, (b, None), bias, relu, c);
            }
            Right::Nz(b, _) => self.launch_cube(a, (b, None), bias, relu, c),
            Right::Coded(b) => {
                self.in_panels(b, a.ends, c.first.layout, |plan, panel, start, slots| {
                    let (count, panel) = (panel.layout.cols(), plan.loadable(panel));
                    let bias = bias.map(|bias| bias.columns(start, count));
                    plan.launch_cube(a, (panel, slots), bias, relu, c.columns(start, count));
                })
            }
        }
    }

    /// With `slots`, B has a matrix for each of them.
    fn launch_cube(
        &mut self,
        a: &Left,
        ((b_address, b), slots): ((Address, InputLayout), Option<Slots>),
        bias: Option<Array>,
        relu: bool,
        Sums { first: c, splits, pitch }: Sums,
    ) {
        let (chip, covered) = (self.target.chip, slots.unwrap_or(Slots::all(c.layout)));
        let shape = a.shape(c.layout, covered, c.dtype).split(splits);
        let tiling = self.target.tiling.unwrap_or_else(|| match a.ends {
            Some(_) => search::choose_for_groups(&shape, &chip, a.forced),
            None => search::choose(&shape, &chip, a.forced),
        });
        let Tiling { block, step_k, raster } = tiling;
        let timing = model::cube(&shape, &tiling, &chip);
        let (group_m, grid_m) = match raster {
            Raster::Grid { rows, .. } => (0, rows),
            Raster::Swizzled { group_m, .. } => (group_m, 1),
        };
        let [core_tiles_m, core_tiles_n] = tiling.core_tiles(&shape).unwrap_or_default();
        let args = GemmArgs {
            batch: c.layout.batch() as i64,
            m: c.layout.rows() as i64,
            n: shape.n as i64,
            k: a.k as i64,
            a: a.lines.1,
            b,
            c: c.row_major(),
            has_bias: bias.is_some().into(),
            bias_pitch: bias.map_or(0, |bias| bias.item_pitch()),
            relu: relu.into(),
            groups: covered.with(a.ends),
            b_by_slot: slots.is_some().into(),
            splits: splits as i64,
            split_depth: shape.k as i64,
            split_pitch: pitch as i64,
            step_k: step_k as i64,
            cores: tiling.cores() as i64,
            group_m: group_m as i64,
            grid_m: grid_m as i64,
            core_tiles_m: core_tiles_m as i64,
            core_tiles_n: core_tiles_n as i64,
        };
        let mut addresses = vec![Some(a.lines.0), Some(b_address)];
        addresses.extend([bias, a.ends, Some(c)].map(|it| it.map(|it| it.address)));
        self.push(Call::Gemm(a.input, block, args), addresses, timing.seconds);
        self.cube.get_or_insert((shape, tiling, timing));
        self.splits = splits;
    }

    /// An input as TLOAD can follow it: itself, or else a copy cut into segments.
    fn loadable(&mut self, input: Array) -> (Address, InputLayout) {
        if let Some(lines) = input.lines() {
            return (input.address, lines);
        }
        let shared = input.layout.batch_stride() == 0;
        let input = if shared { input.first_item() } else { input };
        let [across, down] = [input.layout.col_stride(), input.layout.row_stride()];
        let by_columns = match (input.layout.rows(), input.layout.cols()) {
            (1, _) => false,
            (_, cols) => cols == 1 || (across != 1 && down.unsigned_abs() < across.unsigned_abs()),
        };
        let source = if by_columns { input.t() } else { input };
        let from = source.layout;
        let pitch = if from.cols() <= MAX_LINE_PITCH { from.cols() } else { SEGMENT };
        let segment = from.rows() * pitch;
        let item = from.cols().div_ceil(pitch) * segment;
        let packed = self.allocate(input.dtype, from.batch() * item, from);
        for (index, start) in (0..from.cols()).step_by(pitch).enumerate() {
            let layout = |row_stride, col_stride, batch_stride| {
                Layout::strided(from.rows(), pitch.min(from.cols() - start), row_stride, col_stride)
                    .batched(from.batch(), batch_stride)
            };
            let piece = layout(from.row_stride(), from.col_stride(), from.batch_stride());
            self.copy(
                source.part(start as isize * from.col_stride(), piece),
                packed.part((index * segment) as isize, layout(pitch as isize, 1, item as isize)),
            );
        }
        let lines = InputLayout {
            by_columns: by_columns.into(),
            is_nz: 0,
            line_pitch: pitch as i64,
            segment_pitch: if pitch == from.cols() { SEGMENT } else { segment } as i64,
            batch_pitch: if shared { 0 } else { item as i64 },
        };
        (packed.address, lines)
    }
}
