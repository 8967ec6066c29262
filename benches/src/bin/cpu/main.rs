//! Times the CPU back end beside OpenBLAS, MKL, faer and gemm, through the public API.

mod blas;
mod limits;
mod peers;
mod suite;

use std::cell::RefCell;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use clap::{Parser, ValueEnum};
use crossgemm::{Activation, DType, Gemm, Layout, MatMut, MatRef, Product, bf16, f16};
use crossgemm_benches::clock::{Clock, timed};
use crossgemm_benches::{
    BLayout, Contender, Number, Report, Row, Shape, check, interleave, normal, random,
};

use peers::Peer;
use suite::is_gram;

/// Time the CPU back end beside its peers. Each ratio is the other's time divided by ours.
#[derive(Parser)]
struct Args {
    /// Threads for every library [default: all]
    #[arg(long)]
    threads: Option<usize>,
    /// Input types. Both 16-bit types are compared with the gemm crate's f16
    #[arg(long, value_delimiter = ',', default_value = "f32,f64,f16,bf16")]
    dtype: Vec<DType>,
    /// A shape in place of the suite, as class,batch,m,n,k,b_layout. In the class `gram`, A is B
    /// transposed
    #[arg(long)]
    shape: Vec<Shape>,
    /// This many random shapes in place of the suite
    #[arg(long, conflicts_with = "shape")]
    random: Option<usize>,
    /// The seed of the random shapes
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Only shapes of these classes
    #[arg(long, value_delimiter = ',')]
    class: Vec<String>,
    /// Only these peers; `none` leaves them all out
    #[arg(long, value_delimiter = ',')]
    peers: Vec<String>,
    /// What else to time in the same rounds
    #[arg(long, value_delimiter = ',')]
    also: Vec<Extra>,
    /// Force one of our kernels
    #[arg(long, default_value = "")]
    kernel: String,
    /// Samples of each contender
    #[arg(long, default_value_t = 41)]
    rounds: usize,
    /// libscipy_openblas.so [default: that of python3's scipy-openblas32]
    #[arg(long)]
    openblas: Option<PathBuf>,
    /// libmkl_rt.so [default: that of python3's mkl]
    #[arg(long)]
    mkl: Option<PathBuf>,
    /// Write the report here
    #[arg(long)]
    json: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Extra {
    /// The operations at the measured multiply-add peak (x86-64)
    Peak,
    /// Reading B once
    Read,
    /// Our f32 product of the same shape
    F32,
    /// Our product with weights packed beforehand
    Packed,
    /// Our batch-invariant product, with the packed weights if those are asked for too
    Invariant,
    /// Our product with a bias and each activation
    Epilogue,
    /// Our product with every second element of A and B
    Strided,
    /// Our product of a vector and a matrix that has a step of 2 or −1 along its denser axis
    Stepped,
}

struct Operands<T, C> {
    a: Vec<T>,
    b: Vec<T>,
    c: RefCell<Vec<C>>,
    is_gram: bool,
}

impl<T: Number, C: Number> Operands<T, C> {
    fn new(shape: &Shape) -> Self {
        let [a, b, c] = shape.lengths();
        let (mut a, b) = (normal(a, 1), normal(b, 2));
        if is_gram(shape) {
            // Only the check reads this copy.
            let layout = shape.layouts()[1];
            let [down, across] = [layout.row_stride(), layout.col_stride()].map(|it| it as usize);
            let element = |index| b[index % shape.k * down + index / shape.k * across];
            a = (0..a.len()).map(element).collect();
        }
        Self { a, b, c: normal(c, 3).into(), is_gram: is_gram(shape) }
    }

    /// The memory that a product reads as A.
    #[inline]
    fn a(&self) -> &[T] {
        if self.is_gram { &self.b } else { &self.a }
    }

    /// Runs `call` on a wrong C, and checks that it comes out right.
    fn verify(
        &self,
        shape: &Shape,
        who: &str,
        rounding: f64,
        call: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        self.c.borrow_mut().fill(C::from_normal(1e4));
        call()?;
        let tolerance = rounding * 8.0 * (shape.k as f64).sqrt();
        check(shape, &self.a, &self.b, &self.c.borrow(), tolerance)
            .with_context(|| format!("{who} is wrong"))
    }

    /// The peers of this type, each checked once. They take a batch one product at a time.
    fn peers<'a>(&'a self, shape: &'a Shape, peers: &'a [Peer]) -> Result<Vec<Contender<'a>>> {
        let [a_step, b_step, c_step] = shape.lengths().map(|length| length / shape.batch);
        let contender = |peer: &'a Peer| {
            let call = move |c: &mut [C]| {
                let (a, b, c) = (self.a().as_ptr(), self.b.as_ptr(), c.as_mut_ptr());
                for item in 0..shape.batch {
                    let (a, b) = (a.wrapping_add(item * a_step), b.wrapping_add(item * b_step));
                    (peer.multiply)(
                        shape,
                        a.cast(),
                        b.cast(),
                        c.wrapping_add(item * c_step).cast(),
                    );
                }
                Ok(())
            };
            // The gemm crate rounds its f16 sums between blocks of k.
            self.verify(shape, &peer.name, T::ROUNDING, || call(&mut self.c.borrow_mut()))?;
            let mut clock = Clock::default();
            Ok(Contender::new(&peer.name, move || {
                let c: &mut [C] = &mut self.c.borrow_mut();
                clock.sample(|| call(c))
            }))
        };
        let able = peers.iter().filter(|peer| peer.dtype == T::DTYPE && (peer.takes)(shape));
        able.map(contender).collect()
    }

    /// Our call, views and all.
    #[inline]
    fn multiply(
        &self,
        gemm: &Gemm,
        kernel: &str,
        [a, b, c]: [Layout; 3],
    ) -> Result<crossgemm::Report> {
        let (a, b, mut out) =
            (MatRef::new(self.a(), a)?, MatRef::new(&self.b, b)?, self.c.borrow_mut());
        Ok(gemm.execute(Product::new(a, b, MatMut::new(&mut out, c)?).kernel(kernel))?)
    }
}

fn measure<T: Number<Output: Number>>(
    args: &Args,
    threads: usize,
    peers: &[Peer],
    shape: &Shape,
) -> Result<Row> {
    let gemm = &Gemm::auto().threads(threads);
    let (layouts, kernel) = (suite::layouts(shape), args.kernel.as_str());
    let also = |extra| args.also.contains(&extra);
    let data = &Operands::<T, T::Output>::new(shape);
    let used = data.multiply(gemm, kernel, layouts)?.kernel();
    let (a, b) = (MatRef::new(data.a(), layouts[0])?, MatRef::new(&data.b, layouts[1])?);
    let ours = || data.multiply(gemm, kernel, layouts).map(drop);
    data.verify(shape, "crossgemm", T::ROUNDING.min(f32::ROUNDING), ours)?;

    let halves = (T::DTYPE == DType::BF16).then(|| Operands::<f16, f16>::new(shape));
    let singles = also(Extra::F32).then(|| Operands::<f32, f32>::new(shape));
    let weights = also(Extra::Packed).then(|| Gemm::on("cpu")?.device()?.pack(b)).transpose()?;
    let bias = normal::<T>(shape.n, 4);
    let bias = MatRef::new(&bias, Layout::row_major(1, shape.n))?;
    let steps = also(Extra::Stepped) && shape.batch == 1 && shape.m == 1 && shape.n > 1;
    let sparse = (also(Extra::Strided) || steps).then(|| {
        let [a, b] = [&data.a, &data.b].map(|dense| dense.iter().flat_map(|&x| [x, x]).collect());
        Operands { a, b, c: data.c.clone(), is_gram: data.is_gram }
    });

    // Views are made outside the timed call, as a caller who holds matrices has them.
    let mut clock = Clock::default();
    let mut contenders = vec![Contender::new("crossgemm", move || {
        let mut out = data.c.borrow_mut();
        let mut c = MatMut::new(&mut out, layouts[2])?;
        clock.sample(|| Ok(gemm.execute(Product::new(a, b, &mut c).kernel(kernel)).map(drop)?))
    })];
    contenders.extend(data.peers(shape, peers)?);
    if let Some(halves) = &halves {
        contenders.extend(halves.peers(shape, peers)?);
    }
    let peer_count = contenders.len() - 1;
    if also(Extra::Peak) {
        contenders.extend(limits::peak(
            used,
            shape.flops(),
            T::DTYPE.accumulator().size(),
            threads,
        ));
    }
    if also(Extra::Read) {
        contenders.push(limits::read(bytemuck::cast_slice(&data.b), threads));
    }
    if let Some(singles) = &singles {
        contenders.push(timed("f32", || singles.multiply(gemm, kernel, layouts).map(drop)));
    }
    let variant = move |b, activation: Option<Activation>, invariant| {
        let mut c = data.c.borrow_mut();
        let mut product =
            Product::new::<T, T, _>(a, MatRef::from(&b), MatMut::new(&mut c, layouts[2])?)
                .kernel(kernel)
                .batch_invariant(invariant);
        if let Some(activation) = activation {
            product = product.bias(bias).activation(activation);
        }
        Ok(gemm.execute(product).map(drop)?)
    };
    if let Some(weights) = &weights {
        contenders.push(timed("packed", move || variant(weights.into(), None, false)));
    }
    if also(Extra::Invariant) {
        let b = weights.as_ref().map_or(b, MatRef::from);
        contenders.push(timed("invariant", move || variant(b, None, true)));
    }
    if also(Extra::Epilogue) && T::DTYPE != DType::I8 {
        for activation in [Activation::Relu, Activation::Gelu, Activation::Silu] {
            contenders.push(timed(activation.name(), move || variant(b, Some(activation), false)));
        }
    }
    let spread = |l: Layout| {
        let matrix = Layout::strided(l.rows(), l.cols(), 2 * l.row_stride(), 2 * l.col_stride());
        matrix.batched(l.batch(), 2 * l.batch_stride())
    };
    if let Some(sparse) = sparse.as_ref().filter(|_| steps) {
        let (k, n) = (shape.k, shape.n);
        let (last, backwards) = match shape.b_layout {
            BLayout::Kn => (n - 1, Layout::strided(k, n, n as isize, -1)),
            BLayout::Nk => (k - 1, Layout::strided(k, n, -1, k as isize)),
        };
        let every_second = MatRef::new(&sparse.b, spread(layouts[1]))?;
        let reversed = MatRef::at_offset(&data.b, last, backwards)?;
        contenders.push(timed("step 2", move || variant(every_second, None, false)));
        contenders.push(timed("step −1", move || variant(reversed, None, false)));
    }
    if let Some(sparse) = sparse.as_ref().filter(|_| also(Extra::Strided)) {
        let layouts = [spread(layouts[0]), spread(layouts[1]), layouts[2]];
        contenders.push(timed("strided", move || sparse.multiply(gemm, kernel, layouts).map(drop)));
    }
    let plural = if threads == 1 { "" } else { "s" };
    let random = if args.random.is_some() { ", random" } else { "" };
    let group = format!("{}, {threads} thread{plural}{random}", T::DTYPE);
    Ok(Row::new(&group, shape, used, &interleave(&mut contenders, args.rounds)?, peer_count))
}

fn main() -> Result<()> {
    let args = Args::parse();
    let threads = args.threads.unwrap_or(std::thread::available_parallelism()?.get()).max(1);
    // SAFETY: no other thread exists yet.
    unsafe {
        std::env::set_var("CROSSGEMM_BACKEND", "auto");
        // OpenBLAS and MKL pick their own best kernels, unless ours are held to AVX2.
        std::env::remove_var("OPENBLAS_L2_SIZE");
        std::env::remove_var("OPENBLAS_CORETYPE");
        if args.kernel.starts_with("avx2") {
            std::env::set_var("OPENBLAS_CORETYPE", "Haswell");
            std::env::set_var("MKL_ENABLE_INSTRUCTIONS", "AVX2");
        }
        // Their threads spin for about a millisecond after a call, which spans the gap to the next
        // call of a sample. By default the next contender would wait up to 200 ms for them.
        std::env::set_var("OPENBLAS_THREAD_TIMEOUT", "22");
        std::env::set_var("KMP_BLOCKTIME", "1");
        std::env::set_var("RAYON_NUM_THREADS", threads.to_string());
    }
    let (mut peers, versions) =
        peers::load(args.openblas.as_deref(), args.mkl.as_deref(), threads)?;
    let named = |names: &[String], name: &str| {
        names.is_empty() || names.iter().any(|n| n.eq_ignore_ascii_case(name))
    };
    peers.retain(|peer| named(&args.peers, peer.name.split(' ').next().unwrap_or("")));
    let mut shapes = match args.random {
        Some(count) => random::shapes(random::CPU, count, args.seed),
        None if args.shape.is_empty() => suite::shapes(),
        None => args.shape.clone(),
    };
    shapes.retain(|shape| named(&args.class, &shape.class));

    let facts = Gemm::on("cpu")?.device()?.describe()?;
    let mut report =
        Report::new(facts.get("model").map(ToString::to_string).unwrap_or_default(), versions);
    for dtype in &args.dtype {
        let measure = match dtype {
            DType::F16 => measure::<f16>,
            DType::BF16 => measure::<bf16>,
            DType::F32 => measure::<f32>,
            DType::F64 => measure::<f64>,
            DType::I8 => measure::<i8>,
            other => bail!("{other} is not an input type"),
        };
        for shape in &shapes {
            report.push(measure(&args, threads, &peers, shape)?);
        }
    }
    report.summarize();
    args.json.map_or(Ok(()), |path| report.save(&path))
}
