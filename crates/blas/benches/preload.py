"""Times NumPy's common products with and without the library. Usage: preload.py LIBRARY [THREADS]

Processes of the two kinds take turns, and the best sample of each call counts.
"""

import json
import os
import subprocess
import sys
import time
import timeit

import numpy as np

ROUNDS, SAMPLES, SAMPLE_SECONDS = 4, 5, 0.004

# Each call is timed on n×n matrices a and b and a vector x.
CALLS = ["a @ b", "a @ x", "x @ a", "a @ a.T"]
SIDES = [4, 16, 64, 256, 1024]
TYPES = ["float32", "float64", "complex128"]


def seconds(call: str, dtype: str, n: int) -> float:
    a, b = np.random.default_rng(0).normal(size=(2, n, n)).astype(dtype)
    timer = timeit.Timer(call, globals={"a": a, "b": b, "x": b[0].copy()})
    timer.timeit(2)
    count = max(1, int(SAMPLE_SECONDS / timer.timeit(1)))
    best, end = float("inf"), time.perf_counter() + SAMPLES * SAMPLE_SECONDS
    while time.perf_counter() < end:
        best = min(best, timer.timeit(count) / count)
    return best


def main(library: str, threads: str = "1") -> None:
    cases = [(call, dtype) for dtype in TYPES for call in CALLS]
    if library == "--child":
        print(json.dumps([[seconds(*case, n) for n in SIDES] for case in cases]))
        return

    def child(preload: str) -> object:
        settings = {"OPENBLAS_NUM_THREADS": threads, "CROSSGEMM_THREADS": threads}
        settings["LD_PRELOAD"] = preload
        command = [sys.executable, __file__, "--child"]
        return json.loads(subprocess.check_output(command, env=os.environ | settings))

    path = os.path.realpath(library, strict=True)
    theirs, ours = np.min(np.array([[child(""), child(path)] for _ in range(ROUNDS)]), axis=0)
    print(f"Speed-up over NumPy {np.__version__} alone, and its time in µs; threads: {threads}")
    print(f"{'n':20}" + "".join(f"{n:>16}" for n in SIDES))
    for (call, dtype), before, after in zip(cases, theirs, ours):
        cells = (f"{x / y:7.2f} {x * 1e6:8.2f}" for x, y in zip(before, after))
        print(f"{dtype:11}{call:9}" + "".join(cells))


if __name__ == "__main__":
    main(*sys.argv[1:])
