"""The operators written in PyTorch's own operations, and calls that cover their options."""

from dataclasses import dataclass, replace

import pytest

import crossgemm

torch = pytest.importorskip("torch", minversion="2.5")
F = torch.nn.functional
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no GPU")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])

ACTIVATIONS = {
    None: lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "swiglu_oai": lambda x: x.clamp(max=7) * torch.sigmoid(1.702 * x.clamp(max=7)),
}


def randn(*shape, device="cpu", dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator).to(device, dtype)


def assert_near(got, expected, tolerance=1e-4):
    assert got.shape == expected.shape
    got, expected = got.double(), expected.double().to(got.device)
    assert (got - expected).norm() <= tolerance * expected.norm()


def decoded(weights):
    return torch.from_numpy(weights.dequantize()).to(weights.device)


class Calls(torch.utils._python_dispatch.TorchDispatchMode):
    """Notes the calls of crossgemm's operators."""

    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "crossgemm":
            self.made.append((operator, args, kwargs))
        return operator(*args, **(kwargs or {}))


def finish(sums, activation=None, gated=False, interleaved=False, residual=0, **_):
    up = 1
    if gated or interleaved:
        sums, up = (sums[..., ::2], sums[..., 1::2]) if interleaved else sums.chunk(2, -1)
        up = up.clamp(-7, 7) + 1 if activation == "swiglu_oai" else up
    return ACTIVATIONS[activation](sums) * up + residual


def scaled(codes, scale):
    """The scale has the codes' first axes. Along each, 1, 128 or all elements share one."""
    scale = torch.as_tensor(scale)
    for axis, length in enumerate(scale.shape):
        if length not in (1, codes.shape[axis]):
            scale = scale.index_select(axis, torch.arange(codes.shape[axis]) // 128)
    return codes * scale.reshape(*scale.shape, *[1] * (codes.ndim - scale.ndim))


def matmul(a, b, alpha=1, bias=0, a_scale=1.0, b_scale=1.0, **options):
    b_scale = b_scale[None] if getattr(b_scale, "ndim", 0) == 1 else b_scale
    return finish(alpha * (scaled(a, a_scale) @ scaled(b, b_scale)) + bias, **options)


def linear(x, w, bias=0, a_scale=1.0, b_scale=1.0, **options):
    return finish(scaled(x, a_scale) @ scaled(w, b_scale).T + bias, **options)


def grouped_linear(x, w, offsets, bias=None, a_scale=1.0, b_scale=1.0, **options):
    group = torch.searchsorted(torch.as_tensor(offsets), torch.arange(len(x)), right=True)
    sums = torch.einsum("rk,rnk->rn", scaled(x, a_scale), scaled(w, b_scale)[group])
    return finish(sums if bias is None else sums + bias.expand(len(w), -1)[group], **options)


def moe(x, gate_up, down, experts, weights, gate_up_bias=None, down_bias=None, **options):
    sums = torch.einsum("tk,tenk->ten", x, gate_up[experts])
    sums = sums if gate_up_bias is None else sums + gate_up_bias[experts]
    hidden = finish(sums, **{"activation": "silu", "gated": True, **options})
    outputs = torch.einsum("ten,tekn->tek", hidden, down[experts])
    outputs = outputs if down_bias is None else outputs + down_bias[experts]
    return (outputs * weights[..., None]).sum(1)


@dataclass
class Case:
    """A call. An argument that is a tuple is a tensor's shape, and perhaps its type or format."""

    name: str
    arguments: dict
    tolerance: float = 1e-4

    def within(self, tolerance):
        return replace(self, tolerance=tolerance)

    def make(self, device, seed=0):
        """The tensors, of which the floats require gradients, and the other arguments."""
        tensors, others = {}, {}
        for index, (role, it) in enumerate(self.arguments.items()):
            if isinstance(it, torch.Tensor):
                tensors[role] = it.to(device)
            elif not isinstance(it, tuple):
                others[role] = it
            else:
                *shape, kind = it if it and not isinstance(it[-1], int) else (*it, torch.float32)
                values = randn(*shape, device=device, seed=100 * seed + index)
                if isinstance(kind, str):
                    others[role] = crossgemm.pack(values, kind)
                else:
                    tensor = (values * 4 if kind == torch.int8 else values).to(kind)
                    tensors[role] = tensor.requires_grad_(kind.is_floating_point)
        return tensors, others

    def __call__(self, tensors, others):
        return getattr(crossgemm, self.name)(**tensors, **others)

    def expected(self, tensors, others):
        """The result in f64 on the CPU, and the leaves that it comes from."""
        leaves = {
            role: it.cpu() if role in ("offsets", "experts") else it.detach().cpu().double()
            for role, it in tensors.items()
        }
        for role, it in tensors.items():
            leaves[role].requires_grad_(it.requires_grad)
        weights = {
            role: decoded(it).cpu().double()
            for role, it in others.items()
            if isinstance(it, crossgemm.Weights)
        }
        return globals()[self.name](**leaves, **others | weights), leaves

    def assert_right(self, result, tensors, others):
        """Checks the result, and its gradient with respect to each tensor that requires one."""
        expected, leaves = self.expected(tensors, others)
        assert_near(result, expected, self.tolerance)
        roles = [role for role, it in tensors.items() if it.requires_grad]
        if roles:
            grad = randn(*result.shape, device=result.device, dtype=result.dtype, seed=7)
            got = torch.autograd.grad(result, [tensors[role] for role in roles], grad)
            wanted = torch.autograd.grad(
                expected, [leaves[it] for it in roles], grad.cpu().double()
            )
            for own, right in zip(got, wanted):
                # FP8 keeps 3 bits of a gradient, or 2.
                assert_near(own, right, 0.1 if own.element_size() == 1 else self.tolerance)


BF16, F16, I8, FP8 = torch.bfloat16, torch.float16, torch.int8, torch.float8_e4m3fn
ENDS = torch.tensor([2, 2, 7])
ROUTES = {"experts": torch.tensor([[0, 2], [3, 0], [2, 3], [0, 3], [3, 2]]), "weights": (5, 2)}

CASES = {
    "matmul": Case("matmul", dict(a=(5, 8), b=(8, 6))),
    "matmul, fused": Case("matmul", dict(a=(2, 5, 8), b=(8, 6), bias=(6,), residual=(5, 1), alpha=0.5, activation="gelu")),
    "matmul, broadcast": Case("matmul", dict(a=(2, 1, 5, 8), b=(3, 8, 6), activation="relu", precision="reproducible")),
    "matmul, row": Case("matmul", dict(a=(8,), b=(2, 8, 6), bias=(6,), activation="silu", threads=1)),
    "matmul, column": Case("matmul", dict(a=(2, 5, 8), b=(8,), residual=(5,))),
    "matmul, dot": Case("matmul", dict(a=(8,), b=(8,), activation="gelu_tanh")),
    "matmul, empty": Case("matmul", dict(a=(0, 8), b=(8, 6), bias=(6,))),
    "matmul, mixed types": Case("matmul", dict(a=(5, 8, BF16), b=(8, 6)), 2e-2),
    "matmul, wider result": Case("matmul", dict(a=(5, 8, F16), b=(8, 6, F16), out_dtype="float32"), 3e-3),
    "matmul, int8": Case("matmul", dict(a=(5, 8, I8), b=(8, 6, I8))),
    "matmul, scaled": Case("matmul", dict(a=(5, 8, I8), b=(8, 6, I8), a_scale=(5,), b_scale=(6,), bias=(6,))),
    "matmul, blocks": Case("matmul", dict(a=(5, 200, FP8), b=(200, 130, FP8), a_scale=(5, 2), b_scale=(2, 2)), 5e-3),
    "linear": Case("linear", dict(x=(2, 5, 8), w=(6, 8), bias=(6,), batch_invariant=True)),
    "linear, one row": Case("linear", dict(x=(8,), w=(6, 8), bias=(6,), activation="swiglu_oai")),
    "linear, gated": Case("linear", dict(x=(5, 8), w=(6, 8), bias=(6,), residual=(5, 3), activation="silu", gated=True)),
    "linear, interleaved": Case("linear", dict(x=(5, 32), w=(16, 32), activation="swiglu_oai", interleaved=True)),
    "linear, scaled": Case("linear", dict(x=(5, 8, I8), w=(6, 8, I8), a_scale=0.5, b_scale=(6,), activation="relu")),
    "linear, packed": Case("linear", dict(x=(2, 5, 8), w=(6, 8, "f32"), bias=(6,), residual=(2, 5, 6))),
    "linear, int4": Case("linear", dict(x=(5, 256), w=(16, 256, "int4"), activation="gelu", gated=True)),
    "linear, fp8": Case("linear", dict(x=(5, 128, BF16), w=(16, 128, "fp8"), out_dtype=torch.float32), 2e-2),
    "grouped": Case("grouped_linear", dict(x=(7, 8), w=(3, 6, 8), offsets=ENDS, bias=(3, 6), activation="silu", gated=True)),
    "grouped, a list": Case("grouped_linear", dict(x=(7, 8), w=(3, 6, 8), offsets=[0, 3, 7], bias=(6,), residual=(7, 6))),
    "grouped, scaled": Case("grouped_linear", dict(x=(7, 8, I8), w=(3, 6, 8, I8), offsets=ENDS, a_scale=(7,), b_scale=(3, 6))),
    "grouped, int8": Case("grouped_linear", dict(x=(7, 128, F16), w=(3, 16, 128, "int8"), offsets=ENDS), 3e-3),
    "moe": Case("moe", dict(x=(5, 8), gate_up=(4, 12, 8), down=(4, 8, 6), **ROUTES)),
    "moe, gpt-oss": Case("moe", dict(x=(5, 32), gate_up=(4, 12, 32), down=(4, 32, 6), **ROUTES, gate_up_bias=(4, 12), down_bias=(4, 32), activation="swiglu_oai", interleaved=True)),
    "moe, mxfp4": Case("moe", dict(x=(5, 64, BF16), gate_up=(4, 64, 64, "mxfp4"), down=(4, 64, 32, "mxfp4"), **ROUTES), 3e-2),
}  # fmt: skip
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
