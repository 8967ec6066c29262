"""Calls every symbol of the library, and compares with `einsum`. Usage: symbols.py LIBRARY

It covers what netlib's testers do not: the batches, the other families of names, and a SYRK that is
cut into blocks. Values are small integers, so every result is exact.
"""

import ctypes
import itertools
import subprocess
import sys

import numpy as np

FAMILIES = [("", "", "i4"), ("", "64_", "i8"), ("scipy_", "", "i4"), ("scipy_", "64_", "i8")]
TYPES = {"s": "f4", "d": "f8", "c": "c8", "z": "c16"}
CODES = {"N": 111, "T": 112, "C": 113, "U": 121, "L": 122}
random = np.random.default_rng(0)


class Caller:
    """Passes arguments as one language does for one family and type. Matrices are column-major."""

    def __init__(self, library, family, letter, in_c):
        prefix, suffix, self.integer = family
        self.library, self.dtype, self.in_c = library, np.dtype(TYPES[letter]), in_c
        self.symbol = (
            f"{prefix}cblas_{letter}%s{suffix}" if in_c else f"{prefix}{letter}%s_{suffix}"
        )
        self.alpha, self.beta = (2 - 1j, 3j) if letter in "cz" else (2.0, -3.0)

    def array(self, items):
        if isinstance(items[0], str):
            return (
                np.array([CODES[it] for it in items], "i4") if self.in_c else np.array(items, "S1")
            )
        if isinstance(items[0], np.ndarray):
            return np.array([it.ctypes.data for it in items], np.uintp)
        return np.array(items, self.integer if isinstance(items[0], int) else self.dtype)

    def passed(self, value):
        if isinstance(value, list):
            value = self.array(value)
        elif not isinstance(value, np.ndarray):
            value = self.array([value])
            if self.in_c and value.dtype.kind != "c":
                return np.ctypeslib.as_ctypes_type(value.dtype)(value.item())
        return value.ctypes.data_as(ctypes.c_void_p)

    def __call__(self, routine, *arguments):
        self.library[self.symbol % routine](*[102] * self.in_c, *map(self.passed, arguments))

    def values(self, *shape):
        real, imaginary = random.integers(-3, 4, (2, *shape[:-2], shape[-1], shape[-2]))
        values = real + 1j * imaginary if self.dtype.kind == "c" else real
        return values.astype(self.dtype).swapaxes(-1, -2)

    def wanted(self, a, b, c):
        return self.alpha * np.einsum("...ik,...kj->...ij", a, b) + self.beta * c


def gemm(call):
    a, b, c = call.values(4, 2), call.values(4, 3), call.values(2, 3)
    wanted = call.wanted(a.conj().T, b, c)
    call("gemm", "C", "N", 2, 3, 4, call.alpha, a, 4, b, 4, call.beta, c, 2)
    assert np.array_equal(c, wanted)


def gemv(call):
    a, x, y = call.values(4, 3), call.values(8, 1), call.values(3, 1)
    wanted = call.wanted(a.conj().T, x[6::-2], y)
    call("gemv", "C", 4, 3, call.alpha, a, 4, x, -2, call.beta, y, 1)
    assert np.array_equal(y, wanted)


def syrk(call):
    n, k, uplo, trans = 301, 5, str(random.choice(["U", "L"])), str(random.choice(["N", "T"]))
    a, c = call.values(*((n, k) if trans == "N" else (k, n))), call.values(n, n)
    inside = np.tri(n, dtype=bool) if uplo == "L" else np.tri(n, dtype=bool).T
    left = a if trans == "N" else a.T
    wanted = np.where(inside, call.wanted(left, left.T, c), c)
    call("syrk", uplo, trans, n, k, call.alpha, a, len(a), call.beta, c, n)
    assert np.array_equal(c, wanted)


def gemm_batch_strided(call):
    a, b, c = call.values(5, 2, 4), call.values(3, 4), call.values(5, 2, 3)
    wanted = call.wanted(a, b.T, c)
    start = ("gemm_batch_strided", "N", "T", 2, 3, 4, call.alpha, a, 2, 8, b, 3, 0)
    call(*start, call.beta, c, 2, 6, 5)
    assert np.array_equal(c, wanted)
    # Products that share a C add up in turn.
    wanted = c[0] + call.wanted(a, b.T, 0).sum(axis=0)
    call(*start, 1.0, c, 2, 0, 5)
    assert np.array_equal(c[0], wanted)


def gemm_batch(call):
    # The first group is a descending run and two strays, and the second is empty.
    a, b, c = call.values(7, 2, 4), call.values(7, 4, 3), call.values(7, 2, 3)
    x, y, z = call.values(6, 5), call.values(6, 1), call.values(5, 1)
    wanted, last = call.wanted(a, b, c), x.T @ y
    a_all, b_all, c_all = ([it[at] for at in (6, 5, 4, 3, 0, 2, 1)] for it in (a, b, c))
    shapes = (["N", "N", "T"], ["N"] * 3, [2, 1, 5], [3, 1, 1], [4, 1, 6])
    inputs = ([call.alpha, 1.0, 1.0], [*a_all, x], [2, 1, 6], [*b_all, y], [4, 1, 6])
    call(
        "gemm_batch", *shapes, *inputs, [call.beta, 0.0, 0.0], [*c_all, z], [2, 1, 5], 3, [7, 0, 1]
    )
    assert np.array_equal(c, wanted) and np.array_equal(z, last)


def main(path):
    library, called = ctypes.CDLL(path), set()
    for choice in itertools.product(FAMILIES, TYPES, [False, True]):
        call = Caller(library, *choice)
        for check in (gemm, gemv, syrk, gemm_batch_strided, gemm_batch):
            check(call)
            called.add(call.symbol % check.__name__)
    listing = ["nm", "-D", "--defined-only", "--format=just-symbols", path]
    exported = set(subprocess.check_output(listing, text=True).split())
    assert exported == called, exported ^ called
    print(f"all {len(called)} symbols gave the right results")


if __name__ == "__main__":
    main(sys.argv[1])
