"""Recognises a block of experts by running it on small weights, beside `crossgemm.moe`.

Its loop depends on the routing, so it cannot be traced.
"""

import copy
import inspect
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from ._blocks import ACTIVATIONS
from ._calls import Options
from ._classes import is_watched, original_class
from ._find_chain import stand_in, state
from ._layers import STACK_BIASES, STACKS, Mixture

HIDDEN, WIDTH, TOKENS = 16, 12, 96


def has_stacks(module: nn.Module) -> bool:
    stacks = [getattr(module, name, None) for name in STACKS]
    return all(isinstance(it, Tensor) and it.ndim == 3 for it in stacks)


def find_mixture(module: nn.Module) -> Mixture | None:
    """What a module that `has_stacks` computes, if `crossgemm.moe` can."""
    arguments = tuple(inspect.signature(original_class(module).forward).parameters)[1:]
    tensors = {name for name, _ in (*module.named_parameters(), *module.named_buffers())}
    if len(arguments) != 3 or not tensors <= {*STACKS, *STACK_BIASES}:
        return None
    if any(is_watched(child) for child in list(module.modules())[1:]):
        return None
    gate_up, down = (getattr(module, name).shape for name in STACKS)
    transposed = gate_up[1:] == (down[2], 2 * down[1])
    if gate_up[0] != down[0] or not transposed and gate_up[1:] != (2 * down[2], down[1]):
        return None

    biases = [name for name in STACK_BIASES if name in tensors]
    weights, inputs = trial(gate_up[0], biases)
    stored = {name: it.mT if transposed and it.ndim == 3 else it for name, it in weights.items()}
    outputs = [run(module, stored, inputs, training) for training in (False, True)]
    if any(it is None for it in outputs):
        return None
    for activation, interleaved in product([*ACTIVATIONS, "swiglu_oai"], (False, True)):
        expected = Options().moe(
            inputs[0],
            *(weights[name] for name in STACKS),
            *inputs[1:],
            activation,
            interleaved=interleaved,
            gate_up_bias=weights.get(STACK_BIASES[0]),
            down_bias=weights.get(STACK_BIASES[1]),
        )
        if all(agree(found, expected) for found in outputs):
            return Mixture(activation, interleaved, transposed, arguments)
    return None


def trial(experts: int, biases: list[str]) -> tuple[dict[str, Tensor], list[Tensor]]:
    """Weights by name, and the tokens, their experts and their weights."""
    random = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=random, dtype=torch.float32)

    shapes = [2 * WIDTH, HIDDEN], [HIDDEN, WIDTH], [2 * WIDTH], [HIDDEN]
    shape_of = dict(zip(STACKS + STACK_BIASES, shapes))
    weights = {name: normal(experts, *shape_of[name]) / 4 for name in (*STACKS, *biases)}
    # Large tokens would show a clamp, and a crowded expert would show a limit on its capacity.
    x = normal(TOKENS, HIDDEN) * torch.logspace(-1, 5, TOKENS, dtype=torch.float32)[:, None]
    scores = normal(TOKENS, experts)
    scores[:, -1] += 3
    chosen = scores.topk(min(experts, 3)).indices
    return weights, [x, chosen, normal(*chosen.shape).abs()]


def run(module: nn.Module, weights: dict[str, Tensor], inputs: list[Tensor], training: bool) -> Any:
    """The module's output with these weights, or None if it fails or keeps anything."""
    twin = stand_in(module, training)
    twin._parameters.update({name: it.contiguous() for name, it in weights.items()})
    if hasattr(getattr(twin, "config", None), "_experts_implementation"):
        # Transformers' other implementations may need a GPU.
        twin.config = copy.deepcopy(twin.config)
        twin.config._experts_implementation = "eager"
    before = state(twin)
    try:
        output = twin.forward(*(it.clone() for it in inputs))
    except Exception:
        return None
    return output if isinstance(output, Tensor) and state(twin) == before else None


def agree(found: Tensor, expected: Tensor) -> bool:
    if found.shape != expected.shape:
        return False
    # gelu and gelu_tanh differ by 1e-4 of a token's output. Sums that cancel make a few tokens of
    # the right function differ by as much.
    errors = (found - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-6)
    return bool(errors[: TOKENS // 4].median() < 1e-5 and errors.max() < 1e-2)
