//! Adding launches and scratch buffers to a plan.

use crossgemm_api::{DType, Layout};

use super::array::{Address, Array, Base, MAX_LINE_PITCH, MAX_ROW_BYTES};
use super::tiling::{Raster, Shape};
use super::{Plan, Step, model, search};
use crate::kernel::{
    Block, Call, EpilogueArgs, GemmArgs, InputLayout, MatrixLayout, RepackArgs, SEGMENT,
};

/// The layout of an output that the plan has already made row-major.
fn rows(array: Array) -> MatrixLayout {
    array.rows().expect("the planner passes only row-major arrays")
}

impl Plan {
    fn allocate(&mut self, dtype: DType, elements: usize, layout: Layout) -> Array {
        let address = Address { base: Base::Scratch(self.scratch.len()), offset: 0 };
        self.scratch.push(elements * dtype.size());
        Array { address, dtype, layout }
    }

    /// A dense row-major scratch array in the shape of `like`.
    pub(super) fn dense(&mut self, dtype: DType, like: Layout) -> Array {
        let layout = Layout::row_major(like.rows(), like.cols()).stacked(like.batch());
        self.allocate(dtype, like.batch() * like.rows() * like.cols(), layout)
    }

    /// The bias as adjacent f32 values.
    pub(super) fn wide_bias(&mut self, mut bias: Array) -> Array {
        if bias.rows().is_none() {
            let adjacent = self.dense(bias.dtype, bias.layout);
            self.copy(bias, adjacent);
            bias = adjacent;
        }
        if bias.dtype == DType::F32 {
            return bias;
        }
        let wide = self.dense(DType::F32, bias.layout);
        self.combine(None, Some((1.0, bias)), None, 0, wide);
        wide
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
            line_pitch: pitch as i64,
            segment_pitch: if pitch == from.cols() { SEGMENT } else { segment } as i64,
            batch_pitch: if shared { 0 } else { item as i64 },
        };
        (packed.address, lines)
    }

    /// c = relu?(a·b + bias?) on the cube.
    pub(super) fn multiply(
        &mut self,
        (a, b): (Array, Array),
        bias: Option<Array>,
        relu: bool,
        c: Array,
        forced: Option<Block>,
    ) {
        let (batch, m, n, k) =
            (c.layout.batch(), c.layout.rows(), c.layout.cols(), a.layout.cols());
        let shape = Shape { batch, m, n, k, input: a.dtype, output: c.dtype };
        let chip = self.target.chip;
        let tiling = self.target.tiling.unwrap_or_else(|| search::choose(&shape, &chip, forced));
        let timing = model::cube(&shape, &tiling, &chip);
        let ((a_address, a), (b_address, b)) = (self.loadable(a), self.loadable(b));
        let (group_m, grid_m) = match tiling.raster {
            Raster::Grid { rows, .. } => (0, rows),
            Raster::Swizzled { group_m, .. } => (group_m, 1),
        };
        let [core_tiles_m, core_tiles_n] = tiling.core_tiles(&shape).unwrap_or_default();
        let args = GemmArgs {
            batch: batch as i64,
            m: m as i64,
            n: n as i64,
            k: k as i64,
            a,
            b,
            c: rows(c),
            has_bias: bias.is_some().into(),
            relu: relu.into(),
            step_k: tiling.step_k as i64,
            cores: tiling.cores() as i64,
            group_m: group_m as i64,
            grid_m: grid_m as i64,
            core_tiles_m: core_tiles_m as i64,
            core_tiles_n: core_tiles_n as i64,
        };
        self.steps.push(Step {
            call: Call::Gemm(shape.input, tiling.block, args),
            addresses: [Some(a_address), Some(b_address), bias.map(|x| x.address), Some(c.address)],
            seconds: timing.seconds,
        });
        self.cube = Some((shape, tiling, timing));
    }

    /// out = activation(alpha·product + beta·old + bias), with each factor beside its array.
    pub(super) fn combine(
        &mut self,
        product: Option<(f32, Array)>,
        old: Option<(f32, Array)>,
        bias: Option<Array>,
        activation: i64,
        out: Array,
    ) {
        let factor = |term: Option<(f32, Array)>| term.map_or(0.0, |(factor, _)| factor);
        let (alpha, beta) = (factor(product), factor(old));
        let (product, old) = (product.map(|(_, array)| array), old.map(|(_, array)| array));
        let (batch, m, n) = (out.layout.batch(), out.layout.rows(), out.layout.cols());
        let pieces = batch * m.div_ceil(16) * n.div_ceil(256);
        let blocks = self.target.chip.cores.min(pieces);
        let args = EpilogueArgs {
            batch: batch as i64,
            m: m as i64,
            n: n as i64,
            product: product.map(rows).unwrap_or_default(),
            old: old.map(rows).unwrap_or_default(),
            out: rows(out),
            has_product: product.is_some().into(),
            has_old: old.is_some().into(),
            has_bias: bias.is_some().into(),
            activation,
            blocks: blocks as i64,
            alpha,
            beta,
        };
        let moved = [product, old, Some(out)].into_iter().flatten().map(|x| x.dtype.size());
        let bytes = batch * m * n * moved.sum::<usize>();
        self.steps.push(Step {
            call: Call::Epilogue(args),
            addresses: [product, old, bias, Some(out)].map(|x| x.map(|x| x.address)),
            seconds: model::vector_seconds(bytes as f64, pieces, blocks, &self.target.chip),
        });
    }

    /// Copies between two arrays of one shape and type.
    pub(super) fn copy(&mut self, source: Array, target: Array) {
        let (from, to, size) = (source.layout, target.layout, source.dtype.size() as i64);
        let axis = |len: usize, from: isize, to: isize| match len {
            1 => [1, 0, 0],
            _ => [len as i64, from as i64 * size, to as i64 * size],
        };
        let mut axes = [
            axis(from.batch(), from.batch_stride(), to.batch_stride()),
            axis(from.rows(), from.row_stride(), to.row_stride()),
            axis(from.cols(), from.col_stride(), to.col_stride()),
        ];
        let mut width = size;
        if let Some(adjacent) = axes.iter_mut().find(|[_, from, to]| *from == size && *to == size) {
            width *= std::mem::replace(adjacent, [1, 0, 0])[0];
        }
        // One transfer steps along the last axis, so that is the longest whose gaps it can hold.
        let steps = |&[_, from, to]: &[i64; 3]| {
            [from, to].iter().all(|pitch| (width..=MAX_ROW_BYTES as i64).contains(pitch))
        };
        axes.sort_by_key(|axis| (steps(axis), axis[0]));
        let burst = steps(&axes[2]);

        let runs = axes.iter().map(|axis| axis[0] as usize).product::<usize>();
        let slot = if width <= 32 { 32 } else { 2048 };
        let last = axes[2][0] as usize;
        let down = if burst { last.div_ceil((64 << 10) / slot) } else { last };
        let pieces = runs / last * down * (width as usize).div_ceil(slot);
        let blocks = self.target.chip.cores.min(pieces);
        let args = RepackArgs {
            extent: axes.map(|axis| axis[0]),
            source_pitch: axes.map(|axis| axis[1]),
            target_pitch: axes.map(|axis| axis[2]),
            width,
            burst: burst.into(),
            blocks: blocks as i64,
        };
        // Every run moves whole 32-byte blocks.
        let bytes = 2.0 * runs as f64 * (width as usize).next_multiple_of(32) as f64;
        self.steps.push(Step {
            call: Call::Repack(args),
            addresses: [Some(source.address), Some(target.address), None, None],
            seconds: model::vector_seconds(bytes, pieces, blocks, &self.target.chip),
        });
    }
}
