from collections.abc import Mapping
from os import PathLike
from typing import (
    Any,
    Literal,
    Protocol,
    TypeAlias,
    TypedDict,
    TypeVar,
    final,
    overload,
    type_check_only,
)

import numpy as np
from numpy.typing import ArrayLike, NDArray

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
__version__: str

@type_check_only
class _Tensor(Protocol):
    """A `torch.Tensor` or a `cupy.ndarray`, named so that neither library need be installed."""

    @property
    def __cuda_array_interface__(self) -> Any: ...

@type_check_only
class _Device(TypedDict):
    name: str
    backend: str
    origin: Literal["built-in", "plugin"]
    facts: dict[str, str | int | float | bool]
    kernels: list[str]

_Out = TypeVar("_Out", bound=NDArray[Any] | _Tensor)
_Kind = TypeVar("_Kind", bound=_Tensor)
_Precision: TypeAlias = Literal["native", "tf32", "int8", "fp8", "reproducible"]
_Activation: TypeAlias = Literal["none", "relu", "gelu", "gelu_tanh", "silu", "swiglu_oai"]

@overload
def matmul(
    a: ArrayLike | _Tensor,
    b: ArrayLike | _Tensor,
    out: _Out,
    backend: str | None = None,
    precision: _Precision | None = None,
    *,
    out_dtype: object = None,
    alpha: complex = 1.0,
    beta: complex = 0.0,
    bias: ArrayLike | _Tensor | None = None,
    activation: _Activation | None = None,
    residual: ArrayLike | _Tensor | None = None,
    batch_invariant: bool = False,
    threads: int | None = None,
    kernel: str | None = None,
    a_scale: ArrayLike | _Tensor | None = None,
    b_scale: ArrayLike | _Tensor | None = None,
) -> _Out: ...
@overload
def matmul(
    a: _Kind,
    b: _Tensor,
    out: None = None,
    backend: str | None = None,
    precision: _Precision | None = None,
    *,
    out_dtype: object = None,
    alpha: complex = 1.0,
    beta: complex = 0.0,
    bias: _Tensor | None = None,
    activation: _Activation | None = None,
    residual: _Tensor | None = None,
    batch_invariant: bool = False,
    threads: int | None = None,
    kernel: str | None = None,
    a_scale: ArrayLike | _Tensor | None = None,
    b_scale: ArrayLike | _Tensor | None = None,
) -> _Kind: ...
@overload
def matmul(
    a: ArrayLike,
    b: ArrayLike,
    out: None = None,
    backend: str | None = None,
    precision: _Precision | None = None,
    *,
    out_dtype: object = None,
    alpha: complex = 1.0,
    beta: complex = 0.0,
    bias: ArrayLike | None = None,
    activation: _Activation | None = None,
    residual: ArrayLike | None = None,
    batch_invariant: bool = False,
    threads: int | None = None,
    kernel: str | None = None,
    a_scale: ArrayLike | _Tensor | None = None,
    b_scale: ArrayLike | _Tensor | None = None,
) -> Any: ...

@final
class Weights:
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def format(self) -> str: ...
    @property
    def device(self) -> str: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def _dtype(self) -> str | None: ...
    @property
    def _handle(self) -> Any: ...
    def _decode_rows(self, first: int, values: NDArray[np.float32]) -> None: ...
    def dequantize(self) -> NDArray[np.float32]: ...

def load(
    path: str | PathLike[str] | Mapping[str, Any],
    name: str,
    device: object = "cpu",
    *,
    config: object = None,
) -> Weights: ...
def _contents(path: str | PathLike[str]) -> tuple[dict[str, tuple[str, list[int]]], list[str]]: ...
def _share_openmp() -> bool: ...
def _load_joined(
    path: str | PathLike[str], parts: list[tuple[str, list[int] | None]], device: object
) -> Weights: ...
def pack(
    weight: ArrayLike | _Tensor, format: str | None = None, device: object = None
) -> Weights: ...
@overload
def linear(
    x: ArrayLike | _Tensor,
    w: ArrayLike | _Tensor | Weights,
    bias: ArrayLike | _Tensor | None = None,
    *,
    activation: _Activation | None = None,
    gated: bool = False,
    residual: ArrayLike | _Tensor | None = None,
    precision: _Precision | None = None,
    batch_invariant: bool = False,
    out: _Out,
    out_dtype: object = None,
    backend: str | None = None,
    threads: int | None = None,
    interleaved: bool = False,
    a_scale: ArrayLike | _Tensor | None = None,
    b_scale: ArrayLike | _Tensor | None = None,
) -> _Out: ...
@overload
def linear(
    x: _Kind,
    w: _Tensor | Weights,
    bias: _Tensor | None = None,
    *,
    activation: _Activation | None = None,
    gated: bool = False,
    residual: _Tensor | None = None,
    precision: _Precision | None = None,
    batch_invariant: bool = False,
    out: None = None,
    out_dtype: object = None,
    backend: str | None = None,
    threads: int | None = None,
    interleaved: bool = False,
    a_scale: ArrayLike | _Tensor | None = None,
    b_scale: ArrayLike | _Tensor | None = None,
) -> _Kind: ...
@overload
def linear(
    x: ArrayLike,
    w: ArrayLike | Weights,
    bias: ArrayLike | None = None,
    *,
    activation: _Activation | None = None,
    gated: bool = False,
    residual: ArrayLike | None = None,
    precision: _Precision | None = None,
    batch_invariant: bool = False,
    out: None = None,
    out_dtype: object = None,
    backend: str | None = None,
    threads: int | None = None,
    interleaved: bool = False,
    a_scale: ArrayLike | _Tensor | None = None,
    b_scale: ArrayLike | _Tensor | None = None,
) -> Any: ...
def grouped_linear(
    x: ArrayLike | _Tensor,
    w: ArrayLike | _Tensor | Weights,
    offsets: ArrayLike | _Tensor,
    bias: ArrayLike | _Tensor | None = None,
    *,
    activation: _Activation | None = None,
    gated: bool = False,
    residual: ArrayLike | _Tensor | None = None,
    precision: _Precision | None = None,
    batch_invariant: bool = False,
    out: NDArray[Any] | _Tensor | None = None,
    out_dtype: object = None,
    backend: str | None = None,
    threads: int | None = None,
    interleaved: bool = False,
    a_scale: ArrayLike | _Tensor | None = None,
    b_scale: ArrayLike | _Tensor | None = None,
) -> Any: ...
def moe(
    x: ArrayLike | _Tensor,
    gate_up: ArrayLike | _Tensor | Weights,
    down: ArrayLike | _Tensor | Weights,
    experts: ArrayLike | _Tensor,
    weights: ArrayLike | _Tensor,
    activation: _Activation | None = "silu",
    *,
    interleaved: bool = False,
    gate_up_bias: ArrayLike | _Tensor | None = None,
    down_bias: ArrayLike | _Tensor | None = None,
    precision: _Precision | None = None,
    batch_invariant: bool = False,
    out: NDArray[Any] | _Tensor | None = None,
    backend: str | None = None,
    threads: int | None = None,
) -> Any: ...
def warm(backend: str | None = None) -> None: ...
def devices() -> list[_Device]: ...
