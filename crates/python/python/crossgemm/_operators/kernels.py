"""The kernels that are more than one call of the extension module."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from .. import _native
from .groups import clamped_ends, group_of_rows

# The elements of packed weights that are decoded at a time, on the CPU and on another device.
HOST_PANEL, DEVICE_PANEL = 1 << 21, 1 << 26


def matmul(
    c: torch.Tensor | None, kernel_name: str | None = None, **arguments: Any
) -> torch.Tensor:
    out = None if c is None else c.clone(memory_format=torch.contiguous_format)
    return _native.matmul(**arguments, out=out, kernel=kernel_name)


def moe(x: torch.Tensor, down: Any, out_dtype: Any = None, **arguments: Any) -> torch.Tensor:
    out = x.new_empty((*x.shape[:1], *down.shape[1:2]), dtype=out_dtype) if out_dtype else None
    # Left out, the activation is the schema's default and not the function's.
    arguments.setdefault("activation", None)
    return _native.moe(x, down=down, out=out, **arguments)


def packed_input_gradient(
    grad: torch.Tensor, w: _native.Weights, offsets: torch.Tensor | None, **options: Any
) -> torch.Tensor:
    """grad·w. Packed weights multiply only as wᵀ, so they are decoded, one panel after another."""
    dtype = options.pop("out_dtype", None) or grad.dtype
    # Decoded rows are f32, which would round weights of f64.
    by_rows = w.device.startswith("cpu") and grad.dtype != torch.float64
    return (times_rows if by_rows else times_columns)(grad, w, offsets, **options).to(dtype)


def times_rows(grad: torch.Tensor, w: Any, offsets: Any, **options: Any) -> torch.Tensor:
    """Decodes rows of w on the host, and only of the matrices that are in use."""
    n, k = w.shape[-2:]
    height = max(1, min(n, HOST_PANEL // max(1, k)))
    buffer, grad = np.empty(height * k, np.float32), grad.float()
    result = grad.new_zeros((grad.shape[0], k))
    for group, rows in enumerate(
        [slice(0, len(grad))] if offsets is None else spans(offsets, grad)
    ):
        for first in range(0, n if rows.stop > rows.start else 0, height):
            count = min(height, n - first)
            w._decode_rows(group * n + first, buffer[: count * k])
            panel = torch.from_numpy(buffer[: count * k]).view(count, k)
            _native.matmul(
                grad[rows, first : first + count], panel, result[rows], beta=1, **options
            )
    return result


def times_columns(grad: torch.Tensor, w: Any, offsets: Any, **options: Any) -> torch.Tensor:
    """Decodes columns of w on its device, by multiplying it by rows of the identity."""

    def layer(x: torch.Tensor, w: Any, offsets: Any, **options: Any) -> Any:
        if offsets is None:
            return _native.linear(x, w, **options)
        return _native.grouped_linear(x, w, offsets, **options)

    *stack, n, k = w.shape
    groups = stack[0] if stack else 1
    # A multiple of 128 keeps the rows of each panel aligned.
    width = 128 * max(1, DEVICE_PANEL // (128 * max(1, groups * max(n, k))))
    result = grad.new_empty((grad.shape[0], k))
    for first in range(0, k, width):
        count = min(width, k - first)
        identity = grad.new_zeros((groups, count, k))
        identity.diagonal(first, 1, 2).fill_(1)
        ends = count * torch.arange(1, groups + 1, dtype=torch.int32, device=grad.device)
        columns = layer(identity.flatten(0, 1), w, ends if stack else None).view(*stack, count, n)
        layer(grad, columns, offsets, out=result[:, first : first + count], **options)
    return result


def grouped_weight_gradient(
    grad: torch.Tensor, x: torch.Tensor, offsets: torch.Tensor, **options: Any
) -> torch.Tensor:
    """gradᵀ·x over the rows of each group."""
    shape = (offsets.shape[0], grad.shape[1], x.shape[1])
    result = grad.new_empty(shape, dtype=options.pop("out_dtype", None))
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        groups = masked_groups(grad, x, offsets)
    else:
        groups = ((grad[rows], x[rows]) for rows in spans(offsets, x))
    for out, (own_grad, own_x) in zip(result, groups):
        _native.matmul(own_grad.T, own_x, out, **options)
    return result


def spans(offsets: torch.Tensor, rows: torch.Tensor) -> list[slice]:
    """The rows of each group. It waits for the GPU."""
    return [slice(*span) for span in pairwise([0, *clamped_ends(offsets, rows).tolist()])]


def masked_groups(
    grad: torch.Tensor, x: torch.Tensor, offsets: torch.Tensor
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Without reading the ends, each group gets all rows, with zeros in place of the others'."""
    groups = group_of_rows(offsets, x)[:, None]
    for group in range(offsets.shape[0]):
        yield torch.where(groups == group, grad, 0), torch.where(groups == group, x, 0)
