#!/usr/bin/env bash
# Runs the conformance suite through the built-in table, then through loaded plugins in a build
# that has no back end of its own: ours, and the example in C.
source .ci/lib.sh

target="${CARGO_TARGET_DIR:-target}/debug"
work="$(mktemp -d)"
trap 'rm -rf "$work"' EXIT
unset CROSSGEMM_BACKEND CROSSGEMM_PLUGIN_PATH

python_install
python3 crates/conformance/golden/native.py --check
python3 crates/conformance/golden/reproducible.py --check
python3 crates/conformance/golden/quantised.py --check
python3 crates/conformance/golden/compound.py --check

mkdir -p "$work/bin" "$work/lib/crossgemm"
chmod -R go-w "$work"
cargo build --locked --no-default-features --features crossgemm/cli
install "$target/crossgemm" "$work/bin/"
build
"$target/crossgemm" conform --backend cpu

if "$work/bin/crossgemm" conform 2>"$work/errors"; then
    echo "a build without back ends passed" >&2
    exit 1
fi
grep "no cases ran" "$work/errors"

install "$target"/libcrossgemm_plugin_*.so "$work/lib/crossgemm/"
cc -std=c11 -O2 -Wall -Wextra -Wpedantic -Werror -shared -fPIC -Iinclude \
    examples/c-plugin/example.c -o "$work/libexample.so"
chmod go-w "$work/libexample.so"
"$work/bin/crossgemm" conform --backend cpu --kernel default --json >"$work/cpu.json"
"$work/bin/crossgemm" conform --quick --json >"$work/all.json"
"$work/bin/crossgemm" --plugin-path "$work/libexample.so" conform --backend example \
    --kernel default --junit "$work/example.xml"

python3 - "$work" <<'END'
import json, sys
from xml.etree import ElementTree

work = sys.argv[1]
for name, wanted in [("cpu", {"cpu:0"}), ("all", {"cpu:0", "ascend-sim:0"})]:
    devices = json.load(open(f"{work}/{name}.json"))["devices"]
    assert wanted <= {device["device"] for device in devices}, devices
    for device in devices:
        assert "/lib/crossgemm/" in device["plugin"] and device["passed"] > 0, device
        assert name != "cpu" or device["skipped"] == 0, "the CPU must take every case"
        print(device["device"], "passed", device["passed"], "runs through", device["plugin"])
suite = ElementTree.parse(f"{work}/example.xml").find("testsuite")
assert suite.get("failures") == "0" and int(suite.get("tests")) > int(suite.get("skipped"))
END
