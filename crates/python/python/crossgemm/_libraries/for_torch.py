"""PyTorch's tensors. `src/torch.rs` recognises those that pass every check here unchanged."""

import threading
from functools import cache
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from . import npu
from .base import DTYPES, Library, NeedsOperator, Prepared, inputs, is_fp8, kind_of, multipliable
from .labels import Label
from .subclasses import acts_as, are_close, bypassed, overridden, trials

TYPES = {short: getattr(torch, name) for short, name in DTYPES.items()}
NARROW = ("f16", "bf16", "f32")
# The homes of the modes that record operations or only pretend to run them.
TRACERS = ("torch.fx.", "torch._subclasses.", "torch._export.", "torch.export.")
# The types of device, besides the CPU, whose tensors are multiplied where they are.
ACCELERATORS = ("cuda", "npu")
HAS_OPERATORS = hasattr(torch.library, "register_vmap")


class Thread(threading.local):
    # Whether an operator is making the call, so that PyTorch has seen it already.
    in_kernel = False


thread = Thread()


class PyTorch(Library):
    array_type, name = torch.Tensor, "torch.Tensor"

    def prepare(self, given: dict[str, Any], dtype: str | None, reproducible: bool) -> Prepared:
        prepared = super().prepare(given, dtype, reproducible)
        arrays = prepared.arrays
        # The product conjugates its factors itself, so a view such as `a.mH` needs no copy.
        conjugated = tuple(role for role in inputs(arrays) if arrays[role].is_conj())
        arrays |= {role: arrays[role].conj() for role in conjugated}
        arrays |= {role: it.resolve_conj() for role, it in arrays.items() if it.is_conj()}
        return prepared._replace(conjugated=conjugated)

    def call_operator(
        self, name: str, first: Any, others: dict[str, Any], reason: NeedsOperator
    ) -> Any:
        if not HAS_OPERATORS:
            raise RuntimeError(f"{reason}, for which crossgemm needs PyTorch 2.5 or later")
        from .._operators import calls

        for role, it in (("a" if name == "matmul" else "x", first), *others.items()):
            # An operator would take some of these for less than they are.
            if isinstance(it, torch.Tensor) and not (is_transformed(it) or active_tracer()):
                check_values(it, role)
        return getattr(calls, name)(first, **others)

    def is_on_device(self, array: Any) -> bool:
        return is_accelerated(array)

    def low_words(self, array: Any) -> Any:
        return array.contiguous().reshape(-1).view(torch.int32)[::2].view(array.shape)

    def full(self, like: Any, value: float) -> Any:
        return like.new_full((), value, dtype=torch.float32)

    def adopt(self, array: Any, role: str) -> Any:
        if not isinstance(array, torch.Tensor):
            raise self.stranger(array, role)
        if not thread.in_kernel and (reason := operator_reason(array, role)):
            raise NeedsOperator(reason)
        return self.adopt_values(array, role)

    def adopt_values(self, array: Any, role: str) -> Any:
        check_values(array, role)
        check_tangent(array, role)
        tensor = array.rename(None) if self.labels(array) else array
        # DLPack has no word for a negation that PyTorch has put off.
        return tensor.resolve_neg() if tensor.is_neg() else tensor

    def adopt_output(self, out: Any) -> Any:
        tensor = self.adopt(out, "out")
        if out.is_neg():
            raise ValueError("out is a negated view; pass out.resolve_neg()")
        if out.is_conj():
            raise ValueError("out is a conjugated view; pass out.resolve_conj()")
        # Autograd must notice if a tensor that it has saved is overwritten.
        torch.autograd.graph.increment_version(out)
        return tensor

    def adopt_weight(self, weight: Any) -> Any:
        # Packing makes a copy for inference, as `detach().clone()` would.
        with torch.no_grad():
            return self.adopt_values(weight, "weight")

    def labels(self, array: Any) -> list[Label]:
        names = getattr(array, "names", ())
        # `torch.matmul` does not compare the names of the axes that it sums over.
        return [Label(name, binds_sum=False) for name in names] if any(names) else []

    def promote(self, arrays: dict[str, Any], dtype: str | None, reproducible: bool) -> Prepared:
        """The result has PyTorch's type, but an integer that it cannot hold is multiplied wider."""
        (left, right), out = inputs(arrays), arrays.get("out")
        a, b = arrays[left], arrays[right]
        common = common_type(a.dtype, b.dtype)
        exact, integer = common, b if a.is_floating_point() else a
        if common in NARROW and not integer.is_floating_point() and integer.element_size() > 1:
            exact = "f32" if integer.element_size() == 2 else "f64"
            # Reproducible bits depend on the inputs' type, so it stays wherever it loses nothing.
            if reproducible and torch.equal(integer.to(TYPES[common]).double(), integer.double()):
                exact = common
        arrays[left], arrays[right] = a.to(dtype=TYPES[exact]), b.to(dtype=TYPES[exact])
        if exact == common:
            return Prepared(arrays, dtype)

        result = dtype or common
        if out is not None:
            result = dtype or next((it for it in NARROW if TYPES[it] == out.dtype), common)
        fits = result in NARROW and (out is None or out.dtype == TYPES[result])
        if exact == "f32" or not fits:
            return Prepared(arrays, result if out is None else dtype)
        # A product in f64 takes and gives only f64.
        arrays = {
            role: it.double() if it.is_floating_point() else it for role, it in arrays.items()
        }
        return Prepared(arrays, "f64", rounded=result)

    def export(self, array: Any, role: str) -> object:
        if array.device.type == "npu":
            npu.check_format(array, role)
        else:
            check_device(array, role)
        return torch.utils.dlpack.to_dlpack(array)

    def stream(self, ordinal: int) -> int:
        return int(torch.cuda.current_stream(ordinal).cuda_stream)

    def npu_stream(self, ordinal: int) -> int:
        return npu.stream(ordinal)

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str | None) -> Any:
        return like.new_empty(shape, dtype=like.dtype if dtype is None else TYPES[dtype])

    def convert(self, array: Any, dtype: str) -> Any:
        if array.dtype == torch.float64 and dtype in ("f16", "bf16"):
            # PyTorch goes through f32 and so rounds twice. Rounding to odd makes the first harmless.
            single = array.float()
            excess = single.double().abs() - array.abs()
            bits = single.view(torch.int32) - (excess > 0).int()
            array = (bits | (excess.abs() > 0).int()).view(torch.float32)
        return array.to(TYPES[dtype])

    def copy(self, array: Any) -> Any:
        return array.clone()

    def assign(self, out: Any, result: Any) -> None:
        out.copy_(result)

    def to_host(self, array: Any) -> Any:
        return array.detach().cpu()


@cache
def common_type(a: torch.dtype, b: torch.dtype) -> str:
    if is_fp8(a) or is_fp8(b):
        raise TypeError(f"cannot multiply {a} by {b}; convert one, or pack or load the weight")
    return multipliable(torch.promote_types(a, b), a, b)


def is_accelerated(tensor: Any) -> bool:
    return tensor.device.type in ACCELERATORS


def operator_reason(tensor: Any, role: str) -> str | None:
    """Why PyTorch must see a call that has this tensor, if it must."""
    if tensor.requires_grad and torch.is_grad_enabled():
        return f"{role} requires a gradient"
    if is_transformed(tensor):
        return f"{role} belongs to a torch.func transform"
    if tracer := active_tracer():
        return f"{tracer} is tracing"
    if HAS_OPERATORS and role == "x" and is_under_autocast(tensor):
        return "autocast is on"
    return None


def is_under_autocast(tensor: Any) -> bool:
    return bool(torch.is_autocast_enabled(tensor.device.type if is_accelerated(tensor) else "cpu"))


def active_tracer() -> str | None:
    """The name of whatever records PyTorch's operations on this thread."""
    if torch.jit.is_tracing():
        return "torch.jit"
    for mode in (*_get_current_dispatch_mode_stack(), *_get_current_function_mode_stack()):
        if any(kind.__module__.startswith(TRACERS) for kind in type(mode).__mro__):
            return type(mode).__name__
    return None


def is_transformed(tensor: Any) -> bool:
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return bool(is_wrapped or torch._is_functional_tensor(tensor))


def check_tangent(tensor: Any, role: str) -> None:
    if forward_ad._current_level < 0:
        return
    # Under `vmap`, PyTorch cannot tell whether there is one.
    is_mapped = torch._C._functorch.is_batchedtensor(tensor)
    if is_mapped or forward_ad.unpack_dual(tensor).tangent is not None:
        raise RuntimeError(
            f"{role} has a tangent, but crossgemm has no forward-mode derivative; detach it, or "
            "multiply the two parts that forward_ad.unpack_dual gives"
        )


def check_values(tensor: Any, role: str) -> None:
    check_kind(tensor, role)
    check_device(tensor, role)
    check_storage(tensor, role)
    check_subclass(tensor, role)


def check_kind(tensor: Any, role: str) -> None:
    """Refuses a tensor whose values are not a strided array of its own."""
    if is_transformed(tensor):
        raise BufferError(f"{role} belongs to a torch.func transform; pass one from outside it")
    if tensor.is_nested:
        why = "is nested; multiply each of its unbind(), or pad it"
    elif tensor.layout != torch.strided:
        why = f"has the layout {tensor.layout}; pass {role}.to_dense()"
    elif tensor.is_quantized:
        why = f"is quantised; pass {role}.dequantize()"
    elif tensor.is_meta:
        why = "is a meta tensor, without values; load it on a device first"
    elif dispatches(tensor) and not has_memory(tensor):
        why = dispatch_refusal(tensor)
    else:
        return
    raise BufferError(f"{role} {why}")


def check_device(tensor: Any, role: str) -> None:
    if not (tensor.is_cpu or is_accelerated(tensor)):
        raise TypeError(f"{role} is on {tensor.device}, but must be on the CPU, a GPU or an NPU")


def dispatches(tensor: Any) -> bool:
    return bool(torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python))


def dispatch_refusal(tensor: Any) -> str:
    return (
        f"is a {kind_of(tensor)}, whose values only its __torch_dispatch__ knows; pass a plain "
        "tensor of them, or wrap the call with torch.library.custom_op"
    )


def has_memory(tensor: Any) -> bool:
    """A fake tensor, or a wrapper around others, has a storage of the right size but no address."""
    try:
        storage = tensor.untyped_storage()
        return bool(storage.device.type != "meta" and storage.data_ptr())
    except RuntimeError:
        return False


def check_subclass(tensor: Any, role: str) -> None:
    # With no attributes of its own, a subclass such as torchvision's images is only numbers.
    intercepts = type(tensor).__torch_function__ is not torch._C._disabled_torch_function_impl
    hooks = ["__torch_function__"] if intercepts and vars(tensor) else []
    hook = overridden(tensor, torch.Tensor, hooks)
    if (hook or dispatches(tensor)) and not acts_as_plain(tensor):
        if hook and not dispatches(tensor):
            raise bypassed(role, kind_of(tensor), hook, "as_subclass(torch.Tensor)")
        raise BufferError(f"{role} {dispatch_refusal(tensor)}")


def acts_as_plain(tensor: Any) -> bool:
    # A trial waits for the GPU, which would break the capture.
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        return False

    def strip(it: Any) -> Any:
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunctionSubclass():
            return torch.Tensor.as_subclass(it, torch.Tensor).detach()

    def vector(length: int) -> Any:
        return (torch.arange(length, device=plain.device) % 3 + 1).to(plain.dtype)

    def agree(found: Any, expected: Any) -> bool:
        is_rounded = expected.is_floating_point() or expected.is_complex()
        epsilon = torch.finfo(expected.dtype).eps if is_rounded else 0.0
        return has_memory(found) and are_close(
            strip(found).cdouble(), expected.cdouble(), epsilon, torch
        )

    with torch.no_grad():
        plain = strip(tensor)
        cases = list(trials(plain.shape, vector, torch.matmul))
        if plain.ndim == 2:
            cases.append(lambda x: torch.nn.functional.linear(vector(plain.shape[1]), x))
        return plain.numel() == 0 or acts_as(tensor, plain, cases, agree)


def check_storage(tensor: Any, role: str) -> None:
    """Refuses a tensor that reaches past its storage, as it does once that is freed or shrunk."""
    if tensor.numel() == 0:
        return
    reach = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride()))
    needed = (tensor.storage_offset() + reach + 1) * tensor.element_size()
    held = 0 if tensor._is_zerotensor() else tensor.untyped_storage().nbytes()
    if held < needed:
        raise BufferError(
            f"{role} needs {needed} bytes of storage but has {held}; if it was freed or resized, "
            "restore it first"
        )
