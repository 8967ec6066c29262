"""Registers a backward formula that knows its operator's arguments by name."""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch

from .definitions import Operator, library

# By role. Each may still have the axes along which its tensor was broadcast, and any float type.
Gradients = dict[str, torch.Tensor]
Formula = Callable[["Forward", torch.Tensor], Gradients]
# In a plain product, the gradient of each factor reads only the other.
PARTNERS = {"a": "b", "b": "a", "x": "w", "w": "x"}


@dataclass
class Forward:
    """The call that is being differentiated."""

    operator: Operator
    # One that was not saved has its shape and type, but no values.
    tensors: dict[str, Any]
    options: dict[str, Any]
    # The roles that need a gradient.
    needs: set[str]

    def is_activated(self) -> bool:
        gated = self.options.get("gated") or self.options.get("interleaved")
        return bool(gated) or self.options.get("activation") not in (None, "none")

    def roles_to_save(self) -> list[str]:
        present = [role for role, it in self.tensors.items() if it is not None]
        is_plain = "residual" in self.tensors and not {"a_scale", "b_scale"} & set(present)
        if is_plain and not self.is_activated():
            return [it for it in present if it == "offsets" or PARTNERS.get(it) in self.needs]
        return [role for role in present if role != "residual"]

    def settings(self, factor: torch.Tensor) -> dict[str, Any]:
        """The options of a backward product in the type of `factor`."""
        settings = {name: self.options[name] for name in ("batch_invariant", "backend", "threads")}
        # Gradients are not rounded to 8 bits, and with an `out_dtype` autocast leaves them alone.
        precision = self.options["precision"]
        settings["precision"] = None if precision in ("int8", "fp8") else precision
        return settings | {"out_dtype": factor.dtype}


def backward_of(operator: Operator) -> Callable[[Formula], Formula]:
    def save(ctx: Any, inputs: Any, keyword_only_inputs: dict[str, Any], output: Any) -> None:
        given = operator.by_role(inputs)
        present = {role: it for role, it in given.items() if it is not None}
        ctx.options = keyword_only_inputs
        ctx.needs = {role for role, needs in zip(operator.roles, ctx.needs_input_grad) if needs}
        ctx.kinds = {role: (it.shape, it.dtype, it.device) for role, it in present.items()}
        ctx.saved_roles = Forward(operator, given, ctx.options, ctx.needs).roles_to_save()
        ctx.save_for_backward(*(given[role] for role in ctx.saved_roles))

    def register(formula: Formula) -> Formula:
        def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
            tensors = dict.fromkeys(operator.roles) | dict(zip(ctx.saved_roles, ctx.saved_tensors))
            for role, (shape, dtype, device) in ctx.kinds.items():
                if tensors[role] is None:
                    tensors[role] = torch.empty((), dtype=dtype, device=device).expand(shape)
            gradients = formula(Forward(operator, tensors, ctx.options, ctx.needs), grad)

            def finish(role: str) -> torch.Tensor:
                shape, dtype, device = ctx.kinds[role]
                return gradients[role].sum_to_size(shape).to(device, dtype)

            return tuple(finish(role) if role in ctx.needs else None for role in operator.roles)

        torch.library.register_autograd(
            operator.overload, backward, setup_context=save, lib=library
        )
        operator.as_function = as_function(operator, save, backward)
        return formula

    return register


def as_function(operator: Operator, save: Any, differentiate: Any) -> Callable[..., torch.Tensor]:
    # Its last argument holds the options, in an object that `torch.func` does not look into.
    class Function(torch.autograd.Function):  # type: ignore[misc]
        generate_vmap_rule = True

        @staticmethod
        def forward(*inputs: Any) -> torch.Tensor:
            return operator.overload(*inputs[:-1], **vars(inputs[-1]))

        @staticmethod
        def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
            save(ctx, inputs[:-1], vars(inputs[-1]), output)

        @staticmethod
        def backward(ctx: Any, grad: torch.Tensor) -> Any:
            return *differentiate(ctx, grad), None

    arguments = operator.overload._schema.arguments
    defaults = {it.name: it.default_value for it in arguments if it.kwarg_only}

    def apply(*tensors: Any, **options: Any) -> torch.Tensor:
        return Function.apply(*tensors, SimpleNamespace(**defaults | options))

    return apply
