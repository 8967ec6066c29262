"""Fast matrix multiplication on whatever the node has: an NVIDIA GPU, an Ascend NPU or the CPU.

>>> import numpy as np
>>> import crossgemm
>>> crossgemm.matmul(np.array([[1.0, 2.0], [3.0, 4.0]]), np.array([1.0, 1.0]))
array([3., 7.])
"""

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
