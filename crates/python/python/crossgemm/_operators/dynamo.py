"""Has `torch.compile` trace `calls` where a program calls the extension module."""

from typing import Any

import torch
import torch._inductor.config

from .. import _native
from . import calls


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def are_handles_constants() -> bool:
    """Whether the graph will hold its static inputs itself, as it does when it freezes them."""
    dynamo = torch._dynamo.config
    return bool(
        torch._inductor.config.freezing
        or getattr(dynamo, "prepare_freezing", False)
        or not getattr(dynamo, "inline_inbuilt_nn_modules", True)
    )


def substitute(name: str, first: str) -> None:
    native, traceable = getattr(_native, name), getattr(calls, name)

    def call(*args: Any, **kwargs: Any) -> Any:
        if not isinstance(args[0] if args else kwargs.get(first), torch.Tensor):
            # Another library's arrays are multiplied between two graphs.
            return torch.compiler.disable(native)(*args, **kwargs)
        for it in (*args, *kwargs.values()):
            if isinstance(it, _native.Weights) and are_handles_constants():
                # Dynamo guards an identity that is read, so other weights get another graph.
                id(it._handle)
        return traceable(*args, **kwargs)

    torch.compiler.substitute_in_graph(native)(call)


substitute("matmul", "a")
substitute("linear", "x")
substitute("grouped_linear", "x")
substitute("moe", "x")
