#!/usr/bin/env bash
# Uses crossgemm from outside the checkout: installed from git, installed from the files that
# `cargo package` makes, and as a git dependency.
source .ci/lib.sh

root="$PWD"
work="$(mktemp -d)"
trap 'rm -rf "$work"' EXIT
python_install

# The checkout's build folder and settings, so that dependencies are not compiled again.
CARGO_TARGET_DIR="$(realpath -m "${CARGO_TARGET_DIR:-target}")"
export CARGO_TARGET_DIR CARGO_PROFILE_DEV_DEBUG="${CARGO_PROFILE_DEV_DEBUG:-line-tables-only}"

git init --quiet "$work/repo"
git ls-files -z --cached --others --exclude-standard | xargs -0 cp -P --parents -t "$work/repo"
# Unoptimised, as in a user's debug build: that compiles several times sooner, and little is multiplied.
sed -i '/^\[profile\.dev\.package\]/,/^$/d' "$work/repo/Cargo.toml"
git -C "$work/repo" add --all
git -C "$work/repo" -c user.name=ci -c user.email=ci@localhost commit --quiet --message "Snapshot"
cp examples/data/{x.npy,q4.gguf} "$work"

# Multiplies a quantised weight with the command installed under $1, which has every back end.
check_installed() {
    env -i "$1/bin/crossgemm" run "$work/x.npy" "$work/q4.gguf:up.weight" --transpose-b -o "$1/y.npy"
    python3 - "$1/y.npy" <<'END'
import numpy, sys

y = numpy.load(sys.argv[1])
assert y.tolist() == [[-78, -36, -58, -64], [-56, -59, -46, -97]], y
END
    "$1/bin/crossgemm" conform --backend cpu --quick --kernel default
    "$1/bin/crossgemm" plan 64 64 64 --backend cuda >/dev/null
    "$1/bin/crossgemm" plan 64 64 64 --backend ascend >/dev/null
}

echo "cargo install --git"
cd "$work"
cargo install --quiet --locked --debug --git "file://$work/repo" --root "$work/from-git" crossgemm
check_installed "$work/from-git"

echo "a git dependency"
cargo new --quiet --vcs none user
cd user
cargo add --quiet --git "file://$work/repo" crossgemm
cp "$root/Cargo.lock" .
cat >src/main.rs <<'END'
use crossgemm::{Gemm, Matrix};

fn main() -> crossgemm::Result<()> {
    let a = Matrix::from_vec(2, 3, vec![1f32, 2., 3., 4., 5., 6.])?;
    let b = Matrix::from_vec(3, 1, vec![1f32, 1., 1.])?;
    let c = Gemm::auto().run(&a, &b)?;
    assert_eq!(c.as_slice(), [6., 15.]);
    Ok(())
}
END
cargo run --quiet
# A library user can leave the command's dependencies out.
cargo add --quiet --git "file://$work/repo" crossgemm --no-default-features --features cpu
if cargo tree --prefix none | grep -E '^(clap|indicatif|py_literal|safetensors) '; then
    exit 1
fi

echo "cargo package"
cd "$work/repo"
crates="$(cargo tree --locked --edges normal,build --prefix none --package crossgemm |
    grep -o '^crossgemm[a-z-]*' | sort -u)"
# shellcheck disable=SC2046,SC2086
cargo package --quiet --locked --no-verify --target-dir "$work/packed" $(printf -- '-p %s ' $crates)
mkdir -p "$work/crates/.cargo"
cd "$work/crates"
# Until the crates are in a registry, each finds the others where they are unpacked.
echo '[patch.crates-io]' >.cargo/config.toml
for crate in $crates; do
    mkdir "$crate"
    tar -xzf "$work/packed/package/$crate"-[0-9]*.crate -C "$crate" --strip-components 1
    [ "$crate" = crossgemm ] || echo "$crate = { path = '$crate' }" >>.cargo/config.toml
done
cargo install --quiet --debug --path crossgemm --root "$work/from-crates"
check_installed "$work/from-crates"
