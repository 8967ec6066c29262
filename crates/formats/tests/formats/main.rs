//! Reading checkpoints. The values of each format are held to golden data by the conformance suite.

mod adapters;
mod experts;
mod gguf;
mod quantise;

use crossgemm_api::Result;
use proptest::test_runner::{Config, RngSeed};

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T>, cause: &str) {
    let error = result.unwrap_err().to_string();
    assert!(error.contains(cause), "no `{cause}` in: {error}");
}

/// `PROPTEST_CASES` asks for a longer run.
fn seeded(cases: u32) -> Config {
    let cases = std::env::var("PROPTEST_CASES").map_or(cases, |it| it.parse().unwrap());
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
