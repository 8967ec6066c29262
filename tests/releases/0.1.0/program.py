"""A program written against 0.1.0's Python API."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import crossgemm

a = np.float32([[1, 2], [3, 4]])
assert_array_equal(crossgemm.matmul(a, a.T), np.float32([[5, 11], [11, 25]]), strict=True)
assert crossgemm.matmul([1.0, 2.0], [3.0, 4.0]) == 11
assert_array_equal(crossgemm.matmul(np.int8([[-128]]), np.int8([-128])), np.int32([16384]))

# The first five arguments may be given by position.
stack, out = np.arange(24.0).reshape(2, 1, 6, 2), np.empty((2, 3, 6, 2))
assert crossgemm.matmul(stack, np.stack([a] * 3), out, "cpu:0", "reproducible") is out
assert_array_equal(out, stack @ np.stack([a] * 3))

x, weight, y = np.ones((1, 3), np.float16), np.float16([[1, 2, 3], [-1, -2, -3]]), a[:1].copy()
crossgemm.matmul(
    a=x,
    b=weight.T,
    out=y,
    backend="cpu",
    precision="native",
    out_dtype="float32",
    alpha=2.0,
    beta=1.0,
    bias=np.float32([0.5, 0.5]),
    activation="relu",
    threads=1,
    kernel="portable",
)
assert y.tolist() == [[13.5, 0]]

(cpu,) = (device for device in crossgemm.devices() if device["name"] == "cpu:0")
assert (cpu["backend"], cpu["origin"]) == ("cpu", "built-in")
assert "portable" in cpu["kernels"] and cpu["facts"]["memory_bytes"] > 0
assert isinstance(crossgemm.__version__, str)

with pytest.raises(ValueError):
    crossgemm.matmul(a, x)
with pytest.raises(TypeError):
    crossgemm.matmul(a, a.astype(np.complex64))
with pytest.raises(RuntimeError):
    crossgemm.matmul(a, a, backend="absent")
