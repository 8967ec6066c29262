//! Products with operands in host memory. They pass through the device in panels, and each panel
//! is uploaded while the one before it is multiplied and downloaded.

mod copier;

pub(crate) use copier::{Copier, Resident};
use crossgemm_accelerator::{Output, Panels, Streaming};
use crossgemm_api::backend::{Memory, Spec};
use crossgemm_api::{Error, ErrorKind, Result};

use crate::call::Call;
use crate::launch::{Launcher, pitch_of};

const STREAMING: Streaming = Streaming { pitch: pitch_of, overlaps: true };

/// # Safety
///
/// All that a `Problem` proves holds for `spec`, on the launcher's GPU and stream.
pub(crate) unsafe fn multiply(
    launcher: &Launcher,
    copier: &Copier,
    spec: &Spec,
) -> Result<&'static str> {
    Output::watch(|output| {
        await_earlier_work(launcher, spec)?;
        let memory_bytes = launcher.live.context.device.memory_bytes()?;
        // SAFETY: the spec's memory is valid, and its stream or a lent one is alive.
        let on = |raw| unsafe {
            let launcher = Launcher::new(launcher.live, launcher.current, raw);
            STREAMING.run(spec, memory_bytes, output, |panels| {
                stream(&launcher, copier, panels, spec.threads(), output)
            })
        };
        if spec.stream() == 0 { copier.with_stream(on) } else { on(spec.stream()) }
    })
}

/// Waits for the problem's stream. That is the call's only use of stream 0, which another thread's
/// graph capture can put out of bounds.
fn await_earlier_work(launcher: &Launcher, spec: &Spec) -> Result<()> {
    let resident = spec.operands().any(|(_, operand)| operand.memory() == Memory::Device);
    let independent = spec.stream() == 0 && !resident;
    if independent && launcher.current.is_default_stream_barred() {
        return Ok(());
    }
    if launcher.is_capturing()? {
        return Err(Error::invalid("a product with host operands cannot be captured in a graph"));
    }
    launcher.finish()
}

/// Declines a forced kernel that cannot run the first panel, before anything is copied for it.
fn check_forced_kernel(launcher: &Launcher, panels: &Panels) -> Result<()> {
    // A plan depends on an address only through its alignment.
    const SCRATCH: usize = 256;
    let spec = panels.spec();
    let is_plain = !crossgemm_reproducible::applies(spec) && !crate::linear::applies(spec);
    let forced = spec.kernel().filter(|_| is_plain);
    if let Some(first) = forced.and_then(|_| panels.at(SCRATCH).next()) {
        launcher.live.planner(launcher.current)?.plan(&Call::new(&first.spec)?.shape(), forced)?;
    }
    Ok(())
}

/// The panels are those of a call whose memory is valid.
unsafe fn stream(
    launcher: &Launcher,
    copier: &Copier,
    panels: &Panels,
    threads: usize,
    output: &Output,
) -> Result<&'static str> {
    check_forced_kernel(launcher, panels)?;
    let memory = launcher.scratch(panels.device_bytes())?;
    // Copies use streams of their own, so the memory must be ready first.
    launcher.finish()?;
    let (mut kernel, mut panels) = ("none", panels.at(memory.address).peekable());
    // SAFETY: the transfers are of valid operands and within the memory, and a panel does not upload
    // to what the one before it uses.
    unsafe {
        copier.upload(panels.peek().map_or(&[], |first| &first.uploads), threads)?;
        while let Some(panel) = panels.next() {
            let name = launcher.multiply(&panel.spec);
            let declined = name.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unsupported);
            if panel.download.is_none() && !declined {
                output.touch();
            }
            kernel = name?;
            copier.upload_during(
                panels.peek().map_or(&[], |next| &next.uploads),
                threads,
                || {
                    launcher.finish()?;
                    output.touch();
                    copier.download(panel.download.as_slice(), threads)
                },
            )?;
        }
    }
    // The pool takes the memory back once it has seen the stream pass its release.
    drop(memory);
    launcher.finish().map(|()| kernel)
}

/// The call as the kernels would see it in one panel, and the time of its copies.
pub(crate) fn estimate<'a>(spec: &Spec<'a>) -> (Spec<'a>, f64) {
    let (staged, bytes) = STREAMING.at_once(spec);
    (staged, copier::seconds(bytes, spec.threads()))
}
