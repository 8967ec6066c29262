//! The CPU back end beside ggml, on quantised weights. `docs/performance-cpu.md` gives the method.

mod peer;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use crossgemm::formats::{Checkpoint, Tensor};
use crossgemm::{Device, Gemm, Matrix, Precision, Product};
use crossgemm_benches::clock::Clock;
use crossgemm_benches::{Contender, Report, Row, Shape, Timing, interleave, normal};
use peer::Ggml;

/// Each contender goes through copies of the weights of so many bytes, as a model does.
const ROTATED_BYTES: usize = 128 << 20;
/// The rows that are quantised; the others repeat them.
const DISTINCT_ROWS: usize = 64;

/// Time quantised weights on the CPU beside ggml. Each ratio is ggml's time divided by ours.
#[derive(Parser)]
struct Args {
    /// The folder of libggml-cpu.so, such as llama_cpp/lib of PyPI's llama-cpp-python
    ggml: PathBuf,
    /// GGUF's types
    #[arg(long, value_delimiter = ',', default_value = "Q4_0,Q4_K,Q6_K,Q8_0")]
    format: Vec<String>,
    /// Rows of the activations
    #[arg(long, value_delimiter = ',', default_value = "1,8,128")]
    rows: Vec<usize>,
    /// The weights' shapes, as NxK [default: Llama-8B's]
    #[arg(
        long,
        value_delimiter = ',',
        default_value = "4096x4096,14336x4096,4096x14336",
        hide_default_value = true
    )]
    weight: Vec<String>,
    /// Threads for both [default: all]
    #[arg(long)]
    threads: Option<usize>,
    /// Force one of our kernels
    #[arg(long, default_value = "")]
    kernel: String,
    /// Samples of each contender
    #[arg(long, default_value_t = 7)]
    rounds: usize,
    /// Write the report here
    #[arg(long)]
    json: Option<PathBuf>,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let (ggml, threads) = (
        Ggml::load(&args.ggml)?,
        args.threads.unwrap_or(std::thread::available_parallelism()?.get()),
    );
    let device = Gemm::on("cpu")?.threads(threads).device()?;
    let model = device.describe()?.get("model").map(ToString::to_string).unwrap_or_default();
    let mut report = Report::new(format!("{model}, {threads} threads"), vec![ggml.release()]);
    for (format, sides) in
        args.format.iter().flat_map(|it| args.weight.iter().map(move |sides| (it, sides)))
    {
        let (n, k) = sides.split_once('x').context("a weight's shape is NxK")?;
        compare(
            &args,
            (&ggml, device, threads),
            &format.to_uppercase(),
            [n.parse()?, k.parse()?],
            &mut report,
        )?;
    }
    report.summarize();
    args.json.map_or(Ok(()), |path| report.save(&path))
}

fn compare(
    args: &Args,
    (ggml, device, threads): (&Ggml, Device, usize),
    format: &str,
    shape @ [n, k]: [usize; 2],
    report: &mut Report,
) -> Result<()> {
    let number = ggml.type_number(format)?;
    let rows = ggml.quantise(number, &normal::<f32>(DISTINCT_ROWS * k, 2), k);
    let bytes = &rows.repeat(n.div_ceil(DISTINCT_ROWS))[..n * rows.len() / DISTINCT_ROWS];
    let checkpoint = Checkpoint::from_tensors([Tensor::new("w", format, &shape, bytes)?], None)?;
    let weight = checkpoint.weight("w")?;
    let packs =
        (0..ROTATED_BYTES.div_ceil(bytes.len()).min(256)).map(|_| weight.pack::<f32>(device));
    let packs = packs.collect::<Result<Vec<_>, _>>()?;

    for &m in &args.rows {
        // From a few dozen rows on, memory is no limit.
        let packs = &packs[..packs.len().div_ceil(m.div_ceil(16))];
        let x = Matrix::from_vec(m, k, normal::<f32>(m * k, 1))?;
        let ours = |precision, y: &mut Matrix<f32>| {
            let mut run = |w| {
                device
                    .execute(Product::new(&x, w, &mut *y).precision(precision).kernel(&args.kernel))
            };
            packs.iter().try_fold("", |_, w| anyhow::Ok(run(w)?.kernel()))
        };
        let (mut exact, mut y) = (Matrix::zeros(m, n)?, Matrix::zeros(m, n)?);
        let kernels = [ours(Precision::Int8, &mut y)?, ours(Precision::Native, &mut exact)?];
        let graphs = ggml.graphs(number, bytes, x.as_slice(), [m, n, k], packs.len(), threads)?;
        check(&y, &exact).context("our int8")?;
        for graph in &graphs {
            graph.run()?;
            graph.read(y.as_mut_slice());
            check(&y, &exact).context(graph.name.clone())?;
        }

        let (each, mut contenders) = (packs.len() as f64, Vec::new());
        for (precision, mut y) in [(Precision::Int8, y), (Precision::Native, exact)] {
            let mut clock = Clock::default();
            contenders.push(Contender::new("ours", move || {
                Ok(clock.sample(|| ours(precision, &mut y).map(drop))? / each)
            }));
        }
        for graph in &graphs {
            let mut clock = Clock::default();
            contenders.push(Contender::new(&graph.name, move || {
                Ok(clock.sample(|| graph.run())? / each)
            }));
        }
        let (timings, shape) = (
            interleave(&mut contenders, args.rounds)?,
            format!("{format},1,{m},{n},{k},nk").parse::<Shape>()?,
        );
        for (own, group) in ["int8", "exact"].into_iter().enumerate() {
            let by = timings[own].ratio;
            let rebased = |it: &Timing| Timing {
                ratio: it.ratio / by,
                spread: it.spread.map(|it| it / by),
                ..it.clone()
            };
            let timings =
                Vec::from_iter([&timings[own]].into_iter().chain(&timings[2..]).map(rebased));
            report.push(Row::new(group, &shape, kernels[own], &timings, graphs.len()));
        }
    }
    Ok(())
}

/// A product with activations in int8 is within about a hundredth of the exact one.
fn check(rounded: &Matrix<f32>, exact: &Matrix<f32>) -> Result<()> {
    let pairs = rounded.as_slice().iter().zip(exact.as_slice());
    let (error, size) =
        pairs.fold((0.0, 0.0), |sums, (x, y)| (sums.0 + (x - y).powi(2), sums.1 + y * y));
    ensure!(error < 2e-4 * size, "is off by {} of the result", f32::sqrt(error / size));
    Ok(())
}
