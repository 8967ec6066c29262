"""Patching a module by giving it a subclass of its own class.

The module stays the same object, with its parameters and hooks, so whatever refers to it or asks
`isinstance` about it goes on working.
"""

import inspect
from functools import cache
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module


class Patched(nn.Module):
    """The base of the mixins, each of which has a `forward` that takes the place of a module's."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # pickle cannot find a class that was made at run time.
        return blank, type(self).__bases__, *super().__reduce_ex__(protocol)[2:]


@cache
def subclass(mixin: Any, original: Any) -> Any:
    # Transformers knows modules by their classes' names, and arguments by `forward`'s signature.
    names = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    own = mixin.forward
    forward = type(own)(own.__code__, own.__globals__, "forward", None, own.__closure__)
    forward.__signature__ = inspect.signature(original.forward)
    return type(original.__name__, (mixin, original), {**names, "forward": forward})


def blank(mixin: Any, original: Any) -> Any:
    return object.__new__(subclass(mixin, original))


def original_class(module: nn.Module) -> Any:
    """The class that it had before it was patched."""
    first, *others = type(module).__bases__
    return others[0] if issubclass(first, Patched) and others else type(module)


def become(module: nn.Module, mixin: Any, **attributes: Any) -> None:
    patched = subclass(mixin, original_class(module))
    vars(module).update(attributes)
    module.__class__ = patched


def is_wrapped(module: nn.Module) -> bool:
    """Whether something has replaced this one module's `forward`, as offloading does."""
    return "forward" in module.__dict__


def is_watched(module: nn.Module) -> bool:
    """Whether anything would notice if the module were not called."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or is_wrapped(module)
    )
