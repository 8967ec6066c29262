#!/usr/bin/env bash
# Lints all the Python in the repository, then installs the package as a user would and tests it.
# Tests that need a GPU show as skipped.
source .ci/lib.sh

work="$(mktemp -d)"
trap 'rm -rf "$work"' EXIT
unset CROSSGEMM_BACKEND
export MYPY_CACHE_DIR="$work/mypy"
python_install

ruff check .
ruff format --check --exclude '*.md' .
mypy

# The dev profile builds sooner, and is optimised where the tests need that.
MATURIN_PEP517_ARGS="--profile dev --locked" pip wheel --quiet --no-deps --wheel-dir "$work" .
pip_install --no-deps --target "$work/site" "$work"/crossgemm-*-abi3-*.whl
export PYTHONPATH="$work/site"
test -f "$work/site/crossgemm/py.typed"

# Away from the checkout, with no setting but the wheel's place.
cp examples/data/{x.npy,q4.gguf} "$work"
(cd "$work" && env -i PYTHONPATH="$PYTHONPATH" "$tools/venv/bin/python3") <<'END'
import crossgemm, numpy, os

assert crossgemm.__file__.startswith(os.environ["PYTHONPATH"]), crossgemm.__file__
y = crossgemm.linear(numpy.load("x.npy"), crossgemm.load("q4.gguf", "up.weight", device="cpu"))
assert y.tolist() == [[-78, -36, -58, -64], [-56, -59, -46, -97]], y
END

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
