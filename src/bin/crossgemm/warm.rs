//! `crossgemm warm`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use crossgemm::{Library, Registry};
use crossgemm_command::output::{self, Progress};

use crate::target::Targets;

#[derive(clap::Args)]
pub struct Args {
    /// Compile for this back end, or for the architecture of the device NAME:N [default: all that
    /// have a compiler here]
    #[arg(long, value_name = "NAME[:N]")]
    backend: Option<String>,

    /// Compile for this architecture, such as sm_90; may be repeated [default: the back end's
    /// usual one]
    #[arg(long, value_delimiter = ',')]
    arch: Vec<String>,

    /// Write the kernels to this folder, for CROSSGEMM_KERNEL_PATH or a bundle [default: the cache]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

pub fn run(args: &Args, registry: &'static Registry) -> Result<()> {
    let targets = Targets::new(args.backend.as_deref(), registry)?;
    let mut archs: Vec<_> = args.arch.iter().map(|arch| Some(arch.trim())).collect();
    if archs.is_empty() {
        archs.push(targets.arch.as_deref());
    }
    for arch in archs {
        let (mut compiled, mut skipped) = (0, false);
        for &library in &targets.libraries {
            match warm(library, arch, args) {
                Ok(count) => compiled += count,
                // A back end that the user did not mean: its architecture or hardware is another.
                Err(error)
                    if !targets.is_named && (arch.is_some() || library.device_count().is_err()) =>
                {
                    output::note(format_args!("skipped {error}"));
                    skipped = true;
                }
                Err(error) => return Err(error),
            }
        }
        let expected = arch.is_some() || args.out.is_some();
        ensure!(compiled > 0 || !skipped || !expected, "no kernels were compiled");
    }
    Ok(())
}

fn warm(library: Library, arch: Option<&str>, args: &Args) -> Result<usize> {
    let label = arch.map_or(library.name().into(), |arch| format!("{} {arch}", library.name()));
    let progress = Progress::new(format!("compiling for {label}"), None);
    let mut count = 0;
    library.warm(arch, args.out.as_deref(), &mut |kernel| {
        count += 1;
        progress.working_on(format!("{count}: {kernel}"));
    })?;
    let place = args.out.as_ref().map_or("the cache".into(), |out| out.to_string_lossy());
    match count {
        0 => progress.print(format_args!("{label}: nothing to compile"))?,
        _ => progress.print(format_args!("{label}: {count} kernels in {place}"))?,
    }
    Ok(count)
}
