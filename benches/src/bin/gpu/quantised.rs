//! Quantised weights beside cuBLASLt's product with the same weights in bf16.

use anyhow::{Context, Result, ensure};
use crossgemm::formats::scheme;
use crossgemm::quant::Reader;
use crossgemm::{ErrorKind, Layout, MatRef, Precision, Product, bf16};
use crossgemm_benches::{Contender, Number, RandomWeights, Report, Row, Shape, interleave, normal};

use crate::graph::Graph;
use crate::products::SAMPLE_SECONDS;
use crate::workbench::{Fusion, Gpu, ROTATION_BYTES, Workbench};

#[derive(Clone, clap::Args)]
pub struct Selection {
    #[arg(long, value_delimiter = ',', default_value = "int4,mxfp4,Q4_K,Q6_K,Q8_0,nf4,fp8")]
    format: Vec<String>,
    /// Rows of the activations
    #[arg(long, value_delimiter = ',', default_value = "1,16,64,256,4096")]
    rows: Vec<usize>,
    /// The weights' shapes, as NxK
    #[arg(long, value_delimiter = ',', default_value = "4096x4096,28672x4096,4096x14336")]
    weight: Vec<String>,
    /// Also time these kernels, where they can run
    #[arg(long, value_delimiter = ',')]
    kernel: Vec<String>,
}

pub fn run(gpu: &Gpu, selection: &Selection, rounds: usize, report: &mut Report) -> Result<()> {
    for sides in &selection.weight {
        let (n, k) = sides.split_once('x').context("a weight's shape is NxK")?;
        let shapes = selection.rows.iter().map(|m| format!("quantised,1,{m},{n},{k},nk").parse());
        let shapes = shapes.collect::<Result<Vec<Shape>, _>>()?;
        let mut bench = Workbench::<bf16, bf16>::new(gpu, &shapes, Precision::Native)?;
        let mut peers = Vec::new();
        for shape in shapes {
            let (matmul, best) = bench.tuned_peer(&shape, Fusion::Plain)?;
            // SAFETY: the graphs are dropped before the workbench.
            let graph = unsafe {
                bench.graph(&shape, SAMPLE_SECONDS, |bench, call| {
                    bench.theirs(&shape, Fusion::Plain, &matmul, best, call)
                })?
            };
            peers.push((shape, graph));
        }
        for format in &selection.format {
            let source = RandomWeights { shape: [n.parse()?, k.parse()?], scheme: scheme(format)? };
            compare(gpu, (format, source), &peers, &selection.kernel, rounds, report)?;
        }
    }
    Ok(())
}

fn compare(
    gpu: &Gpu,
    (format, source): (&str, RandomWeights),
    peers: &[(Shape, Graph)],
    kernels: &[String],
    rounds: usize,
    report: &mut Report,
) -> Result<()> {
    let mut packs = vec![gpu.device.pack_quantised::<bf16>(&source)?];
    while packs.len() < ROTATION_BYTES.div_ceil(packs[0].bytes()).clamp(2, 64) {
        packs.push(gpu.device.pack_quantised(&source)?);
    }
    for (shape @ Shape { m, n, k, .. }, peer) in peers {
        let host = normal::<bf16>(m * k, 1);
        let x = gpu.device.upload(MatRef::new(&host, Layout::row_major(*m, *k))?)?;
        let mut y = gpu.device.zeros::<bf16>(*m, *n)?;
        let (mut graphs, mut chosen) = (Vec::new(), None);
        for kernel in [""].into_iter().chain(kernels.iter().map(String::as_str)) {
            let run = |y: &mut _, call: usize| {
                let product = Product::new(&x, &packs[call % packs.len()], y);
                gpu.device.execute(product.kernel(kernel).stream(&gpu.stream))
            };
            match run(&mut y, 0) {
                Err(error) if error.kind() == ErrorKind::Unsupported && chosen.is_some() => {
                    continue;
                }
                report => chosen.get_or_insert(report?.kernel()),
            };
            gpu.stream.synchronize()?;
            let last = [&host[(m - 1) * k..], &y.download()?.into_vec()[(m - 1) * n..]];
            check(source, last).with_context(|| format!("{format}, {shape} {kernel}"))?;
            // A capture must not be the first use of an operand on its stream.
            (0..packs.len()).try_for_each(|call| run(&mut y, call).map(drop))?;
            let calls = packs.len() * (4 / m.div_ceil(256)).max(1);
            // SAFETY: the graphs are dropped before the operands.
            let graph = unsafe {
                Graph::capture(&gpu.stream, calls, |call| Ok(run(&mut y, call).map(drop)?))?
            };
            graphs.push((if kernel.is_empty() { "ours" } else { kernel }, graph));
        }
        let mut contenders =
            Vec::from_iter(graphs.iter().map(|(name, it)| Contender::new(*name, || it.sample())));
        contenders.insert(1, Contender::new("cuBLASLt", || peer.sample()));
        let timings = interleave(&mut contenders, rounds)?;
        report.push(Row::new(format, shape, chosen.unwrap_or_default(), &timings, 1));
    }
    Ok(())
}

/// Holds some columns of one row of the result to sums in f64. A kernel may round each weight to bf16.
fn check(source: RandomWeights, [x, y]: [&[bf16]; 2]) -> Result<()> {
    let (mut reader, mut weights) = (Reader::new(&source)?, vec![0.0; x.len()]);
    for (column, got) in y.iter().enumerate().rev().step_by(y.len().div_ceil(61)) {
        reader.decode(column, &mut weights)?;
        let terms = x.iter().zip(&weights).map(|(x, &w)| x.value() * f64::from(w));
        let (sum, squares) = terms.fold((0.0, 0.0), |all, it| (all.0 + it, all.1 + it * it));
        ensure!(
            (got.value() - sum).abs() <= bf16::ROUNDING * (sum.abs() + 4.0 * f64::sqrt(squares)),
            "column {column} is {got}, not {sum}"
        );
    }
    Ok(())
}
