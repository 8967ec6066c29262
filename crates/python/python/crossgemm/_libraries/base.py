"""What all array libraries have in common."""

import sys
from abc import ABC, abstractmethod
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from .labels import Label, check_labels

# crossgemm's names of the element types, and those that the three libraries share.
DTYPES = {
    "f16": "float16",
    "bf16": "bfloat16",
    "f32": "float32",
    "f64": "float64",
    "c64": "complex64",
    "c128": "complex128",
    "i8": "int8",
    "i32": "int32",
    "f8e4m3": "float8_e4m3fn",
    "f8e5m2": "float8_e5m2",
}
FP8 = ("f8e4m3", "f8e5m2")


class NeedsOperator(RuntimeError):
    """PyTorch must see the call. The extension module catches this, and asks for `call_operator`."""


class Prepared(NamedTuple):
    """The arrays of a call by role, each holding its values in its memory and nothing more."""

    arrays: dict[str, Any]
    # The type to compute the result in; None leaves it to the inputs and `out`.
    dtype: str | None
    # The type that the result is then rounded to, if that is another.
    rounded: str | None = None
    # The inputs that stand for the conjugates of their elements.
    conjugated: tuple[str, ...] = ()


class Library(ABC):
    """The operations on one library's arrays. Element types go by crossgemm's names."""

    array_type: type
    name: str

    def prepare(self, given: dict[str, Any], dtype: str | None, reproducible: bool) -> Prepared:
        """Takes or refuses the arrays of a call that is not plain. `dtype` is its `out_dtype`."""
        arrays = {
            role: self.adopt_output(array) if role == "out" else self.adopt(array, role)
            for role, array in given.items()
        }
        if labels := {role: it for role, array in given.items() if (it := self.labels(array))}:
            left = arrays[inputs(arrays)[0]]
            check_labels(labels, left.ndim, arrays["b"].ndim if "b" in arrays else 2)
        are_fp8 = all(is_fp8(arrays[role].dtype) for role in inputs(arrays))
        if len(inputs(arrays)) == 1 or are_fp8:
            return Prepared(arrays, dtype)
        return self.promote(arrays, dtype, reproducible)

    @abstractmethod
    def adopt(self, array: Any, role: str) -> Any:
        """An input as an array of this library whose memory holds its values."""

    def call_operator(
        self, name: str, first: Any, others: dict[str, Any], reason: NeedsOperator
    ) -> Any:
        """Makes a call of the function `name` again, through its PyTorch operator."""
        raise RuntimeError(f"{reason}, but the inputs are not PyTorch's; detach it")

    def numbers(self, given: Any, role: str, like: Any, dtype: str) -> Any:
        """Scales as f32, or indices as i32, for a call whose first array is `like`."""
        from . import library_of

        kind: type = type(given)
        own = library_of(kind)
        array = own.adopt(given, role)
        name = str(array.dtype).removeprefix("torch.")
        if own is not self and own.is_on_device(array):
            raise self.stranger(given, role)
        if dtype == "f32":
            if not name.startswith(("float", "bfloat", "int", "uint")):
                raise TypeError(f"{role} must hold real numbers, not {name}")
            # A number goes to the inputs' device, so that the call need not wait.
            is_number = array.ndim == 0 and not own.is_on_device(array)
            return self.full(like, float(array)) if is_number else own.convert(array, dtype)
        if not name.startswith(("int", "uint")) and 0 not in array.shape:
            raise TypeError(f"{role} must hold integers, not {name}")
        if name == "int64" and own.is_on_device(array) and array.ndim and 0 not in array.shape:
            return own.low_words(array)
        if name in ("int64", "uint32", "uint64"):
            # One that is too large must stay wrong.
            array = array.clip(None if name[0] == "u" else -(2**31), 2**31 - 1)
        return own.convert(array, dtype)

    def is_on_device(self, array: Any) -> bool:
        """Whether it is in the memory of a GPU or an NPU."""
        return not isinstance(array, np.ndarray)

    def low_words(self, array: Any) -> Any:
        """The low 32 bits of each int64, with no copy if they are contiguous."""
        return array.astype(array.dtype, order="C", copy=False).view("int32")[..., ::2]

    def full(self, like: Any, value: float) -> Any:
        """One f32 beside `like`."""
        array = self.empty(like, (), "f32")
        array[...] = value
        return array

    def adopt_output(self, out: Any) -> Any:
        """Refuses what cannot be `out`, and notes that it is about to change."""
        if not isinstance(out, self.array_type):
            raise self.stranger(out, "out")
        self.adopt(out, "out")
        return out

    def adopt_weight(self, weight: Any) -> Any:
        """The same for a weight that is about to be packed."""
        return self.adopt(weight, "weight")

    def labels(self, array: Any) -> list[Label]:
        """The label of each axis, or nothing."""
        return []

    def promote(self, arrays: dict[str, Any], dtype: str | None, reproducible: bool) -> Prepared:
        """Brings both inputs to one type that holds the elements of both."""
        a, b = inputs(arrays)
        common = common_type(arrays[a].dtype, arrays[b].dtype)
        arrays[a], arrays[b] = self.convert(arrays[a], common), self.convert(arrays[b], common)
        return Prepared(arrays, dtype)

    def export(self, array: Any, role: str) -> object:
        """A DLPack capsule, made without waiting for any stream."""
        return array.__dlpack__(stream=-1)

    def stream(self, ordinal: int) -> int:
        """The current stream of a GPU."""
        return 0

    @abstractmethod
    def empty(self, like: Any, shape: tuple[int, ...], dtype: str | None) -> Any:
        """A new array beside `like`, of its type if `dtype` is None."""

    @abstractmethod
    def convert(self, array: Any, dtype: str) -> Any:
        """The array with each element rounded once to `dtype`; itself if it has that type."""

    @abstractmethod
    def copy(self, array: Any) -> Any:
        """A dense, aligned copy in the machine's byte order."""

    @abstractmethod
    def assign(self, out: Any, result: Any) -> None:
        """Copies `result` into `out`."""

    def to_host(self, array: Any) -> Any:
        """A copy in host memory, of this library or NumPy's."""
        return array

    def stranger(self, array: object, role: str) -> TypeError:
        like = {"b": " like a", "w": " like x"}.get(role, "")
        return TypeError(f"{role} must be a {self.name}{like}, not {kind_of(array)}")


def inputs(arrays: dict[str, Any]) -> list[str]:
    """The roles that are multiplied. Packed weights are not among a call's arrays."""
    return [role for role in arrays if role in ("a", "b", "x", "w")]


@cache
def is_fp8(dtype: Any) -> bool:
    return str(dtype).endswith(tuple(DTYPES[name] for name in FP8))


def kind_of(array: object) -> str:
    return f"{type(array).__module__}.{type(array).__name__}".removeprefix("builtins.")


def loaded_class(module: str, name: str) -> Any:
    """A class for `isinstance`, or no class at all if nobody has imported its module."""
    return getattr(sys.modules.get(module), name, ())


def owner(kind: type) -> str:
    """The library whose arrays have this type. NumPy takes all that the others do not."""
    for module, name in (("torch", "Tensor"), ("cupy", "ndarray")):
        if issubclass(kind, loaded_class(module, name)):
            return module
    return "numpy"


@cache
def common_type(a: Any, b: Any) -> str:
    """The type to multiply two of NumPy's types in. It is cached, as NumPy is slow to name one."""
    try:
        common = np.result_type(a, b)
    except TypeError:
        # NumPy has no rule for bfloat16 with float16, and in some releases with integers.
        common = np.result_type(*("f4" if own.name == "bfloat16" else own for own in (a, b)))
    return multipliable(common, a, b)


def multipliable(common: Any, a: Any, b: Any) -> str:
    """crossgemm's name for what the types `a` and `b` have in `common`."""
    name = short_name(common)
    if name in ("c64", "c128") and not all(short_name(it) in ("c64", "c128") for it in (a, b)):
        raise TypeError(f"cannot multiply {a} by {b}; convert both to complex64 or complex128")
    if name is None or name in ("i32", *FP8):
        raise TypeError(
            f"cannot multiply {a} by {b}; convert them to float16, bfloat16, "
            "float32, float64, complex64, complex128 or int8"
        )
    return name


def numpy_type(dtype: str) -> Any:
    if dtype not in ("bf16", *FP8):
        return DTYPES[dtype]
    try:
        import ml_dtypes
    except ImportError as error:
        message = f"NumPy has no {DTYPES[dtype]} of its own; `pip install ml_dtypes`"
        raise TypeError(message) from error
    return getattr(ml_dtypes, DTYPES[dtype])


def short_name(dtype: Any) -> str | None:
    """crossgemm's name for a type of any library, or None if it has no such type."""
    name = str(dtype).removeprefix("torch.")
    if name not in DTYPES and name not in DTYPES.values() and not str(dtype).startswith("torch."):
        name = np.dtype(dtype).name
    return next((short for short, full in DTYPES.items() if name in (short, full)), None)


def output_type(dtype: Any) -> str:
    """crossgemm's name for an `out_dtype`."""
    if (name := short_name(dtype)) is None:
        raise TypeError(
            f"out_dtype is {dtype}; use float16, bfloat16, float32, float64, complex64, "
            "complex128 or int32"
        )
    return name
