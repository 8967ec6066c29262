//! Tests of the contract between crossgemm and its back ends.

mod header;
mod loader;
mod mock;
mod reshaping;
mod resident;
mod validation;
mod views;

use crossgemm_api::{ErrorKind, Result};
use proptest::test_runner::{Config, RngSeed};

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(result: Result<T>, kind: ErrorKind, words: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
