//! The watch over tiles that flush subnormal numbers. Blocks that could meet one get other tiles.

use super::Task;
use super::macro_kernel::Block;
use crate::kernel_set::Flushing;
use crate::kernels::underflow::{Rows, stays_normal};
use crate::strided::Strided;

/// What is known of a task's packed block of B.
pub struct Watch<'a> {
    task: &'a Task<'a>,
    kernels: Flushing,
    vectors: usize,
    words: usize,
    least_of_b: u16,
}

impl<'a> Watch<'a> {
    /// Looks at the block, which has `words` rows in panels of `vectors` vectors, if the set flushes.
    #[inline]
    pub unsafe fn new(task: &'a Task, vectors: usize, words: usize) -> Option<Self> {
        let (set, kernels) = (task.set, task.set.flushing?);
        let (all, stride) = (set.vectors_for(task.columns.len()), vectors * set.vector_bytes());
        let of_panel = |panel: usize| {
            let first = task.memory.wrapping_add(panel * task.layout.b_panel);
            let bytes = vectors.min(all - panel * vectors) * set.vector_bytes();
            let (count, bytes) = if bytes == stride { (1, words * bytes) } else { (words, bytes) };
            // SAFETY: the module's contract, and packing has written these vectors.
            unsafe { (kernels.least_exponent)(&Rows { first, count, bytes, stride }) }
        };
        let least_of_b = (0..all.div_ceil(vectors)).map(of_panel).min()?;
        Some(Self { task, kernels, vectors, words, least_of_b })
    }

    /// The block with tiles that flush nothing, if these packed rows of A need them.
    #[inline]
    pub unsafe fn careful_block(&self, a: Strided, count: usize) -> Option<Block<'a>> {
        let set = self.kernels.careful;
        let bytes = set.vectors_for(self.words) * set.vector_bytes();
        let rows = Rows { first: a.origin, count, bytes, stride: a.row as usize };
        // SAFETY: the module's contract, and packing has padded each row to whole vectors.
        let least_of_a = unsafe { (self.kernels.least_exponent)(&rows) };
        (!stays_normal(least_of_a, self.least_of_b))
            .then(|| Block::packed(self.task, set, self.vectors))
    }
}
