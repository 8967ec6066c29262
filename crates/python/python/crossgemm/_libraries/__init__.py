"""What the extension module needs from each array library.

PyTorch and CuPy are imported only once one of their arrays has been passed.
"""

from functools import cache

from .base import Library, output_type, owner

__all__ = ["library_of", "output_type"]


@cache
def library_of(kind: type) -> Library:
    """The library that handles arrays of this type."""
    return library_named(owner(kind))


@cache
def library_named(name: str) -> Library:
    if name == "torch":
        from .for_torch import PyTorch

        return PyTorch()
    if name == "cupy":
        from .for_cupy import CuPy

        return CuPy()
    from .for_numpy import NumPy

    return NumPy()
