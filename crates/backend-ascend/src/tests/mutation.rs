//! Broken kernels, each of which the simulator or the self-test must catch.

use std::ffi::CString;

use crossgemm_api::{DType, Result};

use super::{Rig, assert_says, compile};
use crate::kernel::{BLOCKS, Kernel};

/// Takes out each line that sets, waits or is a barrier, and returns the errors.
fn remove_each_synchronisation(kernel: Kernel) -> Vec<String> {
    let (file, source) = kernel.unit().files.swap_remove(0);
    let calls = |line: &str| {
        ["set_flag(", "wait_flag(", "pipe_barrier("].map(|call| line.matches(call).count())
    };
    let (mut errors, mut survivors) = (Vec::new(), Vec::new());
    for (line, number) in source.lines().zip(1..).filter(|(line, _)| calls(line) != [0; 3]) {
        assert_eq!(calls(line).iter().sum::<usize>(), 1, "{file}:{number} must hold one call");
        let rig = Rig::new();
        let npu = rig.open();
        let name = CString::new(file).unwrap();
        // SAFETY: the name is a C string, which the library copies.
        unsafe { (rig.simulator.remove_line)(rig.id, name.as_ptr(), number) };
        match npu.self_test(kernel, npu.toolchain.entry(&kernel.unit()).unwrap()) {
            Err(error) if rig.counters().violations > 0 => errors.push(error.to_string()),
            _ => survivors.push(format!("{file}:{number}: {}", line.trim())),
        }
    }
    assert!(survivors.is_empty(), "not caught:\n{}", survivors.join("\n"));
    println!("{kernel}: {} mutants caught", errors.len());
    errors
}

#[track_caller]
fn assert_rules_fired(errors: &[String], rules: &[&str]) {
    for rule in rules {
        assert!(errors.iter().any(|error| error.contains(rule)), "no `{rule}` in {errors:#?}");
    }
}

#[test]
fn every_set_wait_and_barrier_of_the_cube_kernel_is_needed() {
    // One accumulator, then two.
    for block in [BLOCKS[0], BLOCKS[3]] {
        let errors = remove_each_synchronisation(Kernel::Gemm(DType::F16, block));
        let rules = ["hazard", "double set", "endless wait", "flag left set", "missing barrier"];
        assert_rules_fired(&errors, &rules);
    }
}

#[test]
fn every_set_wait_and_barrier_of_the_epilogue_is_needed() {
    let errors = remove_each_synchronisation(Kernel::Epilogue);
    assert_rules_fired(&errors, &["hazard", "endless wait", "missing barrier"]);
}

#[test]
fn every_set_and_wait_of_the_repacker_is_needed() {
    let errors = remove_each_synchronisation(Kernel::Repack);
    assert_rules_fired(&errors, &["hazard", "endless wait", "flag left set"]);
}

/// Self-tests the reference kernel with `from` replaced by `to` in its source.
fn rewritten(input: DType, from: &str, to: &str) -> Result<()> {
    let kernel = Kernel::Gemm(input, BLOCKS[0]);
    let mut unit = kernel.unit();
    assert!(unit.files[0].1.contains(from), "the kernel no longer has `{from}`");
    unit.files[0].1 = unit.files[0].1.replace(from, to).into();
    Rig::new().open().self_test(kernel, compile(&unit)?)?
}

#[test]
fn plain_tiles_are_caught_on_ragged_edges() {
    for tile in ["TileLeft", "TileRight", "TileAcc"] {
        assert_says(rewritten(DType::F16, &format!("{tile}Compact"), tile), "fractal pitch");
    }
}

#[test]
fn a_transposed_f32_input_needs_its_k_aligned() {
    assert_says(rewritten(DType::F32, "INPUT == kF32 && kAByColumns", "false"), "fractal pitch");
}

#[test]
fn a_rounded_k_reads_unwritten_memory() {
    assert_says(rewritten(DType::F16, "Min(BASE_K, depth - offset)", "BASE_K"), "unwritten memory");
}

#[test]
fn modes_left_by_an_earlier_kernel_are_caught() {
    assert_says(rewritten(DType::F16, "ResetModes();", ""), "modes:");
}

#[test]
fn a_load_that_the_hardware_lacks_does_not_compile() {
    let (from, to) = (
        "ColumnMajor<In> source(first, extent, ColumnPitch",
        "RowMajor<In> source(first, extent, RowPitch",
    );
    assert_says(rewritten(DType::F16, from, to), "TLOAD converts only ND to NZ and DN to ZN");
}

#[test]
fn the_self_test_catches_wrong_numbers_that_break_no_rule() {
    for (from, to) in [("bias + tile.col", "bias"), ("item * layout.batchPitch + ", "")] {
        let error = assert_says(rewritten(DType::F16, from, to), "failed its self-test");
        assert!(error.to_string().contains(", not "), "{error}");
    }
}
