#!/usr/bin/env bash
# The format, lints and documentation of all the Rust code.
source .ci/lib.sh

cargo fmt --all --check
apt_install libopenmpi-dev openmpi-bin libclang-dev
all=(--locked --workspace --features crossgemm/ndarray)
cargo clippy "${all[@]}" --all-targets -- -D warnings
cargo clippy --locked --package crossgemm-cluster --no-default-features -- -D warnings
RUSTDOCFLAGS="-D warnings" cargo doc "${all[@]}" --no-deps --lib
