//! The Rust API as a program uses it, on the built-in back ends and on plugins.
#![cfg(feature = "cpu")]

mod busy_gpu;
mod complex;
mod compound;
mod discovery;
mod layers;
mod limits;
mod misaligned;
mod plain;
mod process;
mod products;
mod quantised;
mod reproducible;
mod tiny;
mod wrappers;

use std::process::Command;

use crossgemm::{ErrorKind, Gemm, Matrix, Result};

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(result: Result<T>, kind: ErrorKind, words: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}

/// [[2]]·[[3]].
fn six(gemm: &Gemm) -> Result<f32> {
    let [a, b] = [2f32, 3.].map(|value| Matrix::from_vec(1, 1, vec![value]).unwrap());
    Ok(gemm.run(&a, &b)?.as_slice()[0])
}

/// Whether this is a process that [`in_child`] started.
fn is_child() -> bool {
    std::env::var_os("API_TEST_CHILD").is_some()
}

/// Runs the current test again in a process of its own, which `prepare` sets up.
fn in_child(prepare: impl FnOnce(&mut Command) -> &mut Command) {
    in_copy(&std::env::current_exe().unwrap(), prepare);
}

fn in_copy(program: &std::path::Path, prepare: impl FnOnce(&mut Command) -> &mut Command) {
    let mut command = Command::new(program);
    command.args([std::thread::current().name().unwrap(), "--exact"]).env("API_TEST_CHILD", "1");
    for (name, _) in std::env::vars_os() {
        if name.to_string_lossy().starts_with("CROSSGEMM_") {
            command.env_remove(name);
        }
    }
    let output = prepare(&mut command).output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && text.contains("1 passed"), "{text}{output:?}");
}
