"""`linear`, `pack` and `warm`, on the arrays of each library and device."""

import hypothesis.strategies as st
import numpy as np
import pytest
from hypothesis import given, settings
from support import FLOATS, Arrays, assert_equal, integers, layer, recipes

import crossgemm
from crossgemm import linear, matmul, pack

DEVICES = [device["name"] for device in crossgemm.devices()]
both_forms = pytest.mark.parametrize("form", [lambda w: w, pack], ids=["array", "packed"])


@both_forms
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("gated", [False, True])
def test_a_layer_is_exact_on_integers(arrays, form, dtype, gated):
    w, bias = integers(134, 75, seed=1), integers(134, seed=2)
    weight, wide = form(arrays(w, dtype)), "float64" if dtype == "float64" else "float32"
    for rows in [(), (1,), (2, 3, 37), (0,)]:
        x, residual = integers(*rows, 75), integers(*rows, 67 if gated else 134, seed=3)
        given_x, options = arrays(x, dtype), {"gated": gated, "residual": arrays(residual, dtype)}
        y = linear(
            given_x, weight, arrays(bias, dtype), activation="relu", out_dtype=wide, **options
        )
        assert type(y) is type(given_x)
        assert_equal(arrays.back(y), layer(x, w, bias, residual, gated))


@settings(max_examples=60)
@given(st.data(), st.booleans(), st.booleans())
def test_any_strides_give_the_layer(data, gated, packed):
    rows = tuple(data.draw(st.lists(st.integers(1, 3), max_size=4)))
    n, k = (data.draw(st.sampled_from([1, 5, 33, 0])) for _ in "nk")
    shapes = [(*rows, k), (n << gated, k), (n << gated,), (*rows, n), (*rows, n)]
    drawn = [data.draw(recipes(shape, (1, 1, 2, -1))) for shape in shapes]
    x, w, bias, residual, out = (recipe.view(recipe.storage()) for recipe in drawn)
    linear(
        x,
        pack(w) if packed else w,
        bias,
        activation="relu",
        gated=gated,
        residual=residual,
        out=out,
    )
    assert_equal(out, layer(x, w, bias, residual, gated))


@both_forms
def test_swiglu_is_rounded_once(arrays, form):
    random = np.random.default_rng(0)
    x, w = (random.normal(size=shape).astype("f2") for shape in [(19, 64), (80, 64)])
    gate, up = np.split(x.astype("f8") @ w.astype("f8").T, 2, -1)
    y = linear(arrays(x, "float16"), form(arrays(w, "float16")), activation="silu", gated=True)
    np.testing.assert_allclose(arrays.back(y), gate / (1 + np.exp(-gate)) * up, 2**-11 * 1.01, 1e-3)


@both_forms
def test_out_may_be_the_residual_or_the_input(arrays, form):
    x, w = integers(40, 40), integers(40, 40, seed=1)
    weight, h = form(arrays(w)), arrays(x)
    assert linear(arrays(x), weight, residual=h, out=h) is h
    assert_equal(arrays.back(h), x @ w.T + x)
    for turn in (lambda it: it, lambda it: it.T):
        h = arrays(x)
        linear(h, weight, residual=turn(h), out=h)
        assert_equal(arrays.back(h), x @ w.T + turn(x))


@both_forms
def test_a_batch_invariant_row_does_not_depend_on_the_others(arrays, form):
    random = np.random.default_rng(0)
    x, w = arrays(random.normal(size=(300, 1100))), arrays(random.normal(size=(130, 1100)))
    weight = form(w)
    whole = arrays.back(linear(x, weight, batch_invariant=True))
    for rows, threads in [(7, 1), (slice(5, 8), 2), (slice(100, 165), None)]:
        part = linear(x[rows], weight, batch_invariant=True, threads=threads)
        assert_equal(arrays.back(part), whole[rows])
    rows = [matmul(x[:count], w.T, batch_invariant=True)[0] for count in (1, 300)]
    assert_equal(*map(arrays.back, rows))


@pytest.mark.parametrize("dtype", [*FLOATS, "int8"])
def test_packed_weights_are_a_copy_that_describes_itself(arrays, dtype):
    values = integers(21, 300)
    w = arrays(values, dtype)
    packed, size = pack(w), w.nbytes
    w[...] = 0
    assert (packed.shape, packed.nbytes, packed.device) == ((21, 300), size, f"{arrays.device}:0")
    assert packed.format == dtype.replace("float", "f").replace("int", "i")
    assert packed.dequantize().dtype == np.float32
    assert_equal(packed.dequantize(), values)
    assert_equal(
        arrays.back(
            linear(arrays(values[:2], dtype), packed, out_dtype="f32" if "16" in dtype else None)
        ),
        values[:2] @ values.T,
    )


@pytest.mark.parametrize("device", DEVICES)
def test_host_arrays_meet_weights_on_each_device(device):
    x, w, bias, residual = integers(5, 40), integers(24, 40, seed=1), integers(24), integers(12)
    packed = pack(w.astype("f2"), "f16", device)
    for backend in (None, device):
        options = {"gated": True, "residual": residual, "out_dtype": "f32", "backend": backend}
        y = linear(x.astype("f2"), packed, bias, activation="relu", **options)
        assert_equal(y, layer(x, w, bias, residual, gated=True))


def test_torch_parameters_are_packed_while_gradients_are_on():
    torch = pytest.importorskip("torch")
    weight, x = torch.nn.Linear(8, 6).weight, torch.eye(8)
    assert torch.equal(linear(x, pack(weight, device=weight.device)), weight.T)
    with pytest.raises(BufferError, match="weight has the layout"):
        pack(x.to_sparse())


@both_forms
def test_a_torch_graph_replays_the_layer(form):
    arrays = Arrays("torch-cuda")
    x, w, bias, residual = (
        integers(9, 256),
        integers(512, 256, seed=1),
        integers(512),
        integers(9, 256),
    )
    inputs, graph = arrays(x * 0, "bfloat16"), arrays.module.cuda.CUDAGraph()
    weight, added, h = form(arrays(w, "bfloat16")), arrays(bias), arrays(residual)
    with arrays.module.cuda.graph(graph):
        linear(inputs, weight, added, activation="relu", gated=True, residual=h, out=h)
    inputs.copy_(arrays(x))
    graph.replay()
    assert_equal(arrays.back(h), layer(x, w, bias, residual, gated=True))
    with pytest.raises(ValueError):
        linear(inputs, pack(arrays(w, "bfloat16"), device="cpu"))


def test_the_labels_of_a_weight_are_those_of_its_transpose():
    frame = pytest.importorskip("pandas").DataFrame
    x, w = (
        frame(integers(2, 2), columns=["p", "q"]),
        frame(integers(2, 2, seed=1), ["u", "v"], ["p", "q"]),
    )
    y = x @ w.T
    assert_equal(linear(x, w, w["p"], residual=y), (2 * y + w["p"]).to_numpy())
    for arguments in [{"w": w.T}, {"bias": w["p"][::-1]}, {"residual": y[::-1]}]:
        with pytest.raises(ValueError, match="labels differ"):
            linear(**{"x": x, "w": w, **arguments})


def test_a_pack_gives_back_what_is_not_finite():
    w = np.float32([[np.inf, 1], [2, np.nan]])
    np.testing.assert_array_equal(pack(w).dequantize(), w)


X, W = np.ones((2, 4), "f4"), np.ones((3, 4), "f4")


@pytest.mark.parametrize(
    "call, error, words",
    [
        (lambda: linear(X, W.T), ValueError, r"x is \(2, 4\) and w is \(4, 3\)"),
        (lambda: linear(X[0, 0], pack(W)), ValueError, "last axes"),
        (lambda: linear(X, W[0]), ValueError, "n×k matrix"),
        (lambda: linear(X, W, gated=True), ValueError, "so 3 will not do"),
        (lambda: linear(X, X, W[0, :1], gated=True), ValueError, "bias"),
        (lambda: linear(X, W, residual=X), ValueError, r"residual.*\(2, 4\).*\(2, 3\)"),
        (lambda: linear(X, W, residual=np.ones(3)), TypeError, "residual of f64"),
        (lambda: linear(X.astype("f8"), pack(W)), TypeError, "w is packed as f32"),
        (lambda: linear(np.ma.masked_equal(X, 1), pack(W)), ValueError, "x has masked"),
        (lambda: matmul(X, pack(W.T)), TypeError, "only the w of crossgemm.linear"),
        (lambda: pack(W[0]), ValueError, "n×k matrix"),
        (lambda: pack(W.astype("i4")), TypeError, "int32"),
        (lambda: pack(W * 1j), TypeError, "complex64"),
        (lambda: pack(W, "int3"), ValueError, "int3"),
        (lambda: pack(W, device="tpu"), RuntimeError, "no back end `tpu`"),
        (lambda: pack(np.ma.masked_equal(W, 1)), ValueError, "weight has masked"),
        (lambda: pack(np.broadcast_to(1.0, (1 << 28, 1 << 28))), MemoryError, "memory"),
        (lambda: crossgemm.warm("tpu"), RuntimeError, "no back end `tpu`"),
    ],
)
def test_bad_input_raises_an_ordinary_exception(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_a_warm_device_multiplies():
    assert crossgemm.warm("cpu") is None
    assert_equal(linear(X, W, backend="cpu"), X @ W.T)
