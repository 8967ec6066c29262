//! What the conformance suite cannot see: races, graph capture, threads and a full device.
//! Run with `cargo test --release -p crossgemm-cuda --test gpu -- --ignored`.

use std::ptr::null_mut;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crossgemm_api::{
    Activation, Device, DeviceMatrix, Element, ErrorKind, Layout, Library, Matrix, Product, Stream,
    f16,
};
use crossgemm_cuda::Cuda;
use cudarc::driver::{CudaContext, sys};

fn gpu() -> Device {
    Library::built_in::<Cuda>().unwrap().device(0).unwrap()
}

/// Runs the tests in turn: CUDA forbids waiting for the device while any thread captures a graph.
fn alone() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Whole numbers from -2 to 2, whose products sum exactly.
fn integers(rows: usize, cols: usize, seed: u64) -> Matrix<f16> {
    let values = [-2., -1., 0., 1., 2.].map(f16::from_f32);
    let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1;
    let next = |_| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        values[(state >> 40) as usize % 5]
    };
    Matrix::from_vec(rows, cols, (0..rows * cols).map(next).collect()).unwrap()
}

fn times<T: Element + Into<f64>>(matrix: &Matrix<T>, vector: &[f64]) -> Vec<f64> {
    let rows = matrix.as_slice().chunks(matrix.cols());
    rows.map(|row| row.iter().zip(vector).map(|(&x, y)| x.into() * y).sum()).collect()
}

/// Compares A·(B·x) with C·x, which differ if any one element of C is wrong.
fn assert_product(a: &Matrix<f16>, b: &Matrix<f16>, c: &Matrix<f32>) {
    let x: Vec<f64> = (0..b.cols()).map(|col| (col * 7919 % 1021 + 1) as f64).collect();
    let wrong = times(a, &times(b, &x)).into_iter().zip(times(c, &x)).position(|(x, y)| x != y);
    assert_eq!(wrong, None, "a row of {}×{}×{}", a.rows(), b.cols(), a.cols());
}

struct Case {
    host: [Matrix<f16>; 2],
    inputs: [DeviceMatrix<f16>; 2],
    output: DeviceMatrix<f32>,
}

/// Several waves of tiles; split k; odd strides; few rows; stream-K.
const SHAPES: [[usize; 3]; 5] = [
    [3000, 4104, 1024],
    [200, 256, 30_000],
    [1501, 1203, 999],
    [3, 4096, 2048],
    [2560, 2560, 8192],
];

impl Case {
    fn new([m, n, k]: [usize; 3], seed: u64) -> Self {
        let host = [integers(m, k, seed), integers(k, n, seed + 100)];
        let inputs = host.each_ref().map(|matrix| gpu().upload(matrix).unwrap());
        Self { host, inputs, output: gpu().zeros(m, n).unwrap() }
    }

    fn queue(&mut self, stream: &Stream) {
        let product = Product::new(&self.inputs[0], &self.inputs[1], &mut self.output);
        gpu().execute(product.stream(stream)).unwrap();
    }

    fn check(&self) {
        assert_product(&self.host[0], &self.host[1], &self.output.download().unwrap());
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn large_products_give_the_same_bits_hundreds_of_times() {
    let _alone = alone();
    for (shape, activation) in
        SHAPES.into_iter().zip([Activation::None, Activation::Gelu].repeat(3))
    {
        let mut case = Case::new(shape, 1);
        case.queue(&gpu().stream().unwrap());
        case.check();
        let mut output = gpu().zeros::<f16>(shape[0], shape[1]).unwrap();
        let mut run = || {
            for _ in 0..3 {
                let product = Product::new(&case.inputs[0], &case.inputs[1], &mut output);
                gpu().execute(product.activation(activation)).unwrap();
            }
            output.download().unwrap().into_vec()
        };
        let first = run();
        for round in 0..300 {
            let same =
                bytemuck::cast_slice::<_, u8>(&run()) == bytemuck::cast_slice::<_, u8>(&first);
            assert!(same, "{shape:?} changed in round {round}");
        }
    }
}

/// Runs `kernel` 20 times over on sums that are rounded, so that their order shows, and gives the result.
fn rounded_product([m, n]: [usize; 2], kernel: &str, stream: &Stream) -> Vec<f32> {
    let upload = |rows, cols| {
        let whole = integers(rows, cols, 7).into_vec().into_iter();
        let values = whole.map(|x| f16::from_f32(x.to_f32() / 7.0 + 0.3)).collect();
        gpu().upload(&Matrix::from_vec(rows, cols, values).unwrap()).unwrap()
    };
    let (a, b, mut c) = (upload(m, 3000), upload(3000, n), gpu().zeros::<f32>(m, n).unwrap());
    for _ in 0..20 {
        gpu().execute(Product::new(&a, &b, &mut c).kernel(kernel).stream(stream)).unwrap();
    }
    stream.synchronize().unwrap();
    c.download().unwrap().into_vec()
}

/// From few shared tiles to many, in one wave, in two and in several.
const STREAM_K: [([usize; 2], &str); 4] = [
    ([1280, 1408], "wgmma-128x128/swap=0/stream-k=1/cluster=1x1"),
    ([1536, 1536], "wgmma-128x128-pingpong/swap=0/relay=1/cluster=1x1/seat=0"),
    ([2000, 2008], "wgmma-128x128-pingpong/swap=0/stream-k=1/cluster=1x2/affinity=1"),
    ([3000, 4104], "wgmma-128x160-pingpong/swap=0/stream-k=1/cluster=2x2"),
];

#[test]
#[ignore = "needs a Hopper GPU"]
fn stream_k_keeps_its_bits_while_others_compete_for_the_chip() {
    let _alone = alone();
    let run = |(sides, kernel)| rounded_product(sides, kernel, &gpu().stream().unwrap());
    std::thread::scope(|scope| {
        for (case, alone) in STREAM_K.into_iter().zip(STREAM_K.map(run)) {
            scope.spawn(move || (0..5).for_each(|_| assert!(run(case) == alone, "{case:?}")));
        }
    });
}

/// A stream of a green context that has 8 SMs. Both last as long as the process.
fn stream_of_eight_sms() -> Stream {
    type Resource = [u64; 64];
    const SMS: u32 = 1;
    const NON_BLOCKING: u32 = 1;
    let (mut all, mut eight): (Resource, Resource) = ([0; 64], [0; 64]);
    let (mut groups, mut description, mut context, mut stream) = (1u32, 0usize, 0usize, 0usize);
    // SAFETY: the functions have the types of `cuda.h` from 12.5 on, a resource is smaller than its room
    // here, and a green context's streams work with the primary context's memory and kernels.
    unsafe {
        let driver = libloading::Library::new("libcuda.so.1").unwrap();
        macro_rules! call {
            ($name:literal, $($argument:expr => $type:ty),+) => {
                let function = driver.get::<unsafe extern "C" fn($($type),+) -> i32>($name).unwrap();
                assert_eq!(function($($argument),+), 0, $name);
            };
        }
        call!("cuDeviceGetDevResource", 0 => i32, &mut all => *mut Resource, SMS => u32);
        call!("cuDevSmResourceSplitByCount", &mut eight => *mut Resource, &mut groups => *mut u32,
            &all => *const Resource, 0 => usize, 0 => u32, 8 => u32);
        call!("cuDevResourceGenerateDesc", &mut description => *mut usize, &eight => *const Resource, 1 => u32);
        call!("cuGreenCtxCreate", &mut context => *mut usize, description => usize, 0 => i32, 1 => u32);
        call!("cuGreenCtxStreamCreate", &mut stream => *mut usize, context => usize, NON_BLOCKING => u32, 0 => i32);
        Stream::from_raw(gpu(), stream)
    }
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn products_finish_with_the_same_bits_on_eight_sms() {
    let _alone = alone();
    let (whole, few) = (gpu().stream().unwrap(), stream_of_eight_sms());
    for (sides, kernel) in STREAM_K.into_iter().take(3) {
        let timed = |stream| {
            let start = std::time::Instant::now();
            (rounded_product(sides, kernel, stream), start.elapsed())
        };
        let ((expected, on_all), (got, on_few)) = (timed(&whole), timed(&few));
        assert!(got == expected, "{kernel}");
        println!("{kernel}: {on_all:?} on every SM, {on_few:?} on eight");
    }
    for shape in SHAPES {
        let mut case = Case::new(shape, 8);
        case.queue(&few);
        few.synchronize().unwrap();
        case.check();
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_product_sees_the_output_of_the_one_before() {
    let _alone = alone();
    for [m, n] in [[1, 4096], [64, 2048], [1024, 1024], [777, 1001]] {
        // Each step moves every column one to the right.
        let one = |index: usize| f16::from(u8::from((index / n + 1) % n == index % n));
        let shift =
            gpu().upload(&Matrix::from_vec(n, n, (0..n * n).map(one).collect()).unwrap()).unwrap();
        let start = integers(m, n, 2);
        let (mut x, mut y) = (gpu().upload(&start).unwrap(), gpu().zeros::<f16>(m, n).unwrap());
        for _ in 0..500 {
            gpu().execute(Product::new(&x, &shift, &mut y)).unwrap();
            std::mem::swap(&mut x, &mut y);
        }
        let mut expected = start.into_vec();
        expected.chunks_mut(n).for_each(|row| row.rotate_right(500));
        assert!(x.download().unwrap().as_slice() == expected, "{m}×{n}");
    }
}

/// Captures what `queue` puts on `stream`, and gives `replay` a function that launches it.
fn with_graph<T>(
    stream: &Stream,
    state: &mut T,
    queue: impl FnOnce(&mut T),
    replay: impl FnOnce(&mut T, &dyn Fn()),
) {
    let _context = CudaContext::new(0).unwrap();
    let (raw, mut graph, mut instance) = (stream.raw() as sys::CUstream, null_mut(), null_mut());
    // SAFETY: the stream and the state, which holds the matrices, outlive the graph and its instance.
    unsafe {
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
        sys::cuStreamBeginCapture_v2(raw, mode).result().unwrap();
        queue(state);
        sys::cuStreamEndCapture(raw, &mut graph).result().unwrap();
        sys::cuGraphInstantiateWithFlags(&mut instance, graph, 0).result().unwrap();
        sys::cuGraphDestroy(graph).result().unwrap();
        replay(state, &|| sys::cuGraphLaunch(instance, raw).result().unwrap());
        sys::cuGraphExecDestroy(instance).result().unwrap();
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_graph_captures_even_a_first_call_and_replays_it_on_new_inputs() {
    let _alone = alone();
    let stream = gpu().stream().unwrap();
    for round in 0..2 {
        let mut cases = SHAPES.map(|shape| Case::new(shape, 3));
        let queue = |cases: &mut [Case; 5]| cases.iter_mut().for_each(|case| case.queue(&stream));
        with_graph(&stream, &mut cases, queue, |cases, launch| {
            for seed in [10 + round, 20 + round] {
                for case in &mut *cases {
                    case.host[0] = integers(case.host[0].rows(), case.host[0].cols(), seed);
                    case.inputs[0].copy_from(&case.host[0]).unwrap();
                }
                launch();
                cases.iter().for_each(Case::check);
            }
        });
    }
}

/// A capture ends at any wait for the device, so this also shows that no copy passes through the host.
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn copies_into_a_cache_keep_their_order_among_products_and_in_a_graph() {
    const HEADS: usize = 8;
    const STEPS: usize = 20;
    let _alone = alone();
    // Pitches that suit the driver's allocator, and odd ones.
    for (tokens, width) in [(1, 128), (3, 128), (1, 37), (5, 37)] {
        let (stream, n) = (gpu().stream().unwrap(), HEADS * width);
        let host = [integers(STEPS * tokens, 2048, 1), integers(2048, n, 2)];
        let [x, w] = host.each_ref().map(|matrix| gpu().upload(matrix).unwrap());
        let zeros = |batch, rows, cols| gpu().batch_zeros::<f32>(batch, rows, cols).unwrap();
        let heads = |rows| Layout::strided(rows, width, n as isize, 1).batched(HEADS, width as _);
        let all = STEPS * tokens;
        let mut state = (x, zeros(1, tokens, n), zeros(HEADS, all + 1, width), zeros(1, all, n));

        // Each step reuses `new`, and at the end the cache goes back to the shape of the product.
        type State = (DeviceMatrix<f16>, DeviceMatrix<f32>, DeviceMatrix<f32>, DeviceMatrix<f32>);
        let queue = |(x, new, cache, whole): &mut State| {
            for rows in (0..STEPS).map(|step| step * tokens..(step + 1) * tokens) {
                let own = x.view().slice_rows(rows.clone()).unwrap();
                gpu().execute(Product::new(own, &w, &mut *new).stream(&stream)).unwrap();
                let place = cache.view_mut().slice_rows(rows).unwrap();
                stream.copy(new.view_as(0, heads(tokens)).unwrap(), place).unwrap();
            }
            let filled = cache.view().slice_rows(0..all).unwrap();
            stream.copy(filled, whole.view_mut_as(0, heads(all)).unwrap()).unwrap();
        };
        queue(&mut state);
        assert_product(&host[0], &host[1], &state.3.download().unwrap());
        with_graph(&stream, &mut state, queue, |state, launch| {
            let other = integers(all, 2048, 3);
            state.0.copy_from(&other).unwrap();
            launch();
            assert_product(&other, &host[1], &state.3.download().unwrap());
        });
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn threads_with_their_own_or_one_stream_do_not_disturb_each_other() {
    let _alone = alone();
    let shared = gpu().stream().unwrap();
    std::thread::scope(|scope| {
        for thread in 0..8 {
            let shared = &shared;
            scope.spawn(move || {
                let (mut case, own) =
                    (Case::new(SHAPES[1 + thread % 2], thread as u64), gpu().stream().unwrap());
                let mut on_host = Matrix::zeros(case.host[0].rows(), case.host[1].cols()).unwrap();
                for _ in 0..3 {
                    (0..50).for_each(|_| case.queue(if thread < 4 { shared } else { &own }));
                    gpu()
                        .execute(Product::new(&case.host[0], &case.inputs[1], &mut on_host))
                        .unwrap();
                    case.check();
                    assert_product(&case.host[0], &case.host[1], &on_host);
                }
            });
        }
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU to itself"]
fn a_full_device_gives_an_error_and_still_runs_large_host_products() {
    let _alone = alone();
    let (a, b) = (integers(9000, 6001, 4), integers(6001, 8000, 5));
    let mut c = Matrix::<f32>::zeros(9000, 8000).unwrap();
    gpu().execute(Product::new(&a, &b, &mut c)).unwrap();
    assert_product(&a, &b, &c);
    let mut odd = Case::new([5001, 5003, 4999], 6);

    let spare = gpu().zeros::<i8>(96, 1 << 20).unwrap();
    let mut hoard = Vec::new();
    for mebibytes in [4096, 256, 16, 2] {
        let error = loop {
            match gpu().zeros::<i8>(mebibytes, 1 << 20) {
                Ok(block) => hoard.push(block),
                Err(error) => break error,
            }
        };
        assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}");
    }
    drop(spare);

    // Neither the 500 MB of operands nor the two repacked inputs fit in what is left.
    c.as_mut_slice().fill(f32::NAN);
    gpu().execute(Product::new(&a, &b, &mut c)).unwrap();
    assert_product(&a, &b, &c);
    odd.queue(&gpu().stream().unwrap());
    odd.check();
}
