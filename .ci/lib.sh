# Shared by .ci/run and .ci/checks/*.sh, which source it from the repository root.
set -euo pipefail

tools="${XDG_CACHE_HOME:-$HOME/.cache}/crossgemm-ci"
mkdir -p "$tools"

# in_turn LOCK COMMAND...: runs the command once no other check holds that lock.
in_turn() { (flock 9 && "${@:2}") 9>"$tools/$1.lock"; }

make_venv() { [ -x "$tools/venv/bin/pip" ] || python3 -m venv "$tools/venv"; }
in_turn venv make_venv
export VIRTUAL_ENV="$tools/venv" PATH="$tools/venv/bin:$PATH"

pip_install() { in_turn pip pip install --quiet --no-compile "$@"; }

# What the checks import. It comes all at once, so that none sees a package that is half there.
python_install() {
    pip_install ruff==0.17.8 mypy==2.5.0 gguf==0.19.0 astropy dask huggingface_hub hypothesis jax \
        matplotlib ml_dtypes mpmath numpy pandas pint pytest safetensors scipy unyt xarray
}

apt_install() { in_turn apt install_debs "$@"; }
install_debs() {
    dpkg -s "$@" >/dev/null 2>&1 && return
    local sudo=
    [ "$(id -u)" = 0 ] || sudo=sudo
    $sudo apt-get update -qq &&
        $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "$@" >/dev/null
}

# conda_install NAME PROGRAM PACKAGE...: makes the environment $tools/NAME, unless it has PROGRAM.
conda_install() { in_turn conda make_environment "$@"; }
make_environment() {
    [ -x "$tools/$1/bin/$2" ] ||
        micromamba create --quiet --yes --no-pyc --prefix "$tools/$1" --channel conda-forge "${@:3}"
}

# Puts a Python with PyTorch and Transformers into $tools/torch. It needs micromamba: PyPI's PyTorch
# would bring gigabytes of CUDA along.
torch_install() {
    conda_install torch pytest python=3.12 'pytorch=2.10.0=cpu_generic*' numpy hypothesis pytest
    in_turn torch "$tools/torch/bin/python" -m pip install --quiet --no-compile \
        transformers==5.17.0 gguf==0.19.0 peft==0.22.0
}

# Makes cargo build for the target $1. Without `rustup target add`, conda-forge's toolchain stands in.
cross_compile() {
    if [ ! -d "$(rustc --print target-libdir --target "$1")" ]; then
        conda_install rust rustc {rust,rust-std-aarch64-{unknown-linux-gnu,apple-darwin}}=1.94.0
        PATH="$tools/rust/bin:$PATH"
    fi
    export CARGO_BUILD_TARGET=$1 CARGO_PROFILE_DEV_DEBUG=false
    export CARGO_BUILD_BUILD_DIR="${CARGO_BUILD_BUILD_DIR:-${CARGO_TARGET_DIR:-target}}/cross"
}

# Cargo compiles a crate again for each set of features below it, and those depend on the packages and
# targets that a command names. So the checks keep to two selections.

# The default members' programs and libraries. With the examples, cargo picks `cargo test`'s features.
build() { cargo build --locked --lib --bins --examples; }

# cargo_extras COMMAND...: cargo on what `cargo test` leaves out.
cargo_extras() {
    apt_install libopenmpi-dev openmpi-bin libclang-dev
    cargo "$1" --locked --package=crossgemm{,-cluster,-generate} --features crossgemm/ndarray "${@:2}"
}
