"""complex64 and complex128. The parts are small integers, so every product is exact."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import integers, products

from crossgemm import linear, matmul, pack

COMPLEX = ["complex64", "complex128"]


def numbers(*shape, seed=0):
    return integers(*shape, seed=seed) + 1j * integers(*shape, seed=seed + 100)


@settings(max_examples=100)
@given(products(steps=(1, 1, 2)), st.sampled_from(COMPLEX), st.sampled_from([1, -2, 0.5 - 2j]))
def test_any_shape_and_strides_agree_with_numpy(arrays, recipes, dtype, alpha):
    stored = [numbers(*it.storage().shape, seed=it.seed) for it in recipes]
    a, b, old = (it.view(values) for it, values in zip(recipes, stored))
    x, y, out = (it.view(arrays(values, dtype)) for it, values in zip(recipes, stored))
    assert matmul(x, y, out, alpha=alpha, beta=1j) is out
    assert np.array_equal(arrays.back(out), alpha * (a @ b) + 1j * old)


def test_a_complex_factor_is_promoted_but_no_real_one(arrays):
    a, b = numbers(3, 4), numbers(4, 5)
    result = matmul(arrays(a, "complex64"), arrays(b, "complex128"))
    assert str(result.dtype).endswith("complex128")
    assert np.array_equal(arrays.back(result), a @ b)
    for real in "float32", "int32":
        with pytest.raises(TypeError, match="convert both"):
            matmul(arrays(a, "complex64"), arrays(b.real, real))


def test_a_layer_adds_a_bias_and_a_residual(arrays):
    x, w, bias, skip = numbers(3, 4), numbers(5, 4, seed=1), numbers(5), numbers(3, 5, seed=2)
    *given, out = (arrays(it, "complex64") for it in (x, w, bias, skip))
    linear(*given, residual=out, out=out)
    assert np.array_equal(arrays.back(out), x @ w.T + bias + skip)
    with pytest.raises(TypeError, match="no packed form"):
        pack(given[1])


def test_numpy_arrays_may_be_misaligned_swapped_or_lists():
    a = numbers(4, 4).astype("c16")
    shifted = np.frombuffer(b"\0" + a.tobytes(), "c16", offset=1).reshape(4, 4)
    for same in shifted, a.astype(">c16"), a.tolist():
        assert np.array_equal(matmul(same, same, alpha=np.complex64(1j)), 1j * a @ a)


def test_a_hook_that_conjugates_is_noticed():
    class Conjugating(np.ndarray):
        def __matmul__(self, other):
            return (np.asarray(self) @ other).conj()

    with pytest.raises(TypeError, match="bypass"):
        matmul(numbers(3, 3).view(Conjugating), numbers(3, 3))


@pytest.fixture
def tensors(arrays):
    if arrays.library != "torch":
        pytest.skip("only PyTorch has conjugated views and gradients")
    return arrays


@pytest.mark.parametrize("role", ["a", "b", "bias", "residual"])
@pytest.mark.parametrize("other", COMPLEX)
def test_a_conjugated_view_is_not_lost(tensors, role, other):
    shapes = {"a": (3, 4), "b": (4, 5), "bias": (5,), "residual": (3, 5)}
    given = {
        name: tensors(numbers(*shape), "complex128" if name != "a" else other)
        for name, shape in shapes.items()
    }
    given[role] = given[role].conj()
    expected = given["a"].cdouble() @ given["b"] + given["bias"] + given["residual"]
    assert tensors.module.equal(matmul(**given), expected)


def test_a_conjugated_weight_is_taken_but_no_such_output(tensors):
    a = tensors(numbers(4, 4), "complex64")
    assert tensors.module.equal(linear(a, a.conj()), a @ a.mH)
    assert tensors.module.equal(matmul(a.mH, a.conj()._neg_view()), a.mH @ -a.conj())
    with pytest.raises(ValueError, match="resolve_conj"):
        matmul(a, a, a.clone().conj())


def test_gradients_agree_with_finite_differences(tensors):
    torch = pytest.importorskip("torch", minversion="2.5")
    shapes = [(2, 2, 3), (3, 2), (2,), (2, 2, 2)]
    leaves = [tensors(numbers(*it), "complex128").requires_grad_() for it in shapes]

    def general(a, b, bias, c):
        return matmul(a.conj(), b, c.clone(), alpha=1 - 2j, beta=0.5j, bias=bias)

    assert torch.autograd.gradcheck(general, leaves)
    assert torch.autograd.gradcheck(lambda x, w, bias: linear(x, w.T, bias), leaves[:3])

    compiled = torch.compile(
        lambda a, b: matmul(a, b, alpha=2j), fullgraph=True, backend="aot_eager"
    )
    assert torch.equal(compiled(*leaves[:2]), 2j * leaves[0] @ leaves[1])
