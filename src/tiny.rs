//! The way of the smallest products to the linked-in CPU back end.
//!
//! Describing a call for the C table and checking it on the other side takes longer than an
//! 8×8×8 product does. This calls the same kernels, with the description compiled away.

use crossgemm_cpu::{Cpu, CpuEngine};
use once_cell::race::OnceBox;

use crate::backend::Backend;
use crate::{Device, Library, Product, Report, Result};

/// Runs the product if `device` is the linked-in CPU and the product is tiny.
#[inline(always)]
pub(crate) fn run(device: Device, product: &mut Product) -> Option<Result<Report>> {
    static BUILT_IN: OnceBox<Option<(Device, CpuEngine)>> = OnceBox::new();
    let open = || Some((Library::built_in::<Cpu>().ok()?.device(0).ok()?, Cpu::open(0).ok()?));
    let (_, engine) =
        BUILT_IN.get_or_init(|| Box::new(open())).as_ref().filter(|(cpu, _)| *cpu == device)?;
    device.try_tiny(engine, product)
}
