"""Compiles a device's kernels for a patched model's products, by running each kind of them."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._libraries.for_torch import is_accelerated
from ._blocks import Block, Fusion
from ._layers import Experts, Linear, Quantised, sides

# The kernel that a product takes depends on its rows.
ROWS = (1, 8, 16, 32, 64, 128, 256, 512, 1024, 4096)
# A vocabulary's outputs for all of those rows would be gigabytes.
MOST_OUTPUTS = 1 << 27

# A module that holds the weight, the shape of the weight, and a call with its other arguments.
Product = tuple[nn.Module, tuple[int, ...], Callable[..., Any], tuple[Any, ...]]


def warm(model: nn.Module) -> None:
    seen = set()
    for module, shape, call, arguments in products(model):
        weight = module.down_proj if isinstance(module, Experts) else module.weight
        format = weight.packed.weights.format if isinstance(module, Quantised) else None
        key = type(module), shape, arguments, format, weight.dtype, weight.device
        if key in seen or not is_accelerated(weight):
            continue
        seen.add(key)
        n, k = shape[-2:]
        with torch.no_grad():
            for rows in (it for it in ROWS if it * n <= MOST_OUTPUTS):
                call(torch.zeros(rows, k, dtype=weight.dtype, device=weight.device), *arguments)


def products(model: nn.Module) -> Iterator[Product]:
    fused = {
        block._modules[name]: step
        for block in model.modules()
        if isinstance(block, Block) and block._chain
        for step in block._chain.steps
        if isinstance(step, Fusion)
        for name in step.layers
    }
    for module in model.modules():
        if isinstance(module, Linear):
            (n, k), group, step = sides(module), module._group, fused.get(module)
            arguments = (step.activation, step.gated) if step else (None, False)
            owner, n = (group, group.rows[-1].stop) if group else (module, n)
            yield module, (n, k), owner.product, arguments
        elif isinstance(module, Experts):
            shape = tuple(module.stacks()[0].shape)
            yield module, shape, partial(route, module), (module._mixture,)


def route(experts: Experts, x: Tensor, *_: Any) -> None:
    """Sends the tokens evenly to the experts."""
    count = experts.stacks()[0].shape[0]
    top_k = min(count, getattr(getattr(experts, "config", None), "num_experts_per_tok", None) or 2)
    chosen = torch.arange(len(x) * top_k, device=x.device).view(-1, top_k) % count
    Experts.forward(experts, x, chosen, x.new_ones(chosen.shape))
