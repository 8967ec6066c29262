#!/usr/bin/env bash
# Holds `crossgemm run` and the MLP example to NumPy: on files of every kind, and on real weights.
source .ci/lib.sh

crossgemm="${CARGO_TARGET_DIR:-target}/debug/crossgemm"
python_install
build

python3 tests/numpy/matmul.py "$crossgemm"
python3 tests/numpy/files.py "$crossgemm"
python3 tests/numpy/reproducible.py "$crossgemm" --backend cpu --backend ascend-sim
python3 tests/numpy/smollm.py "$crossgemm" --backend cpu --backend ascend-sim
python3 tests/numpy/mlp.py "$(dirname "$crossgemm")/examples/mlp" --backend cpu --backend ascend-sim
