"""`patch`: which modules are converted, and in which groups."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

import crossgemm

from .._libraries.for_torch import is_accelerated
from ._blocks import Block, Fusion
from ._calls import Options
from ._classes import become, is_wrapped, original_class
from ._find_chain import find_chain
from ._find_experts import find_mixture, has_stacks
from ._find_siblings import find_siblings
from ._groups import DenseGroup, QuantisedGroup
from ._layers import (
    STACKS,
    DenseExperts,
    DenseLinear,
    Linear,
    Quantised,
    QuantisedExperts,
    QuantisedLinear,
    is_transposed,
    linear_classes,
    sides,
)
from ._packed import Packed
from ._stored import Stored, read
from ._warm import warm

Model = TypeVar("Model", bound=nn.Module)
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
FP8_BLOCK_ROWS = 128


def patch(
    model: Model,
    format: str | None = None,
    precision: str | None = None,
    batch_invariant: bool = False,
) -> Model:
    """Makes a model's linear layers, MLPs and experts run on crossgemm, in place, and returns it.

    format: "int4", "int8", "fp8", "fp8-block" or "mxfp4", to quantise and freeze the weights.
        Tied weights, routers and a Transformers model's output layer keep their type.
    precision, batch_invariant: as in `crossgemm.linear`, for every product.

    `report` tells what was changed and what was left. If this fails, the model still works, with
    the layers that were converted until then.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    devices = {it.device for it in model.parameters() if is_accelerated(it)}
    Patcher(
        model, checked_options(precision, batch_invariant, devices), checked_format(format)
    ).run()
    return model


@contextmanager
def trying_out() -> Iterator[None]:
    """Keeps the caller's settings from the trials of modules, and those from the random numbers."""
    with torch.random.fork_rng([]), torch.device("cpu"), torch.autocast("cpu", enabled=False):
        with torch.no_grad():
            yield


def checked_options(precision: str | None, batch_invariant: bool, devices: set[Any]) -> Options:
    """Fails before a model is changed, if the options are wrong or a device cannot be used."""
    options = Options(precision, batch_invariant)
    with trying_out():
        for device in {torch.device("cpu"), *devices}:
            ones = torch.ones(8, 8, dtype=torch.bfloat16, device=device)
            options.linear(ones, ones, None)
    return options


def checked_format(format: str | None) -> str | None:
    if format is None:
        return None
    return crossgemm.pack(torch.ones(1, 1, dtype=torch.float64, device="cpu"), format).format


def obstacle(module: nn.Module, names: tuple[str, ...], on_meta: bool = False) -> str | None:
    """Why a module whose weights have these `names` cannot be converted."""
    if names == ("weight",) and original_class(module) not in linear_classes():
        return f"{type(module).__name__} is a subclass, which may compute something else"
    if is_wrapped(module):
        return "its forward has been replaced"
    for name in () if isinstance(module, Quantised) else names:
        weight = module._parameters.get(name)
        if type(weight) is not nn.Parameter or weight.layout != torch.strided:
            return f"its {name} is not a plain parameter"
        if weight.dtype not in FLOATS:
            return f"its {name} holds {weight.dtype}"
        if not (weight.is_cpu or is_accelerated(weight) or on_meta):
            return f"its {name} is on {weight.device}"
        if weight.ndim < 2 or weight.numel() == 0:
            return f"its {name} has the shape {tuple(weight.shape)}"
    return None


def tied_modules(model: nn.Module) -> set[nn.Module]:
    """Those with a matrix that another module has too."""
    owners = defaultdict(set)
    for module in model.modules():
        for weight in module.parameters(recurse=False):
            if type(weight) is nn.Parameter and weight.layout == torch.strided and weight.ndim > 1:
                owners[weight.data_ptr() or id(weight)].add(module)
    return {module for modules in owners.values() if len(modules) > 1 for module in modules}


def sensitive_layers(model: nn.Module) -> set[nn.Module]:
    """Output layers and routers, where rounding the weights costs the most accuracy."""
    found = set()
    for module in model.modules():
        if hasattr(type(module), "get_output_embeddings"):
            found.add(module.get_output_embeddings())
        if "experts" in module._modules:
            found.update(it for it in module.children() if isinstance(it, nn.Linear))
    return found


class Patcher:
    """Converts one module or group at a time, and so holds two copies of no more than that.

    `stored` has the weights that are to come from a checkpoint onto `device`, by module and name.
    """

    def __init__(
        self,
        model: nn.Module,
        options: Options,
        format: str | None = None,
        stored: Mapping[tuple[nn.Module, str], Stored] | None = None,
        device: torch.device | None = None,
    ) -> None:
        self.model, self.options, self.format = model, options, format
        self.stored, self.device = stored or {}, device
        self.names = {module: name or "the model" for name, module in model.named_modules()}
        self.parents = Counter(it for module in self.names for it in module._modules.values())
        self.tied = tied_modules(model)
        self.kept_dense = self.tied | sensitive_layers(model)
        self.layers = {
            module
            for module in self.names
            if isinstance(module, linear_classes())
            and not obstacle(module, ("weight",), (module, "weight") in self.stored)
        }
        self.done: set[nn.Module] = set()

    def run(self) -> None:
        crossgemm._native._share_openmp()
        for module in self.names:
            if module in self.layers:
                self.convert([module])
            elif has_stacks(module):
                self.convert_experts(module)
            else:
                self.convert_block(module)
        warm(self.model)

    def quantises(self, module: nn.Module) -> bool:
        return self.format is not None and module not in self.kept_dense

    def convert_block(self, block: nn.Module) -> None:
        layers = {name: it for name, it in block._modules.items() if it in self.layers}
        if not layers or is_wrapped(block):
            return
        with trying_out():
            chain = find_chain(block, layers)
        pairs = [it.layers for it in chain.steps if isinstance(it, Fusion)] if chain else []
        for names in pairs or find_siblings(block, layers):
            kinds = defaultdict(list)
            for name in names:
                kinds[self.kind(layers[name])].append(layers[name])
            for group in kinds.values():
                self.convert(group)
        for layer in layers.values():
            self.convert([layer])

        if not all(are_joined([layers[name] for name in names]) for names in pairs):
            chain = None
        grouped = tuple(name for name, it in layers.items() if it._group and it._group.rows[1:])
        groups = tuple(dict.fromkeys(layers[name]._group for name in grouped))
        if chain or groups or isinstance(block, Block):
            become(block, Block, _chain=chain, _groups=groups, _grouped=grouped)

    def kind(self, layer: nn.Module) -> Any:
        """Something that is equal for layers that can have one matrix."""
        if isinstance(layer, Quantised) or is_transposed(layer):
            return layer
        if layer in self.tied or self.parents[layer] > 1:
            return layer
        (n, k), weight, stored = sides(layer), layer.weight, self.stored.get((layer, "weight"))
        # The rows that share a scale must be those of one layer.
        if self.format == "fp8-block" and n % FP8_BLOCK_ROWS:
            return layer
        format = stored.format if stored else self.quantises(layer)
        return k, weight.dtype, weight.device, layer.bias is None, format

    def convert(self, layers: list[nn.Module]) -> None:
        """Converts layers of one kind, which become a group."""
        first, sizes = layers[0], [sides(it)[0] for it in layers]
        if first in self.done:
            return
        group: Any = None
        if isinstance(first, Quantised):
            first._options = first._group.options = self.options
        elif (first, "weight") in self.stored or self.quantises(first):
            try:
                packed = self.pack(layers, "weight", is_transposed(first))
            except (ValueError, NotImplementedError):
                if len(layers) == 1:
                    raise
                # With act-order, each layer may have its own order of columns.
                for layer in layers:
                    self.convert([layer])
                return
            group = QuantisedGroup(layers, sizes, self.options, packed)
            for index, layer in enumerate(layers):
                become(layer, QuantisedLinear, _group=group, _index=index, _options=self.options)
                del layer._parameters["weight"]
            release(packed.device)
        else:
            if len(layers) > 1:
                group = DenseGroup(layers, sizes, self.options)
                group.join()
            for index, layer in enumerate(layers):
                become(layer, DenseLinear, _group=group, _index=index, _options=self.options)
        self.done.update(layers)

    def convert_experts(self, module: nn.Module) -> None:
        is_stored = (module, STACKS[0]) in self.stored
        if isinstance(module, Quantised):
            module._options = self.options
            return
        with trying_out():
            mixture = None if obstacle(module, STACKS, is_stored) else find_mixture(module)
        if mixture is None:
            return
        if not is_stored and not self.quantises(module):
            become(module, DenseExperts, _mixture=mixture, _options=self.options)
            module.lay_out()
            return
        packed = [self.pack([module], name, mixture.transposed) for name in STACKS]
        become(module, QuantisedExperts, _mixture=mixture, _options=self.options, _packed=packed)
        for name in STACKS:
            del module._parameters[name]
        release(packed[0].device)

    def pack(self, modules: list[nn.Module], name: str, transposed: bool) -> Packed:
        """One quantised weight, with the rows that the `modules` have under that name."""
        weights: list[Tensor] = [module._parameters[name].detach() for module in modules]
        dtype, device = weights[0].dtype, weights[0].device
        if (modules[0], name) in self.stored:
            reader = partial(read, [self.stored[module, name] for module in modules])
            return Packed(reader(self.device), dtype, reader)
        weights = [it.mT if transposed else it for it in weights]
        whole = torch.cat([it.cpu() for it in weights]) if len(weights) > 1 else weights[0]
        try:
            return Packed(crossgemm.pack(whole, self.format, device), dtype)
        except ValueError as error:
            raise ValueError(f"cannot quantise {self.names[modules[0]]}: {error}") from None


def are_joined(layers: list[Linear]) -> bool:
    """Whether one product gives the outputs of just these layers, in this order and of one size."""
    group = layers[0]._group
    if len(layers) == 1:
        return True
    if group is None or len(group.rows) != len(layers) or len(set(map(sides, layers))) > 1:
        return False
    return all(it._group is group and it._index == index for index, it in enumerate(layers))


def release(device: torch.device) -> None:
    """Hands the memory of dropped weights back to the driver, from which packed ones get theirs."""
    if device.type != "cpu":
        getattr(torch, device.type).empty_cache()
