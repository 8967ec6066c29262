//! The elements of an input, in the type that is multiplied.

use anyhow::Result;
use crossgemm::{DType, Layout, MatRef};
use crossgemm_command::run::{Block, Elements};
use crossgemm_tensor_files::Tensor;

/// A converted input may take as much memory as mapping it would, within these limits.
const BUDGET: std::ops::RangeInclusive<usize> = 32 << 20..=1 << 30;

pub struct Source<'a> {
    tensor: &'a Tensor,
    dtype: DType,
    /// The whole array with the file's strides: mapped, or else converted if that is in budget.
    whole: Option<Elements>,
    /// Otherwise the last panel: its place in the file, its elements and their layout.
    panel: Option<(Block, (Elements, Layout))>,
}

impl<'a> Source<'a> {
    pub fn new(tensor: &'a Tensor, dtype: DType) -> Result<Self> {
        let mut source = Self { tensor, dtype, whole: None, panel: None };
        // SAFETY: nobody may write an input while the command runs, as the manual says. If
        // somebody does, numbers change; no index or length is read from the mapping.
        if let Some(mapped) = unsafe { tensor.map(0..tensor.count(), dtype) } {
            source.whole = Some(Box::new(mapped));
        } else if source.max_elements() >= tensor.count() {
            let (converted, _) = tensor.read(0, Layout::row_major(1, tensor.count()), dtype)?;
            source.whole = Some(Box::new(converted));
        }
        Ok(source)
    }

    /// The most elements that one panel should have.
    pub fn max_elements(&self) -> usize {
        let stored = self.tensor.count() * self.tensor.stored().size();
        match self.whole {
            Some(_) => usize::MAX,
            None => stored.clamp(*BUDGET.start(), *BUDGET.end()) / self.dtype.size(),
        }
    }

    pub fn view(&mut self, block @ Block { offset, layout, gap }: Block) -> Result<MatRef<'_>> {
        if let Some(whole) = self.whole.as_ref().filter(|_| gap == 0) {
            return Ok(MatRef::from_bytes(whole, self.dtype, offset, layout)?);
        }
        // The old panel is freed before the new one is read.
        let (_, (elements, dense)) = match self.panel.take().filter(|old| old.0 == block) {
            Some(same) => self.panel.insert(same),
            None => self.panel.insert((block, block.read(self.tensor, self.dtype)?)),
        };
        Ok(MatRef::from_bytes(elements, self.dtype, 0, *dense)?)
    }
}
