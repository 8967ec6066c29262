#!/usr/bin/env bash
# Builds one folder, and its tarball, that runs on GPU, NPU and CPU-only nodes from any place.
set -euo pipefail

usage() {
    cat <<END
Usage: tools/bundle.sh [OPTIONS]

  --cuda-arch LIST  compile CUDA kernels for these architectures, or for \`none\`
                    [default: $cuda_archs]
  --ascend          compile the Ascend kernels too; needs CANN on this machine
  --cluster         add bin/crossgemm-cluster; needs MPI and libclang on this machine
  --profile NAME    the cargo profile [default: release]
  --out DIR         where the folder and the tarball go [default: dist in the checkout]

The last line of the output is the folder's path.
END
}

fail() {
    echo "error: $*" >&2
    exit 1
}

root="$(cd "$(dirname "$0")/.." && pwd)"
cuda_archs=sm_75,sm_80,sm_86,sm_89,sm_90,sm_100,sm_120
ascend= cluster= profile=release out="$root/dist"
while (($#)); do
    case "$1" in
    --*=*) set -- "${1%%=*}" "${1#*=}" "${@:2}" && continue ;;
    --cuda-arch) cuda_archs="${2:?needs a value}" && shift ;;
    --profile) profile="${2:?needs a value}" && shift ;;
    --out) out="${2:?needs a value}" && shift ;;
    --ascend) ascend=yes ;;
    --cluster) cluster=yes ;;
    -h | --help) usage && exit ;;
    *) usage >&2 && fail "unknown option $1" ;;
    esac
    shift
done

# Plugins and kernels that others can write are refused when they are loaded.
umask 022
mkdir -p "$out"
out="$(cd "$out" && pwd)"
work="$(mktemp -d "$out/.bundle-XXXXXX")"
trap 'rm -rf "$work"' EXIT
stage="$work/stage"
mkdir -p "$stage"/{bin,lib/crossgemm,lib/pkgconfig,include,share/crossgemm}
cd "$root"

# Builds without linked-in back ends, and keeps cargo's list of what it made.
build() {
    cargo build --locked --profile "$profile" --no-default-features "$@" \
        --message-format json-render-diagnostics >"$work/built.json"
}
# The files of the last build whose names match a pattern.
built() {
    grep -o "\"/[^\"]*/$1\"" "$work/built.json" | tr -d '"' | grep -v "/deps/$1" | sort -u ||
        fail "the build made no $1"
}

build --features crossgemm/cli
install "$(built crossgemm)" "$stage/bin/"
install "$(built libcrossgemm_blas.so)" "$stage/lib/"
# The file has its SONAME, and the link is for the linker.
install "$(built libcrossgemm_c.so)" "$stage/lib/libcrossgemm.so.1"
ln -s libcrossgemm.so.1 "$stage/lib/libcrossgemm.so"
built 'libcrossgemm_plugin_[a-z_]*\.so' | xargs -d '\n' install -t "$stage/lib/crossgemm/"
if [ "$cluster" ]; then
    build --package crossgemm-cluster --features crossgemm-cluster/cli
    install "$(built crossgemm-cluster)" "$stage/bin/"
fi
version="$("$stage/bin/crossgemm" --version | awk '{print $NF}')"
sed "s/@VERSION@/$version/" crates/c/crossgemm.pc.in >"$stage/lib/pkgconfig/crossgemm.pc"
install -m 644 include/*.h "$stage/include/"
cp -r --no-preserve=mode LICENSE-* README.md docs "$stage/share/crossgemm/"
cp -r --no-preserve=mode examples/data "$stage/share/crossgemm/examples"

# The kernels must be those of the bundle's own plugins.
warm() {
    env -u CROSSGEMM_PLUGIN_PATH "$stage/bin/crossgemm" warm "$@" \
        --out "$stage/lib/crossgemm/kernels" >&2
}
if [ "$cuda_archs" != none ]; then
    warm --backend cuda --arch "$cuda_archs" ||
        fail "the CUDA kernels were not compiled; --cuda-arch none makes a bundle without them"
fi
if [ "$ascend" ]; then
    warm --backend ascend
fi

name="crossgemm-$version-$(uname -m)-linux"
(cd "$stage" && find . -type f -print0 | sort -z | xargs -0 sha256sum) >"$work/SHA256SUMS"
mv "$work/SHA256SUMS" "$stage/"
mv "$stage" "$work/$name"
tar -C "$work" --sort=name --owner=0 --group=0 --numeric-owner -czf "$work/$name.tar.gz" "$name"

rm -rf "${out:?}/$name"
mv "$work/$name" "$work/$name.tar.gz" "$out/"
printf '%s\n' "$out/$name.tar.gz" "$out/$name"
