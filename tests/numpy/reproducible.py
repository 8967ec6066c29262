"""Holds `crossgemm run --precision reproducible` to the NumPy reference, bit for bit.

With --accuracy it prints the table of errors in docs/reproducible.md instead.
"""

import argparse
import math
import subprocess
import sys
import tempfile
from fractions import Fraction
from pathlib import Path

import ml_dtypes
import numpy as np

sys.path.insert(0, str(Path(__file__).parents[2] / "crates/conformance/golden"))
from reproducible_reference import matmul

TYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}


def run(command, name, a, b, *flags):
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{part}.npy") for part in "abc"]
        np.save(paths[0], a)
        np.save(paths[1], b)
        line = [command, "run", *paths[:2], "-o", paths[2], "--dtype", name, *flags]
        subprocess.run(line, check=True, stdout=subprocess.DEVNULL)
        return np.load(paths[2]).view(TYPES[name])


def compare(command, backend, name, random):
    """Random magnitudes and special values, in shapes that the golden data does not have."""
    info = ml_dtypes.finfo(TYPES[name])
    reach = min(info.maxexp // 2, 60)

    def operand(rows, cols):
        scales = random.integers(-reach, 0, (rows, 1)) + random.integers(-reach, 3, (rows, cols))
        values = np.ldexp(random.standard_normal((rows, cols)), scales)
        for special in [0.0, -0.0, np.inf, -np.inf, np.nan][: 5 if rows > 8 else 2]:
            values[random.integers(rows), random.integers(cols)] = special
        return values.astype(TYPES[name])

    for m, n, k in [(40, 270, 50), (20, 17, 700), (1, 1, 131_100)]:
        a, b = operand(m, k), operand(n, k).T
        flags = ["--backend", backend, "--precision", "reproducible", "--alpha", "0.3"]
        got, wanted = run(command, name, a, b, *flags), matmul(a, b, alpha=0.3)
        assert got.tobytes() == wanted.tobytes(), f"{backend} {name} {m}x{n}x{k}"
    print(f"{backend} {name}: the bits match")


def accuracy(command, backend, name, random):
    """One row of the table: the root mean square of the error over that of the result."""
    cells = []
    for k in [64, 1024, 8192]:
        a, b = (random.standard_normal(shape).astype(TYPES[name]) for shape in [(48, k), (k, 48)])
        left, right = (np.vectorize(int, otypes="O")(np.ldexp(x.astype("f8"), 90)) for x in (a, b))
        exact = [Fraction(total, 1 << 180) for total in (left @ right).flat]
        errors = []
        for precision in ["native", "reproducible"]:
            got = run(command, name, a, b, "--backend", backend, "--precision", precision)
            error = math.hypot(*(Fraction(float(x)) - y for x, y in zip(got.flat, exact)))
            errors.append(f"{error / math.hypot(*exact):.1e}")
        cells.append(" / ".join(errors))
    print(f"| {name} | {' | '.join(cells)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("crossgemm", help="the command to test")
    parser.add_argument("--backend", action="append", help="may be repeated; default: cpu")
    parser.add_argument("--accuracy", action="store_true")
    args = parser.parse_args()
    job = accuracy if args.accuracy else compare
    for backend in args.backend or ["cpu"]:
        for name in TYPES:
            job(args.crossgemm, backend, name, np.random.default_rng(7))


if __name__ == "__main__":
    main()
