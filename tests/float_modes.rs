//! No result depends on the floating-point mode of the caller, or of any worker.
#![cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]

use std::arch::asm;

use crossgemm::backend::{Backend, Engine};
use crossgemm::{Activation, Element, Gemm, Matrix, Precision, Product, bf16, f16};
use crossgemm_cpu::Cpu;

/// MXCSR: flush to zero, denormals are zero, three roundings, the five IEEE traps, and all at once.
#[cfg(target_arch = "x86_64")]
const MODES: [u32; 7] = [0x9f80, 0x1fc0, 0x3f80, 0x5f80, 0x7f80, 0x100, 0xe040];
/// FPCR: flush to zero, the same for f16, three roundings, every trap, default NaN with Arm's f16.
#[cfg(target_arch = "aarch64")]
const MODES: [u32; 7] = [1 << 24, 1 << 19, 1 << 22, 2 << 22, 3 << 22, 0x9f00, 3 << 25];

/// Sets the thread's mode, and returns the one that it had.
fn swap_mode(mode: u32) -> u32 {
    let mut old = 0u32;
    // SAFETY: only the mode changes, and `in_mode` does no arithmetic of its own under it.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("stmxcsr [{}]", "ldmxcsr [{}]", in(reg) &mut old, in(reg) &mode);
        #[cfg(target_arch = "aarch64")]
        asm!("mrs {:x}, fpcr", "msr fpcr, {:x}", inout(reg) old, in(reg) u64::from(mode));
    }
    old
}

/// Runs `body` in `mode`, and checks that it leaves the mode alone.
fn in_mode<T>(mode: u32, body: impl FnOnce() -> T) -> T {
    let usual = swap_mode(mode);
    // Many Arm cores have no traps, and ignore those bits.
    let taken = swap_mode(mode);
    let outcome = body();
    // The lowest bits of MXCSR only record exceptions.
    assert_eq!(swap_mode(usual) & !0x3f, taken);
    outcome
}

/// Elements of both signs around `scale`, with all their digits in use.
fn matrix<T: Element>(rows: usize, cols: usize, scale: f64, near: fn(f64) -> T) -> Matrix<T> {
    let values = (0..rows * cols).map(|i| near(scale * (i as f64 + 0.5).sin()));
    Matrix::from_vec(rows, cols, values.collect()).unwrap()
}

/// Compares each mode with the default, on products with subnormal inputs, results and scalars.
fn check<T: Element + Into<f64>>(
    gemm: &Gemm,
    shape: [usize; 3],
    subnormal: f64,
    near: fn(f64) -> T,
) {
    let [m, n, k] = shape;
    let native = [Activation::None, Activation::Gelu].map(|it| (Precision::Native, it));
    for (precision, activation) in
        native.into_iter().chain([(Precision::Reproducible, Activation::None)])
    {
        for (scale, alpha, beta) in
            [(subnormal, 1.0, 0.0), (1.0, 0.1, -0.7), (1.0, subnormal, subnormal)]
        {
            let (a, b) = (matrix(m, k, scale, near), matrix(k, n, 1.0, near));
            let run = |mode: Option<u32>| -> Vec<u64> {
                let mut c = matrix(m, n, 1.0, near);
                let product = Product::new(&a, &b, &mut c).alpha(alpha).beta(beta);
                let call = || gemm.execute(product.precision(precision).activation(activation));
                match mode {
                    Some(mode) => in_mode(mode, call),
                    None => call(),
                }
                .unwrap();
                c.as_slice().iter().map(|&x| x.into().to_bits()).collect()
            };
            // The tiniest plain products are computed in the caller's mode.
            let plain = (precision, activation) == (Precision::Native, Activation::None);
            if plain && m * n * k <= 1 << 18 && size_of::<T>() > 2 {
                continue;
            }
            let wanted = run(None);
            assert!(wanted.iter().any(|bits| bits << 1 != 0));
            for mode in MODES {
                let case = (T::DTYPE, shape, precision, activation, scale, alpha);
                assert!(run(Some(mode)) == wanted, "mode {mode:#x}: {case:?}");
            }
        }
    }
}

#[test]
fn the_cpu_gives_the_same_bits_in_every_mode() {
    let gemm = Gemm::on("cpu").unwrap().threads(3);
    for shape in [[3, 5, 7], [100, 100, 28], [66, 65, 64]] {
        check(&gemm, shape, 1e-6, f16::from_f64);
        check(&gemm, shape, 1e-39, bf16::from_f64);
        check(&gemm, shape, 1e-40, |x| x as f32);
        check(&gemm, shape, 1e-310, |x| x);
    }
}

#[test]
#[cfg(feature = "ascend")]
fn the_simulated_npu_gives_the_same_bits_in_every_mode() {
    check(&Gemm::on("ascend-sim").unwrap(), [65, 64, 64], 1e-40, |x| x as f32);
}

/// With more threads than the other tests ask for, so that some are born here.
#[test]
fn workers_do_not_keep_the_mode_of_the_call_that_started_them() {
    const SIDE: usize = 256;
    let [a, b] = [2f32.powi(-70) * 2f32.powi(-70), 2f32.powi(100)]
        .map(|x| Matrix::from_vec(SIDE, SIDE, vec![x; SIDE * SIDE]).unwrap());
    let engine = Cpu::open(0).unwrap();
    for mode in [Some(MODES[0]), None, None, None] {
        let mut c = Matrix::<f32>::zeros(SIDE, SIDE).unwrap();
        let problem = Product::new(&a, &b, &mut c).threads(8).into_problem().unwrap().unwrap();
        let call = || engine.gemm(&problem).unwrap();
        mode.map_or_else(call, |mode| in_mode(mode, call));
        assert!(c.as_slice().iter().all(|&x| x == 2f32.powi(-32)));
    }
}
