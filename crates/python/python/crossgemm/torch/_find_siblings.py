"""Recognises layers that take the same input, such as the queries, keys and values of attention.

Attention cannot be traced, so this reads the source of `forward`. A group compares the inputs
again at each call; the source is what shows that nothing changes the input between the layers.
"""

import ast
import inspect
import textwrap
from collections import Counter
from collections.abc import Collection
from functools import cache
from itertools import groupby
from typing import Any

from torch import nn

from ._classes import original_class


def find_siblings(block: nn.Module, layers: Collection[str]) -> list[list[str]]:
    """The runs of `layers` that adjacent assignments call on one variable."""
    return siblings_in(original_class(block).forward, frozenset(layers))


@cache
def siblings_in(forward: Any, layers: frozenset[str]) -> list[list[str]]:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(forward)))
    except (OSError, TypeError, SyntaxError):
        return []
    counts = Counter(layer_of(node) for node in ast.walk(tree))
    once = {name for name in layers if counts[name] == 1}
    runs = []
    for node in ast.walk(tree):
        for body in (getattr(node, field, None) for field in ("body", "orelse")):
            found = [calls(it, once) for it in body] if isinstance(body, list) else []
            for variable, run in groupby(found, lambda it: it[0]):
                names = [name for _, own in run for name in own]
                if variable is not None and len(names) > 1:
                    runs.append(names)
    return runs


def layer_of(node: ast.AST) -> str | None:
    """The name in a call `self.name(…)`."""
    match node:
        case ast.Call(ast.Attribute(ast.Name("self"), name)):
            return name
    return None


def calls(statement: ast.stmt, layers: set[str]) -> tuple[str | None, list[str]]:
    """The variable that a statement passes to `layers` and uses for nothing else, and those layers."""
    if not isinstance(statement, ast.Assign | ast.Return):
        return None, []
    found = {}
    for node in ast.walk(statement):
        match node:
            case ast.Call(_, [ast.Name(variable)], []) if (name := layer_of(node)) in layers:
                found[name] = variable, (node.lineno, node.col_offset)
    variables = {variable for variable, _ in found.values()}
    uses = sum(isinstance(it, ast.Name) and it.id in variables for it in ast.walk(statement))
    if len(variables) != 1 or uses != len(found):
        return None, []
    return variables.pop(), sorted(found, key=found.__getitem__)
