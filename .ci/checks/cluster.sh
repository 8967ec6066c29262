#!/usr/bin/env bash
# Runs mixed cpu and ascend-sim ranks: the library, the golden data and the faults on loopback, and
# jobs across three hosts that are made of network namespaces.
source .ci/lib.sh

apt_install iproute2
python_install
unset CROSSGEMM_BACKEND
set -a && source crates/cluster/tests/loopback.env && set +a

cargo_extras build --bin crossgemm-cluster --example sharded
cargo_extras test --lib --test library
cargo_extras test --doc crates/cluster
mpirun -n 3 "${CARGO_TARGET_DIR:-target}/debug/examples/sharded"
python3 -m pytest --quiet -p no:cacheprovider crates/cluster/tests
