#!/usr/bin/env bash
# Type-checks the library and the command for macOS on Apple silicon. Nothing is linked or run.
source .ci/lib.sh

# The build script of `psm` assembles one file for the target.
apt_install clang
export CC_aarch64_apple_darwin=clang
cross_compile aarch64-apple-darwin
cargo check --locked --package crossgemm --lib --bins
