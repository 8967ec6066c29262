"""`torch.vmap` makes one call where an operator can take the mapped axis, and otherwise a loop."""

from collections.abc import Callable
from typing import Any

import torch

from . import definitions
from .definitions import Operator, library

Tensors = dict[str, Any]
# It gets the tensors with the mapped axis first in those that have one, the roles of those, and the
# operator with its options bound. It gives the result with that axis first, or None to ask for a loop.
Rule = Callable[[Tensors, set[str], Callable[[Tensors], torch.Tensor]], torch.Tensor | None]


def with_axes(tensor: torch.Tensor, count: int) -> torch.Tensor:
    """Adds axes after the mapped one until there are `count`, so that it broadcasts as an item did."""
    return tensor[(slice(None), *[None] * (count - tensor.ndim))]


def is_scaled(given: Tensors) -> bool:
    return given["a_scale"] is not None or given["b_scale"] is not None


def matmul(given: Tensors, mapped: set[str], call: Any) -> torch.Tensor | None:
    a_axes, b_axes = (given[role].ndim - (role in mapped) for role in "ab")
    if mapped - {"residual"} not in ({"a"}, {"b"}, {"a", "b"}):
        return None
    # A vector with a mapped axis becomes a matrix, which is right only for a row times one matrix.
    misreads_vector = b_axes == 1 or (a_axes == 1 and ("b" in mapped or b_axes > 2))
    if misreads_vector or is_scaled(given) or given["c"] is not None:
        return None
    axes = 2 if a_axes == 1 else 1 + max(a_axes, b_axes)
    return call(given | {role: with_axes(given[role], axes) for role in mapped})


def linear(given: Tensors, mapped: set[str], call: Any) -> torch.Tensor | None:
    if mapped - {"residual"} != {"x"} or is_scaled(given):
        return None
    return call(given | {role: with_axes(given[role], given["x"].ndim) for role in mapped})


def along_rows(*roles: str) -> Rule:
    """For an operator whose `roles` have a row for each row of the result: all items' rows as one."""

    def rule(given: Tensors, mapped: set[str], call: Any) -> torch.Tensor | None:
        if not mapped <= set(roles) or given.get("offsets") is not None:
            return None
        size = given[next(iter(mapped))].shape[:2]
        items = {role: given[role].expand(size[0], -1, -1).flatten(0, 1) for role in roles}
        return call(given | items).unflatten(0, size)

    return rule


def register(operator: Operator, rule: Rule | None = None) -> None:
    def batched(info: Any, axes: Any, *tensors: Any, **options: Any) -> tuple[torch.Tensor, int]:
        def call(given: Tensors) -> torch.Tensor:
            return operator.overload(*given.values(), **options)

        mapped = {role for role, axis in operator.by_role(axes).items() if axis is not None}
        given = operator.by_role(
            it if axis is None else it.movedim(axis, 0) for it, axis in zip(tensors, axes)
        )
        if rule is None or (result := rule(given, mapped, call)) is None:
            items = ({role: given[role][i] for role in mapped} for i in range(info.batch_size))
            result = torch.stack([call(given | item) for item in items])
        return result, 0

    torch.library.register_vmap(operator.overload, batched, lib=library)


register(definitions.matmul, matmul)
register(definitions.linear, linear)
register(definitions.grouped_linear)
register(definitions.moe, along_rows("x", "experts", "weights"))
register(definitions.packed_input_gradient, along_rows("grad"))
register(definitions.grouped_weight_gradient)
