"""Linear layers that take the same input, and whose weights are therefore rows of one matrix."""

import copy
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.utils.dlpack import from_dlpack, to_dlpack

from .._libraries.for_torch import is_accelerated
from ._calls import Options
from ._packed import Packed


class Group:
    """While their parent runs, the first layer that is called computes the others' outputs too."""

    def __init__(self, layers: list[nn.Module], sizes: list[int], options: Options) -> None:
        # Holding the layers themselves would make a cycle, and a deleted model would linger.
        self.parameters = [layer._parameters for layer in layers]
        self.rows = [slice(end - size, end) for size, end in zip(sizes, accumulate(sizes))]
        self.options = options
        # None outside the parent's `forward`. Within it, by layer, an input and its output.
        self.pending: dict[int, tuple[Tensor, Tensor]] | None = None

    def product(self, x: Tensor, activation: str | None, gated: bool) -> Tensor | None:
        """The product with all the rows, or None if the layers must be called one by one."""
        raise NotImplementedError

    def bias(self) -> Tensor | None:
        """The layers' biases, of which all or none must exist."""
        biases = [own["bias"] for own in self.parameters]
        return biases[0] if biases[0] is None or len(biases) == 1 else torch.cat(biases)

    def has_even_biases(self) -> bool:
        first = self.parameters[0].get("bias")
        for own in self.parameters:
            if "bias" not in own or (own["bias"] is None) != (first is None):
                return False
        return True

    def share(self, index: int, x: Tensor) -> Tensor | None:
        """The output of one layer, if it can come from a product for all."""
        pending = self.pending
        if pending is None:
            return None
        if not pending:
            outputs = self.product(x, None, False)
            if outputs is None:
                return None
            for own, rows in enumerate(self.rows):
                # A model may `view` the output of a linear layer in any way.
                pending[own] = x, outputs[..., rows].contiguous()
        given, output = pending.pop(index, (None, None))
        return output if given is x else None


class QuantisedGroup(Group):
    """One quantised weight. It may also be that of a single layer."""

    def __init__(
        self, layers: list[nn.Module], sizes: list[int], options: Options, packed: Packed
    ) -> None:
        super().__init__(layers, sizes, options)
        self.packed = packed

    def product(self, x: Tensor, activation: str | None, gated: bool) -> Tensor | None:
        for own in self.parameters:
            if "weight" in own:
                return None
        if x.dtype == torch.float64 or not self.has_even_biases():
            return None
        return self.options.linear(x, self.packed.weights, self.bias(), activation, gated)


class DenseGroup(Group):
    """The layers keep their parameters, whose memory becomes that of one matrix."""

    whole: Tensor | None = None

    def __getstate__(self) -> dict[str, Any]:
        # The parameters hold the values.
        return {**vars(self), "whole": None}

    def __deepcopy__(self, memo: Any) -> "DenseGroup":
        twin = copy.copy(self)
        twin.parameters = copy.deepcopy(self.parameters, memo)
        twin.join()
        return twin

    def weights(self) -> list[Any]:
        return [own.get("weight") for own in self.parameters]

    def join(self) -> None:
        """Moves the weights next to each other, unless they are there already or differ in kind."""
        weights = self.weights()
        if self.whole is not None and all_parameters(weights) and lie_in(self.whole, weights):
            return
        self.whole = None
        if not all_parameters(weights) or not all(map(may_move, weights)):
            return
        if len({(it.dtype, it.device, it.shape[1:], it.is_inference()) for it in weights}) > 1:
            return
        if [len(it) for it in weights] != [rows.stop - rows.start for rows in self.rows]:
            return
        with torch.inference_mode(weights[0].is_inference()), torch.no_grad():
            whole = torch.cat(weights)
            for weight, rows in zip(weights, self.rows):
                # Unlike a view, this has a storage of its own. Programs that save a model take
                # tensors with one storage for tied weights, and keep only one of them.
                weight.data = from_dlpack(to_dlpack(whole[rows]))
            # CUDA graphs under `torch.compile` would copy any other kind of tensor at each replay.
            self.whole = nn.Parameter(whole, requires_grad=False)

    def product(self, x: Tensor, activation: str | None, gated: bool) -> Tensor | None:
        whole, weights, options = self.whole, self.weights(), self.options
        # Autograd must see each layer's own parameter.
        if whole is None or torch.is_grad_enabled():
            return None
        if not all_parameters(weights) or not self.has_even_biases():
            return None
        if is_compiling():
            if is_exporting() or torch.is_autocast_enabled(x.device.type):
                return None
            settings = activation, gated, options.precision, options.batch_invariant
            return torch.ops.crossgemm_torch.joined_linear(
                x, whole, weights, self.bias(), *settings
            )
        if not lie_in(whole, weights):
            self.whole = None
            return None
        return options.linear(x, whole, self.bias(), activation, gated)


def is_exporting() -> bool:
    # An exported program would hold the weights twice. `torch.compiler.is_exporting()` is no use
    # here, since it is also true under `torch.compile`.
    return bool(getattr(torch.compiler, "_is_exporting_flag", False))


def all_parameters(weights: list[Any]) -> bool:
    for weight in weights:
        if type(weight) is not nn.Parameter:
            return False
    return True


def may_move(weight: Tensor) -> bool:
    return bool(is_accelerated(weight) or weight.is_cpu and not weight.is_shared())


def lie_in(whole: Tensor, weights: list[Tensor]) -> bool:
    """Whether the weights are the rows of `whole`. Assigning to a `.data` ends that."""
    start = address = whole.data_ptr()
    for weight in weights:
        if weight.data_ptr() != address or not weight.is_contiguous():
            return False
        address += weight.nbytes
    return bool(address - start == whole.nbytes)


# A compiled graph cannot compare addresses, so this operator does it when the graph runs.
LIBRARY = torch.library.Library("crossgemm_torch", "DEF")
LIBRARY.define(
    "joined_linear(Tensor x, Tensor whole, Tensor[] weights, Tensor? bias, str? activation, "
    "bool gated, str? precision, bool batch_invariant) -> Tensor"
)


def joined_linear(
    x: Tensor,
    whole: Tensor,
    weights: list[Tensor],
    bias: Tensor | None,
    activation: str | None,
    gated: bool,
    *options: Any,
) -> Tensor:
    matrix = whole if lie_in(whole, weights) else torch.cat(weights)
    return Options(*options).linear(x, matrix, bias, activation, gated)


def joined_shape(
    x: Tensor, whole: Tensor, weights: Any, bias: Any, activation: Any, gated: bool, *options: Any
) -> Tensor:
    return x.new_empty((*x.shape[:-1], whole.shape[0] // (2 if gated else 1)))


LIBRARY.impl("joined_linear", joined_linear, "CompositeExplicitAutograd")
torch.library.register_fake("crossgemm_torch::joined_linear", joined_shape, lib=LIBRARY)
