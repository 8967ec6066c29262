"""What a module becomes whose linear layers are fused, with each other or with an activation."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from ._calls import takes
from ._classes import Patched, is_watched
from ._groups import Group


@dataclass(frozen=True)
class Fusion:
    """One product that does the work of a block's `layers` and of an activation.

    Two layers are a gate and up. One that is `gated` has both, as the halves of its output.
    """

    layers: tuple[str, ...]
    activation: str
    gated: bool
    # The activation's name among the block's children, unless it is a function.
    module: str | None

    def run(self, children: dict[str, Any], x: Tensor) -> Tensor | None:
        first = children[self.layers[0]]
        owner = first if len(self.layers) == 1 else first._group
        return None if owner is None else owner.product(x, self.activation, self.gated)


@dataclass(frozen=True)
class Chain:
    """A `forward` that passes its input from each step to the next: a fusion, or a child by name."""

    steps: tuple[Fusion | str, ...]
    # What the block had when it was traced: its children, and the attributes that `forward` reads.
    children: tuple[nn.Module, ...]
    attributes: dict[str, Any]
    # The children that the fusions do not call.
    skipped: tuple[str, ...]

    def holds_for(self, block: nn.Module) -> bool:
        children = block._modules
        if len(children) != len(self.children):
            return False
        for now, then in zip(children.values(), self.children):
            if now is not then:
                return False
        for name in self.skipped:
            if is_watched(children[name]):
                return False
        for name, value in self.attributes.items():
            if getattr(block, name, None) is not value:
                return False
        return True

    def run(self, children: dict[str, Any], x: Any) -> Any:
        for step in self.steps:
            if isinstance(step, str):
                x = children[step](x)
                continue
            fused = step.run(children, x) if isinstance(x, Tensor) and takes(x) else None
            x = unfused(step, children, x) if fused is None else fused
        return x


def unfused(step: Fusion, children: dict[str, Any], x: Any) -> Any:
    """For a fusion that its layers decline, such as one whose weights have moved apart."""
    outputs = [children[name](x) for name in step.layers]
    if step.gated and len(outputs) == 1:
        outputs = outputs[0].chunk(2, -1)
    gate = ACTIVATIONS[step.activation](outputs[0])
    return gate * outputs[1] if step.gated else gate


def gelu_tanh(x: Tensor) -> Tensor:
    return nn.functional.gelu(x, approximate="tanh")


ACTIVATIONS = {
    "relu": nn.functional.relu,
    "gelu": nn.functional.gelu,
    "gelu_tanh": gelu_tanh,
    "silu": nn.functional.silu,
}


class Block(Patched):
    # A slice of a `Sequential` is a new module of the same class, and has none of these.
    _chain: Chain | None = None
    _groups: tuple[Group, ...] = ()
    # The names of the groups' layers.
    _grouped: tuple[str, ...] = ()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # Training needs the activation's input, which a fusion does not keep.
        is_training = torch.is_grad_enabled()
        if self._chain is not None and not is_training and self._chain.holds_for(self):
            (x,) = args or kwargs.values()
            return self._chain.run(self._modules, x)
        # A compiled activation checkpoint must not change any object outside itself.
        if is_training and is_compiling():
            return super().forward(*args, **kwargs)
        # One layer's hook may change the input or the weights of the next.
        for name in self._grouped:
            layer = self._modules.get(name)
            if layer is None or is_watched(layer):
                return super().forward(*args, **kwargs)
        for group in self._groups:
            group.pending = {}
        try:
            return super().forward(*args, **kwargs)
        finally:
            for group in self._groups:
                group.pending = None
