"""What linear layers and stacks of experts become."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ._calls import Options, takes
from ._classes import Patched, become
from ._groups import DenseGroup, QuantisedGroup
from ._packed import Decoded, Packed

STACKS = ("gate_up_proj", "down_proj")
STACK_BIASES = ("gate_up_proj_bias", "down_proj_bias")


def linear_classes() -> tuple[Any, ...]:
    """`nn.Linear` and, in a program that has it, Transformers' `Conv1D`, whose weight is k×n."""
    utilities = sys.modules.get("transformers.pytorch_utils")
    return (nn.Linear, utilities.Conv1D) if utilities else (nn.Linear,)


def is_transposed(layer: nn.Module) -> bool:
    return not isinstance(layer, nn.Linear)


def sides(layer: nn.Module) -> tuple[int, int]:
    """A linear layer's n and k."""
    n, k = layer.weight.shape
    return (k, n) if is_transposed(layer) else (n, k)


class Linear(Patched):
    """A linear layer, which may be the layer `_index` of a group."""

    _group: Any
    _index: int
    _options: Options

    def product(self, x: Tensor, activation: str | None, gated: bool) -> Tensor | None:
        """Its own output, or None if its own `forward` must compute that."""
        raise NotImplementedError

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        (x,) = args or kwargs.values()
        output = None
        if takes(x):
            group = self._group
            if group is not None and group.pending is not None:
                # A replica of the layer has other parameters.
                if group.parameters[self._index].get("weight") is self._parameters.get("weight"):
                    output = group.share(self._index, x)
            if output is None:
                output = self.product(x, None, False)
        return super().forward(x) if output is None else output


class DenseLinear(Linear):
    _group: DenseGroup | None

    def product(self, x: Tensor, activation: str | None, gated: bool) -> Tensor:
        weight = self.weight if isinstance(self, nn.Linear) else self.weight.t()
        return self._options.linear(x, weight, self.bias, activation, gated)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)
        if self._group is not None:
            self._group.join()
        return self


class Quantised(Patched):
    """A module with weights that are no longer parameters."""

    def decoded(self) -> dict[str, Decoded]:
        raise NotImplementedError

    def _apply(self, convert: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        for weight in self.decoded().values():
            weight.packed.follow(convert)
        return super()._apply(convert, *args, **kwargs)

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        state.update({prefix + name: weight for name, weight in self.decoded().items()})
        super()._save_to_state_dict(state, prefix, *args)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        errors = args[-1]
        for name, own in self.decoded().items():
            given = state.pop(prefix + name, own)
            if given is not own and not torch.equal(given.to(own.device, own.dtype), own):
                errors.append(f"{prefix}{name} is quantised, and cannot take other values")
        super()._load_from_state_dict(state, prefix, *args)

    def extra_repr(self) -> str:
        formats = dict.fromkeys(it.packed.weights.format for it in self.decoded().values())
        return ", ".join(filter(None, [super().extra_repr(), *formats]))


class QuantisedLinear(Linear, Quantised):
    _group: QuantisedGroup

    @property
    def weight(self) -> Decoded:
        return Decoded(self._group.packed, self._group.rows[self._index], is_transposed(self))

    def decoded(self) -> dict[str, Decoded]:
        return {"weight": self.weight}

    def register_parameter(self, name: str, parameter: nn.Parameter | None) -> None:
        # Tying or resizing gives a layer a new weight.
        if name == "weight":
            become(self, DenseLinear, _group=None)
        nn.Module.register_parameter(self, name, parameter)

    def product(self, x: Tensor, activation: str | None, gated: bool) -> Tensor | None:
        group, bias = self._group, self.bias
        if x.dtype == torch.float64:
            return None
        if len(group.rows) == 1:
            return self._options.linear(x, group.packed.weights, bias, activation, gated)
        if activation is not None:
            return None
        # Packed rows cannot be multiplied apart from the others.
        rows, n = group.rows[self._index], group.rows[-1].stop
        if bias is not None:
            bias = nn.functional.pad(bias, (rows.start, n - rows.stop))
        return self._options.linear(x, group.packed.weights, bias)[..., rows].contiguous()


@dataclass(frozen=True)
class Mixture:
    """What a block of experts computes, in the terms of `crossgemm.moe`."""

    activation: str
    interleaved: bool
    # Whether its stacks are experts×k×n.
    transposed: bool
    # The names of the tokens, their experts and their weights in its `forward`.
    arguments: tuple[str, ...]


class Experts(Patched):
    _mixture: Mixture
    _options: Options

    def stacks(self) -> list[Any]:
        """The gates with up, and down, each as experts×n×k."""
        raise NotImplementedError

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        mixture = self._mixture
        x, experts, weights = *args, *[kwargs[it] for it in mixture.arguments[len(args) :]]
        if not takes(x) or x.ndim != 2 or x.dtype == torch.float64:
            return super().forward(*args, **kwargs)
        return self._options.moe(
            x,
            *self.stacks(),
            experts,
            weights,
            mixture.activation,
            interleaved=mixture.interleaved,
            gate_up_bias=getattr(self, STACK_BIASES[0], None),
            down_bias=getattr(self, STACK_BIASES[1], None),
        )


class DenseExperts(Experts):
    def stacks(self) -> list[Any]:
        stacks = [self.gate_up_proj, self.down_proj]
        return [it.mT for it in stacks] if self._mixture.transposed else stacks

    def lay_out(self) -> None:
        """Makes k the contiguous axis on a GPU, which would otherwise copy a stack at each call."""
        for stack in map(self._parameters.get, STACKS if self._mixture.transposed else ()):
            if stack is not None and stack.is_cuda:
                with torch.inference_mode(stack.is_inference()):
                    stack.data = stack.data.mT.contiguous().mT

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)
        self.lay_out()
        return self


class QuantisedExperts(Experts, Quantised):
    _packed: list[Packed]

    def stacks(self) -> list[Any]:
        return [it.weights for it in self._packed]

    def decoded(self) -> dict[str, Decoded]:
        stacks = [Decoded(it, slice(None), self._mixture.transposed) for it in self._packed]
        return dict(zip(STACKS, stacks))

    @property
    def gate_up_proj(self) -> Decoded:
        return self.decoded()["gate_up_proj"]

    @property
    def down_proj(self) -> Decoded:
        return self.decoded()["down_proj"]
