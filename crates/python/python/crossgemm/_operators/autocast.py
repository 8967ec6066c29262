"""Under `torch.autocast`, the operators multiply in its type, as `torch.matmul` does."""

from functools import partial
from typing import Any

import torch

from .definitions import PRODUCTS, Operator, library

# Biases and routing weights are read in any of the three types, so they stay as they are.
MULTIPLIED = ("a", "b", "x", "w", "gate_up", "down")


def is_castable(tensor: torch.Tensor) -> bool:
    return tensor.dtype in (torch.float16, torch.bfloat16, torch.float32)


def cast(operator: Operator, device: str | None, *tensors: Any, **options: Any) -> torch.Tensor:
    # An extension, such as torch_npu, names its device only when it is imported.
    device = device or torch._C._get_privateuse1_backend_name()
    given, dtype = operator.by_role(tensors), torch.get_autocast_dtype(device)
    inputs = [it for role, it in given.items() if role in MULTIPLIED and it.is_floating_point()]
    if (
        tensors[0].device.type == device
        and inputs
        and all(map(is_castable, inputs))
        and options.get("out_dtype") is None
        and options.get("precision") != "reproducible"
    ):
        for role, it in given.items():
            if role in MULTIPLIED and it.is_floating_point():
                given[role] = it.to(dtype)
        # A residual in f32 stays in f32, as it does when it is added apart.
        if (residual := given.get("residual")) is not None and residual.dtype != dtype:
            options["out_dtype"] = torch.promote_types(dtype, residual.dtype)
    with torch.autocast(device, enabled=False):
        return operator.overload(*given.values(), **options)


for product in PRODUCTS:
    library.impl(product.name, partial(cast, product, "cpu"), "AutocastCPU")
    library.impl(product.name, partial(cast, product, "cuda"), "AutocastCUDA")
    library.impl(product.name, partial(cast, product, None), "AutocastPrivateUse1")
