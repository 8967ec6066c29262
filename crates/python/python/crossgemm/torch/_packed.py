"""A module's quantised weight, and the tensor that stands for it."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

import crossgemm

INT4_GROUP = 128


class Packed:
    """`crossgemm.Weights` that follow a module's `.to()`.

    `read` makes them anew on a device, if they come from a file.
    """

    def __init__(
        self,
        weights: crossgemm.Weights,
        dtype: torch.dtype,
        read: Callable[[torch.device], crossgemm.Weights] | None = None,
    ) -> None:
        self.weights, self.dtype, self.read = weights, dtype, read

    def __deepcopy__(self, memo: Any) -> "Packed":
        # Weights never change, so copies share them.
        return copy.copy(self)

    @property
    def device(self) -> torch.device:
        backend, ordinal = self.weights.device.split(":")
        kind = "npu" if backend.startswith("ascend") else backend
        return torch.device("cpu" if kind == "cpu" else f"{kind}:{ordinal}")

    def follow(self, convert: Callable[[Tensor], Tensor]) -> None:
        """Takes the device and the activations' type that `convert` would give to a parameter."""
        sample = convert(torch.empty(0, dtype=self.dtype, device=self.device))
        if sample.device != self.device:
            self.weights = self.on(sample.device)
        self.dtype = sample.dtype

    def on(self, device: torch.device) -> crossgemm.Weights:
        if self.read is not None:
            return self.read(device)
        # A device gives back values and not codes, so the values are quantised again.
        values, format = torch.from_numpy(self.weights.dequantize()), self.weights.format
        for matrix in values.view(-1, *values.shape[-2:]) if format == "int4" else ():
            for groups in matrix.split(INT4_GROUP, dim=1):
                restore_range(groups)
        return crossgemm.pack(values, format, device)


def restore_range(groups: Tensor) -> None:
    """Moves each row of decoded int4 values so that it is quantised to the same scale and codes.

    The scale is a fifteenth of a group's range, rounded up. The codes span 15 steps or, rarely, 14.
    Those of 14 get almost half a step more at each end, and all then shrink by a hair.
    """
    (least, lowest), (most, highest) = groups.min(1, keepdim=True), groups.max(1, keepdim=True)
    span = most.clamp(min=0) - least.clamp(max=0)
    steps = 15 * groups / span
    is_short = ((steps - steps.round()).abs() > 0.01).any(1, keepdim=True)
    margin = is_short * span / 14 * 0.4999
    groups.scatter_add_(1, lowest, -margin).scatter_add_(1, highest, margin).mul_(1 - 1e-5)


class Decoded(Tensor):
    """Rows of a quantised weight, for code that reads a layer's `weight` itself.

    It has a shape, a type and a device but no memory. Each operation on it decodes the values.
    """

    packed: Packed
    rows: slice
    transposed: bool

    def __new__(cls, packed: Packed, rows: slice, transposed: bool) -> "Decoded":
        shape = torch.empty(packed.weights.shape, device="meta")[rows]
        self: Decoded = Tensor._make_wrapper_subclass(
            cls, (shape.mT if transposed else shape).shape, dtype=packed.dtype, device=packed.device
        )
        self.packed, self.rows, self.transposed = packed, rows, transposed
        return self

    def decode(self) -> Tensor:
        values = torch.from_numpy(self.packed.weights.dequantize())[self.rows]
        values = values.mT if self.transposed else values
        return values.to(self.device, self.dtype, copy=True, memory_format=torch.contiguous_format)

    def __repr__(self) -> str:
        return f"<{self.packed.weights.format} weight of {tuple(self.shape)} on {self.device}>"

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        if name in ("data_ptr", "untyped_storage", "storage"):
            raise RuntimeError("a quantised weight has no storage; clone() it to get its values")
        if name in ("__setitem__", "__set__") and isinstance(args[0], cls):
            raise frozen()
        if name in ("__reduce_ex__", "__deepcopy__", "numpy", "tolist"):
            return function(args[0].decode(), *args[1:], **kwargs or {})
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        if operator is torch.ops.aten.detach.default:
            return cls(args[0].packed, args[0].rows, args[0].transposed)
        if operator._schema.is_mutable and isinstance((kwargs or {}).get("out", args[0]), cls):
            raise frozen()
        args, kwargs = tree_map_only(cls, cls.decode, (args, kwargs or {}))
        return operator(*args, **kwargs)


def frozen() -> RuntimeError:
    return RuntimeError("a quantised weight is frozen; change the model before it is quantised")
