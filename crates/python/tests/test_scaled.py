"""Products of 8-bit codes with scales, and 8-bit activations."""

import numpy as np
import pytest
from support import Arrays, assert_equal, assert_near, integers, layer, normal

from crossgemm import linear, matmul, pack

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
M, N, K = 5, 140, 300


def powers(*shape, seed=0):
    return 2 ** integers(*shape, seed=seed)


def spread(scale, shape):
    """A scale for each element of a matrix, from one for all, for a line or for a block of 128."""
    for axis, side in enumerate(shape):
        if scale.shape[axis] not in (1, side):
            scale = scale.repeat(128, axis).take(range(side), axis)
    return scale


@pytest.mark.parametrize("types", [(E4M3, E4M3), (E4M3, E5M2), (E5M2, E4M3), ("int8", "int8")])
@pytest.mark.parametrize(
    "shapes", [[(1, 1), (1, 1)], [(M, 1), (1, N)], [(M, 3), (3, 2)], [(M, 3), (3, N)]], ids=str
)
def test_a_scales_shape_tells_what_shares_it(arrays, types, shapes):
    a, b, bias = integers(M, K), integers(K, N, seed=1), integers(N, seed=2)
    of_a, of_b = powers(*shapes[0], seed=3), powers(*shapes[1], seed=4)
    x, w = a * spread(of_a, a.shape), (b * spread(of_b, b.shape)).T
    left, right = arrays(a, types[0]), arrays(b, types[1])
    y = matmul(left, right, a_scale=arrays(of_a), b_scale=arrays(of_b))
    assert str(y.dtype).endswith("float32")
    assert_equal(arrays.back(y), x @ w.T)
    options = {"a_scale": arrays(of_a), "b_scale": arrays(of_b).T, "activation": "relu"}
    y = linear(left, right.T, arrays(bias), gated=True, **options)
    assert_near(arrays.back(y), layer(x, w, bias, 0, True), 1e-6)


def test_scales_may_be_numbers_vectors_or_batches(arrays):
    a, b, rows, cols = integers(2, M, 9), integers(9, 7, seed=1), powers(2, M, 1), powers(7)
    left, right = arrays(a, E4M3), arrays(b, E4M3)
    for a_scale, b_scale, expected in [
        (None, None, a @ b),
        (0.5, 4, a @ b * 2),
        (arrays(rows), arrays(cols, "float16"), a @ b * rows * cols),
        (arrays(rows[0, :, 0]), None, a @ b * rows[0]),
    ]:
        y = matmul(left, right, a_scale=a_scale, b_scale=b_scale, out_dtype="float16")
        assert_equal(arrays.back(y), expected)
    y = linear(left, right.T, a_scale=arrays(rows), b_scale=arrays(cols))
    assert_equal(arrays.back(y), a @ b * rows * cols)
    y = linear(left[0, 0], right.T, a_scale=2.0, b_scale=arrays(cols))
    assert_equal(arrays.back(y), a[0, 0] @ b * 2 * cols)


@pytest.mark.parametrize(
    "precision, format, tolerance",
    [("fp8", "fp8", 0.04), ("fp8", "fp8-block", 0.04), ("int8", "int8", 0.015)],
)
@pytest.mark.parametrize("rows", [3, 200])
def test_8_bit_activations_are_close(arrays, precision, format, tolerance, rows):
    weight, x = pack(arrays(normal(N, 512)), format), normal(rows, 512, seed=1)
    x[1], x[2] = 0, x[2] * 1000
    y = arrays.back(linear(arrays(x, "float16"), weight, precision=precision, out_dtype="float32"))
    for got, expected in zip(y, x @ weight.dequantize().T):
        assert_near(got, expected, 1.5 * tolerance)


@pytest.mark.parametrize("precision", ["fp8", "int8"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_what_is_not_finite_stays_in_its_row(arrays, precision, bad):
    weight, x = pack(arrays(normal(N, 256)), precision), normal(40, 256, seed=1)
    x[7, 9] = bad
    y = arrays.back(linear(arrays(x, "float16"), weight, precision=precision))
    assert not np.isfinite(y[7]).any() and np.isfinite(np.delete(y, 7, 0)).all()


@pytest.mark.parametrize("name", ["numpy-cpu", "torch-cpu"])
def test_errors_name_the_cause(name):
    arrays, square = Arrays(name), integers(4, 4)
    codes, floats, fp8 = arrays(square, "int8"), arrays(square), arrays(square, E4M3)
    for call, error, words in [
        (lambda: matmul(codes, codes, a_scale=floats), ValueError, "1 or 4 rows"),
        (lambda: matmul(codes, codes, b_scale=floats[0, :3]), ValueError, "columns"),
        (lambda: matmul(floats, floats, a_scale=2.0), ValueError, "i8 or FP8 inputs"),
        (lambda: matmul(codes, codes, a_scale=2.0, out_dtype="int32"), TypeError, "not i32"),
        (lambda: matmul(fp8, fp8, out_dtype=E4M3), TypeError, "f16, bf16 or f32"),
        (lambda: matmul(fp8, fp8, a_scale=floats[0] * 1j), TypeError, "a_scale"),
        (lambda: linear(fp8, fp8, b_scale=floats[None]), ValueError, "more axes"),
        (lambda: linear(fp8, pack(floats, "fp8")), TypeError, "convert x"),
    ]:
        with pytest.raises(error, match=words):
            call()
