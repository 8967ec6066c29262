//! Broken kernels, each of which the simulator or the self-test must catch.

use std::ffi::CString;

use crossgemm_api::{DType, Result};

use super::{Rig, assert_says, compile};
use crate::kernel::{BLOCKS, Kernel};

/// Takes out each line of `file` that sets, waits or is a barrier, and returns the errors.
fn remove_each_synchronisation(kernel: Kernel, file: &str) -> Vec<String> {
    let (_, source) = kernel.unit().files.into_iter().find(|(name, _)| *name == file).unwrap();
    let calls = |line: &str| {
        ["set_flag(", "wait_flag(", "pipe_barrier(", "dcci("].map(|call| line.matches(call).count())
    };
    let (mut errors, mut survivors) = (Vec::new(), Vec::new());
    for (line, number) in source.lines().zip(1..).filter(|(line, _)| calls(line) != [0; 4]) {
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
        let errors =
            remove_each_synchronisation(Kernel::Gemm(DType::F16, block), "gemm_performance.cpp");
        let rules = ["hazard", "double set", "endless wait", "flag left set", "missing barrier"];
        assert_rules_fired(&errors, &rules);
    }
}

#[test]
fn every_set_wait_and_barrier_of_the_vector_tiles_is_needed_by_each_of_their_kernels() {
    for kernel in [Kernel::Epilogue, Kernel::Widen, Kernel::Gather, Kernel::Reorder] {
        let errors = remove_each_synchronisation(kernel, "tiles.hpp");
        assert_rules_fired(&errors, &["hazard", "endless wait", "missing barrier"]);
        assert_eq!(remove_each_synchronisation(kernel, &format!("{kernel}.cpp")), [""; 0]);
    }
}

#[test]
fn the_sort_must_write_its_stores_back() {
    assert_rules_fired(&remove_each_synchronisation(Kernel::Route, "route.cpp"), &["cached store"]);
}

#[test]
fn every_set_and_wait_of_the_repacker_is_needed() {
    let errors = remove_each_synchronisation(Kernel::Repack, "repack.cpp");
    assert_rules_fired(&errors, &["hazard", "endless wait", "flag left set"]);
}

/// Self-tests the reference kernel with `from` replaced by `to` in its source.
fn rewritten(input: DType, from: &str, to: &str) -> Result<()> {
    with_rewritten(Kernel::Gemm(input, BLOCKS[0]), from, to)
}

fn with_rewritten(kernel: Kernel, from: &str, to: &str) -> Result<()> {
    let mut unit = kernel.unit();
    let file = unit.files.iter_mut().find(|(_, text)| text.contains(from));
    let (_, text) = file.unwrap_or_else(|| panic!("the kernel no longer has `{from}`"));
    *text = text.replace(from, to).into();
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
    for (from, to) in
        [("g.biasPitch + tile.col", "g.biasPitch"), ("item * layout.batchPitch + ", "")]
    {
        let error = assert_says(rewritten(DType::F16, from, to), "failed its self-test");
        assert!(error.to_string().contains(", not "), "{error}");
    }
}

#[test]
fn the_self_test_catches_a_wrong_term_in_each_vector_kernel() {
    for (kernel, from, to) in [
        (Kernel::Epilogue, "split * e.splitBytes", "0"),
        (Kernel::Widen, "kCodebooks + part * kRowBytes", "kCodebooks"),
        (Kernel::Route, "int32_t(token)", "int32_t(choice)"),
        (Kernel::Gather, "weights + at", "weights"),
        (Kernel::Reorder, "TileCoord{item, 0, col", "TileCoord{0, 0, col"),
        (Kernel::Reorder, "if (r.adds)", "if (false)"),
    ] {
        assert_says(with_rewritten(kernel, from, to), ", not ");
    }
}
