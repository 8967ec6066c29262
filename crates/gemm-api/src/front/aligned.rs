//! Aligned copies of host inputs, for a back end that does not read them at any address.

use crate::backend::{Memory, Operand, Spec};
use crate::{Error, ErrorKind, Layout, Result};

/// Whether an operand has elements, at addresses that are not multiples of their size.
#[inline]
fn is_misaligned(operand: Operand) -> bool {
    operand.ptr().addr() & (operand.dtype().size() - 1) != 0
        && operand.memory() == Memory::Host
        && !operand.layout().is_empty()
}

#[inline]
pub(crate) fn has_misaligned_input(spec: &Spec) -> bool {
    [Some(spec.a()), Some(spec.b()), spec.bias()].into_iter().flatten().any(is_misaligned)
}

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
    let places = [&mut aligned.0.a, &mut aligned.0.b, &mut aligned.0.bias];
    for (place, input) in places.into_iter().zip([Some(spec.a()), Some(spec.b()), spec.bias()]) {
        let Some(input) = input.filter(|input| is_misaligned(*input)) else { continue };
        // SAFETY: the caller's promise.
        let (mut memory, layout) = unsafe { dense_copy(input) }?;
        place.data = memory.as_mut_ptr().cast();
        [place.batch_stride, place.row_stride, place.col_stride] = layout.strides.map(|s| s as _);
        copies.push(memory);
    }
    body(&aligned)
}

/// The copy keeps the order of the axes, and those that are broadcast stay so.
unsafe fn dense_copy(input: Operand) -> Result<(Vec<u64>, Layout)> {
    let (Layout { shape, strides }, size) = (input.layout(), input.dtype().size());
    let mut axes = [2, 1, 0];
    axes.sort_by_key(|&axis| (strides[axis] == 0, strides[axis].unsigned_abs()));
    let (mut dense, mut elements) = (Layout { shape, strides: [0; 3] }, 1);
    let lengths = axes.map(|axis| if strides[axis] == 0 { 1 } else { shape[axis] });
    for (axis, length) in axes.into_iter().zip(lengths).filter(|&(axis, _)| strides[axis] != 0) {
        dense.strides[axis] = elements as isize;
        elements *= length;
    }
    let mut memory: Vec<u64> = bytemuck::try_zeroed_vec((elements * size).div_ceil(8))
        .map_err(|()| Error::new(ErrorKind::OutOfMemory, "no host memory for an aligned copy"))?;
    let run = if strides[axes[0]] == 1 { lengths[0] } else { 1 };
    for first in (0..elements).step_by(run) {
        let place =
            [first % lengths[0], first / lengths[0] % lengths[1], first / lengths[0] / lengths[1]];
        let offset: isize =
            place.into_iter().zip(axes).map(|(i, axis)| i as isize * strides[axis]).sum();
        // SAFETY: the run lies within the input, which can be read, and within the copy.
        unsafe {
            let to = memory.as_mut_ptr().cast::<u8>().add(first * size);
            to.copy_from_nonoverlapping(input.ptr().offset(offset * size as isize), run * size);
        }
    }
    Ok((memory, dense))
}
