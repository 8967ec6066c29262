#!/usr/bin/env bash
# Lints all the Python in the repository, then installs the package as a user would and tests it.
# Tests that need a GPU show as skipped.
source .ci/lib.sh

work="$(mktemp -d)"
trap 'rm -rf "$work"' EXIT
unset CROSSGEMM_BACKEND
export MYPY_CACHE_DIR="$work/mypy"
pip_install ruff==0.17.8 mypy==2.5.0 numpy matplotlib ml_dtypes mpmath safetensors hypothesis pytest \
    astropy dask gguf==0.19.0 jax pandas pint scipy unyt xarray

ruff check .
ruff format --check --exclude '*.md' .
mypy

# The dev profile builds sooner, and is optimised where the tests need that.
MATURIN_PEP517_ARGS="--profile dev --locked" pip wheel --quiet --no-deps --wheel-dir "$work" .
pip_install --no-deps --target "$work/site" "$work"/crossgemm-*-abi3-*.whl
export PYTHONPATH="$work/site"
test -f "$work/site/crossgemm/py.typed"
python3 -m mypy.stubtest --mypy-config-file pyproject.toml crossgemm._native
python3 -m pytest --quiet
python3 benches/python_overhead.py --rounds 3 --calls 10 >/dev/null
python3 benches/python_complex.py --rounds 1 --shape 40x40x40 >/dev/null

# The same wheel under a later Python, with PyTorch.
if command -v micromamba >/dev/null; then
    torch_install
    "$tools/torch/bin/python" -m pytest --quiet crates/python/tests/test_torch*.py \
        crates/python/tests/test_{complex,experts,linear,quantised,scaled}.py -k torch
    "$tools/torch/bin/python" benches/python_models.py --device cpu --tiny --compiler eager \
        --layers 1 --rounds 1 --only int4-decode-2 experts-prefill-8 >/dev/null
else
    echo "skipped: PyTorch's tests, for want of micromamba"
fi
