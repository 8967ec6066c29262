#!/usr/bin/env bash
# Compiles the CUDA kernels with three releases of NVRTC, and fails on any warning or spill.
# Running them needs a GPU; see docs/cuda.md.
source .ci/lib.sh

# The crate's unit tests, as `cargo test` builds them.
program=$(cargo test --locked --lib --no-run --message-format json-render-diagnostics |
    grep -Po '"executable":"\K[^"]*/crossgemm_cuda-[^"]*')

# Takes a pip requirement, then the kernels as crates/backend-cuda/src/compiler/tests.rs reads them.
check() {
    local nvrtc=$tools/$1
    [ -d "$nvrtc" ] || pip_install --no-deps --target "$nvrtc" "$1"
    CROSSGEMM_NVRTC=$(find "$nvrtc" -name 'libnvrtc.so.1[0-9]') \
        CHECK_KERNELS=${CHECK_KERNELS:-${*:2}} CHECK_LOGS=$tools/nvrtc-logs RUST_BACKTRACE=0 \
        "$program" --ignored without_warnings || failed=1
}

# Every kernel would take too long, and a tile's layouts differ little. After a change to a kernel,
# also run this with CHECK_KERNELS=sm_90:all.
failed=0
CHECK_CODE=$tools/kernels check nvidia-cuda-nvrtc==13.0.88 \
    sm_75:sample sm_90:{sample,bf16-km-kn} sm_80:sample sm_120:sample sm_{86,89,100}:f16-mk-nk
check nvidia-cuda-nvrtc-cu12==12.8.93 sm_90:{bf16-mk-nk,256-bf16,linear-wgmma-256-f8e4m3,tall,skinny-16-bf16,rows-bf16}
# This release takes up to a quarter of a minute for a `wgmma` kernel.
check nvidia-cuda-nvrtc-cu12==12.1.105 sm_90:{bf16-mk-nk-plain,128xN-bf16-mk-nk,slice,combine,dots,bf16-mxfp4,tall-256-f8e4m3-packed} sm_80:f16-mk-nk
exit $failed
