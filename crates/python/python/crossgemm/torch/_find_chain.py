"""Recognises an MLP by tracing it, whatever its class and its layers are called."""

import copy
import inspect
import operator
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from ._blocks import ACTIVATIONS, Chain, Fusion
from ._classes import is_wrapped, original_class

# A traced value would give these another answer than a tensor, and the trace another branch.
TYPE_TESTS = {"isinstance", "is_tensor", "type", "hasattr", "is_autocast_enabled"}
PRODUCTS = (operator.mul, torch.mul, "mul")


def find_chain(block: nn.Module, layers: Collection[str]) -> Chain | None:
    """The block as a chain, if it is one and some of its linear `layers` can be fused."""
    graph = trace(block)
    if graph is None:
        return None
    matcher = Matcher(block, layers)
    node, *others = graph.nodes
    steps: list[Fusion | str] = []
    while list(node.users) != others[-1:]:
        match = matcher.pair(node) or matcher.single(node)
        if match is None:
            return None
        steps.append(match.step)
        others = [it for it in others if it not in match.nodes]
        node = match.nodes[-1]
    fusions = [step for step in steps if isinstance(step, Fusion)]
    if not fusions or len(others) != 1 or others[0].args != (node,):
        return None
    skipped = [name for it in fusions for name in (*it.layers, it.module) if name is not None]
    read = set(names_in_forward(block)) - {"training", "_modules"}
    attributes = {name: value for name, value in vars(block).items() if name in read}
    return Chain(tuple(steps), tuple(block._modules.values()), attributes, tuple(skipped))


def names_in_forward(module: nn.Module) -> tuple[str, ...]:
    code = getattr(inspect.unwrap(original_class(module).forward), "__code__", None)
    return code.co_names if code else ()


def stand_in(module: nn.Module, training: bool) -> nn.Module:
    """A copy that can be run without a change to the module. It has the same children."""
    twin = object.__new__(original_class(module))
    for name, value in vars(module).items():
        vars(twin)[name] = copy.copy(value) if isinstance(value, list | dict | set) else value
    twin.training = training
    return twin


def state(module: nn.Module) -> list[Any]:
    """Something that differs once the module has kept a value or has counted a call."""
    return [
        (name, id(value), len(value) if isinstance(value, list | dict | set) else None)
        for name, value in vars(module).items()
    ]


class ChildrenAsLeaves(fx.Tracer):
    def is_leaf_module(self, *_: Any) -> bool:
        return True


def trace(module: nn.Module) -> fx.Graph | None:
    """The graph of a `forward` of one input, if it is the same whatever the input and the mode."""
    arguments = list(inspect.signature(original_class(module).forward).parameters.values())
    if len(arguments) != 2 or arguments[1].kind == inspect.Parameter.VAR_POSITIONAL:
        return None
    if module._parameters or module._buffers or is_wrapped(module):
        return None
    if TYPE_TESTS.intersection(names_in_forward(module)):
        return None
    graphs = []
    for training in (False, True):
        twin = stand_in(module, training)
        before = state(twin)
        try:
            with torch.set_grad_enabled(training):
                graphs.append(ChildrenAsLeaves().trace(twin))
        except Exception:
            # Most often, it branches on its input.
            return None
        if state(twin) != before:
            return None
    return graphs[0] if str(graphs[0]) == str(graphs[1]) else None


def activation_named(function: Callable[[Tensor], Any]) -> str | None:
    """Which of crossgemm's activations has the function's values, near zero and far from it."""
    near = torch.linspace(-12, 12, 480, dtype=torch.float64, device="cpu")
    far = torch.logspace(-6, 30, 120, dtype=torch.float64, device="cpu")
    x = torch.cat([near, far, -far]).view(2, 3, -1)
    try:
        with torch.no_grad():
            found = function(x.clone())
        for name, reference in ACTIVATIONS.items():
            if found.shape == x.shape and torch.allclose(found, reference(x), 1e-7, 1e-7):
                return name
    except Exception:
        # It is not a function of any one tensor.
        pass
    return None


class Match(NamedTuple):
    step: Fusion | str
    # The nodes that the step computes. The last is its result.
    nodes: list[fx.Node]


def only_user(node: fx.Node | None) -> fx.Node | None:
    return next(iter(node.users)) if node is not None and len(node.users) == 1 else None


class Matcher:
    """Finds the step that takes a node of a block's graph as its input."""

    def __init__(self, block: nn.Module, layers: Collection[str]) -> None:
        self.children, self.layers = block._modules, layers

    def calls(self, node: fx.Node | None, names: Collection[str], x: fx.Node) -> bool:
        if node is None or node.op != "call_module":
            return False
        return node.target in names and node.args == (x,) and not node.kwargs

    def activation(self, x: fx.Node) -> tuple[fx.Node, str, str | None] | None:
        """The activation that alone uses `x`: its node, its name, and that of its module."""
        node = only_user(x)
        if node is None or node.all_input_nodes != [x] or node.args[:1] != (x,):
            return None
        module = name = None
        if self.calls(node, self.children, x):
            module, child = node.target, self.children[node.target]
            if not child._modules and trace(child) is not None:
                name = activation_named(stand_in(child, False).forward)
        elif node.op == "call_function":
            name = activation_named(lambda it: node.target(it, *node.args[1:], **node.kwargs))
        elif node.op == "call_method":
            name = activation_named(
                operator.methodcaller(node.target, *node.args[1:], **node.kwargs)
            )
        return None if name is None else (node, name, module)

    def gate(self, layers: list[fx.Node], gate: fx.Node, up: fx.Node) -> Match | None:
        """The match of activation(gate) · up, where those two come from the `layers`."""
        found, product = self.activation(gate), only_user(up)
        if found is None or product is None or list(found[0].users) != [product]:
            return None
        if product.op == "call_module" or product.target not in PRODUCTS or product.kwargs:
            return None
        fusion = Fusion(tuple(it.target for it in layers), found[1], True, found[2])
        return Match(fusion, [*layers, gate, up, found[0], product])

    def pair(self, x: fx.Node) -> Match | None:
        """A gate and up that are two layers."""
        users = list(x.users)
        if len(users) != 2 or not all(self.calls(it, self.layers, x) for it in users):
            return None
        if users[0].target == users[1].target:
            return None
        return self.gate(users, *users) or self.gate(users[::-1], *users[::-1])

    def halves(self, layer: fx.Node) -> Match | None:
        """A gate and up that are the first and the second half of one layer's output."""
        chunk = only_user(layer)
        if chunk is None or chunk.op == "call_module" or chunk.target not in ("chunk", torch.chunk):
            return None
        given = dict(zip(("input", "chunks", "dim"), chunk.args), **chunk.kwargs)
        parts = {it.args[1]: it for it in chunk.users if it.target is operator.getitem}
        if given != {"input": layer, "chunks": 2, "dim": -1} or set(parts) != {0, 1}:
            return None
        match = self.gate([layer], parts[0], parts[1])
        return match and Match(match.step, [chunk, *match.nodes])

    def single(self, x: fx.Node) -> Match | None:
        """One child, with the activation after it if it is a linear layer."""
        node = only_user(x)
        if node is None or not self.calls(node, self.children, x):
            return None
        if node.target in self.layers:
            if found := self.activation(node):
                return Match(Fusion((node.target,), found[1], False, found[2]), [node, found[0]])
            if match := self.halves(node):
                return match
        return Match(node.target, [node])
