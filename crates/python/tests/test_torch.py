import subprocess
import sys

import hypothesis.strategies as st
import numpy as np
import pytest
from hypothesis import given, settings
from support import FLOATS, integers, products

from crossgemm import matmul

torch = pytest.importorskip("torch")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no GPU")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
# About 50 ms of a GPU's time.
DELAY = 100_000_000


def tensor(*shape, device="cpu", dtype=torch.float32, seed=0):
    return torch.from_numpy(integers(*shape, seed=seed)).to(device, dtype)


def assert_product(result, a, b):
    assert torch.equal(result.double(), torch.matmul(a.double(), b.double()))


@on_each_device
@settings(max_examples=100)
@given(products(steps=(1, 1, 2)), st.sampled_from([*FLOATS, "int8"]))
def test_any_shape_and_strides_give_pytorchs_result(device, recipes, name):
    dtype = getattr(torch, name)
    result_type = torch.int32 if name == "int8" else dtype
    a, b = (r.view(torch.tensor(r.storage()).to(device, dtype)) for r in recipes[:2])
    result = matmul(a, b)
    assert (type(result), result.dtype, result.device) == (torch.Tensor, result_type, a.device)
    assert_product(result, a, b)

    storage = torch.tensor(np.asarray(recipes[2].storage())).to(device, result_type)
    expected, out = storage.clone(), recipes[2].view(storage)
    recipes[2].view(expected).copy_(result)
    assert matmul(a, b, out=out) is out
    assert torch.equal(storage, expected)


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_linear_layer_matches(device, dtype):
    torch.manual_seed(0)
    layer = torch.nn.Linear(768, 520, device=device, dtype=dtype)
    x = torch.randn(3, 67, 768, device=device, dtype=dtype)
    with torch.inference_mode():
        y = matmul(x, layer.weight.T, bias=layer.bias, activation="gelu", out_dtype=torch.float32)
        matmul(x, layer.weight.T, out=torch.empty_like(y))
        expected = torch.nn.functional.gelu(layer.double()(x.double()))
    torch.testing.assert_close(y, expected.float(), rtol=1e-4, atol=1e-4)


@on_each_device
def test_awkward_tensors_are_read_right(device):
    x, half = tensor(8, 8, device=device), tensor(8, 8, device=device, dtype=torch.float16)
    negated = torch.complex(x, x).conj().imag
    assert negated.is_neg()
    for a, b in [(negated, x), (x[0].expand(3, 8, 8), x), (half, x), (x.long(), x)]:
        assert_product(matmul(a, b), a, b)
    before = x.clone()
    assert_product(matmul(x, x, out=x), before, before)


@on_each_device
@pytest.mark.parametrize("precision", ["native", "reproducible"])
@pytest.mark.parametrize(
    "integer, row, dtype, column, expected",
    [
        ("int32", [70000], "float16", [0.5], 35008),
        ("int64", [2**24 + 1, 2**24], "float32", [1, -1], 1),
        ("int16", [2049, 2048], "float16", [1, -1], 1),
        ("int16", [257, 256], "bfloat16", [1, -1], 1),
        ("uint8", [255, 254], "bfloat16", [1, -1], 1),
        # Just past a tie, and just short of one: rounding to f32 first would land on it.
        ("int32", [2**25 + 2**14 + 1], "float16", [2**-14], 2050),
        ("int32", [-(2**25 + 3 * 2**14 - 1)], "float16", [2**-14], -2050),
        ("int32", [2**30 + 2**22 + 1], "bfloat16", [1], 2**30 + 2**23),
        ("int32", [70000], "float16", [1], float("inf")),
    ],
)
def test_an_integer_is_not_narrowed(device, precision, integer, row, dtype, column, expected):
    a = torch.tensor([row], dtype=getattr(torch, integer), device=device)
    b = torch.tensor(column, dtype=getattr(torch, dtype), device=device)
    for result in (matmul(a, b, precision=precision), matmul(b, a[0], precision=precision)):
        assert (result.dtype, result.item()) == (b.dtype, expected)


@on_each_device
@pytest.mark.parametrize("integer", [torch.int16, torch.int32])
def test_a_widened_product_takes_every_option(device, integer):
    a = torch.tensor([[30001]], dtype=integer, device=device)
    b = torch.tensor([[4]], dtype=torch.float16, device=device)
    assert matmul(a, b, out_dtype="f32").item() == 120004
    assert matmul(a, b, bias=torch.tensor([-120000.0], device=device)).item() == 4
    for out in (-7500 * b, -7500 * b.float()):
        assert matmul(a, b, out, beta=4) is out and out.item() == 4
    with pytest.raises(TypeError):
        matmul(a, b, b.clone(), out_dtype="f32")


@pytest.mark.skipif(
    not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"), reason="the other tests use capsules"
)
def test_the_same_holds_through_capsules():
    """PyTorch before 2.10 has no C table for DLPack."""
    program = "import pytest, sys, torch; del torch.Tensor.__dlpack_c_exchange_api__; "
    program += "exit(pytest.main(['-q', '-p', 'no:cacheprovider', *sys.argv[1:]]))"
    files = [__file__, __file__.replace("test_torch.py", "test_torch_kinds.py")]
    subprocess.run([sys.executable, "-c", program, *files, "-k", "not compile"], check=True)


def test_gradients_are_never_silently_wrong():
    weight, x = tensor(2, 2).requires_grad_(), tensor(2, 2)
    with pytest.raises(RuntimeError, match="leaf Variable that requires grad"):
        matmul(x, x, out=weight)
    loss = (weight * x).sum()
    with torch.no_grad():
        assert_product(matmul(weight, weight, out=x), weight, weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_bad_tensors_raise_ordinary_exceptions():
    x = tensor(2, 2)
    with pytest.raises(TypeError, match="b must be a torch.Tensor like a, not numpy.ndarray"):
        matmul(x, x.numpy())
    with pytest.raises(TypeError, match="b must be a numpy.ndarray like a, not torch.Tensor"):
        matmul(x.numpy(), x)
    with pytest.raises(TypeError, match="torch.int64"):
        matmul(x.long(), x.long())
    with pytest.raises(ValueError, match="overlap each other"):
        matmul(x, x, out=tensor(2).expand(2, 2))


@needs_gpu
def test_precision_reaches_the_gpu():
    torch.manual_seed(0)
    x = torch.randn(256, 256, device="cuda")
    for precision, bound in [(None, 1e-3), ("tf32", 0.1)]:
        assert (matmul(x, x, precision=precision) - x.double() @ x.double()).abs().max() < bound
    on_gpu, on_cpu = (matmul(y, y, precision="reproducible") for y in (x, x.cpu()))
    assert torch.equal(on_gpu.cpu(), on_cpu)


@needs_gpu
def test_tensors_stay_where_they_are():
    x = tensor(64, 64, device="cuda")
    assert_product(matmul(x, x, backend="cuda"), x, x)
    with pytest.raises(ValueError, match="a is on cuda:0, but b is on the host"):
        matmul(x, x.cpu())
    with pytest.raises(ValueError, match="runs on cpu:0"):
        matmul(x, x, backend="cpu")
    pinned = x.cpu().pin_memory()
    for backend in ("cpu", "cuda"):
        assert_product(matmul(pinned, pinned, backend=backend), pinned, pinned)


@needs_gpu
@pytest.mark.parametrize("side", [False, True])
def test_work_is_queued_in_the_order_of_the_current_stream(side):
    values, b = (tensor(256, 256, device="cuda", dtype=torch.float16, seed=i) for i in (0, 1))
    a, stream = torch.zeros_like(values), torch.cuda.Stream() if side else None
    with torch.cuda.stream(stream):
        # A first use of a kernel or of a block of memory may wait for the device.
        for delay in (0, DELAY):
            result = None
            torch.cuda.synchronize()
            torch.cuda._sleep(delay)
            a.copy_(values)
            result = matmul(a, b).clone()
            a.zero_()
        assert not torch.cuda.current_stream().query(), "the call waited for its stream"
    torch.cuda.synchronize()
    assert_product(result, values, b)


@needs_gpu
def test_a_side_stream_does_not_wait_for_the_default_one():
    x, side = tensor(64, 64, device="cuda"), torch.cuda.Stream()
    out = matmul(x, x).zero_()
    torch.cuda.synchronize()
    torch.cuda._sleep(DELAY)
    with torch.cuda.stream(side):
        matmul(x, x, out=out)
        result = out.cpu()
    assert not torch.cuda.default_stream().query()
    assert_product(result, x.cpu(), x.cpu())


@needs_gpu
@pytest.mark.parametrize("m, n, k", [(256, 256, 256), (8, 128, 16384), (1023, 1025, 511)])
@pytest.mark.parametrize("given_out", [True, False])
def test_a_graph_replays_the_call(m, n, k, given_out):
    """The shapes take a plain kernel, a split of k and a repacking; the last two need scratch."""
    a, b = (tensor(*shape, device="cuda", dtype=torch.bfloat16) for shape in [(m, k), (k, n)])
    out, graph = torch.zeros(m, n, device="cuda") if given_out else None, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = matmul(a, b, out=out, out_dtype=torch.float32)
    assert not (given_out and out.any()), "the call ran during the capture"
    for seed in (1, 2):
        a.copy_(tensor(m, k, seed=seed))
        graph.replay()
        assert_product(out, a, b)


@needs_gpu
def test_a_gpu_call_takes_no_memory_from_pytorch():
    x = tensor(512, 1024, device="cuda")
    a, out = x[:, 512:], torch.empty(512, 512, device="cuda").T
    torch.cuda.reset_peak_memory_stats()
    matmul(a, a.T, out=out)
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
    assert_product(out, a, a.T)


@pytest.mark.parametrize("make", [np.asarray, torch.from_numpy])
def test_promotion_keeps_subnormals_while_the_caller_flushes(make):
    a, b = make(np.full((2, 1), 2.0**-140, "f4")), make(np.full((1, 2), 2.0**100))
    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU cannot flush")
    try:
        result = matmul(a, b, precision="reproducible")
    finally:
        torch.set_flush_denormal(False)
    assert (result == 2.0**-40).all()
