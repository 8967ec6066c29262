//! crossgemm beside cuBLASLt on the first GPU. `docs/performance-gpu.md` gives the method.

mod cublas;
mod graph;
mod host;
mod products;
mod quantised;
mod sweep;
mod swiglu;
mod workbench;

use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::{Parser, Subcommand};
use crossgemm::{DType, Precision, bf16, f16};
use crossgemm_benches::{Number, Report, Shape, random};
use workbench::{Fusion, Gpu, Workbench};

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
    /// Everything on the performance page but the first call and the stalls
    All,
    /// Resident products
    Products(Selection),
    /// Quantised weights, beside the same in bf16
    Quantised(quantised::Selection),
    /// The four steps of the WMMA ladder, and the tuned WMMA and `mma.sync` kernels
    Ladder,
    /// The cost of a bias and each activation
    Epilogue,
    /// Host operands, the host time of a launch, and the choices of `Gemm::auto()`
    Host,
    /// The first call of this process, beyond opening the context
    First,
    /// The calls that wait for the compiler, among 366 numbers of rows against two weights
    Stalls,
    /// Prints the time of each promising plan for each shape: the data for the planner's model
    Sweep(Selection),
    /// Fits the planner's model to the output of sweeps, and rewrites its constants; needs no GPU
    Refit { sweeps: Vec<PathBuf> },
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
    /// This many linear layers of public models, with a random m, instead of the suite
    #[arg(long, conflicts_with = "random")]
    layers: Option<usize>,
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Use this kernel instead of the planner's choice
    #[arg(long, default_value = "")]
    force: String,
    #[arg(long, value_enum, default_value_t)]
    fusion: Fusion,
    /// Added to the name of the rows' group
    #[arg(long)]
    name: Option<String>,
    /// Also time the batch-invariant product
    #[arg(long)]
    batch_invariant: bool,
    /// Also time these kernels
    #[arg(long, value_delimiter = ',')]
    kernel: Vec<String>,
}

impl Selection {
    fn shapes(&self) -> Vec<Shape> {
        let mut shapes = match (self.random, self.layers) {
            (Some(count), _) => random::shapes(random::GPU, count, self.seed),
            (_, Some(count)) => random::layers(count, self.seed),
            _ if self.shape.is_empty() => Shape::suite("gpu"),
            _ => self.shape.clone(),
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
    "products --dtype bf16 --layers 60 --seed 7 --batch-invariant",
    "products --dtype bf16 --shape 320x7168x5120:nk --shape 777x5120x13824:nk \
     --shape 270x7168x5120:nk --shape 520x6144x4096:nk --shape 650x4096x4096:nk --name rows",
    "products --dtype bf16 --fusion beta --shape 2048x4096x4096:nk --shape 8192x1024x1024:nk \
     --shape 8192x8192x256:nk",
    "products --dtype bf16 --fusion residual --layers 32 --seed 8 --class out,down",
    "products --dtype bf16 --fusion gated --layers 48 --seed 9 --class gate-up",
    "products --f32-out --dtype f16 --shape square,1,6144,6144,6144,nk",
    "products --dtype f32,f64 --shape 4096x4096x4096 --shape 4096x4096x4096:nk \
     --shape 1024x1024x1024 --shape 2500x2500x2500 --shape 3000x3000x3000:nk \
     --shape 5000x5000x5000 --shape 1500x3500x2000:nk --shape 4096x4096x256 --shape 512x512x512 \
     --shape 1x8192x8192:nk --shape 32x4096x4096:nk --shape 20000x16x16x16",
    "products --dtype f32 --precision tf32 --shape square,1,4096,4096,4096,nk",
    "products --dtype i8 --shape square,1,8192,8192,8192,nk",
    "ladder",
    "epilogue",
    "products --dtype f32,f16,bf16,f64 --precision reproducible \
     --shape square,1,8192,8192,8192,nk --shape decode,1,1,4096,4096,nk",
    "quantised",
];

fn main() -> Result<()> {
    let args = Args::parse();
    match &args.job {
        Job::First => return host::first_call(),
        Job::Stalls => return host::stalls(),
        Job::Refit { sweeps } => return sweep::refit(sweeps),
        _ => {}
    }
    let json = args.json.clone();
    let rounds = args.rounds;
    let parse = |job: &&str| {
        let job = Args::parse_from(["all"].into_iter().chain(job.split_whitespace()));
        // Reproducible and f64 products are slow.
        let slow = matches!(&job.job, Job::Products(only)
            if only.precision == Precision::Reproducible || only.dtype.contains(&DType::F64));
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
        Job::Quantised(selection) => quantised::run(gpu, selection, args.rounds, report),
        Job::Ladder => products::ladder(gpu, args.rounds, report),
        Job::Epilogue => products::epilogue(gpu, args.rounds, report),
        Job::Host => host::run(gpu, args.rounds, report),
        Job::All | Job::First | Job::Stalls | Job::Refit { .. } => Ok(()),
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
            Job::Sweep(_) => sweep::run(&mut bench, shape, selection.fusion)?,
            _ => report.push(products::compare(&mut bench, shape, selection, args.rounds)?),
        }
    }
    Ok(())
}
