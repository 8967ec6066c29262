//! The CPU's 8-bit products beside its own bf16 and plain int8 ones, on weights stored n×k.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use crossgemm::formats::Weight;
use crossgemm::{
    DType, Device, Gemm, Layout, MatMut, MatRef, Precision, Product, Weights, bf16, f8e4m3,
};
use crossgemm_benches::clock::Clock;
use crossgemm_benches::{Contender, Report, Row, Shape, interleave, normal};

/// Each contender goes through copies of the weights of so many bytes, as a model does.
const ROTATED_BYTES: usize = 128 << 20;
/// The elements of k, or the columns, that share a block's scale.
const BLOCK: usize = 128;

/// Time 8-bit products on the CPU. Each ratio is our bf16 product's time divided by theirs, and that of
/// our plain int8 product follows.
#[derive(Parser)]
struct Args {
    /// Rows of the activations
    #[arg(long, value_delimiter = ',', default_value = "1,8,64,512")]
    rows: Vec<usize>,
    /// The weights' shapes, as NxK
    #[arg(long, value_delimiter = ',', default_value = "4096x4096")]
    weight: Vec<String>,
    /// Pack the dense and scaled weights too
    #[arg(long)]
    packed: bool,
    /// Threads [default: all]
    #[arg(long)]
    threads: Option<usize>,
    /// Samples of each contender
    #[arg(long, default_value_t = 7)]
    rounds: usize,
    /// Write the report here
    #[arg(long)]
    json: Option<PathBuf>,
}

#[derive(Clone, Copy)]
enum Form {
    /// Without scales.
    Plain(DType),
    /// With a scale for each row of A and column of B.
    Rows(DType),
    /// With scales for 1×128 of A and 128×128 of B.
    Blocks(DType),
    /// bf16 activations, and weights in the format that has the precision's name.
    Quantised(Precision),
}

const FORMS: [(&str, Form); 6] = [
    ("int8, row scales", Form::Rows(DType::I8)),
    ("int8, block scales", Form::Blocks(DType::I8)),
    ("fp8, row scales", Form::Rows(DType::F8E4M3)),
    ("fp8, block scales", Form::Blocks(DType::F8E4M3)),
    ("precision int8", Form::Quantised(Precision::Int8)),
    ("precision fp8", Form::Quantised(Precision::Fp8)),
];

fn main() -> Result<()> {
    let args = Args::parse();
    let threads = args.threads.unwrap_or(std::thread::available_parallelism()?.get());
    let device = Gemm::on("cpu")?.threads(threads).device()?;
    let model = device.describe()?.get("model").map(ToString::to_string).unwrap_or_default();
    let mut report = Report::new(format!("{model}, {threads} threads"), Vec::new());
    for sides in &args.weight {
        let (n, k) = sides.split_once('x').context("a weight's shape is NxK")?;
        let layer = |form| Layer::new(device, form, [n.parse()?, k.parse()?], args.packed);
        let [bf16, int8] = [layer(Form::Plain(DType::BF16))?, layer(Form::Plain(DType::I8))?];
        for (group, form) in FORMS {
            let own = layer(form)?;
            for &m in &args.rows {
                let (ours, kernel) = own.contender("ours", m)?;
                let mut all = [ours, bf16.contender("bf16", m)?.0, int8.contender("int8", m)?.0];
                let shape: Shape = format!("scaled,1,{m},{n},{k},nk").parse()?;
                report.push(Row::new(
                    group,
                    &shape,
                    kernel,
                    &interleave(&mut all, args.rounds)?,
                    1,
                ));
            }
        }
    }
    report.summarize();
    args.json.map_or(Ok(()), |path| report.save(&path))
}

/// Random elements, as bytes that are aligned for their type, and as values.
fn random(dtype: DType, count: usize, seed: u64) -> (Vec<u16>, Vec<f32>) {
    if dtype == DType::BF16 {
        let elements = normal::<bf16>(count, seed);
        return (
            bytemuck::cast_slice(&elements).to_vec(),
            Vec::from_iter(elements.into_iter().map(f32::from)),
        );
    }
    // No such code is FP8's NaN.
    let codes = Vec::from_iter(normal::<i8>(count, seed).into_iter().map(|code| code & !1));
    let value = |&code: &i8| match dtype {
        DType::I8 => code.into(),
        _ => f8e4m3::from_bits(code as u8).to_f32(),
    };
    (bytemuck::pod_collect_to_vec(&codes), Vec::from_iter(codes.iter().map(value)))
}

/// Copies of one n×k weight.
struct Layer {
    device: Device,
    form: Form,
    input: DType,
    sides: [usize; 2],
    /// The values of its first row.
    first_row: Vec<f32>,
    stored: Vec<Vec<u16>>,
    packed: Vec<Weights>,
}

impl Layer {
    fn new(device: Device, form: Form, sides @ [n, k]: [usize; 2], packs: bool) -> Result<Self> {
        let input = match form {
            Form::Plain(dtype) | Form::Rows(dtype) | Form::Blocks(dtype) => dtype,
            Form::Quantised(_) => DType::BF16,
        };
        let (stored, values) = random(input, n * k, 2);
        let (first_row, copies) = (values[..k].to_vec(), ROTATED_BYTES.div_ceil(n * k).min(256));
        let mut layer =
            Self { device, form, input, sides, first_row, stored: Vec::new(), packed: Vec::new() };
        for _ in 0..copies {
            match form {
                Form::Quantised(precision) => {
                    let weight = Weight::dense(&values, &sides)?.quantise(precision.name())?;
                    layer.packed.push(weight.pack_as(device, input)?);
                }
                _ if packs => layer.packed.push(device.pack(layer.view(&stored, n)?.t())?),
                _ => layer.stored.push(stored.clone()),
            }
        }
        Ok(layer)
    }

    fn view<'a>(&self, elements: &'a [u16], rows: usize) -> Result<MatRef<'a>> {
        let layout = Layout::row_major(rows, self.sides[1]);
        Ok(MatRef::from_bytes(bytemuck::cast_slice(elements), self.input, 0, layout)?)
    }

    /// Its product with `m` rows, whose first element is checked, and the kernel.
    fn contender(&self, name: &str, m: usize) -> Result<(Contender<'_>, &'static str)> {
        let [n, k] = self.sides;
        let stored = self.stored.iter().map(|it| Ok(self.view(it, n)?.t()));
        let mut copies: Vec<MatRef> = stored.collect::<Result<_>>()?;
        copies.extend(self.packed.iter().map(MatRef::from));
        // From a few dozen rows on, memory is no limit.
        copies.truncate(copies.len().div_ceil(m.div_ceil(16)));
        let scales = match self.form {
            Form::Rows(_) => Some([[m, 1], [1, n]]),
            Form::Blocks(_) => {
                Some([[m, k.div_ceil(BLOCK)], [k.div_ceil(BLOCK), n.div_ceil(BLOCK)]])
            }
            Form::Plain(_) | Form::Quantised(_) => None,
        };
        let output = if scales.is_some() { DType::F32 } else { self.input.accumulator() };
        let ((x, values), ones) =
            (random(self.input, m * k, 1), vec![1f32; m.max(n) * k.div_ceil(BLOCK)]);
        let (count, mut y) = (copies.len() as f64, vec![0f32; m * n]);

        let run = move |y: &mut [f32]| {
            copies.iter().try_fold("", |_, &w| {
                let y = MatMut::from_bytes(
                    bytemuck::cast_slice_mut(y),
                    output,
                    0,
                    Layout::row_major(m, n),
                )?;
                let mut product = Product::new(self.view(&x, m)?, w, y);
                if let Some(shapes) = scales {
                    let [a, b] = shapes
                        .map(|[rows, cols]| MatRef::new(&ones, Layout::row_major(rows, cols)));
                    product = product.a_scale(a?).b_scale(b?);
                }
                if let Form::Quantised(precision) = self.form {
                    product = product.precision(precision);
                }
                anyhow::Ok(self.device.execute(product)?.kernel())
            })
        };
        let kernel = run(&mut y)?;
        let terms = || values.iter().zip(&self.first_row).map(|(x, w)| x * w);
        let (wanted, size) = (terms().sum::<f32>(), terms().map(|it| it * it).sum::<f32>().sqrt());
        let got = if output == DType::I32 { y[0].to_bits() as i32 as f32 } else { y[0] };
        let tolerance = if let Form::Quantised(_) = self.form { 0.1 } else { 1e-3 };
        ensure!((got - wanted).abs() <= tolerance * size, "{name} gives {got}, not {wanted}");
        let mut clock = Clock::default();
        Ok((
            Contender::new(name, move || Ok(clock.sample(|| run(&mut y).map(drop))? / count)),
            kernel,
        ))
    }
}
