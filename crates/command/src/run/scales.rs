//! The scales of 8-bit operands, and a panel's part of them.

use anyhow::{Result, bail, ensure};
use crossgemm_api::backend::Spec;
use crossgemm_api::{DType, Layout, MatRef};
use crossgemm_broadcast::Tuple;
use crossgemm_tensor_files::{Buffer, Tensor};

/// The scales of A or of B. A line is a row of A or a column of B.
pub(super) struct Scales {
    pub tensor: Tensor,
    /// How many there are across the lines, and along k.
    counts: [usize; 2],
    /// Their strides in the file, likewise.
    strides: [isize; 2],
    /// The lines that share one.
    sharing: usize,
}

/// The scales that one panel needs, with a row for each line or block of lines.
pub(super) struct Part(Buffer, Layout);

impl Scales {
    /// Checks `tensor` against the operand's `lines` and `k`, which are `None` unless A and B are
    /// matrices. `k_axis` is the place of k among the axes of the operand's file.
    pub fn new(
        tensor: Tensor,
        is_of_b: bool,
        k_axis: usize,
        sides: Option<[usize; 2]>,
    ) -> Result<Self> {
        let (flag, shape) =
            (if is_of_b { "--b-scale" } else { "--a-scale" }, tensor.axes().shape());
        if tensor.count() == 1 {
            return Ok(Self { tensor, counts: [1; 2], strides: [0; 2], sharing: usize::MAX });
        }
        let Some([lines, k]) = sides else {
            bail!("{flag} {tensor} must be one number, unless A and B are both matrices")
        };
        let [across, along] = match Vec::from_iter(tensor.axes().axes())[..] {
            [across] => [across, (1, 0)],
            [first, second] if k_axis == 0 => [second, first],
            [first, second] => [first, second],
            _ => bail!("{flag} {tensor} is {}, but may have at most two axes", Tuple(shape)),
        };
        let blocks = |len: usize| len.div_ceil(Spec::SCALE_BLOCK);
        let sharing = match across.0 {
            1 => Some(usize::MAX),
            count if count == lines => Some(1),
            count => (is_of_b && count == blocks(lines)).then_some(Spec::SCALE_BLOCK),
        };
        let misfit = || {
            let across = match is_of_b {
                true => format!("1, {} or {lines} along n", blocks(lines)),
                false => format!("1 or {lines} along m"),
            };
            let shape = Tuple(shape);
            format!(
                "{flag} {tensor} is {shape}, but needs {across}, and 1 or {} along k",
                blocks(k)
            )
        };
        ensure!([1, blocks(k)].contains(&along.0), misfit());
        let Some(sharing) = sharing else { bail!(misfit()) };
        Ok(Self { tensor, counts: [across.0, along.0], strides: [across.1, along.1], sharing })
    }

    /// The scales of `count` lines from `first` on, with `gap` lines skipped between their halves.
    pub fn part(&self, first: usize, count: usize, gap: usize) -> crossgemm_api::Result<Part> {
        let ([across, along], [down, step]) = (self.counts, self.strides);
        let read = |first: usize, rows: usize| {
            let layout = Layout::strided(rows, along, down, step);
            self.tensor.read(first * down as usize, layout, DType::F32)
        };
        let (start, end) = (first / self.sharing, (first + count + gap).div_ceil(self.sharing));
        let (elements, layout) = if across == 1 { read(0, 1) } else { read(start, end - start) }?;
        if across == 1 || (gap == 0 && first.is_multiple_of(self.sharing)) {
            return Ok(Part(elements, layout));
        }
        // Blocks that the panel cuts become a scale for each line.
        let mut lines = Buffer::zeroed(count * along * size_of::<f32>())?;
        let from: &[f32] = bytemuck::cast_slice(&elements);
        for (at, scale) in bytemuck::cast_slice_mut(&mut lines).iter_mut().enumerate() {
            let line = first + at / along + if at / along < count / 2 { 0 } else { gap };
            let row = (line / self.sharing - start) * layout.row_stride() as usize;
            *scale = from[row + at % along * layout.col_stride() as usize];
        }
        Ok(Part(lines, Layout::row_major(count, along)))
    }
}

impl Part {
    pub fn view(&self) -> crossgemm_api::Result<MatRef<'_>> {
        MatRef::from_bytes(&self.0, DType::F32, 0, self.1)
    }
}
