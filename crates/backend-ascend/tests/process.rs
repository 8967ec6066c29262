//! The simulated back end in a process that forks and has small stacks. It is one test, since a
//! fork must know what every thread is doing.
#![cfg(target_os = "linux")]

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use crossgemm_api::{Device, Library, Matrix, Precision, Product, Result};
use crossgemm_ascend::AscendSim;

fn square(npu: Device, side: usize, precision: Precision) -> Result<()> {
    let a = Matrix::from_vec(side, side, vec![1f32; side * side])?;
    let mut c = npu.zeros::<f32>(side, side)?;
    npu.execute(Product::new(&a, &a, &mut c).precision(precision))?;
    assert!(c.download()?.as_slice().iter().all(|&x| x == side as f32));
    Ok(())
}

/// Whether a child of `fork` gets the product. It fails if that gets no error about the fork either.
fn works_in_a_child(npu: Device) -> bool {
    // SAFETY: the child only makes the calls under test, and an alarm ends it if they hang.
    let status = unsafe {
        let (child, mut status) = (libc::fork(), 0);
        if child == 0 {
            libc::alarm(60);
            libc::_exit(match square(npu, 20, Precision::Native) {
                Ok(()) => 0,
                Err(error) if error.to_string().contains("forked") => 1,
                Err(_) => 2,
            });
        }
        libc::waitpid(child, &mut status, 0);
        status
    };
    assert!(libc::WIFEXITED(status) && libc::WEXITSTATUS(status) < 2, "status {status:#x}");
    status == 0
}

#[test]
fn small_stacks_work_and_a_fork_gives_a_result_or_an_error() {
    let first = std::thread::Builder::new().stack_size(64 << 10).spawn(|| {
        let npu = Library::built_in::<AscendSim>().unwrap().device(0).unwrap();
        square(npu, 150, Precision::Reproducible).unwrap();
        square(npu, 150, Precision::Native).unwrap();
        square(npu, 20, Precision::Native).unwrap();
        // Here the kernel runs when the result is waited for.
        let (a, mut c) = (npu.zeros::<f32>(20, 20).unwrap(), npu.zeros::<f32>(20, 20).unwrap());
        npu.execute(Product::new(&a, &a, &mut c)).unwrap();
        assert_eq!(c.download().unwrap().as_slice(), [0.0; 400]);
        npu
    });
    let npu = first.unwrap().join().unwrap();
    assert!(works_in_a_child(npu));

    static DONE: AtomicBool = AtomicBool::new(false);
    let busy = std::thread::spawn(move || {
        while !DONE.load(SeqCst) {
            square(npu, 150, Precision::Native).unwrap();
        }
    });
    let mut refusals = 0;
    while refusals < 5 && !busy.is_finished() {
        std::thread::sleep(Duration::from_millis(3));
        refusals += usize::from(!works_in_a_child(npu));
    }
    DONE.store(true, SeqCst);
    busy.join().unwrap();
}
