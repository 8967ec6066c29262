//! Packed weights: a resident copy of B as n×k, whose rows start on lines of the cache. Every kernel
//! reads that form without repacking, whatever the strides and alignment of the original were.

use std::any::Any;
use std::ptr::without_provenance_mut;

use crossgemm_accelerator::Staging;
use crossgemm_api::backend::{Memory, Operand, Problem, Role, Spec};
use crossgemm_api::{Error, Layout, Result};

use super::Resident;

const LINE_BYTES: usize = 128;

pub(crate) struct Weights {
    copy: Operand,
    items: usize,
    _memory: Resident,
}

fn staging(b: Operand) -> Staging {
    Staging::along(b, true, |k, size| k.next_multiple_of(LINE_BYTES / size))
}

impl Weights {
    /// Copies the host operand B of `problem` into memory from `allocate`.
    pub fn pack(
        problem: &Problem,
        allocate: impl FnOnce(usize) -> Result<Resident>,
    ) -> Result<Self> {
        let staging = staging(problem.b());
        let memory = allocate(staging.bytes())?;
        let address = memory.memory.address;
        // SAFETY: a problem's B can be read, and the memory holds its copy.
        unsafe { memory.copier.upload(&[(staging, address)], problem.threads()) }?;
        let copy = staging.at(without_provenance_mut(address), Memory::Device);
        Ok(Self { copy, items: problem.batch(), _memory: memory })
    }
}

/// The columns of packed weights: a gated call's hold the gate, and then up.
fn columns(spec: &Spec) -> usize {
    spec.n().saturating_mul(1 + usize::from(spec.up().is_some()))
}

fn with_copy<'a>(spec: &Spec<'a>, copy: Operand) -> Spec<'a> {
    let (whole, dtype) = (copy.layout(), copy.dtype());
    let layout = Layout::strided(spec.k(), spec.n(), 1, whole.col_stride())
        .batched(whole.batch(), whole.batch_stride());
    let gate = Operand::new(dtype, layout).at(copy.ptr(), Memory::Device);
    let gate_bytes = spec.n().wrapping_mul(whole.col_stride() as usize).wrapping_mul(dtype.size());
    let up = gate.at(copy.ptr().wrapping_add(gate_bytes), Memory::Device);
    let spec = spec.with_operand(Role::B, gate);
    if spec.up().is_some() { spec.with_operand(Role::Up, up) } else { spec }
}

/// The call with its `packed` weights as ordinary device operands.
pub(crate) fn unpacked<'a>(spec: &Spec<'a>, packed: &(dyn Any + Send + Sync)) -> Result<Spec<'a>> {
    let fits = |Weights { copy, items, .. }: &&Weights| {
        // An alpha of 0 makes k 0.
        (copy.dtype(), copy.layout().cols()) == (spec.b().dtype(), columns(spec))
            && [0, copy.layout().rows()].contains(&spec.k())
            && [1, spec.batch()].contains(items)
    };
    let weights = packed.downcast_ref::<Weights>().filter(fits);
    Ok(with_copy(
        spec,
        weights.ok_or_else(|| Error::invalid("the packed weights are not this call's B"))?.copy,
    ))
}

/// For plans and estimates: the call as [`unpacked`] would give it, if its B is packed.
pub(crate) fn as_unpacked<'a>(spec: &Spec<'a>) -> Spec<'a> {
    let b = spec.b().distinct();
    if b.memory() != Memory::Packed {
        return *spec;
    }
    let layout = Layout::col_major(spec.k(), columns(spec)).stacked(b.layout().batch());
    with_copy(
        spec,
        staging(Operand::new(b.dtype(), layout)).at(std::ptr::null_mut(), Memory::Device),
    )
}

#[cfg(test)]
mod tests {
    use crossgemm_api::DType;

    use super::*;

    #[test]
    fn rows_start_on_cache_lines_and_up_follows_the_gate() {
        let operand = |layout: Layout| Operand::new(DType::F16, layout.stacked(3));
        let b = operand(Layout::row_major(100, 7)).at(std::ptr::null_mut(), Memory::Packed);
        let [a, c] = [100, 7].map(|cols| operand(Layout::row_major(2, cols)));
        let spec = as_unpacked(&Spec::from_operands(a, b, c).unwrap().with_up(b, None).unwrap());
        let layout = Layout::strided(100, 7, 1, 128).batched(3, 14 * 128);
        let found =
            [spec.b(), spec.up().unwrap()].map(|it| (it.ptr().addr(), it.layout(), it.memory()));
        assert_eq!(found, [0, 7 * 256].map(|address| (address, layout, Memory::Device)));
    }
}
