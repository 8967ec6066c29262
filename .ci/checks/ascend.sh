#!/usr/bin/env bash
# The conformance suite on a simulated 24-core and 20-core chip, and the ACL bindings against the
# vendor's headers.
source .ci/lib.sh

build
built=${CARGO_TARGET_DIR:-target}/debug
crossgemm=$built/crossgemm
unset ASCEND_RT_VISIBLE_DEVICES
export CROSSGEMM_ASCEND_SIM_CHIPS=Ascend910B1,Ascend910B4

# By default a simulator gets only small cases, but it takes larger ones to fill every core.
conform() {
    local groups=(batch blocks deep epilogue ragged routes scalars skinny strides tiles)
    groups=("${groups[@]/%//}")
    "$crossgemm" conform --backend ascend-sim:0
    "$crossgemm" conform --backend ascend-sim:0 --huge --kernel default "${groups[@]/#/--case=}"
}

"$crossgemm" warm --backend ascend-sim
conform

# The 20-core chip is reached through the plugin, as the only visible device.
plugins=$(mktemp -d)
trap 'rm -rf "$plugins"' EXIT
install -m 644 "$built"/libcrossgemm_plugin_ascend{,_sim}.so "$plugins"
(
    export CROSSGEMM_PLUGIN_PATH=$plugins ASCEND_RT_VISIBLE_DEVICES=1
    devices=$("$crossgemm" devices --json)
    grep -q 'Ascend910B4 (simulated)' <<<"$devices"
    grep -q "$plugins/libcrossgemm_plugin_ascend.so" <<<"$devices"
    grep -q "$plugins/libcrossgemm_plugin_ascend_sim.so" <<<"$devices"
    conform
)

plan=$("$crossgemm" plan 6144 6144 6144 --backend ascend --arch Ascend910B1 --dtype f16)
echo "$plan"
grep -qw 4x6 <<<"$plan"

apt_install libclang-dev unzip
# In a build folder of its own, so that no other check waits for it.
env -u CARGO_BUILD_BUILD_DIR cargo install --quiet --locked --debug --root "$tools" bindgen-cli@0.72.1
if ! PATH=$tools/bin:$PATH crates/backend-ascend/bindings.sh |
    diff -u crates/backend-ascend/src/acl/sys.rs -; then
    echo "src/acl/sys.rs is not what crates/backend-ascend/bindings.sh prints" >&2
    exit 1
fi
