"""The operators in eager PyTorch: gradients, autocast and `torch.func`."""

import gc
import subprocess
import sys

import numpy as np
import pytest
from torch_support import (
    CASES,
    ENDS,
    FP8,
    Calls,
    assert_near,
    decoded,
    each_case,
    needs_gpu,
    on_each_device,
    randn,
    torch,
)

from crossgemm import grouped_linear, linear, matmul, moe, pack
from crossgemm._operators import calls, handles, kernels

from torch.utils.checkpoint import checkpoint  # isort: skip


@on_each_device
@each_case
def test_the_gradients_are_pytorchs(case, device):
    tensors, others = case.make(device)
    result = case(tensors, others)
    with torch.no_grad():
        assert torch.equal(result, case(tensors, others))
    case.assert_right(result, tensors, others)


@each_case
def test_each_tensor_alone_gets_its_gradient(case):
    tensors, others = case.make("cpu")
    for role in [role for role, it in tensors.items() if it.requires_grad]:
        own = {name: it if name == role else it.detach() for name, it in tensors.items()}
        case.assert_right(case(own, others), own, others)


@on_each_device
@each_case
def test_each_operator_of_a_training_step_passes_opcheck(case, device):
    tensors, others = case.make(device)
    with Calls() as seen:
        result = getattr(calls, case.name)(**tensors, **others)
        if result.requires_grad:
            result.sum().backward()
    # The backward pass uses the four public operators too, but they have cases of their own.
    made = [seen.made[0], *(it for it in seen.made if "gradient" in it[0].name())]
    for operator, arguments, options in made:
        leaves = [
            it if it is None else it.detach().requires_grad_(it.is_floating_point())
            for it in arguments
        ]
        # The check of the schema needs arithmetic that PyTorch lacks for FP8.
        skipped = {"test_utils": ["test_faketensor"]} if leaves[0].dtype == FP8 else {}
        outcomes = torch.library.opcheck(operator, leaves, options, **skipped)
        assert set(outcomes.values()) == {"SUCCESS"}


def test_second_derivatives_are_right():
    def inputs(*shapes):
        return [randn(*it, dtype=torch.float64, seed=len(it)).requires_grad_() for it in shapes]

    packed = pack(randn(3, 4, 2, dtype=torch.float64))
    for function, shapes in [
        (lambda a, b: matmul(a, b, activation="gelu"), [(2, 2, 3), (3, 2)]),
        (lambda x, w: linear(x, w, activation="silu", gated=True), [(3,), (4, 3)]),
        (lambda x, w: grouped_linear(x, w, ENDS, activation="silu"), [(7, 2), (3, 2, 2)]),
        (lambda x: grouped_linear(x, packed, ENDS, activation="silu"), [(7, 2)]),
    ]:
        assert torch.autograd.gradgradcheck(function, inputs(*shapes))


@on_each_device
def test_out_and_beta_are_differentiated(device):
    a, b, c = (randn(4, 4, device=device, seed=seed).requires_grad_() for seed in range(3))
    out = c.clone()
    assert matmul(a, b, out, alpha=2, beta=0.5, activation="silu") is out
    expected = torch.nn.functional.silu(2 * a @ b + 0.5 * c)
    assert_near(out, expected)
    for got, wanted in zip(*(torch.autograd.grad(it.sum(), (a, b, c)) for it in (out, expected))):
        assert_near(got, wanted)
    with pytest.raises(ValueError, match=r"out is \(1, 4, 4\)"):
        matmul(a, b, torch.empty(1, 4, 4, device=device))
    with pytest.raises(TypeError, match="out holds torch.float32, but out_dtype"):
        matmul(a, b, c.clone(), out_dtype="f16")


@on_each_device
def test_lora_trains_on_quantised_weights(device):
    first, second = (pack(randn(128, 128, device=device, seed=it) / 11, "int4") for it in (0, 1))
    x, target = randn(16, 128, device=device, seed=2), randn(16, 128, device=device, seed=3)

    def losses(first, second):
        down = (randn(8, 128, device=device, seed=4) / 11).requires_grad_()
        up = torch.zeros(128, 8, device=device, requires_grad=True)
        for _ in range(10):
            hidden = linear(x, first, residual=linear(linear(x, down), up), activation="silu")
            loss = (
                (checkpoint(linear, hidden, second, use_reentrant=False) - target).square().mean()
            )
            with torch.no_grad():
                for it, gradient in zip((down, up), torch.autograd.grad(loss, (down, up))):
                    it -= 4 * gradient
            yield loss.item()

    quantised = list(losses(first, second))
    assert quantised[-1] < 0.8 * quantised[0]
    assert quantised == pytest.approx(list(losses(*map(decoded, (first, second)))), rel=1e-3)


def test_a_frozen_layer_saves_neither_its_input_nor_a_decoded_weight():
    x, w, saved = randn(4, 128).requires_grad_(), pack(randn(16, 128), "int4"), []
    with torch.autograd.graph.saved_tensors_hooks(lambda it: saved.append(it) or it, lambda it: it):
        linear(x, w)
    assert [it.nbytes for it in saved] == [8]


@on_each_device
def test_weights_last_until_the_backward_pass_and_no_longer(device):
    x, w = (
        randn(4, 128, device=device).requires_grad_(),
        pack(randn(16, 128, device=device), "int4"),
    )
    result, expected, key = linear(x, w), decoded(w).sum(0).expand(4, -1), w._handle.item()
    del w
    gc.collect()
    result.sum().backward()
    assert_near(x.grad, expected)
    assert key not in handles.weights_by_key


@on_each_device
@pytest.mark.parametrize("format", [None, "int4", "fp8-block"])
@pytest.mark.parametrize("stack", [(), (3,)])
def test_weights_are_decoded_in_several_panels(device, format, stack, monkeypatch):
    monkeypatch.setattr(kernels, "HOST_PANEL", 384 * 50)
    monkeypatch.setattr(kernels, "DEVICE_PANEL", 1)
    w, grad = pack(randn(*stack, 128, 384, device=device), format), randn(7, 128, device=device)
    offsets = ENDS.to(device) if stack else None
    expected = torch.einsum("rn,rnk->rk", grad, decoded(w).expand(3, -1, -1)[[0] * 2 + [2] * 5])
    assert_near(kernels.packed_input_gradient(grad, w, offsets), expected)
    assert_near(kernels.times_columns(grad, w, offsets), expected)


def test_masked_groups_have_the_products_of_the_groups():
    grad, x, ends = randn(7, 4), randn(7, 5), torch.tensor([2, 1, 6])
    x[6] = torch.nan
    products = torch.stack([g.T @ own for g, own in kernels.masked_groups(grad, x, ends)])
    assert_near(products, kernels.grouped_weight_gradient(grad, x, ends))
    assert_near(products[2], grad[2:6].T @ x[2:6])


@needs_gpu
@pytest.mark.parametrize("form", [lambda w: w.requires_grad_(), pack])
def test_rows_and_experts_that_a_gpu_leaves_out_get_no_gradient(form):
    x, w = randn(7, 8, device="cuda").requires_grad_(), form(randn(3, 16, 8, device="cuda"))
    out, ends = torch.ones(7, 16, device="cuda"), torch.tensor([2, 2, 5], device="cuda")
    grouped_linear(x, w, ends, activation="silu", out=out)
    (got,) = torch.autograd.grad(out.sum(), x)
    (wanted,) = torch.autograd.grad(grouped_linear(x[:5], w, ends, activation="silu").sum(), x)
    assert_near(got, wanted)
    assert (out[5:] == 1).all()

    down, weights = form(randn(3, 8, 8, device="cuda")), randn(7, 2, device="cuda").requires_grad_()
    experts = torch.tensor([[0, -1], [1, 3], [2, 9]] * 2 + [[0, 3]], device="cuda")
    whole, first = (moe(x, w, down, experts[:, :k], weights[:, :k]).sum() for k in (2, 1))
    for got, wanted in zip(*(torch.autograd.grad(it, (x, weights)) for it in (whole, first))):
        assert_near(got, wanted)


def test_what_has_no_gradient_says_so():
    codes, scale = torch.ones(2, 2, dtype=torch.int8), torch.ones(2, requires_grad=True)
    with pytest.raises(NotImplementedError, match="through packed weights"):
        linear(codes, pack(codes), a_scale=scale).sum().backward()
    with pytest.raises(RuntimeError, match="a_scale requires a gradient, but the inputs are not"):
        matmul(codes.numpy(), codes.numpy(), a_scale=scale)
    x = randn(2, 2)
    with pytest.raises(RuntimeError, match="a has a tangent"):
        torch.func.jvp(lambda a: matmul(a, x), (x,), (x,))
    with pytest.raises(RuntimeError, match="a has a tangent"):
        torch.func.jvp(torch.vmap(lambda a: matmul(a, x)), (x,), (x,))


def test_bad_calls_raise_as_they_do_without_gradients():
    x = randn(2, 4).requires_grad_()
    with pytest.raises(ValueError, match="last axes must be equally long"):
        linear(x, pack(randn(2, 3)))
    with pytest.raises(TypeError, match="bias must be a torch.Tensor, not numpy.ndarray"):
        linear(x, x, np.ones(2, "f4"))
    with pytest.raises(TypeError, match="b must be a torch.Tensor, not crossgemm.Weights"):
        matmul(x, pack(randn(4, 4)))
    with pytest.raises((ValueError, NotImplementedError), match="no-such-kernel"):
        matmul(x, x.T, backend="cpu", kernel="no-such-kernel")
    with pytest.raises(ValueError, match="meta tensor"):
        torch.ops.crossgemm.linear(x, x.to("meta"), None, None, None, None)


@on_each_device
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["linear", "linear, int4", "grouped", "moe"])
def test_autocast_multiplies_in_its_type(name, dtype, device):
    case = CASES[name].within(5e-2)
    tensors, others = case.make(device)
    with torch.autocast(device, dtype):
        result = case(tensors, others)
        with torch.no_grad():
            assert torch.equal(case(tensors, others), result)
    assert result.dtype == dtype
    case.assert_right(result, tensors, others)


@on_each_device
def test_matmul_follows_autocast_only_in_training(device):
    a, b = randn(8, 8, device=device), randn(8, 8, device=device)
    leaf, plain = b.clone().requires_grad_(), matmul(a, b)
    half = matmul(a.bfloat16(), b.bfloat16())
    compiled = torch.compile(lambda a, b: matmul(a, b), fullgraph=True, backend="aot_eager")
    with torch.autocast(device, torch.bfloat16):
        for multiply in (matmul, compiled):
            torch.testing.assert_close(multiply(a, b), plain, rtol=0, atol=0)
            torch.testing.assert_close(multiply(a, leaf), half, rtol=0, atol=0)
            with torch.no_grad():
                torch.testing.assert_close(multiply(a, leaf), plain, rtol=0, atol=0)
        torch.testing.assert_close(
            torch.ops.crossgemm.matmul(a, b, *[None] * 5), half, rtol=0, atol=0
        )


@on_each_device
def test_autocast_leaves_alone_what_a_call_has_settled(device):
    x, codes = randn(8, 8, device=device), torch.ones(8, 8, dtype=torch.int8, device=device)
    calls = [
        lambda: linear(x, x, out_dtype="f32"),
        lambda: linear(x, x, out=torch.empty_like(x)),
        lambda: linear(x, x, precision="reproducible"),
        lambda: linear(x.double(), x),
        lambda: linear(codes, codes),
        lambda: linear(x, pack(x)),
        lambda: torch.tensor(matmul(*[codes.cpu().numpy()] * 2, a_scale=x[0].cpu())),
    ]
    for call in calls:
        with torch.autocast(device, torch.bfloat16):
            result = call()
        torch.testing.assert_close(result, call(), rtol=0, atol=0)

    half = x.bfloat16()
    with torch.autocast(device, torch.bfloat16):
        results = linear(x, x, residual=x), linear(half, pack(x))
    assert torch.equal(results[0], linear(half, half, residual=x, out_dtype="f32"))
    assert torch.equal(results[1], linear(half.float(), pack(x)))


@on_each_device
@each_case
def test_vmap_gives_each_items_result(case, device):
    items, others = [case.make(device, seed)[0] for seed in range(2)], case.make(device)[1]
    shared = {role: it.detach() for role, it in items[0].items()}
    for roles in [*([role] for role in shared), list(shared), list(shared)[:2]]:
        own = [{role: item[role].detach() for role in roles} for item in items]
        mapped = {role: torch.stack([item[role] for item in own], -1) for role in roles}
        result = torch.vmap(lambda it: case(shared | it, others), in_dims=-1)(mapped)
        expected = torch.stack([case(shared | item, others) for item in own])
        assert_near(result, expected, case.tolerance)


@pytest.mark.parametrize("name", ["matmul, fused", "matmul, broadcast", "linear, packed", "moe"])
def test_vmap_over_the_input_is_one_call(name):
    tensors, others = CASES[name].make("cpu")
    mapped = [role for role in tensors if role in ("a", "x", "residual", "weights")]
    stacked = {role: torch.stack([tensors[role]] * 3) for role in mapped}
    with Calls() as seen:
        result = torch.vmap(lambda it: CASES[name](tensors | it, others))(stacked)
    assert len(seen.made) == 1
    CASES[name].assert_right(result[2], tensors, others)


@pytest.mark.parametrize("name", ["matmul, fused", "linear, int4", "grouped", "moe, gpt-oss"])
def test_torch_func_gives_gradients_for_each_sample(name):
    tensors, others = CASES[name].make("cpu")
    floats = {role: it for role, it in tensors.items() if it.requires_grad}
    first = next(iter(floats))

    def loss(floats, scale):
        return CASES[name](tensors | floats | {first: floats[first] * scale}, others).square().sum()

    scales = torch.tensor([1.0, 0.5])
    each = torch.vmap(torch.func.grad(loss), (None, 0))(floats, scales)
    total = torch.func.grad(lambda it: torch.vmap(loss, (None, 0))(it, scales).sum())(floats)
    expected = torch.autograd.grad(loss(floats, 0.5), list(floats.values()))
    for role, wanted in zip(floats, expected):
        assert_near(each[role][1], wanted)
        assert_near(total[role], each[role].sum(0))


@pytest.mark.parametrize("imports", ["crossgemm, torch", "torch._dynamo, crossgemm"])
def test_the_order_of_imports_does_not_matter(imports):
    program = f"""
import sys, {imports}
assert ("torch._dynamo" in sys.modules) == ("_dynamo" in "{imports}")
assert type(torch.__loader__).__name__ == "SourceFileLoader" and torch.ops.crossgemm.moe
x = torch.eye(2)
assert torch.compile(lambda: crossgemm.matmul(x, 2 * x), backend="eager", fullgraph=True)().sum() == 4
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_pytorch_is_imported_only_once_it_is_needed():
    program = """
import crossgemm, sys
assert crossgemm.matmul([2.0], [3.0]) == 6 and not hasattr(crossgemm, "jax")
assert "torch" not in sys.modules
assert callable(crossgemm.torch.patch) and sys.modules["torch"].ops.crossgemm.linear
"""
    subprocess.run([sys.executable, "-c", program], check=True)
