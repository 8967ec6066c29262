//! Threads, forks and settings.

use std::time::{Duration, Instant};

use crossgemm::ErrorKind::Unavailable;
use crossgemm::{Gemm, Matrix, Product};
use crossgemm_conformance::Suite;

use crate::{assert_fails, in_child, is_child, six};

fn ones_squared(gemm: &Gemm) -> bool {
    let ones = Matrix::from_vec(512, 512, vec![1f64; 512 * 512]).unwrap();
    gemm.run(&ones, &ones).is_ok_and(|c| c.as_slice().iter().all(|&element| element == 512.0))
}

#[test]
fn sixteen_threads_can_make_the_first_call_at_once() {
    if !is_child() {
        return in_child(|child| child);
    }
    let start = std::sync::Barrier::new(16);
    std::thread::scope(|scope| {
        for _ in 0..16 {
            scope.spawn(|| {
                start.wait();
                assert!((0..2).all(|_| ones_squared(&Gemm::auto())));
            });
        }
    });
}

#[test]
fn a_forked_child_multiplies_while_its_parent_does() {
    if !is_child() {
        return in_child(|child| child);
    }
    let gemm = Gemm::auto().threads(3);
    assert!(ones_squared(&gemm));
    std::thread::scope(|scope| {
        let forks = scope.spawn(|| (0..8).for_each(|_| fork_and(|| ones_squared(&gemm))));
        while !forks.is_finished() {
            assert!(ones_squared(&gemm));
        }
    });
}

#[test]
fn a_child_that_is_forked_during_the_first_call_does_not_hang() {
    if !is_child() {
        return in_child(|child| child);
    }
    let first_call = || match six(&Gemm::auto()) {
        Ok(six) => six == 6.0,
        Err(error) => error.to_string().contains("when this process was forked"),
    };
    // Each round is a process that has made no call yet, and forks a little later than the last.
    for microseconds in (0..400).step_by(10) {
        fork_and(|| {
            let start = std::sync::Barrier::new(2);
            std::thread::scope(|scope| {
                let caller = scope.spawn(|| (start.wait(), first_call()).1);
                start.wait();
                let began = Instant::now();
                while began.elapsed() < Duration::from_micros(microseconds) {}
                fork_and(first_call);
                caller.join().unwrap()
            })
        });
    }
}

/// Forks, and expects `work` to hold in the child.
fn fork_and(work: impl FnOnce() -> bool) {
    // SAFETY: the child uses only crossgemm and the allocator, and leaves without unwinding. The
    // parent waits for or kills no process but that child.
    unsafe {
        let child = libc::fork();
        assert!(child >= 0);
        if child == 0 {
            let held = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
            libc::_exit(i32::from(!held.unwrap_or(false)));
        }
        let (start, mut status) = (Instant::now(), 0);
        while libc::waitpid(child, &mut status, libc::WNOHANG) == 0 {
            if start.elapsed() > Duration::from_secs(120) {
                libc::kill(child, libc::SIGKILL);
                panic!("the child hangs");
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        assert_eq!(status, 0);
    }
}

#[test]
fn a_pin_to_a_missing_device_never_falls_back() {
    if !is_child() {
        return in_child(|child| child.env("CROSSGEMM_BACKEND", "cpu:7"));
    }
    assert_fails(six(&Gemm::auto()), Unavailable, "CROSSGEMM_BACKEND=cpu:7: there is no cpu:7");
    assert_fails(Gemm::auto().device(), Unavailable, "CROSSGEMM_BACKEND");
    assert_eq!(six(&Gemm::on("cpu").unwrap()).unwrap(), 6.0);
}

#[test]
fn settings_that_say_nothing_change_nothing() {
    if !is_child() {
        for (pin, require) in [("", ""), (" Auto ", "0"), ("CPU", "1"), (" ", "False")] {
            let settings = [("CROSSGEMM_BACKEND", pin), ("CROSSGEMM_REQUIRE_ACCELERATOR", require)];
            in_child(|child| child.envs(settings));
        }
        return;
    }
    assert_eq!(six(&Gemm::auto()).unwrap(), 6.0);
}

#[test]
fn the_cpu_can_be_forbidden() {
    if !is_child() {
        let hidden = [("CUDA_VISIBLE_DEVICES", "-1"), ("ASCEND_RT_VISIBLE_DEVICES", "-1")];
        return in_child(|child| child.env("CROSSGEMM_REQUIRE_ACCELERATOR", "1").envs(hidden));
    }
    assert_fails(six(&Gemm::auto()), Unavailable, "cpu: CROSSGEMM_REQUIRE_ACCELERATOR forbids it");
    assert_eq!(six(&Gemm::on("cpu").unwrap()).unwrap(), 6.0);
}

#[test]
fn resident_operands_run_where_they_are_whatever_is_pinned() {
    if !is_child() {
        for pin in ["ascend-sim", "cpu:7"] {
            in_child(|child| child.env("CROSSGEMM_BACKEND", pin));
        }
        return;
    }
    let cpu = Gemm::on("cpu").unwrap().device().unwrap();
    let (two, stream) = (Matrix::from_vec(1, 1, vec![2f32]).unwrap(), cpu.stream().unwrap());
    let (resident, packed, mut c) =
        (cpu.upload(&two).unwrap(), cpu.pack(&two).unwrap(), two.clone());
    assert_eq!(Gemm::auto().run(&resident, &two).unwrap().as_slice(), [4.]);
    assert_eq!(Gemm::auto().run(&two, &packed).unwrap().as_slice(), [4.]);
    let report = Gemm::auto().execute(Product::new(&two, &two, &mut c).stream(&stream));
    assert_eq!(report.unwrap().device(), cpu);
    let verdicts = Gemm::auto().explain(Product::new(&resident, &two, &mut c)).unwrap();
    assert_eq!(verdicts[0].device(), Some(cpu));
}

#[test]
fn conformance_runs_with_no_thread_to_be_had() {
    if !is_child() {
        // No address space holds such a stack, so the test harness too stays on its main thread.
        let stack = (1u64 << 60).to_string();
        return in_child(|child| child.env("RUST_MIN_STACK", stack).arg("--test-threads=1"));
    }
    assert!(std::thread::Builder::new().spawn(|| ()).is_err());
    let suite = Suite::new().quick(true).kernel("default").case("behaviour").case("ragged/f32");
    let outcome = suite.jobs(4).run(Gemm::on("cpu").unwrap().device().unwrap());
    assert!(outcome.is_success(), "{outcome}");
}
