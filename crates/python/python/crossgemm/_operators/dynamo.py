"""Has `torch.compile` trace `calls` where a program calls the extension module."""

from typing import Any

import torch

from .. import _native
from . import calls


def substitute(name: str, first: str) -> None:
    native, traceable = getattr(_native, name), getattr(calls, name)

    def call(*args: Any, **kwargs: Any) -> Any:
        if isinstance(args[0] if args else kwargs.get(first), torch.Tensor):
            return traceable(*args, **kwargs)
        # Another library's arrays are multiplied between two graphs.
        return torch.compiler.disable(native)(*args, **kwargs)

    torch.compiler.substitute_in_graph(native)(call)


substitute("matmul", "a")
substitute("linear", "x")
substitute("grouped_linear", "x")
substitute("moe", "x")
