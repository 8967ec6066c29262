#!/usr/bin/env bash
# The tests, which need nothing installed.
cargo test --locked
