"""The operators' schemas, and their kernels, which call the extension module.

Tensors are positional and options are keywords, all named as in the public functions. Where a weight
`w` is packed, the tensor is its handle and the option `w_shape` is its shape.
"""

from collections.abc import Callable
from typing import Any

import torch

from .. import _native
from .._libraries.for_torch import thread
from . import fakes, handles, kernels

library = torch.library.Library("crossgemm", "DEF")
# The shape option of each tensor that may be a handle.
SHAPES = {role: f"{role}_shape" for role in ("w", "gate_up", "down")}


class Operator:
    """Defines an operator. Its kernel and its fake kernel take all arguments by name."""

    def __init__(
        self,
        name: str,
        tensors: str,
        options: str,
        kernel: Callable[..., torch.Tensor],
        tags: tuple[torch.Tag, ...] = (),
    ) -> None:
        """`tensors` lists their roles, with a `?` after each that may be None."""
        self.roles = [role.rstrip("?") for role in tensors.split()]
        self.optional_roles = [role for role in self.roles if f"{role}?" in tensors.split()]
        kinds = ["Tensor?" if role in self.optional_roles else "Tensor" for role in self.roles]
        positional = ", ".join(f"{kind} {role}" for kind, role in zip(kinds, self.roles))
        schema = f"{name}({positional}, *, {options}) -> Tensor"
        library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
        self.name, self.overload = name, getattr(torch.ops.crossgemm, name).default
        # The operator as an `autograd.Function`, which is the only form that `torch.func.grad` takes.
        self.as_function: Callable[..., torch.Tensor] = self.overload

        def run(*tensors: Any, **arguments: Any) -> torch.Tensor:
            arguments.update(zip(self.roles, tensors))
            for role, shape in SHAPES.items():
                if arguments.pop(shape, None) is not None:
                    arguments[role] = handles.resolve(arguments[role])
            was_in_kernel, thread.in_kernel = thread.in_kernel, True
            try:
                return kernel(**arguments)
            finally:
                thread.in_kernel = was_in_kernel

        def run_fake(*tensors: Any, **options: Any) -> torch.Tensor:
            return getattr(fakes, name)(**self.by_role(tensors), **options)

        library.impl(name, run, "CompositeExplicitAutograd")
        torch.library.register_fake(self.overload, run_fake, lib=library)

    def __call__(self, **arguments: Any) -> torch.Tensor:
        tensors = [arguments.pop(role, None) for role in self.roles]
        if not torch.compiler.is_dynamo_compiling() and is_func_differentiating():
            return self.as_function(*tensors, **arguments)
        return self.overload(*tensors, **arguments)

    def by_role(self, values: Any) -> dict[str, Any]:
        return dict(zip(self.roles, values))


def is_func_differentiating() -> bool:
    """Whether `torch.func.grad`, `vjp`, `jvp` or their like is running."""
    functorch = torch._C._functorch
    kinds = (functorch.TransformType.Grad, functorch.TransformType.Jvp)
    return any(level.key() in kinds for level in functorch.get_interpreter_stack() or ())


COMMON = (
    "ScalarType? out_dtype=None, str? precision=None, bool batch_invariant=False, "
    "str? backend=None, int? threads=None"
)
LAYER = (
    "SymInt[]? w_shape=None, str? activation=None, bool gated=False, bool interleaved=False, "
    + COMMON
)
EXTRAS = "bias? residual? a_scale? b_scale?"

# `c` is what beta scales: the old values of `out`. Inductor cannot pass an option named `kernel`.
matmul = Operator(
    "matmul",
    f"a b {EXTRAS} c?",
    f"Scalar alpha=1.0, Scalar beta=0.0, str? activation=None, str? kernel_name=None, {COMMON}",
    kernels.matmul,
)
linear = Operator("linear", f"x w {EXTRAS}", LAYER, _native.linear)
grouped_linear = Operator("grouped_linear", f"x w offsets {EXTRAS}", LAYER, _native.grouped_linear)
moe = Operator(
    "moe",
    "x gate_up down experts weights gate_up_bias? down_bias?",
    "SymInt[]? gate_up_shape=None, SymInt[]? down_shape=None, str? activation=None, "
    f"bool interleaved=False, {COMMON}",
    kernels.moe,
)
PRODUCTS = (matmul, linear, grouped_linear, moe)

# The two products of a backward pass that those above cannot express.
packed_input_gradient = Operator(
    "packed_input_gradient",
    "grad w offsets?",
    f"SymInt[] w_shape, {COMMON}",
    kernels.packed_input_gradient,
)
grouped_weight_gradient = Operator(
    "grouped_weight_gradient",
    "grad x offsets",
    COMMON,
    kernels.grouped_weight_gradient,
    # `torch.compile` leaves it out of its CUDA graphs, from PyTorch 2.8 on.
    tags=(torch.Tag.cudagraph_unsafe,) if hasattr(torch.Tag, "cudagraph_unsafe") else (),
)
