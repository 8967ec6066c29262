"""Refuses arrays in NumPy's style whose numbers do not tell all: masks, units, subclasses."""

import sys
from inspect import ismethod
from typing import Any

import numpy as np

from .base import kind_of, loaded_class
from .subclasses import acts_as, are_close, bypassed, overridden, trials

# How astropy, pint, unyt and quantities print the unit of plain numbers.
NO_UNIT = ("", "dimensionless", "(dimensionless)", "1.0 dimensionless")
# Subclasses of these packages have arithmetic of their own only for the sake of masks and units.
UNDERSTOOD = ("astropy", "numpy", "quantities", "unyt")


def declared(array: Any, name: str) -> Any:
    """An attribute, unless it is only one of the columns that a table offers as attributes."""
    is_declared = hasattr(type(array), name) or name in getattr(array, "__dict__", ())
    return getattr(array, name, None) if is_declared else None


def check_meaning(array: Any, role: str, base: type) -> None:
    """Refuses an array unless its numbers are all that counts. `base` is the plain array type."""
    kind = type(array)
    if kind is base:
        return
    if isinstance(array, loaded_class("crossgemm", "Weights")):
        raise TypeError(f"{role} cannot be packed weights; only the w of crossgemm.linear can")
    if isinstance(array, loaded_class("jax.core", "Tracer")):
        raise TypeError(f"{role} is a JAX tracer, which has no values; use jax.pure_callback")
    if hasattr(kind, "todense"):
        raise TypeError(f"{role} is a sparse {kind_of(array)}; make it dense with todense()")
    mask = declared(array, "mask")
    is_mask = isinstance(mask, (base, np.bool_, bool))
    if is_mask and np.any(mask):
        raise ValueError(
            f"{role} has masked elements, and crossgemm would ignore the mask; "
            + ("unmask them" if role == "out" else "fill them first, as with filled(0)")
        )
    # pint-pandas keeps the unit in the element type.
    units = [declared(array, "unit"), declared(array, "units")]
    for unit in (*units, getattr(declared(array, "dtype"), "units", None)):
        # A mere string, as a netCDF variable has, takes no part in arithmetic.
        if not isinstance(unit, str | None) and not ismethod(unit) and str(unit) not in NO_UNIT:
            raise TypeError(
                f"{role} has the unit {unit}, which crossgemm would drop; pass its numbers "
                "(value or magnitude) and give the result its unit"
            )
    if isinstance(array, base) and kind.__module__.partition(".")[0] not in UNDERSTOOD:
        hook = overridden(array, base, ["__array_ufunc__"])
        if hook and not acts_as_plain(array, base):
            raise bypassed(role, kind_of(array), hook, f"view({base.__module__}.ndarray)")


def acts_as_plain(array: Any, base: Any) -> bool:
    library = sys.modules[base.__module__]
    plain = base.view(array, type=base)

    def vector(length: int) -> Any:
        return (library.arange(length) % 3 + 1).astype(plain.dtype)

    def agree(found: Any, expected: Any) -> bool:
        # bfloat16 is not one of NumPy's floats.
        epsilon = np.finfo(expected.dtype).eps if expected.dtype.kind in "fc" else 2**-7
        found, expected = (library.asarray(it, "c16") for it in (found, expected))
        return are_close(found, expected, float(epsilon), library)

    with np.errstate(all="ignore"):
        return acts_as(array, plain, trials(plain.shape, vector, library.matmul), agree)
