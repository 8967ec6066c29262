#!/usr/bin/env bash
# Holds this tree to each release in tests/releases, where that needs the git history and minutes:
# the Rust API by cargo-semver-checks, and the release's own plugin binaries by conformance.
cd "$(dirname "$0")/.."
source .ci/lib.sh

export PATH="$PATH:$tools/semver/bin"
command -v cargo-semver-checks >/dev/null ||
    cargo install --locked --root "$tools/semver" cargo-semver-checks
target="$(realpath -m "${CARGO_TARGET_DIR:-target}")"
cargo build --locked --bin crossgemm

for release in tests/releases/*/; do
    tree="$target/releases/$(basename "$release")"
    mkdir -p "$tree"
    git archive "$(cat "$release/commit")" | tar -x -C "$tree"

    # The version number must not excuse a break, so every release counts as a minor one.
    cargo semver-checks --baseline-root "$tree" --release-type minor \
        --package crossgemm --package crossgemm-api --package crossgemm-conformance

    cargo build --locked --manifest-path "$tree/Cargo.toml" --target-dir "$tree/target" \
        --package crossgemm-plugin-cpu --package crossgemm-plugin-ascend-sim
    chmod -R go-w "$tree/target/debug"
    for backend in cpu ascend-sim; do
        "$target/debug/crossgemm" conform --quick --backend "$backend" --kernel default \
            --plugin-path "$tree/target/debug/libcrossgemm_plugin_${backend/-/_}.so"
    done
done
