"""CuPy's arrays. CuPy works on its current device, so each operation selects that of its array."""

from typing import Any

import cupy

from .base import Library, numpy_type
from .meaning import check_meaning


class CuPy(Library):
    array_type, name = cupy.ndarray, "cupy.ndarray"

    def adopt(self, array: Any, role: str) -> Any:
        check_meaning(array, role, cupy.ndarray)
        if not isinstance(array, cupy.ndarray):
            raise self.stranger(array, role)
        return array

    def stream(self, ordinal: int) -> int:
        with cupy.cuda.Device(ordinal):
            return int(cupy.cuda.get_current_stream().ptr)

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str | None) -> Any:
        with like.device:
            return cupy.empty(shape, like.dtype if dtype is None else numpy_type(dtype))

    def convert(self, array: Any, dtype: str) -> Any:
        with array.device:
            return array.astype(numpy_type(dtype), copy=False)

    def copy(self, array: Any) -> Any:
        with array.device:
            return array.copy()

    def assign(self, out: Any, result: Any) -> None:
        with out.device:
            out[...] = result

    def to_host(self, array: Any) -> Any:
        with array.device:
            return array.get()
