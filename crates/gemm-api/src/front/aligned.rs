//! Aligned copies of host inputs, for a back end that does not read them at any address.

use crate::backend::{Memory, Operand, Spec};
use crate::strided::Strides;
use crate::{Error, ErrorKind, Layout, Result};

/// Calls `body` with `spec`, in which a copy stands for each misaligned input.
///
/// # Safety
///
/// The host inputs of `spec` can be read.
#[cold]
pub(super) unsafe fn with_copies<T>(
    spec: &Spec,
    body: impl FnOnce(&Spec) -> Result<T>,
) -> Result<T> {
    let (mut aligned, mut copies) = (*spec, Vec::new());
    for (role, input) in spec.operands().filter(|(_, input)| input.is_misaligned()) {
        // SAFETY: the caller's promise.
        let (mut memory, layout) = unsafe { dense_copy(input) }?;
        let copy = Operand::new(input.dtype(), layout).at(memory.as_mut_ptr().cast(), Memory::Host);
        aligned = aligned.with_operand(role, copy);
        copies.push(memory);
    }
    body(&aligned)
}

unsafe fn dense_copy(input: Operand) -> Result<(Vec<u64>, Layout)> {
    let ((walk, layout), size) = (Strides::compacting(input.layout()), input.dtype().size());
    let mut memory: Vec<u64> = bytemuck::try_zeroed_vec((walk.all().len() * size).div_ceil(8))
        .map_err(|()| Error::new(ErrorKind::OutOfMemory, "no host memory for an aligned copy"))?;
    // SAFETY: the input can be read, and the copy holds each of its distinct elements.
    unsafe { walk.copy(size, walk.all(), input.ptr(), memory.as_mut_ptr().cast()) };
    Ok((memory, layout))
}
