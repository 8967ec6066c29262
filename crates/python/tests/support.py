"""Arrays with awkward strides, as hypothesis strategies that serve every library."""

from dataclasses import dataclass

import hypothesis.extra.numpy as hnp
import hypothesis.strategies as st
import numpy as np
import pytest

FLOATS = ["float16", "bfloat16", "float32", "float64"]


@dataclass(frozen=True)
class Recipe:
    """A view of `shape` into a larger array whose axes are stored in another order."""

    shape: tuple
    order: tuple
    steps: tuple
    seed: int

    def storage(self, normal=False):
        """The larger array in f64: small integers, whose products are exact, or normal values."""
        shape = [self.shape[axis] * abs(self.steps[axis]) + 1 for axis in self.order]
        random = np.random.default_rng(self.seed)
        return random.normal(size=shape) if normal else random.integers(-2, 3, shape).astype("f8")

    def view(self, storage):
        back = [int(axis) for axis in np.argsort(self.order)]
        array = storage.permute(back) if hasattr(storage, "permute") else storage.transpose(back)
        return array[(*(slice(1, None) for _ in back), ...)][
            (*(slice(None, None, step) for step in self.steps), ...)
        ]


def recipes(shape, steps):
    return st.builds(
        Recipe,
        st.just(shape),
        st.permutations(range(len(shape))).map(tuple),
        st.tuples(*(st.sampled_from(steps) for _ in shape)),
        st.integers(0, 2**32),
    )


@st.composite
def products(draw, steps=(1, 1, 2, -1, -3)):
    """Recipes for a, b and out: vectors, matrices and broadcast batches, some of them empty.

    k is at most 64, so a product of small integers is exact even in bfloat16.
    """
    batches = draw(hnp.mutually_broadcastable_shapes(num_shapes=2, max_dims=3, max_side=3))
    m, n, k = (draw(st.sampled_from([3, 1, 2, 8, 17, 33, 64, 5, 0])) for _ in "mnk")
    a, b = batches.input_shapes
    a = draw(st.sampled_from([(*a, m, k)] * 6 + [(k,), (0, 1, 1, 1, m, k)]))
    b = draw(st.sampled_from([(*b, k, n)] * 6 + [(k,)]))
    out = np.matmul(np.zeros(a), np.zeros(b)).shape
    return tuple(draw(recipes(shape, steps)) for shape in (a, b, out))


def integers(*shape, seed=0):
    return np.random.default_rng(seed).integers(-2, 3, shape).astype("f4")


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("f4")


def assert_near(got, expected, tolerance):
    assert got.shape == expected.shape
    assert np.linalg.norm(got - expected) <= tolerance * np.linalg.norm(expected)


def assert_equal(actual, expected):
    assert actual.shape == expected.shape
    assert np.array_equal(np.asarray(actual, "f8"), np.asarray(expected, "f8"))


# The places of a call that take an array.
ROLES = ["a", "b", "bias", "residual", "out"]


def operands(make):
    """The arrays of a call by role, each made by `make` from NumPy's, and the right result."""
    a, b, bias = integers(3, 4), integers(4, 5, seed=1), integers(5, seed=2)
    residual, out = integers(3, 5, seed=3), np.zeros((3, 5), "f4")
    arrays = zip(ROLES, (a, b, bias, residual, out))
    return {role: make(array) for role, array in arrays}, a @ b + bias + residual


class Arrays:
    """Moves NumPy's arrays into one library and device, and back."""

    def __init__(self, name):
        self.library, _, self.device = name.partition("-")
        self.module = pytest.importorskip(self.library)
        gpu = self.module.cuda if self.device == "cuda" else None
        if gpu and not gpu.is_available():
            pytest.skip(f"{self.library} sees no GPU")

    def __call__(self, array, dtype="float32"):
        if self.library == "torch":
            return self.module.tensor(array).to(self.device, getattr(self.module, dtype))
        if dtype.startswith(("bfloat16", "float8")):
            if self.library == "cupy":
                pytest.skip(f"CuPy has no {dtype} of its own")
            dtype = getattr(pytest.importorskip("ml_dtypes"), dtype)
        return self.module.array(array.astype(dtype))

    def back(self, array):
        if self.library == "torch":
            wide = array.cdouble() if array.is_complex() else array.double()
            return wide.cpu().numpy()
        array = array.get() if self.library == "cupy" else array
        return array.astype("c16" if array.dtype.kind == "c" else "f8")


def layer(x, w, bias, residual, gated):
    y = x @ w.T + bias
    gate, up = np.split(y, 2, -1) if gated else (y, 1)
    return np.maximum(gate, 0) * up + residual
