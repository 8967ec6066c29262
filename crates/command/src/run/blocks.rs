//! Reading blocks of the operands.

use std::ops::Deref;

use crossgemm_api::strided::Strides;
use crossgemm_api::{DType, Layout, Result, strided};
use crossgemm_broadcast::Strided;
use crossgemm_tensor_files::{Buffer, Tensor};

pub type Elements = Box<dyn Deref<Target = [u8]>>;

/// Matrices in a file. No stride is negative.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Block {
    /// The first element's place in the array.
    pub offset: usize,
    pub layout: Layout,
    /// The columns that are skipped between its two halves, if it is part of a gated B or bias.
    pub gap: usize,
}

impl Block {
    /// With the same columns of the second half, if these are in the first half of `2 * n`.
    pub(super) fn with_up(self, n: usize) -> Self {
        let ([outer, batch, rows, cols], strides) = strided::axes(self.layout);
        Self {
            layout: strided::layout([outer, batch, rows, 2 * cols], strides),
            gap: n - cols,
            ..self
        }
    }

    /// The number of its elements.
    pub fn count(&self) -> usize {
        strided::axes(self.layout).0.iter().product()
    }

    /// The layout of its elements in C order, without gaps.
    pub fn dense(&self) -> Layout {
        let (shape, _) = strided::axes(self.layout);
        strided::layout(shape, strided::dense(shape))
    }

    /// Its elements as `dtype`, with their layout in memory. A block without gaps is mapped where it
    /// can be, which saves a copy and lets processes share its pages.
    pub fn read(&self, tensor: &Tensor, dtype: DType) -> Result<(Elements, Layout)> {
        let Self { offset, layout, gap } = *self;
        if gap > 0 && !layout.is_empty() {
            let ((mut half, from), (_, dense)) =
                (strided::axes(layout), Strides::compacting(layout));
            half[3] /= 2;
            let (mut elements, (_, to)) =
                (Buffer::zeroed(self.count() * dtype.size())?, strided::axes(dense));
            for (source, place) in [(0, 0), (half[3] + gap, half[3])] {
                let (offset, target) = (
                    offset + source * from[3] as usize,
                    &mut elements[place * to[3] as usize * dtype.size()..],
                );
                tensor.read_into(
                    offset,
                    strided::layout(half, from),
                    dtype,
                    target,
                    strided::layout(half, to),
                )?;
            }
            return Ok((Box::new(elements), dense));
        }
        if layout.span() == Some(0..self.count() as isize)
            // SAFETY: nobody may write an input while the command runs, as the manual says. If
            // somebody does, numbers change; no index or length is read from the mapping.
            && let Some(mapped) = unsafe { tensor.map(offset..offset + self.count(), dtype) }
        {
            // One large read instead of a fault for every few pages. Older kernels decline.
            #[cfg(target_os = "linux")]
            let _ = mapped.advise(memmap2::Advice::PopulateRead);
            return Ok((Box::new(mapped), layout));
        }
        let (elements, dense) = tensor.read(offset, layout, dtype)?;
        Ok((Box::new(elements), dense))
    }
}

/// An operand that is added to the product element by element.
pub struct Addend {
    pub tensor: Tensor,
    /// Its axes when it is broadcast to the output.
    pub(super) axes: Strided,
}

impl Addend {
    /// Reads the elements that lie over the block `c` of the output, and puts them `to` in `target`.
    pub(super) fn read(&self, c: Block, dtype: DType, target: &mut [u8], to: Layout) -> Result<()> {
        if c.layout.is_empty() {
            return Ok(());
        }
        let ((shape, strides), first) = (strided::axes(c.layout), self.locate(c.offset));
        let offset = |axis: usize, index: usize| c.offset + index * strides[axis] as usize;
        let at = |axis, index| self.locate(offset(axis, index)) - first;
        let steps = std::array::from_fn(|axis| if shape[axis] > 1 { at(axis, 1) } else { 0 });
        let is_even = |&axis: &usize| {
            steps[axis] >= 0 && (2..shape[axis]).all(|i| at(axis, i) == i as isize * steps[axis])
        };
        // One batch axis may stand for several of the output's, of which only some are broadcast.
        let Some(axis) = (0..4).find(|axis| !is_even(axis)) else {
            let from = strided::layout(shape, steps);
            return self.tensor.read_into(first as usize, from, dtype, target, to);
        };
        let (mut one, (_, places)) = (shape, strided::axes(to));
        one[axis] = 1;
        (0..shape[axis]).try_for_each(|index| {
            let item =
                Block { offset: offset(axis, index), layout: strided::layout(one, strides), ..c };
            let target = &mut target[index * places[axis] as usize * dtype.size()..];
            self.read(item, dtype, target, strided::layout(one, places))
        })
    }

    /// The same elements in a buffer of their own, laid out as [`Block::dense`] says.
    pub(super) fn dense(&self, c: Block, dtype: DType) -> Result<Buffer> {
        let mut elements = Buffer::zeroed(c.count() * dtype.size())?;
        self.read(c, dtype, &mut elements, c.dense()).map(|()| elements)
    }

    /// From an offset in the output, which is dense and in C order, to the one in the tensor.
    fn locate(&self, offset: usize) -> isize {
        let digit = |(sum, rest): (isize, usize), (len, stride): (usize, isize)| {
            (sum + (rest % len) as isize * stride, rest / len)
        };
        self.axes.axes().rev().fold((0, offset), digit).0
    }
}
