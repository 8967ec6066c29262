"""Host arrays that carry more than their numbers get the right answer or a remedy."""

import numpy as np
import pytest
from pytest import importorskip
from support import ROLES, assert_equal, integers, operands

from crossgemm import matmul

in_each_role = pytest.mark.parametrize("role", ROLES)
INPUTS = ROLES[:-1]


def assert_taken(role, wrap):
    arrays, expected = operands(np.array)
    wrapped = wrap(arrays[role])
    result = matmul(**{**arrays, role: wrapped})
    assert result is (wrapped if role == "out" else arrays["out"])
    assert_equal(result, expected)


def assert_refused(role, wrap, error, words):
    arrays, _ = operands(np.array)
    with pytest.raises(error, match=f"{role} .*{words}"):
        matmul(**{**arrays, role: wrap(arrays[role])})
    assert not arrays["out"].any()


def first_hidden(array):
    return np.arange(array.size).reshape(array.shape) == 0


@in_each_role
@pytest.mark.parametrize(
    "module, name",
    [("numpy.ma", "array"), ("astropy.utils.masked", "Masked"), ("astropy.table", "MaskedColumn")],
)
def test_a_mask_must_hide_nothing(role, module, name):
    masked = getattr(importorskip(module), name)
    assert_refused(role, lambda x: masked(x, mask=first_hidden(x)), ValueError, "masked elements")
    assert_taken(role, masked)
    assert_taken(role, lambda x: masked(x, mask=np.zeros(x.shape, bool)))


def quantity(library):
    module = importorskip(library)
    if library == "astropy.units":
        return lambda x, unit: module.Quantity(x, unit)
    return module.unyt_array if library == "unyt" else module.Quantity


@in_each_role
@pytest.mark.filterwarnings("ignore:The unit of the quantity is stripped")
@pytest.mark.parametrize("library", ["astropy.units", "pint", "unyt"])
def test_a_unit_must_be_that_of_plain_numbers(role, library):
    make = quantity(library)
    is_array = role != "out" or library != "pint"
    for unit in ("km", "km/m", "percent"):
        assert_refused(
            role, lambda x, u=unit: make(x, u), TypeError, "unit" if is_array else "must"
        )
    if is_array:
        assert_taken(role, lambda x: make(x, ""))


class Lazy:
    """Becomes an array only on request, as a variable in a netCDF file does."""

    units = "a remark"

    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array


@pytest.mark.parametrize("role", INPUTS)
@pytest.mark.parametrize("container", ["list", "lazy", "dask.array"])
def test_a_container_does_not_hide_a_mask(role, container):
    wrap = {"list": list, "lazy": Lazy}.get(container) or importorskip(container).from_array
    assert_refused(role, lambda x: wrap(np.ma.array(x, mask=first_hidden(x))), ValueError, "masked")
    assert_taken(role, wrap)


@pytest.mark.parametrize("role", INPUTS)
def test_a_container_does_not_hide_a_unit(role):
    for wrap in (tuple, importorskip("xarray").DataArray):
        assert_refused(role, lambda x, w=wrap: w(quantity("pint")(x, "m")), TypeError, "unit")


def test_a_list_that_holds_itself_is_refused():
    endless = []
    endless.append(endless)
    with pytest.raises(ValueError, match="nested"):
        matmul(endless, endless)


def test_pandas_labels_must_agree():
    pandas = importorskip("pandas")
    a = pandas.DataFrame(integers(3, 2), columns=["units", "mask"])
    b = pandas.DataFrame(integers(2, 2, seed=1), index=a.columns, columns=["p", "q"])
    bias = pandas.Series([1, 2], b.columns, "f4")
    assert_equal(matmul(a, b, bias=bias), (a @ b + bias).to_numpy())
    assert_equal(matmul(a, b["p"]), (a @ b["p"]).to_numpy())
    assert_equal(matmul(a, b[::-1].to_numpy()), (a @ b[::-1].to_numpy()).to_numpy())
    for left, right, added in [
        (a, b[::-1], None),
        (a.iloc[0], b["p"][::-1], None),
        (a, b.reset_index(drop=True), None),
        (a.to_numpy(), b, bias[::-1]),
    ]:
        with pytest.raises(ValueError, match="labels differ.*align them"):
            matmul(left, right, bias=added)
    with pytest.raises(TypeError, match="out must be a numpy.ndarray"):
        matmul(b.T, b, out=b)


def test_xarray_names_and_coordinates_must_agree():
    array = importorskip("xarray").DataArray
    a = array(integers(2, 2, 2), {"t": [0, 1], "k": [5, 6]}, ("t", "i", "k"), attrs={"units": "m"})
    b = a.rename(i="j").transpose("t", "k", "j")
    assert_equal(matmul(a, b), a.dot(b, "k").values)
    assert_equal(matmul(array(a[0].values), array(b[0].values)), a[0].values @ b[0].values)
    for right, bias, words in [
        (b.transpose("t", "j", "k"), None, "named 'k' and 'j'"),
        (b.rename(t="u").variable, None, "named 't' and 'u'"),
        (b[:, ::-1], None, "labels differ"),
        (b[::-1], None, "labels differ"),
        (b, a[0, 0], "named 'j' and 'k'"),
    ]:
        with pytest.raises(ValueError, match=words):
            matmul(a, right, bias=bias)


class Tagged(np.ndarray):
    pass


class Modular(np.ndarray):
    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        return getattr(ufunc, method)(*map(np.asarray, inputs), **options) % 7


class Tropical(np.ndarray):
    def __matmul__(self, other):
        return (self[..., None] + other).max(-2)


class Annotated(np.ndarray):
    """Passes a remark on to its results."""

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        result = np.asarray(getattr(ufunc, method)(*map(np.asarray, inputs), **options))
        result = result.view(Annotated)
        result.remark = "derived"
        return result


class Accelerated(np.ndarray):
    def __matmul__(self, other):
        return matmul(self, other)


class Length(np.ndarray):
    """Has a unit under no name that crossgemm knows."""

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        if ufunc is np.add:
            raise ArithmeticError("a length cannot be added to a number")
        return getattr(ufunc, method)(*map(np.asarray, inputs), **options)


@in_each_role
def test_a_subclass_is_taken_unless_it_has_its_own_arithmetic(role, tmp_path):
    def mapped(array):
        np.save(tmp_path / "x.npy", array)
        return np.load(tmp_path / "x.npy", "r+")

    assert_taken(role, mapped)
    for kind in (Tagged, Annotated, Accelerated):
        assert_taken(role, lambda x, k=kind: x.view(k))
    for kind in (Modular, Tropical, Length):
        assert_refused(role, lambda x, k=kind: x.view(k), TypeError, r"view\(numpy.ndarray\)")


@in_each_role
def test_a_matrix_is_an_array_of_two_axes(role):
    if role == "bias":
        assert_refused(role, lambda x: x.view(np.matrix), ValueError, "must be a vector")
    else:
        assert_taken(role, lambda x: x.view(np.matrix))


@pytest.mark.parametrize("role", INPUTS)
def test_a_sparse_array_is_refused(role):
    assert_refused(role, importorskip("scipy.sparse").coo_array, TypeError, "todense")


@pytest.mark.parametrize("role", INPUTS)
def test_jax_arrays_are_taken_but_not_its_tracers(role):
    jax = importorskip("jax")
    assert_taken(role, lambda x: jax.device_put(x, jax.devices("cpu")[0]))
    arrays, _ = operands(np.array)

    def total(x):
        return matmul(**{**arrays, role: x}).sum()

    for transform in (jax.jit, jax.grad, jax.vmap):
        with pytest.raises(TypeError, match=f"{role} is a JAX tracer.*pure_callback"):
            transform(total)(arrays[role])
