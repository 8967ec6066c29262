"""A caller's own tensors as a checkpoint would store them."""

import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from .base import owner

# From NumPy's and PyTorch's names of types to those of safetensors.
TYPES = {"bfloat16": "BF16", "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"}
TYPES |= {"float8_e8m0fnu": "F8_E8M0", "bool": "BOOL"}
TYPES |= {f"float{bits}": f"F{bits}" for bits in (16, 32, 64)}
TYPES |= {f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)}
TYPES |= {f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)}

Stored = tuple[str, str, tuple[int, ...], Any]


def stored(name: str, array: Any) -> Stored:
    """The name, the type, the shape, and the bytes as an array of NumPy's."""
    library = owner(type(array))
    if library == "torch":
        import torch

        dtype, shape = str(array.dtype).removeprefix("torch."), tuple(array.shape)
        flat = array.detach().cpu().resolve_neg().contiguous().reshape(-1).view(torch.uint8).numpy()
    else:
        array = np.asarray(array.get() if library == "cupy" else array)
        if not array.dtype.isnative:
            array = array.astype(array.dtype.newbyteorder("="))
        dtype, shape, flat = array.dtype.name, array.shape, array.ravel()
    if dtype not in TYPES:
        raise TypeError(f"{name} holds {dtype}, which no format has")
    return name, TYPES[dtype], shape, flat.view(np.uint8)


def layer(tensors: Mapping[str, Any], name: str, config: Any) -> tuple[list[Stored], str]:
    """The tensors that may belong to the weight `name`, and the configuration as JSON."""
    prefix = re.sub(r"(weight)?(\[\d+\])?$", "", name, count=1)
    if not any(key.startswith(prefix) for key in tensors):
        # The experts of a stack may be stored apart, under other names.
        prefix = re.split(r"\*|(?<=\.)mlp\.experts\.|(?<=experts\.)|ffn_gate_up", name)[0]
    parts = [stored(key, tensors[key]) for key in tensors if key.startswith(prefix)]
    settings = config.to_dict() if hasattr(config, "to_dict") else config
    return parts, json.dumps(settings, default=str)
