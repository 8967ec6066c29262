//! `crossgemm run`.

mod compute;
mod sizing;
mod source;
mod summary;
mod values;

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use crossgemm::Registry;
use crossgemm_command::flags::Method;
use crossgemm_command::output::Progress;
use crossgemm_command::run::{Formula, HELP, Job};
use crossgemm_command::signals;
use crossgemm_tensor_files::Buffer;

const PIPES: &str =
    "A file may be a pipe, or - for standard input; `- -` reads two .npy arrays in turn.";

/// The most elements that are printed in place of a file, as in NumPy.
const MAX_PRINTED: usize = 1000;

#[derive(clap::Args)]
#[command(after_help = format!("{HELP}\n{PIPES}"))]
pub struct Args {
    #[command(flatten)]
    formula: Formula,

    /// Where the result goes: x.npy, x.npz[:NAME] or x.safetensors[:NAME] [default: it is printed,
    /// if it is small]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,

    /// Run on this device or fail, such as cpu or cuda:1 [default: the fastest for this product]
    #[arg(long, value_name = "NAME[:N]")]
    backend: Option<String>,

    /// Force one of the kernels that `crossgemm devices` lists
    #[arg(long, value_name = "NAME")]
    kernel: Option<String>,

    #[command(flatten)]
    method: Method,

    /// Tell on standard error what each device would take, or why it cannot run the product
    #[arg(short, long)]
    verbose: bool,

    /// Print the summary as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args, registry: &'static Registry) -> Result<()> {
    signals::report_file_faults();
    let job = Job::new(&args.formula, &args.method, args.kernel.as_deref())?;
    ensure!(
        args.output.is_some() || job.output.count().is_some_and(|count| count <= MAX_PRINTED),
        "{} has more than the {MAX_PRINTED} elements that are printed; pass -o c.npy to save it",
        job.describe_output()
    );
    let gemm = crate::target::gemm(&args.method, args.backend.as_deref(), registry)?;
    let mut result = Buffer::zeroed(job.output_bytes()).with_context(|| job.describe_output())?;
    // A bad name or a full disk shows now. The real draft comes last, so that a process that is
    // killed while it computes leaves nothing behind, on any file system.
    drop(args.output.as_ref().map(|path| job.draft(path)).transpose()?);

    let start = Instant::now();
    let report = compute::multiply(&job, &gemm, args.verbose, &mut result)?;
    let seconds = start.elapsed().as_secs_f64();

    if let Some(path) = &args.output {
        let draft = job.draft(path)?;
        let _progress = Progress::new(format!("writing {}", path.display()), None);
        draft.writer().write_at(0, &result)?;
        draft.commit()?;
    }
    summary::print(&job, args, &result, report, seconds)
}
