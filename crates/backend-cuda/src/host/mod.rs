//! Products with operands in host memory. They pass through the device in panels, and each panel
//! is uploaded while the one before it is multiplied and downloaded.

mod copier;
mod image;
mod panels;

pub(crate) use copier::{Copier, Resident};
use crossgemm_accelerator::Output;
use crossgemm_api::backend::{Memory, Operand, Problem, Spec};
use crossgemm_api::{Error, ErrorKind, Result};
use image::Image;
use panels::{Cut, Panel, Role};

use crate::driver::Scratch;
use crate::launch::Launcher;

/// The share of the device's memory that a call's panels take, if that much is free.
const MEMORY_SHARE: usize = 4;
/// Below this, the CPU would be faster than smaller panels.
const LEAST_BUDGET: usize = 1 << 20;

/// # Safety
///
/// The problem is for the launcher's GPU and stream.
pub(crate) unsafe fn multiply(
    launcher: &Launcher,
    copier: &Copier,
    problem: &Problem,
) -> Result<&'static str> {
    // SAFETY: a problem's memory is valid, and a lent stream is alive.
    Output::watch(|output| unsafe {
        await_earlier_work(launcher, problem)?;
        if problem.stream() != 0 {
            return in_panels(launcher, copier, problem, output);
        }
        copier.with_stream(|own| {
            let launcher = Launcher::new(launcher.live, launcher.current, own);
            in_panels(&launcher, copier, problem, output)
        })
    })
}

/// Waits for the problem's stream. That is the call's only use of stream 0, which another thread's
/// graph capture can put out of bounds.
fn await_earlier_work(launcher: &Launcher, spec: &Spec) -> Result<()> {
    let resident = |role: Role| role.operand(spec).is_some_and(|o| o.memory() == Memory::Device);
    let independent = spec.stream() == 0 && !Role::ALL.into_iter().any(resident);
    if independent && launcher.current.is_default_stream_barred() {
        return Ok(());
    }
    if launcher.is_capturing()? {
        return Err(Error::invalid("a product with host operands cannot be captured in a graph"));
    }
    launcher.finish()
}

/// The spec's memory is valid.
unsafe fn in_panels(
    launcher: &Launcher,
    copier: &Copier,
    spec: &Spec,
    output: &Output,
) -> Result<&'static str> {
    let mut budget = launcher.live.context.device.memory_bytes()? / MEMORY_SHARE;
    loop {
        let cut = Cut::within(spec, budget);
        budget = cut.device_bytes(spec) / 2;
        match Slots::new(launcher, spec, &cut) {
            Ok(slots) => {
                // SAFETY: the caller's promise.
                let kernel = unsafe { stream(launcher, copier, spec, &cut, &slots, output) }?;
                // The pool takes the slots back once it has seen the stream pass their release.
                drop(slots);
                return launcher.finish().map(|()| kernel);
            }
            Err(error)
                if error.kind() == ErrorKind::OutOfMemory
                    && cut.can_shrink()
                    && budget >= LEAST_BUDGET => {}
            Err(error) => return Err(error),
        }
    }
}

/// Device memory for the host operands: room for two panels of each that changes between panels.
struct Slots<'a>([Option<(Scratch<'a>, usize)>; 4]);

impl<'a> Slots<'a> {
    fn new(launcher: &Launcher<'a>, spec: &Spec, cut: &Cut) -> Result<Self> {
        let mut slots = Self(Default::default());
        for role in Role::ALL {
            if let Some((bytes, count)) = cut.slot(spec, role) {
                slots.0[role as usize] =
                    Some((launcher.scratch(bytes.saturating_mul(count))?, bytes));
            }
        }
        Ok(slots)
    }

    fn addresses(&self) -> [Option<[usize; 2]>; 4] {
        let pair = |(scratch, bytes): &(Scratch, usize)| [scratch.address, scratch.address + bytes];
        self.0.each_ref().map(|slot| slot.as_ref().map(pair))
    }
}

/// A panel, and where on the device each of its host operands goes.
#[derive(Clone, Copy)]
struct Step {
    panel: Panel,
    addresses: [Option<usize>; 4],
    /// Whether the operand differs from that of the panel before.
    fresh: [bool; 4],
}

/// The spec's memory is valid, and the slots are those of the cut.
unsafe fn stream(
    launcher: &Launcher,
    copier: &Copier,
    spec: &Spec,
    cut: &Cut,
    slots: &Slots,
    output: &Output,
) -> Result<&'static str> {
    let slots = slots.addresses();
    let (mut sides, mut last) = ([1; 4], None::<Panel>);
    let mut steps = cut.panels(spec).map(|panel| {
        let fresh = Role::ALL.map(|role| last.is_none_or(|last| !last.shares(&panel, spec, role)));
        sides = std::array::from_fn(|role| sides[role] ^ usize::from(fresh[role]));
        last = Some(panel);
        Step {
            panel,
            addresses: std::array::from_fn(|role| Some(slots[role]?[sides[role]])),
            fresh,
        }
    });
    let images = |step: &Step, wanted: &dyn Fn(Role) -> bool| {
        let roles = Role::ALL.into_iter().filter(|&role| wanted(role) && step.fresh[role as usize]);
        let place = |role| {
            Some((Image::of(step.panel.operand(spec, role)?), step.addresses[role as usize]?))
        };
        roles.filter_map(place).collect::<Vec<_>>()
    };
    let read = |role| role != Role::C || spec.beta() != 0.0;

    // Copies use streams of their own, so the slots must be ready first.
    launcher.finish()?;
    let (mut kernel, mut next) = ("none", steps.next());
    // SAFETY: the images are parts of valid operands, each slot holds the largest of its images, and
    // the slots that one step uploads to are not those that the step before it uses.
    unsafe {
        copier.upload(
            &next.iter().flat_map(|step| images(step, &read)).collect::<Vec<_>>(),
            spec.threads(),
        )?;
        while let Some(step) = next {
            next = steps.next();
            let name = launcher.multiply(&step.panel.staged(spec, step.addresses)?);
            let declined = name.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unsupported);
            if spec.c().memory() == Memory::Device && !declined {
                output.touch();
            }
            kernel = name?;
            let ahead: Vec<_> = next.iter().flat_map(|step| images(step, &read)).collect();
            copier.upload_during(&ahead, spec.threads(), || {
                launcher.finish()?;
                output.touch();
                copier.download(&images(&step, &|role| role == Role::C), spec.threads())
            })?;
        }
    }
    Ok(kernel)
}

/// The call as the kernels would see it in one panel, for estimates.
pub(crate) fn as_staged<'a>(spec: &Spec<'a>) -> Result<Spec<'a>> {
    Panel::whole(spec).staged(spec, Role::ALL.map(|role| role.on_host(spec).map(|_| 256)))
}

/// The time of a call whose kernels take `kernel_seconds`.
pub(crate) fn seconds(spec: &Spec, kernel_seconds: f64) -> f64 {
    let bytes = |role: Role| {
        role.on_host(spec).map_or(0.0, |operand: Operand| Image::of(operand).bytes() as f64)
    };
    let old_c = if spec.beta() == 0.0 { 0.0 } else { bytes(Role::C) };
    let moved = bytes(Role::A) + bytes(Role::B) + old_c + bytes(Role::C);
    copier::seconds(moved, spec.threads()) + kernel_seconds
}
