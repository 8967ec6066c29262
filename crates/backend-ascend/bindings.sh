#!/usr/bin/env bash
# Prints src/acl/sys.rs. Needs pip, unzip, rustfmt, libclang and bindgen-cli 0.72.1.
#
# The ACL headers come from the torch-npu wheel. Their licence keeps them out of this tree.
set -euo pipefail

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
pip download --quiet --no-deps --only-binary :all: --python-version 3.11 \
    --platform manylinux_2_28_x86_64 --dest "$work" torch-npu==2.14.0 >&2
unzip -q "$work"/*.whl 'torch_npu/include/acl/*' -d "$work"

functions=(
    aclInit aclGetRecentErrMsg aclrtGetLastError aclrtGetThreadLastTaskId aclrtGetVersion
    aclrtGetDeviceCount aclrtSetDevice aclrtResetDevice aclrtSynchronizeDevice
    aclrtGetSocName aclrtGetDeviceInfo aclGetDeviceCapability aclrtGetMemInfo
    aclrtGetCurrentContext aclrtSetCurrentContext
    aclrtMalloc aclrtFree aclrtMemcpy aclrtMemset
    aclrtCreateStream aclrtDestroyStream aclrtSynchronizeStream aclrtStreamWaitEvent
    aclrtCreateEventExWithFlag aclrtDestroyEvent aclrtRecordEvent aclmdlRICaptureGetInfo
)
constants=(
    ACL_SUCCESS ACL_ERROR_REPEAT_INITIALIZE ACL_ERROR_BAD_ALLOC ACL_EVENT_SYNC
    'ACL_ERROR_RT_(MEMORY_ALLOCATION|CONTEXT_NULL|STREAM_CONTEXT|AICORE_TIMEOUT|AICORE_EXCEPTION)'
    'ACL_ERROR_RT_VECTOR_CORE_(TIMEOUT|EXCEPTION)' 'ACL_ERROR_RT_FFTS_PLUS_(TIMEOUT|EXCEPTION)'
    'ACL_ERROR_RT_(STREAM_CAPTURED|CAPTURE_MODE_NOT_SUPPORT)'
)
# The sed brings bindgen's loader up to libloading 0.9.
bindgen "$work/torch_npu/include/acl/acl.h" \
    --dynamic-loading Acl --no-doc-comments --no-layout-tests --no-prepend-enum-name \
    --wrap-unsafe-ops --rust-target 1.85 --rust-edition 2024 --formatter none \
    "${functions[@]/#/--allowlist-function=}" "${constants[@]/#/--allowlist-var=}" \
    -- -I "$work/torch_npu/include" |
    rustfmt --edition 2024 --config-path "$(dirname "$0")/../../rustfmt.toml" |
    sed 's/AsRef<::std::ffi::OsStr>/::libloading::AsFilename/'
