//! crossgemm beside cuBLASLt on the first GPU. `docs/performance-gpu.md` gives the method.

mod cublas;
mod graph;
mod host;
mod products;
mod sweep;
mod workbench;

use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::{Parser, Subcommand};
use crossgemm::{DType, Precision, bf16, f16};
use crossgemm_benches::{Number, Report, Shape, random};
use workbench::{Gpu, Workbench};

#[derive(Parser)]
#[command(about = "Times crossgemm beside cuBLASLt")]
struct Args {
    #[command(subcommand)]
    job: Job,
    /// Also write the results to this file
    #[arg(long, global = true)]
    json: Option<PathBuf>,
    /// Samples of each contender
    #[arg(long, global = true, default_value_t = 15)]
    rounds: usize,
}

#[derive(Subcommand)]
enum Job {
    /// Everything on the performance page but the first call
    All,
    /// Resident products
    Products(Selection),
    /// The four steps of the WMMA ladder, and the tuned WMMA kernel
    Ladder,
    /// The cost of a bias and each activation
    Epilogue,
    /// Host operands, the host time of a launch, and the choices of `Gemm::auto()`
    Host,
    /// The first call of this process, beyond opening the context
    First,
    /// Prints the time of each way to run each shape, as CSV: the data for the planner's model
    Sweep(Selection),
}

#[derive(Clone, Default, clap::Args)]
struct Selection {
    /// The types of the inputs
    #[arg(long, value_delimiter = ',', default_value = "f16,bf16")]
    dtype: Vec<DType>,
    /// Write f32 from 16-bit inputs
    #[arg(long)]
    f32_out: bool,
    #[arg(long, default_value = "native")]
    precision: Precision,
    /// CLASS,BATCH,M,N,K,kn|nk instead of the suite; may be repeated
    #[arg(long)]
    shape: Vec<Shape>,
    /// Only shapes of these classes
    #[arg(long, value_delimiter = ',')]
    class: Vec<String>,
    /// This many random shapes instead of the suite
    #[arg(long)]
    random: Option<usize>,
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Use this kernel instead of the planner's choice
    #[arg(long, default_value = "")]
    force: String,
    /// Also time these kernels; in a sweep, only those that start with one of these names
    #[arg(long, value_delimiter = ',')]
    kernel: Vec<String>,
}

impl Selection {
    fn shapes(&self) -> Vec<Shape> {
        let mut shapes = match self.random {
            Some(count) => random::shapes(random::GPU, count, self.seed),
            None if self.shape.is_empty() => Shape::suite("gpu"),
            None => self.shape.clone(),
        };
        shapes.retain(|shape| self.class.is_empty() || self.class.contains(&shape.class));
        shapes
    }
}

/// The jobs of the performance page, as arguments.
const PAGE: &[&str] = &[
    "host",
    "products",
    "products --random 20 --seed 11",
    "products --f32-out --dtype f16 --shape square,1,6144,6144,6144,nk",
    "products --dtype f32,f64 --shape square,1,4096,4096,4096,kn --shape square,1,4096,4096,4096,nk",
    "products --dtype f32 --precision tf32 --shape square,1,4096,4096,4096,nk",
    "products --dtype i8 --shape square,1,8192,8192,8192,nk",
    "ladder",
    "epilogue",
    "products --dtype f32,f16,bf16,f64 --precision reproducible \
     --shape square,1,8192,8192,8192,nk --shape decode,1,1,4096,4096,nk",
];

fn main() -> Result<()> {
    let args = Args::parse();
    if let Job::First = args.job {
        return host::first_call();
    }
    let json = args.json.clone();
    let rounds = args.rounds;
    let parse = |job: &&str| {
        let job = Args::parse_from(["all"].into_iter().chain(job.split_whitespace()));
        // Reproducible products are slow, and far from their peers.
        let slow =
            matches!(&job.job, Job::Products(only) if only.precision == Precision::Reproducible);
        Args { rounds: if slow { rounds.div_ceil(3) } else { rounds }, ..job }
    };
    let jobs = if let Job::All = args.job { PAGE.iter().map(parse).collect() } else { vec![args] };
    let gpu = Gpu::open()?;
    let mut report = Report::new(gpu.model.clone(), vec![gpu.peer.version()]);
    println!("{}, {}", gpu.model, gpu.peer.version());
    for job in &jobs {
        run(&gpu, job, &mut report)?;
        json.as_ref().map_or(Ok(()), |path| report.save(path))?;
    }
    report.summarize();
    Ok(())
}

fn run(gpu: &Gpu, args: &Args, report: &mut Report) -> Result<()> {
    match &args.job {
        Job::Products(selection) | Job::Sweep(selection) => {
            selection.dtype.iter().try_for_each(|&dtype| {
                let run = match (dtype, selection.f32_out) {
                    (DType::F16, false) => typed::<f16, f16>,
                    (DType::F16, true) => typed::<f16, f32>,
                    (DType::BF16, false) => typed::<bf16, bf16>,
                    (DType::BF16, true) => typed::<bf16, f32>,
                    (DType::F32, _) => typed::<f32, f32>,
                    (DType::F64, _) => typed::<f64, f64>,
                    (DType::I8, _) => typed::<i8, i32>,
                    _ => bail!("{dtype} is not an input type"),
                };
                run(gpu, args, selection, report)
            })
        }
        Job::Ladder => products::ladder(gpu, args.rounds, report),
        Job::Epilogue => products::epilogue(gpu, args.rounds, report),
        Job::Host => host::run(gpu, args.rounds, report),
        Job::All | Job::First => Ok(()),
    }
}

fn typed<T: Number, C: Number>(
    gpu: &Gpu,
    args: &Args,
    selection: &Selection,
    report: &mut Report,
) -> Result<()> {
    let shapes = selection.shapes();
    let mut bench = Workbench::<T, C>::new(gpu, &shapes, selection.precision)?;
    for shape in &shapes {
        match args.job {
            Job::Sweep(_) => sweep::run(&mut bench, shape, &selection.kernel)?,
            _ => report.push(products::compare(&mut bench, shape, selection, args.rounds)?),
        }
    }
    Ok(())
}
