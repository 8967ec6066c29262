"""`crossgemm.torch.patch` on plain PyTorch modules, and on those that only look like known ones."""

import copy
import gc
import io
import weakref

import pytest
from torch_models import rounded
from torch_support import assert_near, needs_gpu, on_each_device, torch

import crossgemm
from crossgemm.torch import patch, report
from crossgemm.torch._packed import Packed

nn, F = torch.nn, torch.nn.functional
FORMATS = ["int4", "int8", "fp8", "fp8-block", "mxfp4"]


class Mlp(nn.Module):
    def __init__(self, activation=None):
        super().__init__()
        self.up, self.gate, self.down = nn.Linear(64, 128), nn.Linear(64, 128), nn.Linear(128, 64)
        self.act = activation or nn.SiLU()

    def forward(self, x):
        return self.down(self.up(x) * self.act(self.gate(x)))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = nn.Linear(64, 128), nn.Linear(64, 128), nn.Linear(64, 64)

    def forward(self, x):
        q = self.q(x).view(-1, 16)
        k = self.k(x).view(-1, 16)
        v = self.v(x)
        return v * (q * k).view(*x.shape[:-1], 2, 64).sum(-2).tanh()


def network():
    return nn.Sequential(Attention(), Mlp(), nn.Linear(64, 48), nn.GELU(), nn.Linear(48, 64))


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def calls(monkeypatch):
    """The n of each of crossgemm's products."""
    found, linear = [], crossgemm.linear

    def spy(x, w, *args, **options):
        found.append(w.shape[0])
        return linear(x, w, *args, **options)

    monkeypatch.setattr(crossgemm, "linear", spy)
    return found


def pair(stock, *args, **options):
    """The model with the weights that a patched copy has, and that copy."""
    ours = patch(copy.deepcopy(stock), *args, **options)
    return rounded(stock, report(ours), args[0]) if args and args[0] else stock, ours


def assert_same(stock, ours, tolerance=2e-5, dtype=None, device="cpu"):
    x = 3 * torch.randn(2, 5, 64, dtype=dtype, device=device)
    with torch.no_grad():
        found, expected = ours(x.clone()), stock(x.clone())
    assert found.dtype == expected.dtype
    assert_near(found, expected, tolerance)


@on_each_device
@pytest.mark.parametrize("format", [None, *FORMATS])
def test_fused_layers_take_one_product(device, format, calls):
    stock, ours = pair(network().to(device), format)
    calls.clear()
    assert_same(stock, ours, device=device)
    # Only layers of whole blocks can share fp8-block's scales.
    assert calls == [*([256, 64] if format == "fp8-block" else [320]), 256, 64, 48, 64]
    kind = format or "dense"
    assert report(ours)["1.gate"] == f"{kind}, fused with up and gated silu"
    assert report(ours)["2"] == f"{kind}, fused with gelu"


class Scaled(Mlp):
    def forward(self, x):
        return self.down(self.act(self.gate(x)) * (self.up(x) + 1))


class Added(Mlp):
    def forward(self, x):
        return self.down(self.act(self.gate(x)) + self.up(x))


class Residual(Mlp):
    def forward(self, x):
        return x + super().forward(x)


class Branching(Mlp):
    def forward(self, x):
        return super().forward(x) * (2 if x.shape[0] == 2 else 1)


class Asking(Mlp):
    def forward(self, x):
        return super().forward(2 * x if isinstance(x, torch.Tensor) else x)


class Keeping(Mlp):
    def forward(self, x):
        self.last = self.act(self.gate(x))
        return self.down(self.last * self.up(x))


class Overwriting(Mlp):
    def forward(self, x):
        gate = self.gate(x)
        up = self.up(x.mul_(2))
        return self.down(self.act(gate) * up)


class Clipped(nn.Module):
    def forward(self, x):
        return F.silu(x).clamp(max=1000)


@pytest.mark.parametrize(
    "make",
    [Scaled, Added, Residual, Branching, Asking, Keeping, Overwriting]
    + [lambda it=it: Mlp(it()) for it in (Clipped, nn.ReLU6, nn.Mish, nn.PReLU)],
)
def test_a_block_that_computes_something_else_keeps_its_forward(make):
    stock, ours = pair(make())
    assert not hasattr(ours, "last")
    assert not any("gated" in line for line in report(ours).values())
    assert_same(stock, ours)


def test_the_activation_is_known_by_its_values():
    class Misnamed(nn.SiLU):
        def forward(self, x):
            return 0.5 * x * (1 + torch.tanh(0.7978845608028654 * (x + 0.044715 * x**3)))

    stock, ours = pair(Mlp(Misnamed()))
    assert report(ours)["gate"].endswith("gated gelu_tanh")
    assert_same(stock, ours)


def test_a_flag_that_forward_reads_may_change():
    class Switched(Mlp):
        def forward(self, x):
            return x if self.off else self.down(self.act(self.gate(x)) * self.up(x))

    stock = Switched()
    stock.off = False
    stock, ours = pair(stock)
    assert "gated" in report(ours)["gate"]
    stock.off = ours.off = True
    assert_same(stock, ours)


@pytest.mark.parametrize("format", [None, "int8"])
def test_unknown_layers_are_left_and_reported(format):
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    normed = nn.utils.parametrizations.weight_norm(nn.Linear(64, 64))
    stock, ours = pair(nn.Sequential(Doubled(64, 64), nn.ReLU(), normed, nn.Linear(64, 8)), format)
    assert [line.startswith("left: ") for line in report(ours).values()] == [True, True, False]
    assert_same(stock, ours)
    assert report(patch(nn.Linear(4, 4, device="meta")))[""] == "left: its weight is on meta"


@pytest.mark.parametrize("format", [None, "int8"])
def test_modules_that_read_a_weight_themselves_get_its_values(format):
    class Reading(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(64, 64)

        def forward(self, x):
            return F.linear(x, self.layer.weight) + x @ self.layer.weight.T[:, :1]

    encoder = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    assert_same(*pair(nn.Sequential(Reading(), encoder).eval(), format))


CHANGES = {
    "hook": lambda m: m[1].gate.register_forward_hook(lambda _, __, y: y + 1),
    "activation's hook": lambda m: m[3].register_forward_hook(lambda _, __, y: y + 1),
    "hook that overwrites": lambda m: m[0].k.register_forward_pre_hook(lambda _, x: x[0].mul_(2)),
    "activation": lambda m: setattr(m[1], "act", nn.Tanh()),
    "wrapper": lambda m: setattr(m[1], "up", nn.Sequential(m[1].up, nn.Tanh())),
    "appended": lambda m: m.append(nn.Tanh()),
    "parameter": lambda m: setattr(m[1].up, "weight", nn.Parameter(torch.ones(128, 64))),
    "bias": lambda m: (setattr(m[1].up, "bias", None), setattr(m[0].k, "bias", None)),
}
DENSE_CHANGES = {
    "data": lambda m: setattr(m[1].up.weight, "data", torch.ones(128, 64)),
    "values": lambda m: m[0].k.weight.data.mul_(2),
    "assigned": lambda m: m.load_state_dict({"0.v.weight": torch.eye(64)}, False, assign=True),
    "parametrised": lambda m: nn.utils.parametrize.register_parametrization(
        m[1].up, "weight", nn.Tanh()
    ),
}


@pytest.mark.parametrize(
    "format, change",
    [(None, it) for it in CHANGES | DENSE_CHANGES] + [("int8", it) for it in CHANGES],
)
def test_a_later_change_takes_effect(format, change):
    stock, ours = pair(network(), format)
    for model in (stock, ours):
        (CHANGES | DENSE_CHANGES)[change](model)
    assert_same(stock, ours)


def test_a_layer_that_is_called_alone_keeps_nothing():
    (stock, ours), x = pair(Attention()), torch.randn(3, 64)
    with torch.inference_mode():
        ours.q(x)
        assert_near(ours.k(input=x.add_(1)), stock.k(x))


@pytest.mark.parametrize("format", [None, "int4"])
def test_a_model_can_be_converted_copied_and_patched_again(format, calls):
    stock, ours = pair(network(), format)
    copies = [copy.deepcopy(ours), patch(ours, batch_invariant=True), copy.deepcopy(ours).half()]
    for model, dtype, tolerance in zip(copies, [None, None, torch.half], [2e-5, 2e-5, 1e-2]):
        calls.clear()
        assert_same(copy.deepcopy(stock).to(dtype), model, tolerance, dtype)
        assert len(calls) == 5
    assert_same(stock[2:], ours[2:])
    assert_same(stock.double(), ours.double(), dtype=torch.double)


def test_a_dense_model_can_be_quantised_later():
    stock, ours = pair(network())
    patch(ours, "int8")
    assert_same(rounded(stock, report(ours), "int8"), ours)


def test_a_dense_model_keeps_its_parameters_and_can_be_saved(tmp_path):
    stock = network()
    ours = copy.deepcopy(stock)
    parameters = dict(ours.named_parameters())
    assert patch(ours) is ours
    assert all(it is parameters[name] for name, it in ours.named_parameters())
    assert list(ours.state_dict()) == list(stock.state_dict())
    file = io.BytesIO()
    torch.save(ours, file)
    assert_same(stock, torch.load(io.BytesIO(file.getvalue()), weights_only=False))
    # This refuses tensors that are parts of one storage.
    pytest.importorskip("safetensors.torch").save_model(ours, tmp_path / "model.safetensors")
    other = network()
    ours.load_state_dict(other.state_dict())
    assert_same(other, ours)


def test_a_quantised_weight_is_frozen_but_can_be_read():
    stock, ours = pair(network(), "int4")
    assert all(name.endswith("bias") for name, _ in ours.named_parameters())
    file, other = io.BytesIO(), network()
    torch.save(ours.state_dict(), file)
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert_same(stock, other)
    ours.load_state_dict(other.state_dict())
    with pytest.raises(RuntimeError, match="0.q.weight is quantised"):
        ours.load_state_dict(network().state_dict())
    with pytest.raises(RuntimeError, match="frozen"):
        ours[2].weight.data += 1


@pytest.mark.parametrize("format", [None, "int4"])
def test_old_weights_and_a_deleted_model_are_freed_at_once(format):
    model = network()
    storages = [weakref.ref(it.weight.untyped_storage()) for it in (model[0].q, model[1].up)]
    patch(model, format)
    gc.collect()
    assert [it() for it in storages] == [None, None]
    gc.disable()
    try:
        group = weakref.ref(model[0].q._group)
        del model
        assert group() is None
    finally:
        gc.enable()


def test_tied_weights_stay_tied():
    model = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 8), nn.Linear(8, 9))
    model[2].weight = model[0].weight
    assert report(patch(model, "int8")) == {"1": "int8", "2": "dense"}
    assert model[2].weight is model[0].weight


def test_a_model_that_was_made_for_inference_only_is_patched():
    with torch.inference_mode():
        stock, inside, outside = [torch.manual_seed(0) and network() for _ in range(3)]
        patch(inside)
    for ours in (inside, patch(outside)):
        assert_same(stock, ours)


@pytest.mark.parametrize("format", FORMATS)
def test_a_weight_keeps_its_values_when_it_is_moved(format):
    weight = torch.randn(2, 300, 1000) * torch.logspace(-2, 1, 300)[:, None]
    weight[0, :50].abs_()
    weight[1, :50, :128] = 0
    packed = Packed(crossgemm.pack(weight, format), torch.float32)
    found, expected = packed.on(torch.device("cpu")).dequantize(), packed.weights.dequantize()
    torch.testing.assert_close(found, expected, rtol=5e-7, atol=0)


@needs_gpu
@pytest.mark.parametrize("format", [None, "int4"])
def test_a_model_moves_to_the_gpu_and_back(format, calls):
    stock, ours = pair(network(), format)
    for device in ("cuda", "cpu"):
        stock, ours = stock.to(device), ours.to(device)
        calls.clear()
        assert_same(stock, ours, device=device)
        assert len(calls) == 5


@on_each_device
@pytest.mark.parametrize("format", [None, "int4"])
def test_gradients_are_the_stock_ones(device, format):
    x, gradients = torch.randn(7, 64, device=device, requires_grad=True), []
    for model in pair(network().to(device), format):
        wanted = [it for name, it in model.named_parameters() if not format or "bias" in name]
        gradients.append(torch.autograd.grad(model(x).square().sum(), [x, *wanted]))
    for expected, found in zip(*gradients, strict=True):
        assert_near(found, expected)


@on_each_device
@pytest.mark.parametrize("format", [None, "int4"])
def test_a_compiled_model_is_one_graph_with_its_fusions(device, format):
    from torch._dynamo.backends.debugging import aot_eager

    def backend(graph, inputs):
        products.extend(it for it in graph.graph.nodes if "crossgemm" in str(it.target))
        return aot_eager(graph, inputs)

    (stock, ours), products = pair(network().to(device), format), []
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend=backend)
    assert_same(stock, compiled, device=device)
    assert len(products) == 5
    if format is None:
        for model in (stock, ours):
            model[1].up.weight.data = model[1].up.weight.data * 2
        assert_same(stock, compiled, device=device)
    x = torch.randn(2, 5, 64, device=device, requires_grad=True)
    assert_near(*(torch.autograd.grad(it(x).square().sum(), x)[0] for it in (compiled, stock)))


@pytest.mark.parametrize("strict", [False, True])
def test_a_dense_model_is_exported_with_its_weights_once(strict):
    stock, ours = pair(network())
    with torch.no_grad():
        program = torch.export.export(ours, (torch.randn(2, 5, 64),), strict=strict)
    assert not program.constants
    assert_same(stock, program.module())


@pytest.mark.parametrize("format", [None, "int8"])
def test_autocast_sets_the_type(format):
    stock, ours = pair(network(), format)
    with torch.autocast("cpu", torch.bfloat16):
        assert_same(stock, ours, 3e-2)


def test_errors_name_the_cause_and_leave_a_working_model():
    stock = network()
    for arguments, words in [(["int3"], "int3"), ([None, "fast"], "fast")]:
        with pytest.raises(ValueError, match=words):
            patch(stock, *arguments)
    assert all(line.startswith("left") for line in report(stock).values())
    with pytest.raises(TypeError, match="torch.nn.Module"):
        patch(stock.state_dict())
    stock[1].gate.weight.data[0, 0] = float("inf")
    ours = copy.deepcopy(stock)
    with pytest.raises(ValueError, match=r"1\.gate: row 0 .* not finite"):
        patch(ours, "int8")
    stock[1].gate.weight.data[0, 0] = ours[1].gate.weight.data[0, 0] = 0
    assert_same(rounded(stock, report(ours), "int8"), ours)
