"""`matmul`, `linear`, `grouped_linear` and `moe` as PyTorch's operators, in `torch.ops.crossgemm`.

It is imported as soon as PyTorch is. A call reaches an operator through `calls`, in one of two ways:
the extension module hands over what PyTorch must see, or `torch.compile` traces `calls` in its place.
"""

from .._import_hook import import_after
from .._libraries.for_torch import HAS_OPERATORS

if HAS_OPERATORS:
    from . import autocast, batching, definitions, gradients  # noqa: F401

    # Dynamo, the tracer of `torch.compile`, takes a second to import.
    import_after("torch._dynamo", f"{__name__}.dynamo")
