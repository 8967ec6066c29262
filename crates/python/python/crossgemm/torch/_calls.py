"""How a patched module calls crossgemm."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

import crossgemm

from .._libraries.for_torch import is_accelerated


def takes(x: Tensor) -> bool:
    """Whether crossgemm multiplies such a tensor. A module leaves others to its own `forward`."""
    return bool((x.is_cpu or is_accelerated(x)) and not x.is_nested and x.layout == torch.strided)


def place(x: Tensor) -> tuple[str | None, int | None]:
    """The `backend` and `threads` that keep a product where PyTorch would compute it."""
    if not x.is_cpu:
        return None, None
    return "cpu", None if is_compiling() else torch.get_num_threads()


@dataclass(frozen=True)
class Options:
    """What `patch` passes on to every product."""

    precision: Any = None
    batch_invariant: bool = False

    def linear(
        self, x: Tensor, w: Any, bias: Tensor | None, activation: Any = None, gated: bool = False
    ) -> Tensor:
        backend, threads = place(x)
        return crossgemm.linear(
            x,
            w,
            bias,
            activation=activation,
            gated=gated,
            precision=self.precision,
            batch_invariant=self.batch_invariant,
            backend=backend,
            threads=threads,
        )

    def moe(self, x: Tensor, *operands: Any, **options: Any) -> Tensor:
        backend, threads = place(x)
        return crossgemm.moe(
            x,
            *operands,
            **options,
            precision=self.precision,
            batch_invariant=self.batch_invariant,
            backend=backend,
            threads=threads,
        )
