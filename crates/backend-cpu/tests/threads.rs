//! The rules of the thread pool.
#![cfg(target_os = "linux")]

use std::process::Command;
use std::sync::LazyLock;
use std::time::Duration;

use crossgemm_api::backend::{Backend, Engine};
use crossgemm_api::{Device, Library, Matrix, Product};
use crossgemm_cpu::Cpu;
use rayon::prelude::*;

static CPU: LazyLock<Device> =
    LazyLock::new(|| Library::built_in::<Cpu>().unwrap().device(0).unwrap());

/// Squares a matrix of ones, and tells whether the result is right.
fn squares(threads: usize) -> bool {
    const SIDE: usize = 256;
    let ones = Matrix::from_vec(SIDE, SIDE, vec![1f64; SIDE * SIDE]).unwrap();
    let mut c = ones.clone();
    CPU.execute(Product::new(&ones, &ones, &mut c).threads(threads)).unwrap();
    c.as_slice().iter().all(|&x| x == SIDE as f64)
}

/// The `stat` lines of this process's threads.
fn threads() -> Vec<String> {
    let tasks = std::fs::read_dir("/proc/self/task").unwrap();
    tasks.filter_map(|task| std::fs::read_to_string(task.ok()?.path().join("stat")).ok()).collect()
}

/// Runs `body` in a process that runs only the test `name`, with `CROSSGEMM_THREADS` as given.
fn alone(name: &str, setting: &str, body: impl FnOnce()) {
    if std::env::var_os("RUNS_ALONE").is_some() {
        return body();
    }
    let mut child = Command::new(std::env::current_exe().unwrap());
    child.args(["--exact", name]).env("RUNS_ALONE", "1").env("CROSSGEMM_THREADS", setting);
    let output = child.output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && text.contains("1 passed"), "{text}");
}

/// Checks that `body` holds in a forked child, within a minute.
fn in_fork(body: impl FnOnce() -> bool) {
    // SAFETY: the child takes no lock but the allocator's, which the C library resets, and leaves
    // without running the parent's exit handlers.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(60);
            libc::_exit(i32::from(!body()));
        }
        let mut status = -1;
        assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
    }
}

/// The workers that a call adds to the process.
fn started_by(asked: usize) -> usize {
    let before = threads().len();
    assert!(squares(asked));
    threads().len() - before
}

#[test]
fn the_call_overrides_the_setting() {
    alone("the_call_overrides_the_setting", "3", || {
        assert_eq!([1, 0, 0, 5].map(started_by), [0, 2, 0, 2]);
    });
}

#[test]
fn a_bad_setting_is_named() {
    alone("a_bad_setting_is_named", "many", || {
        let error = Library::built_in::<Cpu>().unwrap().device(0).unwrap_err().to_string();
        assert!(error.contains("CROSSGEMM_THREADS is `many`"), "{error}");
    });
}

#[test]
fn the_affinity_mask_limits_the_workers() {
    alone("the_affinity_mask_limits_the_workers", "", || {
        // SAFETY: the set is plain data, of the size that is passed.
        unsafe {
            let mut set = std::mem::zeroed();
            libc::CPU_SET(libc::sched_getcpu() as usize, &mut set);
            assert_eq!(libc::sched_setaffinity(0, size_of_val(&set), &set), 0);
        }
        assert_eq!(started_by(0), 0);
    });
}

#[test]
fn idle_workers_sleep() {
    alone("idle_workers_sleep", "4", || {
        assert_eq!(started_by(0), 3);
        let asleep = || threads().iter().filter(|stat| stat.contains("(crossgemm-cpu) S")).count();
        let settled = (0..1000).any(|_| {
            std::thread::sleep(Duration::from_millis(10));
            asleep() == 3
        });
        assert!(settled, "{:?}", threads());
    });
}

#[test]
fn a_forked_child_gets_workers_of_its_own() {
    alone("a_forked_child_gets_workers_of_its_own", "3", || {
        assert!(squares(0));
        // Another thread keeps the pool busy while the process forks.
        std::thread::spawn(|| while squares(0) {});
        (0..10).for_each(|_| in_fork(|| squares(0) && threads().len() == 3));
        assert!(squares(0));
    });
}

#[test]
fn a_child_forked_during_the_first_call_multiplies() {
    for _ in 0..8 {
        alone("a_child_forked_during_the_first_call_multiplies", "3", || {
            let first_call = || {
                let ones = Matrix::from_vec(128, 128, vec![1f64; 128 * 128]).unwrap();
                let mut c = ones.clone();
                let problem = Product::new(&ones, &ones, &mut c).into_problem().unwrap().unwrap();
                Cpu::open(0).unwrap().gemm(&problem).is_ok() && c.as_slice() == [128.0; 128 * 128]
            };
            let other = std::thread::spawn(first_call);
            (0..3).for_each(|_| in_fork(first_call));
            assert!(other.join().unwrap());
        });
    }
}

#[test]
fn concurrent_callers_share_one_pool() {
    alone("concurrent_callers_share_one_pool", "3", || {
        let callers: Vec<_> =
            (0..16).map(|_| std::thread::spawn(|| (0..4).all(|_| squares(0)))).collect();
        assert!(callers.into_iter().all(|caller| caller.join().unwrap()));
        let workers = threads().iter().filter(|stat| stat.contains("(crossgemm-cpu)")).count();
        assert!(workers < std::thread::available_parallelism().unwrap().get().max(3), "{workers}");
    });
}

#[test]
fn calls_from_inside_rayon_finish() {
    let pool = rayon::ThreadPoolBuilder::new().num_threads(4).build().unwrap();
    let nested = || (0..6).into_par_iter().all(|_| (0..4).into_par_iter().all(|_| squares(4)));
    assert!(pool.install(nested));
}

#[test]
fn a_product_split_along_k_repeats_its_bits() {
    let (side, k) = (8, 200_000);
    let values = (0..side * k).map(|i| (i as f32).sin()).collect();
    let a = Matrix::from_vec(side, k, values).unwrap();
    let run = |threads| {
        let mut c = Matrix::<f32>::zeros(side, side).unwrap();
        let product = Product::new(&a, a.t(), &mut c).threads(threads);
        let plan = CPU.library().plan(None, &product.spec().unwrap()).unwrap();
        assert_ne!(plan.get("task_k"), Some(&k.into()), "{plan}");
        CPU.execute(product).unwrap();
        c.into_vec()
    };
    let first = run(7);
    assert!((0..20).all(|_| run(7) == first));
}
