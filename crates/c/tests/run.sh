#!/usr/bin/env bash
# Builds the C and C++ tests against an unpacked bundle, and runs them under the sanitizers.
# Usage: crates/c/tests/run.sh BUNDLE
set -euo pipefail

bundle="$(realpath "$1")"
tests="$(realpath "$(dirname "$0")")"
root="$tests/../../.."
examples="$bundle/share/crossgemm/examples"
work="$(mktemp -d)"
trap 'rm -rf "$work"' EXIT
cd "$work"
umask 022
unset CROSSGEMM_BACKEND CROSSGEMM_PLUGIN_PATH

export PKG_CONFIG_PATH="$bundle/lib/pkgconfig" LD_LIBRARY_PATH="$bundle/lib"
# pkg-config escapes the spaces in a path, and `read` undoes that.
# shellcheck disable=SC2162
read -a flags < <(pkg-config --cflags --libs crossgemm)
flags+=(-g -Wall -Wextra -Werror -fsanitize=address,undefined -fno-sanitize-recover=all)

readelf --dynamic "$bundle/lib/libcrossgemm.so" | grep 'soname: \[libcrossgemm.so.1\]'
diff <(nm -D --defined-only --format=just-symbols "$bundle/lib/libcrossgemm.so" | sort) \
    <(grep -Po '^(?!static)\w.*\b\Kcrossgemm_\w+(?=\()' "$bundle/include/crossgemm.h" | sort)

cc -std=c11 -Wpedantic "$tests/products.c" -o products "${flags[@]}"
cc -std=c11 "$tests/cuda.c" -o cuda "${flags[@]}" -ldl

# NVIDIA's driver keeps memory to the end, and maps some where the sanitizer would forbid it.
for_driver=protect_shadow_gap=0:detect_leaks=0 status=0
ASAN_OPTIONS=$for_driver ./cuda || status=$?
if [ $status != 77 ]; then
    [ $status = 0 ]
    export ASAN_OPTIONS=$for_driver
    ./products cuda:0 "$examples"
fi

./products cpu:0 "$examples"
./products ascend-sim:0 "$examples"

cc -std=c11 -Wpedantic "$tests/errors.c" -o errors "${flags[@]}"
cc -std=c11 -shared -fPIC -I"$bundle/include" "$tests/echo.c" -o echo.so
CROSSGEMM_PLUGIN_PATH="$work/echo.so" ./errors

c++ -std=c++11 -Wpedantic -pthread "$tests/threads.cpp" -o threads "${flags[@]}"
./threads | grep -Fx "$(pkg-config --modversion crossgemm)"

# The manual's example, with the library reached through a link and by a relative path.
awk '/^```c$/ { inside = 1; next } inside && /^```/ { exit } inside' "$root/docs/c.md" >linear.c
cc -std=c99 -Wpedantic linear.c -o linear "${flags[@]}"
ln -s "$bundle/lib/libcrossgemm.so.1" .
for folder in "$work" "$(realpath --relative-to . "$bundle/lib")"; do
    CROSSGEMM_BACKEND=cpu LD_LIBRARY_PATH=$folder ./linear "$examples/q4.gguf" up.weight |
        grep -Fx 'Q4_0 weights on cpu:0: 0 24 2 0'
done
