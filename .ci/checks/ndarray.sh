#!/usr/bin/env bash
# The `ndarray` feature, which `cargo test` leaves off.
source .ci/lib.sh

cargo_extras test --test ndarray
cargo_extras test --doc ndarray
