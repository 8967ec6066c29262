#!/usr/bin/env bash
# Runs mixed cpu and ascend-sim ranks: the library, the golden data and the faults on loopback, and
# jobs across three hosts that are made of network namespaces.
source .ci/lib.sh

apt_install libopenmpi-dev openmpi-bin libclang-dev iproute2
pip_install numpy ml_dtypes safetensors pytest
unset CROSSGEMM_BACKEND
set -a && source crates/cluster/tests/loopback.env && set +a

cargo test --locked --package crossgemm-cluster
cargo clippy --locked --package crossgemm-cluster --no-default-features -- -D warnings
RUSTDOCFLAGS="-D warnings" cargo doc --locked --no-deps --package crossgemm-cluster
mpirun -n 3 "${CARGO_TARGET_DIR:-target}/debug/examples/sharded"
python3 -m pytest --quiet -p no:cacheprovider crates/cluster/tests
