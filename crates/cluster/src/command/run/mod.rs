//! `crossgemm-cluster run`.

mod budget;
mod schedule;
mod summary;
mod worker;

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, anyhow, bail};
use bytesize::ByteSize;
use crossgemm::{DType, Error, Layout, c128};
use crossgemm_broadcast::{Strided, Tuple};
use crossgemm_command::flags::Method;
use crossgemm_command::output::Progress;
use crossgemm_command::run::{Formula, HELP, Job, Quantised};
use crossgemm_command::signals;
use crossgemm_tensor_files::{Draft, Tensor, Writer, available_memory};

use super::RankArgs;
use super::devices::model;
use super::session::Session;
use crate::sample;
use schedule::Schedule;
use worker::Worker;

#[derive(clap::Args)]
#[command(after_help = HELP)]
#[command(mut_arg("threads", |threads| threads.help(super::THREADS_HELP)))]
pub struct Args {
    #[command(flatten)]
    formula: Formula,

    /// Where the result goes: x.npy, x.npz[:NAME] or x.safetensors[:NAME]
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,

    #[command(flatten)]
    method: Method,

    #[command(flatten)]
    pub(super) rank: RankArgs,

    /// Force one of the kernels that `crossgemm devices` lists
    #[arg(long, value_name = "NAME")]
    kernel: Option<String>,

    /// The most memory for this rank's panels of A, B and C, such as 512MiB [default: half of what
    /// the node has available, divided among its ranks]
    #[arg(long, value_name = "SIZE")]
    memory: Option<ByteSize>,

    /// Stop if a device fails or declines, instead of redoing its share elsewhere
    #[arg(long)]
    strict: bool,
}

pub fn run(args: &Args, session: &mut Session) -> Result<()> {
    signals::report_file_faults();
    #[cfg(target_os = "linux")]
    if session.group.size() > 1 {
        signals::remove_partial_if_orphaned();
    }
    let share = || Some(available_memory()? / 2 / session.group.neighbours().count() as u64);
    let budget = args.memory.map(|size| size.0).or_else(share).unwrap_or(1 << 30) as usize;
    let job = session.step(|| match args.formula.piped() {
        Some(pipe) => bail!("{} is a pipe, which ranks cannot share; save it", pipe.display()),
        None => Job::new(&args.formula, &args.method, args.kernel.as_deref()),
    })?;
    let input = job.dtype.size() * (1 + usize::from(job.copies_inputs()));
    let sizes = [input, job.result.size() + job.scratch_bytes()];
    let (panels, terms) = session.step(|| {
        let packed = job.b.quantised().map(|b| b.weight().map(|it| it.bytes())).transpose()?;
        Ok((
            budget::fit(&job.matmul, args.formula.gated, sizes, packed, budget)?,
            terms(args, &job)?,
        ))
    })?;
    let terms: Vec<_> = terms.iter().map(|(name, value)| (&**name, value as _)).collect();
    session.group.require_same(&terms)?;

    let place = session.place(&args.rank.backend);
    let device = session.group.agree(place.device)?;
    session.warn(session.registry.rejections().first().map(|it| it.error().to_string()));
    if args.method.batch_invariant {
        // Any rank may get a row, so all must compute it alike.
        let kind = format!("{} {} {}", device.library().name(), model(device), job.kernel);
        let alike = [
            ("the kind of device, as --batch-invariant forbids", &kind.trim() as _),
            (
                "the columns that --memory holds, as --batch-invariant forbids",
                &panels.0.size[3] as _,
            ),
        ];
        session.group.require_same(&alike)?;
    }
    let threads = if args.method.threads > 0 { args.method.threads } else { place.threads };

    let start = Instant::now();
    let (draft, writer) = open_output(args, &job, session)?;
    let ([.., m, n, k], rows) = (panels.0.whole, panels.0.rows());
    let mut schedule =
        Schedule::new(rows, m, k.saturating_mul(n * job.widening()), session.group.size());
    let progress = session.leads().then(|| Progress::new("multiplying", Some(rows as u64)));
    let mut shown = 0;
    let work = session.serve(
        |channel| Worker::new(args, &job, panels, device, threads, &writer).work(&channel),
        |rank, report| {
            let order = schedule.next(rank, report, start.elapsed().as_secs_f64());
            let news = schedule.finished() - std::mem::replace(&mut shown, schedule.finished());
            progress.iter().for_each(|progress| progress.advance(news as u64));
            order
        },
    );
    drop((progress, writer));

    let work = session.group.agree(work.map_err(|error| Error::invalid(format!("{error:#}"))))?;
    let works = session.group.exchange(&work);
    if works.iter().map(|work| work.rows).sum::<usize>() < rows {
        let failures: Vec<_> = works.into_iter().map(|work| work.failure).collect();
        bail!("no device is left to finish the product: {}", session.group.blame(&failures));
    }
    session.step(|| Ok(draft.map_or(Ok(()), Draft::commit)?))?;
    if session.leads() {
        summary::print(args, &job, session, &works, start.elapsed().as_secs_f64())?;
    }
    Ok(())
}

/// What the ranks must agree on. Their paths to the inputs may differ.
fn terms(args: &Args, job: &Job) -> Result<Vec<(String, String)>> {
    let formula = &args.formula;
    let mut terms = Vec::new();
    for (name, tensor) in job.operands() {
        let values = match job.b.quantised().filter(|_| name == "B") {
            Some(weight) => describe_quantised(weight)?,
            None => tensor.map(describe).transpose()?.unwrap_or(["none", ""].map(String::from)),
        };
        terms.extend([name.into(), format!("the contents of {name}")].into_iter().zip(values));
    }
    let scalar = |it: c128| if it.im == 0.0 { it.re.to_string() } else { it.to_string() };
    let options = [
        ("the output", args.output.display().to_string()),
        ("--transpose-a", formula.transpose_a.to_string()),
        ("--transpose-b", formula.transpose_b.to_string()),
        ("--conj-a", formula.conj_a.to_string()),
        ("--conj-b", formula.conj_b.to_string()),
        ("--alpha", scalar(formula.alpha)),
        ("--beta", scalar(job.beta)),
        ("--activation", formula.activation.to_string()),
        ("--dtype", job.dtype.to_string()),
        ("--out-dtype", job.result.to_string()),
        ("--precision", args.method.precision.to_string()),
        ("--gated", formula.gated.to_string()),
        ("--batch-invariant", args.method.batch_invariant.to_string()),
    ];
    terms.extend(options.map(|(name, value)| (name.into(), value)));
    Ok(terms)
}

/// A tensor's form, and a hash of a few elements.
fn describe(tensor: &Tensor) -> Result<[String; 2]> {
    let (count, axes) = (tensor.count(), tensor.axes());
    let order = if *axes == Strided::row_major(axes.shape()) { "C" } else { "Fortran" };
    let form = format!("{} {} in {order} order", Tuple(axes.shape()), tensor.stored());
    let samples = count.min(16);
    let step = count.saturating_sub(1) / samples.saturating_sub(1).max(1);
    let (values, _) = tensor.read(0, Layout::strided(1, samples, 0, step as isize), DType::C128)?;
    Ok([form, sample::hash(&values)])
}

/// The same for a quantised weight.
fn describe_quantised(weight: &Quantised) -> Result<[String; 2]> {
    let weight = weight.weight()?;
    let hash = weight.source().map(sample::hash_quantised).transpose()?;
    Ok([format!("{weight:?}"), hash.unwrap_or_default()])
}

/// Rank 0 starts the output, and every rank opens it. It stays without a name, so that no kill can
/// leave it behind, if all of them reach it that way.
fn open_output(args: &Args, job: &Job, session: &Session) -> Result<(Option<Draft>, Writer)> {
    let leads = session.leads();
    let mut draft = session.step(|| leads.then(|| job.draft(&args.output)).transpose())?;
    let join = |draft: &Option<Draft>| {
        let address = session.group.exchange(&draft.as_ref().map(Draft::address)).swap_remove(0);
        let address = address.expect("rank 0 has the draft");
        let remedy = "the output's folder must be on storage that all ranks share, under one path";
        session.step(|| {
            Writer::join(&address, &args.output).map_err(|error| anyhow!("{error}; {remedy}"))
        })
    };
    let is_one_node = session.group.neighbours().count() == session.group.size();
    if is_one_node && let Ok(writer) = join(&draft) {
        return Ok((draft, writer));
    }
    session.step(|| Ok(draft.as_mut().map_or(Ok(()), Draft::publish)?))?;
    let writer = join(&draft)?;
    Ok((draft, writer))
}
