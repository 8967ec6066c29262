#!/usr/bin/env bash
# Compiles the Ascend kernels with the vendor's compiler, in the vendor's container. Needs no NPU.
#
# UNTRIED: this has met neither that container nor `bisheng`.
set -euo pipefail

usage() {
    cat <<END
Usage: tools/ascend-compile.sh IMAGE CROSSGEMM OUT

  IMAGE      an image with CANN 9.1 that is already on this machine
  CROSSGEMM  the \`crossgemm\` command, built with the Ascend back end for a C library no newer
             than the image's
  OUT        the folder for the kernels and for compile.log

CROSSGEMM_PTO_PATH names a checkout of pto-isa to use instead of the image's headers, and
CONTAINER_ENGINE a program to use instead of docker.
END
}

case "${1-}" in -h | --help) usage && exit ;; esac
(($# == 3)) || { usage >&2 && exit 2; }
[[ -f $2 && -x $2 ]] || { echo "error: $2 is not a program" >&2 && exit 2; }
mkdir -p "$3"

options=(--rm --pull never --network none --user "$(id -u):$(id -g)" --entrypoint bash)
options+=(--volume "$(realpath "$2"):/crossgemm:ro" --volume "$(realpath "$3"):/out" --env HOME=/tmp)
if [[ ${CROSSGEMM_PTO_PATH-} ]]; then
    options+=(--volume "$(realpath -e "$CROSSGEMM_PTO_PATH"):/pto:ro" --env CROSSGEMM_PTO_PATH=/pto)
fi

# Kernels that others can write are refused when they are loaded.
"${CONTAINER_ENGINE:-docker}" run "${options[@]}" "$1" -c '
    umask 022
    for settings in /usr/local/Ascend/{cann,ascend-toolkit}/set_env.sh; do
        [ -f "$settings" ] && source "$settings" && break
    done
    bisheng --version
    exec /crossgemm warm --backend ascend --out /out
' 2>&1 | tee "$3/compile.log"
echo "On a node with an NPU, set CROSSGEMM_KERNEL_PATH to a copy of $3."
