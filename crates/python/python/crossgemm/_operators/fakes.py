"""Fake kernels: the shape and type of each operator's result, for tracers.

They refuse only what leaves the result undefined. The real kernels check the rest when they run.
"""

from typing import Any

import torch

from .._libraries.base import is_fp8
from .._libraries.for_torch import TYPES, common_type


def matmul(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor | None, **others: Any) -> torch.Tensor:
    if a.ndim == 0 or b.ndim == 0:
        raise ValueError("a and b must have at least one axis")
    torch._check_value(
        a.shape[-1] == b.shape[-2:][0],
        lambda: f"a is {tuple(a.shape)} and b is {tuple(b.shape)}, but their k must be equal",
    )
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = (*batch, *a.shape[-2:-1], *b.shape[1:][-1:])
    return result(a, b, shape, **others) if c is None else c.new_empty(shape)


def linear(x: torch.Tensor, w: torch.Tensor, w_shape: Any = None, **others: Any) -> torch.Tensor:
    shape = tuple(w_shape or w.shape)
    if others.get("offsets") is not None:
        if (x.ndim, len(shape)) != (2, 3):
            raise ValueError(f"x must be rows×k and w groups×n×k, not {tuple(x.shape)} and {shape}")
    elif len(shape) != 2:
        raise ValueError(f"w must be an n×k matrix, not {shape}")
    torch._check_value(
        x.ndim > 0 and x.shape[-1] == shape[-1],
        lambda: f"x is {tuple(x.shape)} and w is {shape}, but their last axes must be equally long",
    )
    n = shape[-2] // 2 if others.get("gated") or others.get("interleaved") else shape[-2]
    # Packed weights multiply in the type of x.
    return result(x, x if w_shape else w, (*x.shape[:-1], n), **others)


grouped_linear = linear


def moe(x: torch.Tensor, down: torch.Tensor, down_shape: Any = None, **others: Any) -> torch.Tensor:
    shape = tuple(down_shape or down.shape)
    if (x.ndim, len(shape)) != (2, 3):
        raise ValueError(
            f"x must have 2 axes and down 3, but they are {tuple(x.shape)} and {shape}"
        )
    return result(x, x if down_shape else down, (x.shape[0], shape[1]), **others)


def packed_input_gradient(grad: torch.Tensor, w_shape: Any, **others: Any) -> torch.Tensor:
    return result(grad, grad, (grad.shape[0], w_shape[-1]), **others)


def grouped_weight_gradient(
    grad: torch.Tensor, x: torch.Tensor, offsets: torch.Tensor, **others: Any
) -> torch.Tensor:
    return result(grad, x, (offsets.shape[0], grad.shape[1], x.shape[1]), **others)


def result(a: torch.Tensor, b: torch.Tensor, shape: Any, **others: Any) -> torch.Tensor:
    """An empty result for the product of `a` and `b`."""
    # One meta tensor is enough to bring a call with real ones here.
    if not a.is_meta and any(getattr(it, "is_meta", False) for it in (b, *others.values())):
        raise ValueError(f"the input is on {a.device}, but another tensor is a meta tensor")
    if is_fp8(a.dtype) and is_fp8(b.dtype):
        dtype = torch.float32
    elif (dtype := TYPES[common_type(a.dtype, b.dtype)]) == torch.int8:
        is_scaled = others.get("a_scale") is not None or others.get("b_scale") is not None
        dtype = torch.float32 if is_scaled else torch.int32
    return a.new_empty(shape, dtype=others.get("out_dtype") or dtype)
