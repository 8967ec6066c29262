#!/usr/bin/env bash
# Runs the NEON kernels under qemu: the conformance suite, and the tests that depend on the target.
source .ci/lib.sh

triple=aarch64-unknown-linux-gnu
apt_install qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross
cross_compile $triple

export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="qemu-aarch64 -L /usr/aarch64-linux-gnu"
unset CROSSGEMM_BACKEND CROSSGEMM_PLUGIN_PATH
build=(--locked -p crossgemm -p crossgemm-cpu
    --no-default-features --features crossgemm/cli,crossgemm/cpu)

tests=(--test properties --test activations --test float_modes)
cargo build "${build[@]}" --bin crossgemm "${tests[@]}"
crossgemm() { $CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER "${CARGO_TARGET_DIR:-target}/$triple/debug/crossgemm" "$@"; }

# A Neoverse N1 has the dot-product extension. A Cortex-A72 has not, and must not be given it.
QEMU_CPU=neoverse-n1 crossgemm conform --backend cpu --quick --kernel 'neon*'
QEMU_CPU=cortex-a72 crossgemm conform --backend cpu --quick --kernel default
QEMU_CPU=neoverse-n1 PROPTEST_CASES=600 cargo test "${build[@]}" "${tests[@]}" \
    -- --skip invariance::
# Of qemu's CPUs, only `max` has the bf16 extension.
QEMU_CPU=max cargo test "${build[@]}" --test properties -- subnormals:: products_of_many_whole_tiles
