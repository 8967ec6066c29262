"""The public functions, for tensors, in terms of the operators. `torch.compile` traces this code."""

from typing import Any

import torch

from .._libraries.base import DTYPES, kind_of, output_type
from .._libraries.for_torch import NARROW, TYPES, check_tangent, is_under_autocast
from .._native import Weights
from . import definitions
from .autocast import is_castable
from .definitions import SHAPES, Operator
from .groups import only_grouped

TYPES_BY_NAME = TYPES | {DTYPES[name]: dtype for name, dtype in TYPES.items()}
# The roles that also take Python's numbers, lists and NumPy's arrays.
NUMBERS = ("a_scale", "b_scale", "offsets", "experts", "weights")


def matmul(
    a: Any, b: Any, out: Any = None, backend: Any = None, precision: Any = None, **others: Any
) -> Any:
    others["kernel_name"] = others.pop("kernel", None)
    if others.get("beta", 0) != 0:
        if out is None:
            raise ValueError("beta scales the old output, so it needs out")
        # The backward pass may need the old values.
        others["c"] = tensor(out, "out").clone()
    given = {"a": a, "b": b, "out": out, "backend": backend, "precision": precision, **others}
    # Release 0.1.0 took the calls that need no gradient, and autocast did not change their type.
    if isinstance(a, torch.Tensor) and is_under_autocast(a) and not needs_gradient(given):
        with torch.autocast(a.device.type, enabled=False):
            return call(definitions.matmul, **given)
    return call(definitions.matmul, **given)


def needs_gradient(arguments: dict[str, Any]) -> bool:
    tensors = [it for it in arguments.values() if isinstance(it, torch.Tensor)]
    return torch.is_grad_enabled() and any(it.requires_grad for it in tensors)


def linear(x: Any, w: Any, bias: Any = None, **others: Any) -> Any:
    return call(definitions.linear, x=x, w=w, bias=bias, **others)


def grouped_linear(x: Any, w: Any, offsets: Any, bias: Any = None, **others: Any) -> Any:
    return call(definitions.grouped_linear, x=x, w=w, offsets=offsets, bias=bias, **others)


def moe(
    x: Any,
    gate_up: Any,
    down: Any,
    experts: Any,
    weights: Any,
    activation: Any = "silu",
    **others: Any,
) -> Any:
    given = {"x": x, "gate_up": gate_up, "down": down, "experts": experts, "weights": weights}
    return call(definitions.moe, **given, activation=activation, **others)


def call(operator: Operator, out: Any = None, out_dtype: Any = None, **arguments: Any) -> Any:
    first, out_dtype = arguments[operator.roles[0]], result_type(out, out_dtype)
    for role in operator.roles:
        given = arguments.get(role)
        if given is None and role in operator.optional_roles:
            continue
        if role in SHAPES and isinstance(given, Weights):
            arguments[role], arguments[SHAPES[role]] = given._handle, list(given.shape)
            # Autocast cannot cast a dense weight from `pack`, so x takes the weight's type instead.
            # An operator that has an `out_dtype` is not cast again.
            if given._dtype in NARROW and is_castable(first) and is_under_autocast(first):
                arguments["x"] = first.to(TYPES[given._dtype])
                out_dtype = out_dtype or TYPES[given._dtype]
        elif role in NUMBERS and isinstance(given, (int, float)):
            arguments[role] = first.new_full((), given, dtype=torch.float32)
        elif role in NUMBERS and not isinstance(given, torch.Tensor):
            arguments[role] = torch.as_tensor(given, device="cpu")
        else:
            tensor(given, role)

    result = operator(**arguments, out_dtype=out_dtype)
    if out is None:
        return result
    if out.shape != result.shape or out.device != result.device:
        raise ValueError(
            f"out is {tuple(out.shape)} on {out.device}, "
            f"but the result is {tuple(result.shape)} on {result.device}"
        )
    return out.copy_(only_grouped(arguments.get("offsets"), result, out))


def tensor(given: Any, role: str) -> Any:
    if not isinstance(given, torch.Tensor):
        raise TypeError(f"{role} must be a torch.Tensor, not {kind_of(given)}")
    # An operator would drop it silently.
    check_tangent(given, role)
    return given


def result_type(out: Any, out_dtype: Any) -> Any:
    if isinstance(out_dtype, str) and out_dtype in TYPES_BY_NAME:
        out_dtype = TYPES_BY_NAME[out_dtype]
    elif out_dtype is not None and not isinstance(out_dtype, torch.dtype):
        out_dtype = TYPES[output_type(out_dtype)]
    if out is None:
        return out_dtype
    if tensor(out, "out").dtype != (out_dtype or out.dtype):
        raise TypeError(f"out holds {out.dtype}, but out_dtype is {out_dtype}")
    return out.dtype
