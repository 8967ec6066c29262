"""Times complex products beside NumPy's OpenBLAS on the CPU, or PyTorch's cuBLAS on a GPU.

The two take turns on the same arrays, and each keeps its best time. A ratio over 1 means that ours
is faster. Set OPENBLAS_NUM_THREADS to the number of threads, and leave OPENBLAS_CORETYPE unset.
"""

import argparse
import importlib
import itertools
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import crossgemm

SHAPES = {
    "cpu": ["256x256x256", "1024x1024x1024", "2048x2048x2048"],
    "cuda": ["1024x1024x1024", "2048x2048x2048", "4096x4096x4096", "8192x8192x8192"],
}


def best_times(calls: list[Callable[[], object]], wait: Callable[[], object], rounds: int) -> Any:
    times = np.empty((rounds, len(calls)))
    for turn, (who, call) in itertools.product(range(rounds), enumerate(calls)):
        # This call warms up, and outlasts the spinning of the other library's idle threads.
        count, start = 0, time.perf_counter()
        while time.perf_counter() - start < 0.1:
            call()
            wait()
            count += 1
        start = time.perf_counter()
        for _ in range(count):
            call()
        wait()
        times[turn, who] = (time.perf_counter() - start) / count
    return times.min(axis=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--shape", action="append", help="MxNxK; may be repeated")
    parser.add_argument("--adjoint", action="store_true", help="multiply Aᴴ·B; needs PyTorch")
    args = parser.parse_args()

    on_gpu = args.device.startswith("cuda")
    peer: Any = importlib.import_module("torch") if on_gpu or args.adjoint else np
    wait = partial(peer.cuda.synchronize, args.device) if on_gpu else lambda: None
    random = np.random.default_rng(0)

    def array(rows: int, cols: int, dtype: str) -> Any:
        values = random.random((rows, 2 * cols)).view("c16").astype(dtype) - (0.5 + 0.5j)
        return values if peer is np else peer.from_numpy(values).to(args.device)

    print("| Type | m×n×k | Ours, GFLOP/s | Peer, GFLOP/s | Ratio |\n|---|---|---|---|---|")
    shapes = args.shape or SHAPES["cuda" if on_gpu else "cpu"]
    for dtype, shape in itertools.product(["complex64", "complex128"], shapes):
        m, n, k = map(int, shape.split("x"))
        a = array(k, m, dtype).mH if args.adjoint else array(m, k, dtype)
        b, ours, theirs = array(k, n, dtype), array(m, n, dtype), array(m, n, dtype)
        calls: list[Callable[[], object]] = [
            partial(crossgemm.matmul, a, b, ours, args.device, threads=args.threads),
            partial(peer.matmul, a, b, out=theirs),
        ]
        speed, peer_speed = 8e-9 * m * n * k / best_times(calls, wait, args.rounds)
        if abs(ours - theirs).max() > 1e-4 * abs(theirs).max():
            raise SystemExit(f"{dtype} {shape}: the results differ")
        ratio = speed / peer_speed
        print(f"| {dtype} | {shape} | {speed:.0f} | {peer_speed:.0f} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
