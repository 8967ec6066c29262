#!/usr/bin/env bash
# Holds the tokens that the Llama example generates to those of Transformers.
source .ci/lib.sh

cargo_extras build --bin generate
if command -v micromamba >/dev/null; then
    torch_install
    GENERATE="${CARGO_TARGET_DIR:-target}/debug/generate" \
        "$tools/torch/bin/python" -m pytest --quiet examples/generate
else
    echo "skipped: the comparison with Transformers, for want of micromamba"
fi
