//! Calls with little stack, no threads to be had, or no memory.
#![cfg(target_os = "linux")]

use crossgemm::{
    Activation, Element, ErrorKind, Gemm, Layout, MatRef, Matrix, Precision, Product, bf16, f16,
};

use crate::{in_child, is_child, six};

fn filled<T: Element>(batch: usize, rows: usize, cols: usize, value: T) -> Matrix<T> {
    Matrix::batch_from_vec(batch, rows, cols, vec![value; batch * rows * cols]).unwrap()
}

fn on_small_stack<T: Send>(body: impl FnOnce() -> T + Send) -> T {
    let builder = std::thread::Builder::new().stack_size(64 << 10);
    std::thread::scope(|scope| builder.spawn_scoped(scope, body).unwrap().join().unwrap())
}

/// Products of ones that take every path of every kernel. `sum` makes an output element.
fn every_path<T: Element>(one: T, sum: fn(f32) -> T::Output)
where
    T::Output: PartialEq,
{
    let (gemm, cpu) = (Gemm::auto().threads(3), Gemm::on("cpu").unwrap().device().unwrap());
    let activation = if size_of::<T>() == 1 { Activation::None } else { Activation::Relu };
    let shapes = [
        [1, 8, 8, 8],
        [1, 40, 3, 64],
        [5, 48, 48, 64],
        [1, 1, 900, 896],
        [1, 3, 300, 512],
        [1, 8, 8, 16384],
        [1, 130, 140, 128],
    ];
    for [batch, m, n, k] in shapes {
        let (a, b) = (filled(batch, m, k, one), filled(1, k, n, one));
        let by_columns = MatRef::new(b.as_slice(), Layout::col_major(k, n)).unwrap();
        let packed = cpu.pack(&b).unwrap();
        let kernels = cpu.kernels().unwrap();
        let forced =
            kernels.iter().flat_map(|name| [(name.as_str(), b.view()), (name, by_columns)]);
        for (kernel, b) in forced.chain([b.view(), by_columns, (&packed).into()].map(|b| ("", b))) {
            for (precision, activation) in [
                (Precision::Native, Activation::None),
                (Precision::Native, activation),
                (Precision::Reproducible, activation),
            ] {
                let mut c = filled(batch, m, n, sum(0.0));
                let product = Product::new(&a, b, &mut c).kernel(kernel);
                let product = product.precision(precision).activation(activation);
                match on_small_stack(|| gemm.execute(product)) {
                    // The kernels named `base-extension` are for i8 alone.
                    Err(error) => assert!(kernel.contains('-'), "{error}"),
                    Ok(_) => assert!(c == filled(batch, m, n, sum(k as f32))),
                }
            }
        }
    }
}

#[test]
fn a_stack_of_64_kib_is_enough() {
    if !is_child() {
        let settings = [("RUST_MIN_STACK", "16384"), ("CROSSGEMM_BACKEND", "cpu")];
        return in_child(|child| child.envs(settings));
    }
    // The test's own thread has the least stack, too.
    let thread = std::thread::Builder::new().stack_size(1 << 20).spawn(|| {
        assert_eq!(on_small_stack(|| six(&Gemm::auto())).unwrap(), 6.0);
        every_path(f16::ONE, f16::from_f32);
        every_path(bf16::ONE, bf16::from_f32);
        every_path(1f32, |x| x);
        every_path(1f64, f64::from);
        every_path(1i8, |x| x as i32);
    });
    thread.unwrap().join().unwrap();
}

/// A figure of `/proc/self/status`, in bytes.
fn status(name: &str) -> u64 {
    let text = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = text.lines().find_map(|line| line.strip_prefix(name)).unwrap();
    line.trim_end_matches("kB").trim().parse::<u64>().unwrap() << 10
}

fn limit_address_space(bytes: u64) {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the calls use only this variable, and the process is the test's own.
    unsafe {
        libc::getrlimit(libc::RLIMIT_AS, &mut limit);
        limit.rlim_cur = bytes.min(limit.rlim_max);
        assert_eq!(libc::setrlimit(libc::RLIMIT_AS, &limit), 0);
    }
}

#[test]
fn a_first_call_short_of_address_space_gives_its_result_or_an_error() {
    if !is_child() {
        for spare_kib in [0, 200, 2052, 2064, 2200, 4200, 8300, 17_000, 21_000] {
            // One arena, since a thread's own has address space in reserve.
            in_child(|child| {
                child.env("SPARE_KIB", spare_kib.to_string()).env("MALLOC_ARENA_MAX", "1")
            });
        }
        return;
    }
    let spare: u64 = std::env::var("SPARE_KIB").unwrap().parse().unwrap();
    let (ones, wanted) = (filled(1, 300, 300, 1f32), filled(1, 300, 300, 300f32));
    let mut c = ones.clone();
    limit_address_space(status("VmSize:") + (spare << 10));
    let gemm = Gemm::on("cpu").unwrap().threads(8);
    for precision in [Precision::Native, Precision::Reproducible] {
        match gemm.execute(Product::new(&ones, &ones, &mut c).precision(precision)) {
            Ok(_) => assert!(c == wanted),
            Err(error) => assert_eq!(error.kind(), ErrorKind::OutOfMemory),
        }
    }
    assert_eq!(six(&gemm).unwrap(), 6.0);

    // The threads that were refused are started once there is room.
    limit_address_space(u64::MAX);
    assert!(gemm.run(&ones, &ones).unwrap() == wanted);
    assert!(std::fs::read_dir("/proc/self/task").unwrap().count() > 4);
}

#[test]
fn a_thread_takes_at_most_four_mebibytes() {
    if !is_child() {
        return in_child(|child| child);
    }
    let (a, mut c) = (filled(1, 2048, 2048, f16::ONE), filled(1, 2048, 2048, f16::ONE));
    let before = status("VmHWM:");
    Gemm::on("cpu").unwrap().threads(128).run_into(&a, &a, &mut c).unwrap();
    assert!(status("VmHWM:") - before <= 128 * (4 << 20));
    assert!(c.as_slice().iter().all(|x| x.to_f32() == 2048.0));
}
