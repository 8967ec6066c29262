# Shared by .ci/run and .ci/checks/*.sh, which source it from the repository root.
set -euo pipefail

tools="${XDG_CACHE_HOME:-$HOME/.cache}/crossgemm-ci"
[ -x "$tools/venv/bin/pip" ] || python3 -m venv "$tools/venv"
export VIRTUAL_ENV="$tools/venv" PATH="$tools/venv/bin:$PATH"

pip_install() { pip install --quiet "$@"; }

apt_install() {
    dpkg -s "$@" >/dev/null 2>&1 && return
    local sudo=
    [ "$(id -u)" = 0 ] || sudo=sudo
    $sudo apt-get update -qq
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "$@" >/dev/null
}

# Puts a Python with PyTorch and Transformers into $tools/torch. It needs micromamba: PyPI's PyTorch
# would bring gigabytes of CUDA along.
torch_install() {
    [ -x "$tools/torch/bin/pytest" ] || micromamba create --quiet --yes --prefix "$tools/torch" \
        --channel conda-forge python=3.12 'pytorch=2.10.0=cpu_generic*' numpy hypothesis pytest
    "$tools/torch/bin/python" -m pip install --quiet transformers==5.17.0 gguf==0.19.0 peft==0.22.0
}
