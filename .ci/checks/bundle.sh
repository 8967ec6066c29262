#!/usr/bin/env bash
# Builds the bundle, and runs it as a node would: unpacked elsewhere, read-only, with no compiler,
# home folder or settings.
source .ci/lib.sh

work="$(mktemp -d)"
trap 'chmod -R u+w "$work"; rm -rf "$work"' EXIT
apt_install pkgconf
pip_install nvidia-cuda-nvrtc==13.0.88

# Kernels that cuda.sh has compiled are taken from its cache.
folder="$(CROSSGEMM_CACHE_DIR="$tools/kernels" \
    tools/bundle.sh --profile dev --cuda-arch sm_75 --out "$work/dist" | tail -1)"
bundle="$work/a node/$(basename "$folder")"
mkdir "$work/a node" "$work/job"
tar -xzf "$folder.tar.gz" -C "$work/a node"
rm -r "$work/dist"
chmod -R a-w "$work/a node"
chmod 755 "$work"

# Permissions do not bind root.
as_user=()
if [ "$(id -u)" = 0 ]; then
    as_user=(setpriv --reuid 65534 --regid 65534 --clear-groups)
    chown 65534 "$work/job"
fi
cd "$work/job"
ln -s "$bundle/bin/crossgemm" link
on_node() { "${as_user[@]}" env -i PATH=/nonexistent CUDA_VISIBLE_DEVICES= "$@"; }
operands=("$bundle"/share/crossgemm/examples/{a,b}.npy)

on_node ./link run "${operands[@]}" -o c.npy | grep '139.0  154.0'
on_node ./link conform --backend cpu --quick
if on_node CROSSGEMM_REQUIRE_ACCELERATOR=1 ./link run "${operands[@]}" -o d.npy 2>errors; then
    echo "the CPU was used although that was forbidden" >&2
    exit 1
fi
grep CROSSGEMM_REQUIRE_ACCELERATOR errors

on_node ./link devices --json >devices.json
python3 - "$bundle" <<'END'
import json, pathlib, sys

bundle = pathlib.Path(sys.argv[1]).resolve()
found = json.load(open("devices.json"))
assert {it["name"] for it in found["backends"]} == {"cpu", "cuda", "ascend", "ascend-sim"}, found
for backend in found["backends"]:
    assert pathlib.Path(backend["path"]).parent == bundle / "lib/crossgemm", backend
    assert backend["version"] == found["version"], backend
assert found["preferred"] == "cpu:0" and found["devices"][0]["facts"]["memory_bytes"] > 0, found
assert {it["name"] for it in found["rejections"]} == {"cuda", "ascend", "ascend-sim"}, found
for rejection in found["rejections"]:
    assert rejection["reason"].endswith("; " + rejection["remedy"]), rejection
assert any((bundle / "lib/crossgemm/kernels").glob("*-sm_75-*.kernel"))
END

# A program anywhere finds the plugins through the BLAS library.
cc "$OLDPWD/crates/blas/tests/linked.c" -o linked -L"$bundle/lib" -lcrossgemm_blas
on_node LD_LIBRARY_PATH="$bundle/lib" ./linked 2>errors || { cat errors >&2 && exit 1; }

"$OLDPWD/crates/c/tests/run.sh" "$bundle"
(cd "$bundle" && sha256sum --quiet --check SHA256SUMS)
