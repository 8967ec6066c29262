import doctest
import math
import multiprocessing
import signal
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import hypothesis.strategies as st
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from support import FLOATS, assert_equal, integers, products

import crossgemm
from crossgemm import matmul

X = np.array([[1.0, 2.0], [3.0, 4.0]])


@given(products(), st.sampled_from([*FLOATS, "int8"]))
def test_any_shape_and_strides_give_numpys_result(recipes, dtype):
    a, b = (recipe.view(recipe.storage().astype(dtype)) for recipe in recipes[:2])
    result, expected = matmul(a, b), a.astype("f8") @ b.astype("f8")
    assert_equal(result, expected)
    assert result.dtype == ("int32" if dtype == "int8" else dtype)
    assert isinstance(result, np.ndarray) == isinstance(expected, np.ndarray)


@given(products(), st.sampled_from(FLOATS), st.sampled_from([0, 1, -2]))
def test_out_is_written_and_nothing_around_it(recipes, dtype, beta):
    a, b = (recipe.view(recipe.storage().astype(dtype)) for recipe in recipes[:2])
    expected = recipes[2].storage()
    storage = expected.astype("f8" if dtype == "float64" else "f4")
    out, wanted = recipes[2].view(storage), recipes[2].view(expected)
    wanted[...] = 0.5 * (a.astype("f8") @ b.astype("f8")) + beta * wanted
    if beta == 0:
        out[...] = np.nan
    assert matmul(a, b, out, alpha=0.5, beta=beta) is out
    assert_equal(storage, expected)


@given(products(), st.sampled_from(FLOATS))
def test_each_element_is_within_the_bound(recipes, dtype):
    a, b = (recipe.view(recipe.storage(normal=True).astype(dtype)) for recipe in recipes[:2])
    x, y, out = a.astype("f8"), b.astype("f8"), ml_dtypes.finfo(np.dtype(dtype))
    summing = np.finfo("f8" if dtype == "float64" else "f4").eps * (a.shape[-1] + 8)
    bound = summing * (abs(x) @ abs(y)) + float(out.eps) * abs(x @ y)
    assert np.all(abs(matmul(a, b).astype("f8") - x @ y) <= bound + float(out.smallest_subnormal))


@given(*[st.lists(st.integers(0, 3), max_size=4)] * 2)
def test_the_shapes_that_numpy_refuses_are_refused(a, b):
    a, b = np.ones(a), np.ones(b)
    try:
        expected = np.matmul(a, b)
    except ValueError:
        with pytest.raises(ValueError, match="cannot multiply"):
            matmul(a, b)
    else:
        assert_equal(matmul(a, b), expected)


@given(st.data())
def test_out_may_be_any_view_of_the_inputs_memory(data):
    storage = integers(4, 5, 6, 6)

    def block(array, starts, axes):
        return array[tuple(slice(start, start + 3) for start in starts)].transpose(axes)

    starts = st.tuples(*(st.integers(0, length - 3) for length in storage.shape))
    items = data.draw(st.sampled_from([(), (0,), (0, 0)]))
    picks = [(data.draw(starts), data.draw(st.permutations(range(4)))) for _ in "abc"]
    expected = storage.copy()
    a, b, out = (block(expected, *pick)[items] for pick in picks)
    out[...] = a @ b + out
    matmul(*(block(storage, *pick)[items] for pick in picks), beta=1)
    assert_equal(storage, expected)


@pytest.mark.parametrize("device", [device["name"] for device in crossgemm.devices()])
def test_each_device_multiplies_host_arrays(device):
    a, b = integers(2, 1, 33, 40)[:, :, ::-1], integers(3, 17, 40, seed=1).swapaxes(1, 2)
    assert_equal(matmul(a.astype("f2"), b.astype("f2"), backend=device), a @ b)


@pytest.mark.parametrize("device", [device["name"] for device in crossgemm.devices()])
def test_reproducible_precision_gives_the_same_bits_on_each_device(device):
    a, b = np.random.default_rng(0).normal(size=(2, 2, 40, 40)).astype("f4")
    result = matmul(a, b, None, device, "reproducible")
    assert_equal(result[1], matmul(a[1], b[1], backend="cpu", precision="reproducible"))
    assert np.allclose(result, a @ b, atol=1e-4)


def test_devices_describe_themselves():
    (cpu,) = (device for device in crossgemm.devices() if device["backend"] == "cpu")
    assert (cpu["name"], cpu["origin"]) == ("cpu:0", "built-in")
    assert cpu["facts"]["threads"] >= 1
    assert_equal(matmul(X, X, backend="cpu", kernel=cpu["kernels"][-1], threads=1), X @ X)


@pytest.mark.parametrize("dtype", FLOATS)
def test_inputs_and_out_are_not_copied(dtype):
    storage = np.ones((3, 512, 1024), dtype)
    a, out = storage[0, ::-1, ::2], storage[2, :, ::-2].T
    b = np.broadcast_to(storage[1, 0, :512], (512, 512))
    tracemalloc.start()
    matmul(a, b, out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10_000
    assert np.all(out == 512)


def test_the_gil_is_released():
    a, calling, seen = np.ones((1024, 1024)), threading.Event(), []

    def watch():
        calling.wait()
        seen.append(True)

    # Python now never takes the GIL away, so the watcher runs only if the call gives it up.
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        watcher = threading.Thread(target=watch)
        watcher.start()
        calling.set()
        deadline = time.monotonic() + 10
        while not seen and time.monotonic() < deadline:
            matmul(a, a, backend="cpu", threads=1)
        assert seen
    finally:
        sys.setswitchinterval(interval)
        watcher.join()


def agrees_with_numpy(seed):
    a, b = integers(200, 150, seed=seed), integers(150, 300, seed=seed + 1)
    return np.array_equal(matmul(a, b), np.einsum("ik,kj->ij", a, b))


def test_threads_may_call_at_once():
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(agrees_with_numpy, range(32)))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_multiplies():
    assert agrees_with_numpy(0)
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert all(pool.map_async(agrees_with_numpy, range(4)).get(timeout=60))


def awkward_copies(values):
    """`values` at odd strides, at an odd address, and in the other byte order."""
    packed = np.zeros(values.shape, [("flag", "u1"), ("value", "f8")])["value"]
    shifted = np.zeros(values.nbytes + 1, "u1")[1:].view("f8").reshape(values.shape)
    for array in (packed, shifted, np.zeros(values.shape, ">f8")):
        array[...] = values
        yield array


def test_misaligned_and_big_endian_arrays_work_in_every_role():
    for array, bias in zip(awkward_copies(X), awkward_copies(X[0]), strict=True):
        assert_equal(matmul(array, array, bias=bias), X @ X + X[0])
        assert matmul(X, X, array, beta=1) is array
        assert_equal(array, X @ X + X)


@pytest.mark.parametrize("device", [device["name"] for device in crossgemm.devices()])
@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_misaligned_inputs_are_read_where_they_are(device, dtype):
    def misaligned(values):
        return np.frombuffer(b"-" + values.astype(dtype).tobytes(), dtype, -1, 1).reshape(
            values.shape
        )

    x, w, bias = integers(3, 200), integers(150, 200, seed=1), integers(150, seed=2)
    a, b, shifted_bias = misaligned(x), misaligned(w).T, misaligned(bias)
    assert not b.flags.aligned
    tracemalloc.start()
    result = matmul(a, b, bias=shifted_bias, backend=device)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < b.nbytes / 4
    assert_equal(result, x @ w.T + bias)


def test_promotion_never_narrows_an_input():
    names = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "f2", "bfloat16", "f4", "float8_e5m2"]
    for name in names:
        limits = ml_dtypes.finfo if name[0] in "bf" else np.iinfo
        largest = np.array([[True if name == "?" else limits(np.dtype(name)).max]], name)
        for other in FLOATS:
            half = np.array([[0.5]], other)
            for result in (matmul(largest, half), matmul(half, largest)):
                assert_equal(result, largest.astype("f8") / 2)


def test_out_and_bias_are_not_narrowed():
    one, large = np.ones((1, 1), "f2"), np.float32([[1e5]])
    assert matmul(one, one, bias=large[0], alpha=-99_000) == 1000
    assert matmul(one, one, large, beta=2**-10) == np.float32(1 + 1e5 / 1024)


def test_an_interrupt_is_raised_once_the_call_is_done():
    a, out = np.ones((512, 512)), np.zeros((512, 512))
    timer = threading.Timer(0.02, signal.raise_signal, [signal.SIGINT])
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            for _ in range(100_000):
                matmul(a, a, out, "cpu", beta=1)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert np.all(out == out[0, 0]) and out[0, 0] % 512 == 0


@pytest.mark.parametrize(
    "a, b, result",
    [
        ("f2", "f4", "f4"),
        ("f8", "f4", "f8"),
        ("f2", "bfloat16", "f4"),
        ("i8", "f4", "f8"),
        ("i1", "f2", "f2"),
        ("?", "f4", "f4"),
    ],
)
def test_different_types_are_promoted(a, b, result):
    product = matmul(X.astype(a), X.astype(b))
    assert product.dtype == result
    assert_equal(product, X.astype(a).astype("f8") @ X)


@pytest.mark.parametrize("spelling", ["f32", "float32", "f4", np.float32, np.dtype("f4")])
def test_16_bit_inputs_give_f32_on_request(spelling):
    a = np.ones(2049, "f2")
    assert matmul(a, a) == 2048
    assert matmul(a, a, out_dtype=spelling) == 2049


def test_f32_inputs_give_bf16_on_request():
    assert matmul(X.astype("f4"), X.astype("f4"), out_dtype="bf16").dtype == ml_dtypes.bfloat16


@pytest.mark.parametrize(
    "name, function",
    [
        ("relu", lambda x: max(x, 0)),
        ("gelu", lambda x: x * (1 + math.erf(x / math.sqrt(2))) / 2),
        (
            "gelu_tanh",
            lambda x: x * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
        ),
        ("silu", lambda x: x / (1 + math.exp(-x))),
    ],
)
def test_bias_comes_before_the_activation(name, function):
    a, b, bias = integers(2, 3, 5), integers(5, 7, seed=1), integers(14, seed=2)[::-2]
    expected = np.vectorize(function, ["f8"])((a @ b + bias).astype("f8"))
    assert np.allclose(matmul(a, b, bias=bias, activation=name), expected, rtol=1e-5, atol=1e-5)


@given(products(), st.data())
def test_a_residual_has_any_strides_and_is_broadcast(recipes, data):
    a, b, residual = (recipe.view(recipe.storage()) for recipe in recipes)
    cuts = [data.draw(st.sampled_from([slice(None), slice(1)])) for _ in residual.shape]
    residual = residual[(*cuts, ...)]
    assert_equal(
        matmul(a, b, activation="relu", residual=residual), np.maximum(a @ b, 0) + residual
    )


class Exporter:
    """An array of some other library, which speaks DLPack only."""

    def __init__(self, array, device=(1, 0)):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, lambda: device


def test_other_host_objects_give_numpy_arrays():
    for a in (X.tolist(), memoryview(X), Exporter(X)):
        assert type(matmul(a, X)) is np.ndarray
        assert_equal(matmul(a, a), X @ X)


def test_no_reference_is_leaked():
    a, out = X.copy(), X.copy()
    counts = [sys.getrefcount(held) for held in (a, out, a.dtype)]
    for _ in range(100):
        matmul(a, a), matmul(a, a, out, bias=a[0]), matmul(a, out, out)
    assert [sys.getrefcount(held) for held in (a, out, a.dtype)] == counts


HUGE = np.broadcast_to(1.0, (1 << 28, 1))
REPEATED = np.lib.stride_tricks.as_strided(np.zeros(12), (2, 3, 2, 2), (0, 32, 16, 8))


@pytest.mark.parametrize(
    "arguments, error, words",
    [
        ({"b": np.ones((3, 2))}, ValueError, r"\(2, 2\) by \(3, 2\)"),
        ({"a": 2.0}, ValueError, "scalar"),
        ({"a": [[1]], "b": [[1]]}, TypeError, "int64 by int64; convert"),
        ({"a": X.astype("i4"), "b": X.astype("i4")}, TypeError, "int32"),
        ({"a": X * 1j}, TypeError, "complex128 by float64; convert both"),
        ({"a": X * 1j, "b": X * 1j, "activation": "relu"}, ValueError, "takes no activation"),
        ({"a": X * 1j, "b": X * 1j, "out": X.copy()}, TypeError, "c128 output, not f64"),
        ({"alpha": 1j}, ValueError, "the matrices hold f64"),
        ({"alpha": "2"}, TypeError, "str"),
        ({"a": None}, TypeError, "object"),
        ({"a": Exporter(X, device=(2, 0))}, TypeError, "device memory"),
        ({"a": HUGE, "b": HUGE.T}, MemoryError, "allocate"),
        ({"out": np.zeros((2, 3))}, ValueError, r"\(2, 3\), not \(2, 2\)"),
        ({"out": np.zeros((2, 2), "f4")}, TypeError, "f64 output, not f32"),
        ({"out": np.zeros((2, 2), "u8")}, TypeError, "out holds uint64"),
        ({"out": np.broadcast_to(X, (2, 2))}, ValueError, "read-only"),
        ({"a": np.ones((2, 3, 2, 2)), "out": REPEATED}, ValueError, "overlap each other"),
        ({"out": X.tolist()}, TypeError, "out must be a numpy.ndarray"),
        ({"out": X.copy(), "out_dtype": "f4"}, TypeError, "out_dtype is f32"),
        ({"out_dtype": "uint8"}, TypeError, "out_dtype is uint8"),
        ({"beta": 1}, ValueError, "needs out"),
        ({"bias": X}, ValueError, "must be a vector"),
        ({"bias": np.ones(3)}, ValueError, "2 columns"),
        ({"bias": np.ones(2, "f4")}, TypeError, "bias of f32"),
        ({"precision": "high"}, ValueError, "native, tf32, reproducible"),
        ({"activation": "tanh"}, ValueError, "relu"),
        ({"threads": -1}, ValueError, "negative"),
        ({"backend": "tpu"}, RuntimeError, "no back end `tpu`"),
        ({"backend": "cuda:99"}, RuntimeError, "cuda"),
        ({"backend": "cpu", "kernel": "magic"}, NotImplementedError, "no kernel `magic`"),
    ],
)
def test_bad_input_raises_an_ordinary_exception(arguments, error, words):
    with pytest.raises(error, match=words):
        matmul(**{"a": X, "b": X, **arguments})


def test_the_examples_in_the_docs_run():
    manual = Path(__file__).parents[3] / "docs/python.md"
    for failed, tried in (doctest.testmod(crossgemm), doctest.testfile(str(manual), False)):
        assert tried > 0 and failed == 0
