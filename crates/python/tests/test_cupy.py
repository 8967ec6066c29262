import hypothesis.strategies as st
import numpy as np
import pytest
from hypothesis import given, settings
from support import ROLES, assert_equal, integers, operands, products

from crossgemm import matmul

cupy = pytest.importorskip("cupy")
pytestmark = pytest.mark.skipif(not cupy.is_available(), reason="CuPy sees no GPU")
# Keeps a stream busy for about 50 ms.
DELAY = """extern "C" __global__ void delay() {
    for (long long start = clock64(); clock64() - start < 100000000;) {}
}"""


@settings(max_examples=100)
@given(products(), st.sampled_from(["float16", "float32", "float64", "int8"]))
def test_any_shape_and_strides_give_numpys_result(recipes, dtype):
    a, b = (r.view(cupy.asarray(r.storage().astype(dtype))) for r in recipes[:2])
    x, y, _ = (r.view(r.storage()) for r in recipes)
    result = matmul(a, b)
    assert (type(result), result.dtype) == (cupy.ndarray, "int32" if dtype == "int8" else dtype)
    assert_equal(result.get(), x @ y)

    expected = recipes[2].storage()
    storage = cupy.asarray(expected.astype(result.dtype))
    out = recipes[2].view(storage)
    recipes[2].view(expected)[...] = x @ y
    assert matmul(a, b, out=out) is out
    assert_equal(storage.get(), expected)


def test_promotion_overlap_and_managed_memory():
    values = integers(16, 16)
    x = cupy.asarray(values)
    assert_equal(matmul(x.astype("f2"), x, out_dtype=cupy.float16).get(), values @ values)
    managed = cupy.ndarray(x.shape, x.dtype, cupy.cuda.malloc_managed(x.nbytes))
    managed[...] = x
    assert_equal(matmul(managed, x, out=x).get(), values @ values)
    with pytest.raises(TypeError, match="b must be a cupy.ndarray like a, not numpy.ndarray"):
        matmul(x, np.ones((16, 16)))


@pytest.mark.parametrize("name", ["null", "ptds", "side"])
def test_work_is_queued_in_the_order_of_the_current_stream(name):
    stream = getattr(cupy.cuda.Stream, name, None) or cupy.cuda.Stream(non_blocking=True)
    values, delay = cupy.asarray(integers(256, 256)), cupy.RawKernel(DELAY, "delay")
    a = cupy.zeros_like(values)
    with stream:
        # A first use of a kernel or of a block of memory may wait for the device.
        for _ in range(2):
            result = None
            cupy.cuda.Device().synchronize()
            delay((1,), (1,), ())
            a[...] = values
            result = matmul(a, values).copy()
            a.fill(0)
        assert not stream.done, "the call waited for its stream"
    stream.synchronize()
    assert_equal(result.get(), values.get() @ values.get())


def test_a_graph_replays_the_call():
    values = integers(128, 128)
    a, out = cupy.zeros((2, 128, 128), "f4")
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        matmul(a, a, out=out)
        graph = stream.end_capture()
        a.set(values)
        graph.launch()
        assert_equal(out.get(), values @ values)


@pytest.mark.parametrize(
    "ordinal", range(cupy.cuda.runtime.getDeviceCount() if cupy.is_available() else 1)
)
def test_managed_memory_is_multiplied_on_its_own_gpu(ordinal):
    values = integers(16, 16)
    with cupy.cuda.Device(ordinal):
        x = cupy.asarray(values)
        managed = cupy.ndarray(x.shape, x.dtype, cupy.cuda.malloc_managed(x.nbytes))
        managed[...] = x
    result = matmul(managed, x)
    assert result.device.id == ordinal
    assert_equal(result.get(), values @ values)


@pytest.mark.parametrize("role", ROLES)
def test_a_subclass_is_taken_unless_it_has_its_own_arithmetic(role):
    class Tagged(cupy.ndarray):
        pass

    class Tropical(cupy.ndarray):
        def __matmul__(self, other):
            return (self[..., None] + other).max(-2)

    arrays, expected = operands(cupy.asarray)
    with pytest.raises(TypeError, match=f"{role} is a .*Tropical"):
        matmul(**{**arrays, role: arrays[role].view(type=Tropical)})
    assert_equal(matmul(**{**arrays, role: arrays[role].view(type=Tagged)}).get(), expected)


def test_an_integer_is_not_narrowed():
    assert matmul(cupy.array([70000], "i4"), cupy.array([0.5], "f2")) == 35000
