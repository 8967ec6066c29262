"""Fast matrix multiplication on whatever the node has: an NVIDIA GPU, an Ascend NPU or the CPU.

>>> import numpy as np
>>> import crossgemm
>>> crossgemm.matmul(np.array([[1.0, 2.0], [3.0, 4.0]]), np.array([1.0, 1.0]))
array([3., 7.])
"""

import importlib as _importlib
import typing as _typing

from ._import_hook import import_after as _import_after
from ._native import (
    Weights,
    __version__,
    devices,
    grouped_linear,
    linear,
    load,
    matmul,
    moe,
    pack,
    warm,
)

__all__ = [
    "Weights",
    "__version__",
    "devices",
    "grouped_linear",
    "linear",
    "load",
    "matmul",
    "moe",
    "pack",
    "warm",
]

if _typing.TYPE_CHECKING:
    from . import torch as torch
else:

    def __getattr__(name: str) -> object:
        """`crossgemm.torch` imports PyTorch, so it waits for its first use."""
        if name != "torch":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return _importlib.import_module(".torch", __name__)


_import_after("torch", f"{__name__}._operators")
