"""Labelled arrays are paired by position, which is right only where their labels agree."""

from typing import Any, NamedTuple


class Label(NamedTuple):
    """What an array says of one of its axes."""

    name: Any = None
    # A pandas index of the positions.
    positions: Any = None
    # Whether the name must also agree where the axis is summed over.
    binds_sum: bool = True


def product_axes(role: str, count: int, a_axes: int, b_axes: int) -> list[str | int]:
    """What the `count` axes of an operand are in the product, last first. Batches are numbered."""
    rows, columns = ["m"] * (a_axes > 1), ["n"] * (b_axes > 1)
    left, right = ["k", *rows], [*columns, "k"]
    known = {"a": left, "x": left, "b": right, "w": ["k", "n"], "bias": ["n"]}
    inner = known.get(role, columns + rows)
    return [*inner, *range(count)][:count]


def check_labels(labels: dict[str, list[Label]], a_axes: int, b_axes: int) -> None:
    """Refuses operands whose library would align or refuse the axes that the product pairs."""
    seen: dict[str | int, list[tuple[str, Label]]] = {}
    for role, own in labels.items():
        for axis, label in zip(product_axes(role, len(own), a_axes, b_axes), reversed(own)):
            for other_role, other in seen.get(axis, []):
                if difference := compare(other, label, summed=axis == "k"):
                    raise ValueError(
                        f"an axis of {other_role} is paired with one of {role}, but {difference}; "
                        "align them first, or drop the labels to pair them by position"
                    )
            seen.setdefault(axis, []).append((role, label))


def compare(x: Label, y: Label, summed: bool) -> str | None:
    """How two labels disagree, if they do."""
    are_named = x.name is not None and y.name is not None and (x.binds_sum or not summed)
    if are_named and x.name != y.name:
        return f"they are named {x.name!r} and {y.name!r}"
    if x.positions is not None and y.positions is not None and not x.positions.equals(y.positions):
        return "their labels differ or are in another order"
    return None
