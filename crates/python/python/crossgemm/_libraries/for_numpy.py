"""NumPy's arrays, and whatever else in host memory NumPy can make one of."""

import re
from typing import Any

import numpy as np

from .base import Library, loaded_class, numpy_type, owner
from .labels import Label
from .meaning import check_meaning

# DLPack's device types for ordinary and pinned host memory.
HOST_MEMORY = (1, 3)
# NumPy's limit on axes, which also ends the search in a list that holds itself.
MAX_AXES = 64


class NumPy(Library):
    array_type, name = np.ndarray, "numpy.ndarray"

    def adopt(self, array: Any, role: str) -> Any:
        if type(array) is np.ndarray:
            return array
        if owner(type(array)) != "numpy":
            raise self.stranger(array, role)
        if isinstance(array, loaded_class("xarray", "DataArray")):
            array = array.variable
        if isinstance(array, loaded_class("xarray", "Variable")):
            return self.adopt(array.data, role)
        if isinstance(array, loaded_class("dask.array", "Array")):
            return self.adopt(array.compute(), role)
        check_items(array, role, MAX_AXES)
        if not isinstance(array, np.ndarray) and hasattr(array, "__dlpack_device__"):
            if array.__dlpack_device__()[0] not in HOST_MEMORY:
                raise TypeError(
                    f"{role} is in device memory, but belongs to neither PyTorch nor CuPy; pass "
                    "it through torch.from_dlpack or cupy.from_dlpack"
                )
            if not hasattr(array, "__array__"):
                return np.from_dlpack(array)
        # An object may turn into a masked array or a quantity only now.
        converted = np.asanyarray(array)
        if converted is not array:
            check_meaning(converted, role, np.ndarray)
        return np.asarray(converted)

    def adopt_output(self, out: Any) -> Any:
        if not super().adopt_output(out).flags.writeable:
            raise ValueError("out is read-only")
        return out

    def labels(self, array: Any) -> list[Label]:
        if isinstance(
            array, (loaded_class("pandas", "DataFrame"), loaded_class("pandas", "Series"))
        ):
            return [Label(positions=index) for index in array.axes]
        if isinstance(
            array, (loaded_class("xarray", "DataArray"), loaded_class("xarray", "Variable"))
        ):
            indexes = getattr(array, "indexes", {})
            # xarray calls an axis dim_0 or the like if nobody has named it.
            return [
                Label(None if re.fullmatch(r"dim_\d+", str(name)) else name, indexes.get(name))
                for name in array.dims
            ]
        return []

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str | None) -> Any:
        return np.empty(shape, like.dtype if dtype is None else numpy_type(dtype))

    def convert(self, array: Any, dtype: str) -> Any:
        return array.astype(numpy_type(dtype), copy=False)

    def copy(self, array: Any) -> Any:
        return np.array(array, array.dtype.newbyteorder("="))

    def assign(self, out: Any, result: Any) -> None:
        np.asarray(out)[...] = result


def check_items(array: Any, role: str, depth: int) -> None:
    """`check_meaning` on an array, or on the items of nested lists, which NumPy would strip."""
    if not isinstance(array, list | tuple):
        check_meaning(array, role, np.ndarray)
    elif depth == 0:
        raise ValueError(f"{role} is nested more than {MAX_AXES} deep")
    elif not all(
        issubclass(kind, float | int | complex | np.number) for kind in set(map(type, array))
    ):
        for item in array:
            check_items(item, role, depth - 1)
