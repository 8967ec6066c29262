#!/usr/bin/env bash
# Holds libcrossgemm_blas.so to netlib's four Level-3 testers, a linked C program and Debian's NumPy.
source .ci/lib.sh

apt_install libblas-test liblapack3 python3-numpy
cargo build --locked
folder="$(realpath "${CARGO_TARGET_DIR:-target}/debug")"
library="$folder/libcrossgemm_blas.so"
system="$(dirname "$(dirname "$(dpkg -L libblas-test | grep '/xblat3d$')")")"
tests="$PWD/crates/blas/tests"
work="$(mktemp -d)"
trap 'rm -rf "$work"' EXIT
cd "$work"
unset CROSSGEMM_BACKEND
# Netlib's libraries, whichever BLAS the system prefers.
export LD_LIBRARY_PATH="$system/blas:$system/lapack"

fail() {
    echo "$*" >&2
    exit 1
}

# preloaded COMMAND...: runs it with the loader's bindings logged for `bound`.
preloaded() {
    rm -f bindings.*
    LD_PRELOAD="$library" LD_DEBUG=bindings LD_DEBUG_OUTPUT=bindings "$@"
}

# bound USER SYMBOL: with a wrong preload path, everything would pass on the system's BLAS.
bound() {
    grep -q "binding file [^ ]*$1[^ ]* .* to $library .* symbol .$2'" bindings.* ||
        fail "$1 did not take $2 from $library"
}

exported="$(nm -D --defined-only --format=just-symbols "$library" | LC_ALL=C sort | xargs)"
[ "$exported" = "cblas_dgemm cblas_sgemm dgemm_ sgemm_" ] || fail "the library exports $exported"

# tester PROGRAM INPUT SYMBOL VERDICT...: the testers exit with 0 whatever they find, so each verdict
# must be in the output. They take nine sizes of up to 65, and only GEMM is left switched on.
tester() {
    local program=$1 input=$2 symbol=$3
    shift 3
    sed -E -e "s/^'[^']*'( +NAME OF SUMMARY)/'summary'\1/" \
        -e 's/^6( +NUMBER OF VALUES OF N)/9\1/' \
        -e 's/^[0-9 ]+( VALUES OF N)/0 1 2 7 9 16 31 33 65\1/' \
        -e '/gemm/I! s/ T PUT F/ F PUT F/' "$system/blas/$input" >input
    : >summary
    preloaded "$system/blas/$program" <input >output 2>&1
    cat summary >>output
    bound "$program" "$symbol"
    grep -i gemm output
    ! grep -E '\*\*\*|FAIL|FATAL|SUSPECT|ABANDONED' output || fail "$program found a fault"
    grep -Eq 'FOR N .* 65$' output || fail "$program did not take the sizes"
    for verdict in "PASSED THE TESTS OF ERROR-EXITS" "$@"; do
        grep -Eiq "${symbol%_} +$verdict" output || fail "$program did not report: $verdict"
    done
}

for type in s d; do
    tester "xblat3$type" "${type}blat3.in" "${type}gemm_" "PASSED THE COMPUTATIONAL TESTS"
    tester "x${type}cblat3" "${type}in3" "cblas_${type}gemm" \
        "PASSED THE COLUMN-MAJOR COMPUTATIONAL TESTS" "PASSED THE ROW-MAJOR +COMPUTATIONAL TESTS"
done

cc -std=c11 -Wall -Wextra -Werror "$tests/linked.c" -o linked \
    -L"$folder" -Wl,-rpath,"$folder" -lcrossgemm_blas
./linked 2>errors || fail "$(cat errors)"
diff - errors <<'END'
crossgemm: cblas_sgemm: argument 9 has an illegal value; C is unchanged
crossgemm: cblas_sgemm: argument 11 has an illegal value; C is unchanged
crossgemm: DGEMM: argument 2 has an illegal value; C is unchanged
END

preloaded /usr/bin/python3 "$tests/unmodified.py"
bound _multiarray_umath cblas_sgemm
bound _multiarray_umath cblas_dgemm
bound liblapack dgemm_
# The calls obey the choice of device, and one that fails does not return.
if CROSSGEMM_BACKEND=absent preloaded /usr/bin/python3 "$tests/unmodified.py" 2>errors; then
    fail "NumPy ran on a device that does not exist"
fi
grep "crossgemm: cblas_sgemm: CROSSGEMM_BACKEND=absent" errors
