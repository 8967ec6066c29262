#!/usr/bin/env bash
# Qualifies one NPU, and writes a report to send back whether it passes or not.
#
# UNTRIED on an NPU: this has run only on the simulator, with a part of the suite.
set -euo pipefail

usage() {
    cat <<END
Usage: tools/ascend-qualify.sh [DEVICE [OPTIONS]]

  DEVICE   [default: ascend:0]
  OPTIONS  for \`crossgemm conform\`, in place of --huge. With any, the run does not qualify.

The report is a folder and its tarball in the current folder. It names this host, and holds no
settings but CANN's and crossgemm's. CROSSGEMM names the command if it is not on the PATH.
END
}

case "${1-}" in -h | --help) usage && exit ;; esac
device=${1:-ascend:0} crossgemm=${CROSSGEMM:-crossgemm} scope=("${@:2}") verdict=qualified
((${#scope[@]} == 0)) && scope=(--huge) || verdict="passed a part of the suite"
command -v "$crossgemm" >/dev/null || { echo "error: $crossgemm is not a program" >&2 && exit 2; }
report=$(mktemp -d "ascend-report-$(date +%Y%m%d)-XXXX")

# Runs one step into its own log. A failure does not end the run: later steps help to explain it.
step() {
    local name=$1 outcome=passed
    shift
    "$crossgemm" "$@" >"$report/$name.log" 2>&1 || outcome="failed with status $?" verdict=failed
    echo "$name: $outcome" | tee -a "$report/summary.txt"
}

{
    uname -a
    "$crossgemm" --version
    env | grep -E '^(ASCEND|CROSSGEMM)_'
    npu-smi info
    bisheng --version
} >"$report/host.log" 2>&1 || true

step devices devices --json
(($# > 1)) || step quick conform --backend "$device" --quick
step suite conform --backend "$device" "${scope[@]}" --junit "$report/suite.xml"
if (($# < 2)); then
    # The published shapes, a split of k and a decoding step, each beside its modelled time.
    for shape in 1536x1536x1536 6144x6144x6144 256x256x32768 1x4096x4096; do
        step "time-$shape" bench --backend "$device" --dtype f16 --shape "$shape:nk"
        step "plan-$shape" plan ${shape//x/ } --backend "${device%%:*}" --dtype f16
    done
fi

echo "$device: $verdict" | tee -a "$report/summary.txt"
tar -czf "$report.tar.gz" "$report"
echo "$report.tar.gz"
[[ $verdict != failed ]]
