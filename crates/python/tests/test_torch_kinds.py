"""Tensors that carry more or less than their numbers get the right answer or a remedy."""

import pytest
from support import ROLES, assert_equal, operands

from crossgemm import matmul

torch = pytest.importorskip("torch")
from torch._subclasses import FakeTensorMode  # noqa: E402
from torch.autograd import forward_ad  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no GPU")


class Call:
    """A product as a function of the tensor in one role."""

    def __init__(self, role, device):
        self.tensors, self.expected = operands(lambda x: torch.tensor(x, device=device))
        self.role, self.tensor = role, self.tensors[role]
        if role != "out":
            del self.tensors["out"]

    def __call__(self, tensor):
        return matmul(**{**self.tensors, self.role: tensor})

    def assert_right(self, result):
        assert_equal(result.detach().as_subclass(torch.Tensor).cpu().numpy(), self.expected)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


@pytest.fixture(params=ROLES)
def call(request, device):
    return Call(request.param, device)


def resized(tensor, missing_bytes, skip=0):
    """A view of `tensor`'s values, `skip` items into a storage that then loses its end."""
    view = torch.stack([tensor] * (skip + 1))[skip]
    storage = view.untyped_storage()
    storage.resize_(max(0, storage.nbytes() - missing_bytes))
    return view


class Doubled(torch.Tensor):
    """Stands for twice the numbers in its storage."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise NotImplementedError


class Scaled(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        return result * getattr(args[0], "scale", 1) if function is torch.matmul else result


def scaled(tensor, scale=2):
    tensor = tensor.as_subclass(Scaled)
    tensor.scale = scale
    return tensor


class Watched(Doubled):
    """Sees each operation and changes none."""

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        with torch._C._DisableTorchDispatch():
            return function(*args, **(kwargs or {}))


class Accelerated(torch.Tensor):
    def __matmul__(self, other):
        return matmul(self, other)


REFUSED = {
    "freed": (lambda x: resized(x, 1000), BufferError, "storage"),
    "freed, at an offset": (lambda x: resized(x, 1000, skip=1), BufferError, "storage"),
    "a byte short": (lambda x: resized(x, 1, skip=1), BufferError, "storage"),
    "freed, to be promoted": (lambda x: resized(x.half(), 1000, skip=1), BufferError, "storage"),
    "freed, negated": (lambda x: resized(x, 1000, skip=1)._neg_view(), BufferError, "storage"),
    "zero": (lambda x: torch._efficientzerotensor(x.shape, device=x.device), BufferError, "storage"),
    "meta": (lambda x: x.to("meta"), BufferError, "meta"),
    "fake": (lambda x: FakeTensorMode().from_tensor(x), BufferError, "FakeTensor"),
    "sparse": (torch.Tensor.to_sparse, BufferError, "to_dense"),
    "compressed": (lambda x: torch.atleast_2d(x).to_sparse_csr(), BufferError, "to_dense"),
    "quantised": (lambda x: torch.quantize_per_tensor(x, 0.5, 3, torch.qint8), BufferError, "dequantize"),
    "nested": (lambda x: torch.nested.nested_tensor([x, x[1:]]), BufferError, "unbind"),
    "masked": (lambda x: torch.masked.masked_tensor(x, x > 0), BufferError, "MaskedTensor"),
    "dispatching": (lambda x: torch.Tensor._make_subclass(Doubled, x), BufferError, "Doubled"),
    "wrapper": (lambda x: torch.Tensor._make_wrapper_subclass(Watched, x.shape, x.stride(), 1), BufferError, "Watched"),
    "scaled": (lambda x: scaled(x.add_(1)), TypeError, "as_subclass"),
}  # fmt: skip


@pytest.mark.parametrize("kind", REFUSED)
@pytest.mark.parametrize("is_training", [False, True])
def test_a_tensor_without_plain_values_is_refused(call, kind, is_training):
    make, error, words = REFUSED[kind]
    call.tensors["b" if call.role == "a" else "a"].requires_grad_(is_training)
    with pytest.raises(error, match=f"{call.role} .*{words}"):
        call(make(call.tensor))


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("kind", [torch.nn.Parameter, Tagged, Scaled, Watched, Accelerated])
def test_a_subclass_that_is_only_numbers_is_taken(call, kind):
    with torch.no_grad():
        call.assert_right(call(torch.Tensor._make_subclass(kind, call.tensor, True)))


def test_attributes_that_change_no_product_are_no_obstacle(call):
    call.assert_right(call(scaled(call.tensor, 1)))


def test_lazy_negation_is_not_lost(call):
    negated = (-call.tensor)._neg_view()
    if call.role == "out":
        with pytest.raises(ValueError, match="resolve_neg"):
            call(negated)
    else:
        call.assert_right(call(negated))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_a_tangent_is_not_lost(call, mode):
    with forward_ad.dual_level(), mode():
        with pytest.raises(RuntimeError, match=f"{call.role} has a tangent"):
            call(forward_ad.make_dual(call.tensor.clone(), torch.ones_like(call.tensor)))
        call.assert_right(call(call.tensor))


@pytest.mark.parametrize("subclass", [torch.Tensor, Tagged])
def test_torch_compile_takes_a_subclass(call, subclass):
    torch.compiler.reset()
    function = torch.compile(lambda x: call((x + 1 - 1).as_subclass(subclass)) * 1, backend="eager")
    function(call.tensor * 3)
    call.assert_right(function(call.tensor))


@pytest.mark.skipif(not hasattr(torch.library, "custom_op"), reason="PyTorch is before 2.4")
def test_a_custom_op_can_be_traced_and_compiled(device):
    @torch.library.custom_op("example::product", mutates_args=())
    def product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return matmul(a, b)

    product.register_fake(lambda a, b: a @ b)
    x = torch.arange(4.0, device=device).view(2, 2)
    for function in (
        make_fx(product)(x * 0, x * 0),
        make_fx(product, pre_dispatch=True)(x * 0, x * 0),
        torch.jit.trace(lambda a, b: product(a, b), (x * 0, x * 0)),
        torch.compile(lambda a, b: product(a, b), backend="aot_eager", fullgraph=True),
    ):
        assert torch.equal(function(x, x), x @ x)


class Observer(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("mode", [Observer, lambda: torch.device("meta"), torch.inference_mode])
def test_a_mode_that_records_no_graph_changes_nothing(call, mode):
    with mode():
        result = call(call.tensor)
    call.assert_right(result)


@pytest.mark.skipif(not hasattr(torch.Tensor, "names"), reason="PyTorch has no named tensors")
def test_names_must_agree(device):
    x = torch.arange(8.0, device=device).view(2, 2, 2)
    a, b = x.refine_names("batch", "row", "in"), x.refine_names("batch", "any", "column")
    assert torch.equal(matmul(a, b), (a @ b).rename(None))
    out = torch.zeros_like(a @ b)
    assert matmul(a, b, out, bias=b[0, 0]) is out and out.equal(a @ b + b[0, 0])
    for arguments in [{"b": b.rename(batch="head")}, {"bias": a[0, 0]}, {"out": a.clone()}]:
        with pytest.raises(ValueError, match="they are named"):
            matmul(**{"a": a, "b": b, **arguments})
