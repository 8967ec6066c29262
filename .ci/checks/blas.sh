#!/usr/bin/env bash
# Holds libcrossgemm_blas.so to netlib's testers, a linked C program, Debian's NumPy, and the tests of
# PyPI's NumPy and SciPy.
source .ci/lib.sh

apt_install libblas-test liblapack3 python3-numpy
python_install
build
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

python3 "$tests/symbols.py" "$library"

# tester PROGRAM INPUT ORDERS SYMBOL...: the testers exit with 0 whatever they find, so the output must
# have a pass for each order. They take eight sizes of up to 65, and only our routines are left on.
tester() {
    local program=$1 input=$2 orders=$3
    shift 3
    sed -E -e "s/^'[^']*'( +NAME OF SUMMARY)/'summary'\1/" \
        -e 's/^[0-9]+( +NUMBER OF VALUES OF N)/8\1/' \
        -e 's/^[0-9 ]+( VALUES OF N)/0 1 2 7 9 16 33 65\1/' \
        -e '/gemm|gemv|syrk/I! s/ T PUT F/ F PUT F/' "$system/blas/$input" >input
    : >summary
    preloaded "$system/blas/$program" <input >output 2>&1
    cat summary >>output
    grep "PASSED THE .*COMPUTATIONAL" output || cat output
    ! grep -E '\*\*\*|FAIL|FATAL|SUSPECT|ABANDONED' output || fail "$program found a fault"
    grep -Eq 'FOR N .* 65$' output || fail "$program did not take the sizes"
    for symbol; do
        bound "$program" "$symbol"
        grep -Eiq "${symbol%_} +PASSED THE TESTS OF ERROR-EXITS" output &&
            [ "$(grep -Eic "${symbol%_} +PASSED THE .*COMPUTATIONAL" output)" = "$orders" ] ||
            fail "$program did not pass $symbol"
    done
}

for type in s d c z; do
    tester "xblat2$type" "${type}blat2.in" 1 "${type}gemv_"
    tester "xblat3$type" "${type}blat3.in" 1 "$type"{gemm,syrk}_
    tester "x${type}cblat2" "${type}in2" 2 "cblas_${type}gemv"
    tester "x${type}cblat3" "${type}in3" 2 "cblas_$type"{gemm,syrk}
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

# PyPI's wheels hide their OpenBLAS behind other names.
pytest=(python3 -m pytest --quiet --disable-warnings -p no:cacheprovider -m "not slow" --pyargs)
preloaded "${pytest[@]}" numpy._core.tests.test_multiarray numpy._core.tests.test_numeric \
    -k "matmul or dot or inner or matvec or vecmat"
for routine in {s,d,c,z}{gemm,gemv,syrk}; do bound _multiarray_umath "scipy_cblas_${routine}64_"; done
preloaded "${pytest[@]}" numpy.linalg scipy.linalg.tests.test_{blas,fblas,cython_blas}
for routine in {s,d,c,z}{gemm,gemv,syrk}; do bound _fblas "scipy_${routine}_"; done
preloaded python3 "$tests/unmodified.py"

# refused SETTING: the calls obey the settings, and one that fails does not return.
refused() {
    ! preloaded env "$1" python3 "$tests/unmodified.py" 2>errors || fail "NumPy ran with $1"
    grep -E "crossgemm: cblas_[a-z]+: $1" errors
}
refused CROSSGEMM_BACKEND=absent
refused CROSSGEMM_BLAS_PRECISION=fast
CROSSGEMM_BLAS_PRECISION=reproducible preloaded python3 "$tests/reproducible.py" "$folder/crossgemm"
