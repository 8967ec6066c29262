//! Device memory full of random inputs, and graphs of calls that rotate through it.

use anyhow::{Context, Result, ensure};
use crossgemm::{
    Activation, DType, Device, DeviceMatrix, Gemm, Layout, MatRef, Precision, Product, Stream,
};
use crossgemm_benches::{Number, Shape, check, normal};
use cudarc::driver::{CudaContext, result, sys};

use crate::cublas::{Cublas, Matmul};
use crate::graph::Graph;
use crate::swiglu::Swiglu;

/// The bytes of inputs that pass before one is used again: more than twice the H100's L2.
pub const ROTATION_BYTES: usize = 128 << 20;
const MOST_CALLS: usize = 128;

pub struct Gpu {
    pub device: Device,
    pub stream: Stream,
    pub peer: Cublas,
    pub model: String,
    _context: std::sync::Arc<CudaContext>,
}

impl Gpu {
    /// Opens the first GPU, and makes its context current for the peer and the graphs.
    pub fn open() -> Result<Self> {
        let device = Gemm::on("cuda:0")?.device()?;
        let model = device.describe()?.get("model").context("the GPU has no name")?.to_string();
        let _context = CudaContext::new(0)?;
        Ok(Self { device, stream: device.stream()?, peer: Cublas::new(device)?, model, _context })
    }
}

/// What a product does beyond A·B.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Fusion {
    #[default]
    Plain,
    /// beta = 1
    Beta,
    /// A residual, which the peer adds with beta = 1
    Residual,
    /// SwiGLU, for which the peer has a second kernel; n counts the gate and up together
    Gated,
}

impl Fusion {
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

/// How our product is called.
#[derive(Clone, Copy, Default)]
pub struct Form<'a> {
    pub kernel: &'a str,
    pub fusion: Fusion,
    /// Adds a bias, then applies this.
    pub epilogue: Option<Activation>,
    pub batch_invariant: bool,
}

pub struct Workbench<'g, T, C> {
    pub gpu: &'g Gpu,
    pub precision: Precision,
    host: Vec<T>,
    inputs: DeviceMatrix<T>,
    outputs: DeviceMatrix<C>,
    /// The residuals, or what the peer's gated product has before its second kernel.
    spare: DeviceMatrix<C>,
    swiglu: Option<Swiglu>,
}

/// The number of sets of operands, and the elements that each of A, B and C takes.
fn rotation<T>(shape: &Shape) -> (usize, [usize; 3]) {
    let room = shape.lengths().map(|length| length.next_multiple_of(256));
    let (inputs, all) =
        ((room[0] + room[1]) * size_of::<T>(), room.iter().sum::<usize>() * size_of::<T>());
    (ROTATION_BYTES.div_ceil(inputs.max(all / 2)).clamp(2, MOST_CALLS), room)
}

/// Where A, B and C of a call start, in elements.
fn offsets<T>(shape: &Shape, call: usize) -> [usize; 3] {
    let (sets, [a, b, c]) = rotation::<T>(shape);
    let set = call % sets;
    [set * (a + b), set * (a + b) + a, set * c]
}

impl<'g, T: Number, C: Number> Workbench<'g, T, C> {
    pub fn new(gpu: &'g Gpu, shapes: &[Shape], precision: Precision) -> Result<Self> {
        let needs =
            shapes.iter().map(rotation::<T>).map(|(sets, [a, b, c])| (sets * (a + b), sets * c));
        let (inputs, outputs) = needs.fold((1, 1), |x, y| (x.0.max(y.0), x.1.max(y.1)));
        let host = normal::<T>(inputs, 1);
        let inputs = gpu.device.upload(MatRef::new(&host, Layout::row_major(1, inputs))?)?;
        let spare = gpu
            .device
            .upload(MatRef::new(&normal::<C>(outputs, 2), Layout::row_major(1, outputs))?)?;
        let outputs = gpu.device.zeros(1, outputs)?;
        Ok(Self { gpu, precision, host, inputs, outputs, spare, swiglu: None })
    }

    /// Queues our product, and names its kernel.
    pub fn ours(&mut self, shape: &Shape, form: Form, call: usize) -> Result<&'static str> {
        let ([a, b, mut c], [a_at, b_at, c_at]) = (shape.layouts(), offsets::<T>(shape, call));
        if form.fusion == Fusion::Gated {
            c = Layout::row_major(shape.m, shape.n / 2);
        }
        let (a, b) = (self.inputs.view_as(a_at, a)?, self.inputs.view_as(b_at, b)?);
        let product = Product::new(a, b, self.outputs.view_mut_as(c_at, c)?)
            .precision(self.precision)
            .batch_invariant(form.batch_invariant)
            .kernel(form.kernel)
            .stream(&self.gpu.stream);
        let mut product = match form.fusion {
            Fusion::Plain => product,
            Fusion::Beta => product.beta(1.0),
            Fusion::Residual => product.residual(self.spare.view_as(c_at, c)?),
            Fusion::Gated => product.gated().activation(Activation::Silu),
        };
        if let Some(activation) = form.epilogue {
            product = product
                .bias(self.inputs.view_as(0, Layout::row_major(1, shape.n))?)
                .activation(activation);
        }
        Ok(self.gpu.device.execute(product)?.kernel())
    }

    pub fn theirs(
        &mut self,
        shape: &Shape,
        fusion: Fusion,
        matmul: &Matmul,
        algorithm: usize,
        call: usize,
    ) -> Result<()> {
        let ([a, b, c], stream) = (offsets::<T>(shape, call), self.gpu.stream.raw());
        let [a, b] = [a, b].map(|offset| self.inputs.as_ptr().addr() + offset * size_of::<T>());
        let [c, spare] =
            [&self.outputs, &self.spare].map(|all| all.as_ptr().addr() + c * size_of::<C>());
        // SAFETY: the buffers were sized for every set of this shape.
        unsafe {
            match fusion {
                Fusion::Plain => matmul.run(algorithm, [a, b, c], None, stream),
                Fusion::Beta => matmul.run(algorithm, [a, b, c], Some(c), stream),
                Fusion::Residual => matmul.run(algorithm, [a, b, c], Some(spare), stream),
                Fusion::Gated => {
                    ensure!(
                        C::DTYPE == DType::BF16 && shape.batch == 1 && shape.n.is_multiple_of(16),
                        "the peer's gated product takes bf16, no batch, and an n that 16 divides"
                    );
                    let swiglu = self.swiglu.take().map_or_else(Swiglu::new, Ok)?;
                    let swiglu = self.swiglu.insert(swiglu);
                    matmul.run(algorithm, [a, b, spare], None, stream)?;
                    swiglu.run([spare, c], [shape.m, shape.n / 2], stream)
                }
            }
        }
    }

    /// A graph of calls that lasts for about `seconds`, and goes through whole rotations.
    ///
    /// # Safety
    ///
    /// The workbench outlives the graph.
    pub unsafe fn graph(
        &mut self,
        shape: &Shape,
        seconds: f64,
        mut call: impl FnMut(&mut Self, usize) -> Result<()>,
    ) -> Result<Graph<'g>> {
        let (sets, room) = rotation::<T>(shape);
        let bytes = (room.iter().sum::<usize>() * size_of::<T>()) as f64;
        let rate = if T::DTYPE.size() <= 2 { 7e14 } else { 5e13 };
        let guess = 3e-6 + (shape.flops() / rate).max(bytes / 3e12);
        let calls = ((seconds / guess) as usize).clamp(1, MOST_CALLS).next_multiple_of(sets);
        // SAFETY: the calls use the workbench's memory, and `Gpu::open` made the context current.
        unsafe { Graph::capture(&self.gpu.stream, calls, |index| call(self, index)) }
    }

    /// cuBLASLt's description of the shape, and the fastest of its algorithms.
    pub fn tuned_peer(&mut self, shape: &Shape, fusion: Fusion) -> Result<(Matmul<'g>, usize)> {
        let matmul = self.gpu.peer.describe(shape, T::DTYPE, C::DTYPE, self.precision)?;
        let mut graphs = Vec::new();
        for algorithm in 0..matmul.algorithms.len() {
            self.theirs(shape, fusion, &matmul, algorithm, 0)?;
            // SAFETY: the graphs are dropped here.
            graphs.push(unsafe {
                self.graph(shape, 3e-4, |bench, call| {
                    bench.theirs(shape, fusion, &matmul, algorithm, call)
                })?
            });
        }
        // There and back, twice, since the clock falls as the chip warms.
        let mut totals = vec![0.0; graphs.len()];
        let order = (0..graphs.len()).chain((0..graphs.len()).rev());
        for algorithm in order.clone().chain(order) {
            totals[algorithm] += graphs[algorithm].sample()?;
        }
        let best = (0..totals.len()).min_by(|&x, &y| totals[x].total_cmp(&totals[y]));
        Ok((matmul, best.unwrap_or(0)))
    }

    /// Fills the first output with `byte`, runs `call` and reads that output back.
    pub fn output_of<R>(
        &mut self,
        shape: &Shape,
        byte: u8,
        call: impl FnOnce(&mut Self) -> Result<R>,
    ) -> Result<(R, Vec<C>)> {
        let address = self.outputs.as_ptr().addr() as sys::CUdeviceptr;
        let mut c = vec![C::zeroed(); shape.lengths()[2]];
        // SAFETY: the range is the first set's C.
        unsafe {
            result::memset_d8_async(address, byte, size_of_val(&c[..]), self.gpu.stream.raw() as _)?
        };
        let outcome = call(self)?;
        self.gpu.stream.synchronize()?;
        // SAFETY: as above.
        unsafe { result::memcpy_dtoh_sync(&mut c, address)? };
        Ok((outcome, c))
    }

    /// Poisons the first output, runs the plain product `call` and checks the result.
    pub fn verify<R>(
        &mut self,
        shape: &Shape,
        call: impl FnOnce(&mut Self) -> Result<R>,
    ) -> Result<R> {
        let ((outcome, c), [_, b_at, _]) =
            (self.output_of(shape, 0xff, call)?, offsets::<T>(shape, 0));
        let tolerance = match (T::DTYPE, self.precision) {
            (DType::I8, _) => 0.0,
            (DType::F64, _) => 1e-14,
            (DType::F32, Precision::Tf32) => 1e-3,
            _ => 1e-5,
        };
        check(shape, &self.host, &self.host[b_at..], &c, tolerance)?;
        Ok(outcome)
    }

    /// The setting, as the report names it.
    pub fn group(&self) -> String {
        match self.precision {
            Precision::Native if C::DTYPE == T::DTYPE.output() => T::DTYPE.to_string(),
            Precision::Native => format!("{} to {}", T::DTYPE, C::DTYPE),
            precision => format!("{} {precision}", T::DTYPE),
        }
    }
}
