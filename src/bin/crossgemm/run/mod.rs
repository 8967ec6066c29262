//! `crossgemm run`.

mod compute;
mod sizing;
mod source;
mod summary;

use std::time::Instant;

use anyhow::{Context, Result};
use crossgemm::Registry;
use crossgemm_command::flags::Method;
use crossgemm_command::output::Progress;
use crossgemm_command::run::{Formula, HELP, Job};
use crossgemm_command::signals;
use crossgemm_tensor_files::Buffer;

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Args {
    #[command(flatten)]
    formula: Formula,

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
    let gemm = crate::target::gemm(&args.method, args.backend.as_deref(), registry)?;
    let mut result = Buffer::zeroed(job.output_bytes()).with_context(|| job.describe_output())?;
    // A bad name or a full disk shows now. The real draft comes last, so that a process that is
    // killed while it computes leaves nothing behind, on any file system.
    drop(job.draft()?);

    let start = Instant::now();
    let report = compute::multiply(&job, &gemm, args.verbose, &mut result)?;
    let seconds = start.elapsed().as_secs_f64();

    let draft = job.draft()?;
    let progress = Progress::new(format!("writing {}", args.formula.output.display()), None);
    draft.writer().write_at(0, &result)?;
    draft.commit()?;
    drop(progress);
    summary::print(&job, args, &result, report, seconds)
}
