"""The kernels that are more than one call of the extension module."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch

from .. import _native
from .groups import clamped_ends, group_of_rows

# The most elements of packed weights that are decoded at a time.
PANEL = 1 << 26


def matmul(c: torch.Tensor | None, **arguments: Any) -> torch.Tensor:
    out = None if c is None else c.clone(memory_format=torch.contiguous_format)
    return _native.matmul(**arguments, out=out)


def moe(x: torch.Tensor, down: Any, out_dtype: Any = None, **arguments: Any) -> torch.Tensor:
    out = x.new_empty((*x.shape[:1], *down.shape[1:2]), dtype=out_dtype) if out_dtype else None
    # Left out, the activation is the schema's default and not the function's.
    arguments.setdefault("activation", None)
    return _native.moe(x, down=down, out=out, **arguments)


def packed_input_gradient(
    grad: torch.Tensor, w: _native.Weights, offsets: torch.Tensor | None, **options: Any
) -> torch.Tensor:
    """grad·w, with w decoded for this call alone."""

    def layer(x: torch.Tensor, w: Any, offsets: Any, **options: Any) -> torch.Tensor:
        if offsets is None:
            return _native.linear(x, w, **options)
        return _native.grouped_linear(x, w, offsets, **options)

    if not grad.is_cuda:
        decoded = torch.from_numpy(w.dequantize()).to(grad.dtype)
        return layer(grad, decoded.mT, offsets, **options)

    # A GPU decodes columns of w by multiplying w by rows of the identity. Nothing visits the host.
    *stack, n, k = w.shape
    groups = stack[0] if stack else 1
    width = max(128, PANEL // max(1, groups * max(n, k)) // 128 * 128)
    result = grad.new_empty((grad.shape[0], k), dtype=options.get("out_dtype"))
    for first in range(0, k, width):
        count = min(width, k - first)
        identity = grad.new_zeros((groups, count, k))
        identity.diagonal(first, 1, 2).fill_(1)
        ends = count * torch.arange(1, groups + 1, device=grad.device) if stack else None
        columns = layer(identity.flatten(0, 1), w, ends).view(*stack, count, n)
        layer(grad, columns, offsets, out=result[:, first : first + count], **options)
    return result


def grouped_weight_gradient(
    grad: torch.Tensor, x: torch.Tensor, offsets: torch.Tensor, **options: Any
) -> torch.Tensor:
    """gradᵀ·x over the rows of each group."""
    shape = (offsets.shape[0], grad.shape[1], x.shape[1])
    result = grad.new_empty(shape, dtype=options.get("out_dtype"))
    for out, (own_grad, own_x) in zip(result, each_group(grad, x, offsets)):
        _native.matmul(own_grad.T, own_x, out, **options)
    return result


def each_group(
    grad: torch.Tensor, x: torch.Tensor, offsets: torch.Tensor
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        # The ends cannot be read now, so each group gets all rows, with zeros for the others'.
        groups = group_of_rows(offsets, x)[:, None]
        for group in range(offsets.shape[0]):
            yield torch.where(groups == group, grad, 0), torch.where(groups == group, x, 0)
    else:
        for start, end in pairwise([0, *clamped_ends(offsets, x).tolist()]):
            yield grad[start:end], x[start:end]
