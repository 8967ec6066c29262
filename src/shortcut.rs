//! The way of the smallest products to the linked-in CPU back end.
//!
//! Describing a call for the C table and checking it on the other side takes longer than an
//! 8×8×8 product does. This calls the same kernels, with the description compiled away.

use crossgemm_cpu::{Cpu, CpuEngine};
use once_cell::race::OnceBox;

use crate::backend::{Backend, Problem};
use crate::{Device, Library, Product, Report};

/// Runs the product if `device` is the linked-in CPU and it can do so without a plan.
#[inline(always)]
pub(crate) fn run(device: Device, product: &mut Product) -> Option<Report> {
    static BUILT_IN: OnceBox<Option<(Device, CpuEngine)>> = OnceBox::new();
    let open = || Some((Library::built_in::<Cpu>().ok()?.device(0).ok()?, Cpu::open(0).ok()?));
    let (_, engine) =
        BUILT_IN.get_or_init(|| Box::new(open())).as_ref().filter(|(cpu, _)| *cpu == device)?;
    // SAFETY: the spec is validated and not empty, and the product borrows its host operands.
    let problem = unsafe { Problem::new(product.tiny_spec()?) };
    Some(Report::new(device, engine.multiply_in_place(&problem)?))
}
