"""The operators under `torch.compile`, `torch.export`, the other tracers and CUDA graphs."""

import copy
import gc
import io

import numpy as np
import pytest
from torch_support import CASES, assert_near, each_case, needs_gpu, on_each_device, randn, torch

import crossgemm
from crossgemm._operators import handles

from torch._dynamo.testing import CompileCounterWithBackend  # isort: skip
from torch._dynamo.utils import counters  # isort: skip
from torch._subclasses import FakeTensorMode  # isort: skip
from torch.fx.experimental.proxy_tensor import make_fx  # isort: skip

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
# One call of each operator, with dense and with packed weights.
MAIN = ["matmul, fused", "linear, gated", "linear, int4", "grouped", "grouped, int8", "moe", "moe, mxfp4"]  # fmt: skip
main_cases = pytest.mark.parametrize("case", [CASES[name] for name in MAIN], ids=MAIN)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    counters.clear()
    # This cache would serve the backward formulas of an earlier build.
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield


class Layer(torch.nn.Module):
    def __init__(self, seed, device="cpu", dtype=torch.float32):
        super().__init__()
        self.w = crossgemm.pack(randn(256, 128, device=device, seed=seed) / 11, "int4")
        self.bias = torch.nn.Parameter(randn(256, device=device, dtype=dtype))

    def forward(self, x):
        return crossgemm.linear(x, self.w, self.bias, activation="silu", gated=True, residual=x)


class Called(torch.nn.Module):
    """A case as a module, whose inputs are the tensors."""

    def __init__(self, case, roles, others):
        super().__init__()
        self.function, self.roles, self.others = getattr(crossgemm, case.name), list(roles), others

    def forward(self, *tensors):
        return self.function(**dict(zip(self.roles, tensors)), **self.others)


@on_each_device
@each_case
def test_a_call_and_its_backward_pass_compile_whole(case, device):
    tensors, others = case.make(device)
    compiled = torch.compile(Called(case, tensors, others), fullgraph=True, backend="aot_eager")
    case.assert_right(compiled(*tensors.values()), tensors, others)


@on_each_device
@main_cases
@torch.no_grad()
def test_inductor_calls_each_operator(case, device):
    tensors, others = case.make(device)
    compiled = torch.compile(Called(case, tensors, others), fullgraph=True)
    assert torch.equal(compiled(*tensors.values()), case(tensors, others))


# On the CPU, each of these takes seconds of a C++ compiler's time.
@pytest.mark.parametrize(
    "device, name",
    [("cpu", "linear, int4"), *(pytest.param("cuda", name, marks=needs_gpu) for name in MAIN)],
)
def test_inductor_compiles_a_training_step(device, name):
    tensors, others = CASES[name].make(device)
    compiled = torch.compile(Called(CASES[name], tensors, others), fullgraph=True)
    CASES[name].assert_right(compiled(*tensors.values()), tensors, others)


@on_each_device
@pytest.mark.parametrize("out_dtype", [None, "f32", "float32", np.float32, torch.float32])
def test_a_compiled_call_writes_out(device, out_dtype):
    def step(a, h):
        crossgemm.matmul(a, a, h, None, "native", beta=2.0, out_dtype=out_dtype)
        return crossgemm.linear(a, a, residual=h, out=h)

    a, h = randn(4, 4, device=device), randn(4, 4, device=device, seed=1)
    expected = step(a, h.clone())
    assert torch.compile(step, fullgraph=True, backend="aot_eager")(a, h) is h
    assert torch.equal(h, expected)


@on_each_device
@pytest.mark.parametrize("name", ["linear", "linear, packed", "linear, int4", "moe"])
def test_autocast_is_compiled(device, name):
    case = CASES[name].within(5e-2)
    tensors, others = case.make(device)
    module = Called(case, tensors, others)
    with torch.autocast(device, torch.bfloat16):
        result = torch.compile(module, fullgraph=True, backend="aot_eager")(*tensors.values())
        torch.testing.assert_close(result, module(*tensors.values()), rtol=0, atol=0)
    case.assert_right(result, tensors, others)


@on_each_device
def test_layers_and_lengths_share_one_graph_that_keeps_no_weights(device):
    backend, layers = (
        CompileCounterWithBackend("aot_eager"),
        [Layer(it, device) for it in range(12)],
    )
    for rows, layer in enumerate(layers, 2):
        x = randn(rows, 128, device=device).requires_grad_()
        results = torch.compile(layer, backend=backend, fullgraph=True, dynamic=True)(x), layer(x)
        assert torch.equal(*results)
        assert_near(*(torch.autograd.grad(it.sum(), x)[0] for it in results))
    assert backend.frame_count == 1

    keys = {layer.w._handle.item() for layer in layers}
    del layers, layer, results
    backend.graphs.clear()
    gc.collect()
    assert not keys & set(handles.weights_by_key)


@on_each_device
@torch.no_grad()
def test_a_compiled_model_follows_its_weights(device):
    x, first, second = randn(4, 128, device=device), Layer(0, device), Layer(1, device)
    model = torch.nn.Sequential(first, second, first)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x), model(x))
    for seed in (2, 3):
        second.w = Layer(seed, device).w if seed == 2 else first.w
        assert torch.equal(compiled(x), model(x))


@pytest.mark.parametrize("freezing", [False, True])
@torch.no_grad()
def test_cached_or_frozen_code_never_has_another_models_weights(freezing):
    x = randn(4, 128)
    with torch._inductor.config.patch(freezing=freezing, fx_graph_cache=True):
        for seed in range(3):
            # The second finds the first's graph in memory, and the third finds its code on disk.
            if seed == 2:
                torch.compiler.reset()
            w = Layer(seed).w
            compiled = torch.compile(lambda x, w: crossgemm.linear(x, w), fullgraph=True)
            assert torch.equal(compiled(x, w), crossgemm.linear(x, w))
    assert freezing or counters["inductor"]["fxgraph_cache_hit"] > 0


def test_other_libraries_are_multiplied_between_graphs():
    ones = np.ones((2, 2), "f4")
    compiled = torch.compile(lambda x: x + crossgemm.matmul(ones, ones).sum(), backend="eager")
    assert compiled(torch.ones(())) == 9


def test_a_shape_that_cannot_be_traced_is_named():
    compiled = torch.compile(lambda x: crossgemm.linear(x, x.T), fullgraph=True, backend="eager")
    with pytest.raises(RuntimeError, match=r"x is \(2, 3\) and w is \(3, 2\)"):
        compiled(randn(2, 3))


TRACERS = {
    "export": lambda module, inputs: torch.export.export(module, inputs, strict=False).module(),
    "strict export": lambda module, inputs: torch.export.export(module, inputs, strict=True).module(),
    "decomposed export": lambda module, inputs: torch.export.export(module, inputs).run_decompositions().module(),
    "make_fx": lambda module, inputs: make_fx(module)(*inputs),
    "make_fx, pre-dispatch": lambda module, inputs: make_fx(module, pre_dispatch=True)(*inputs),
    "make_fx, symbolic": lambda module, inputs: make_fx(module, tracing_mode="symbolic", _allow_non_fake_inputs=True)(*inputs),
    "jit.trace": torch.jit.trace,
    "functionalize": lambda module, inputs: torch.func.functionalize(module),
}  # fmt: skip


@on_each_device
@main_cases
@pytest.mark.parametrize("tracer", TRACERS)
@torch.no_grad()
def test_a_traced_call_takes_new_tensors(case, device, tracer):
    (example, others), (tensors, _) = case.make(device), case.make(device, seed=1)
    module = Called(case, tensors, others)
    traced = TRACERS[tracer](module, tuple(example.values()))
    assert torch.equal(traced(*tensors.values()), module(*tensors.values()))


@each_case
def test_fake_mode_gives_the_shape_and_the_type(case):
    tensors, others = case.make("cpu")
    with FakeTensorMode(allow_non_fake_inputs=True):
        fake = case(tensors, others)
    real = case(tensors, others)
    assert (fake.shape, fake.dtype, fake.requires_grad) == (
        real.shape,
        real.dtype,
        real.requires_grad,
    )


@on_each_device
def test_an_exported_program_owns_its_weights_but_does_not_save_them(device):
    layer, x, file = Layer(0, device), randn(9, 128, device=device), io.BytesIO()
    expected, rows = layer(x), {"x": {0: torch.export.Dim("rows")}}
    program = torch.export.export(layer, (x[:4].clone(),), dynamic_shapes=rows)
    torch.export.save(program, file)
    del layer
    expected = expected.detach()
    gc.collect()
    assert torch.equal(program.module()(x), expected)
    assert torch.equal(copy.deepcopy(program.module())(x), expected)

    key = next(iter(program.constants.values())).item()
    file.seek(0)
    loaded = torch.export.load(file).module()
    # As in another process.
    weights = handles.weights_by_key.pop(key)
    try:
        with pytest.raises(RuntimeError, match="belong to another process"):
            loaded(x)
    finally:
        handles.weights_by_key[key] = weights


@needs_gpu
@main_cases
def test_a_cuda_graph_replays_a_training_step(case):
    (tensors, others), (later, _) = case.make("cuda"), case.make("cuda", seed=1)
    leaves = [it for it in tensors.values() if it.requires_grad]

    def step():
        result = case(tensors, others)
        return result.detach(), *torch.autograd.grad(result.float().square().sum(), leaves)

    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    with torch.cuda.graph(graph, stream=side):
        replayed = step()
    with torch.no_grad():
        for role, it in tensors.items():
            it.copy_(later[role].flip(0) if role == "experts" else later[role])
        if "offsets" in tensors:
            tensors["offsets"][1] = 4
    graph.replay()
    for got, wanted in zip(replayed, step()):
        assert_near(got, wanted, case.tolerance)


@needs_gpu
@main_cases
@pytest.mark.parametrize("is_training", [False, True])
def test_reduce_overhead_captures_the_call(case, is_training):
    tensors, others = case.make("cuda")
    compiled = torch.compile(Called(case, tensors, others), mode="reduce-overhead", fullgraph=True)
    # A warm-up, a capture and replays.
    for seed in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        tensors = case.make("cuda", seed)[0]
        tensors = tensors if is_training else {role: it.detach() for role, it in tensors.items()}
        case.assert_right(compiled(*tensors.values()), tensors, others)
    assert counters["inductor"]["cudagraph_skips"] == 0


@needs_gpu
@pytest.mark.parametrize("is_module", [False, True])
@torch.no_grad()
def test_reduce_overhead_never_replays_freed_weights(is_module):
    x = randn(4, 128, device="cuda", dtype=torch.bfloat16)
    function = (lambda x, layer: layer(x)) if is_module else (lambda x, w: crossgemm.linear(x, w))
    compiled = torch.compile(function, mode="reduce-overhead", fullgraph=True)
    for seed in range(4):
        layer = Layer(seed, "cuda", torch.bfloat16)
        holder = layer if is_module else layer.w
        for _ in range(3):
            torch.compiler.cudagraph_mark_step_begin()
            assert torch.equal(compiled(x, holder), function(x, holder))
        key = layer.w._handle.item()
        del layer, holder
        gc.collect()
        assert key not in handles.weights_by_key
    assert counters["inductor"]["cudagraph_skips"] == 0
    assert counters["stats"]["unique_graphs"] == 1
