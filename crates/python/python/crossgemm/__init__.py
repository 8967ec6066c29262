"""Fast matrix multiplication on whatever the node has: an NVIDIA GPU, an Ascend NPU or the CPU.

>>> import numpy as np
>>> import crossgemm
>>> crossgemm.matmul(np.array([[1.0, 2.0], [3.0, 4.0]]), np.array([1.0, 1.0]))
array([3., 7.])
"""

from types import ModuleType as _ModuleType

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


def __getattr__(name: str) -> _ModuleType:
    """`crossgemm.torch` imports PyTorch, so it waits for its first use."""
    from importlib.util import find_spec

    if name != "torch" or find_spec(".torch", __name__) is None:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from importlib import import_module

    return import_module(".torch", __name__)


_import_after("torch", f"{__name__}._operators")
