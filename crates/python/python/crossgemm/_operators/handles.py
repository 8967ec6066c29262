"""An operator takes only tensors, so a *handle*, a tensor of one random key, stands for `Weights`.

A handle is an input of a compiled graph, as a parameter is. The compiled code therefore names no
weight: layers share it, it may be cached on disk, and it keeps nothing alive. The weights live as
long as their handle's storage, which autograd or an exported program may hold.
"""

import secrets
import weakref

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.dlpack import from_dlpack, to_dlpack

from .._native import Weights

weights_by_key: dict[int, Weights] = {}
# Reading a key from a GPU would wait for it, so there a handle is known by its address. So it is to
# `torch.compile`, which replays a CUDA graph while its inputs' addresses stay the same. An address
# must therefore never pass to other weights, and the few bytes at it are never freed.
keys_by_address: dict[int, tuple[int, torch.Tensor]] = {}


def create(weights: Weights) -> torch.Tensor:
    key, is_on_gpu = secrets.randbits(63), weights.device.startswith("cuda")
    device = weights.device if is_on_gpu and torch.cuda.is_available() else "cpu"
    # It outlasts whichever tracer or transform first asks for it.
    with (
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableFuncTorch(),
        torch.inference_mode(False),
    ):
        memory = torch.full((1,), key, dtype=torch.int64, device=device)
        # The same memory under a storage of its own.
        handle = from_dlpack(to_dlpack(memory))
        if memory.is_cuda:
            keys_by_address[memory.data_ptr()] = key, memory
        weights_by_key[key] = weights
        weakref.finalize(handle.untyped_storage(), weights_by_key.pop, key).atexit = False
    # What `mark_static_address` sets, without importing Dynamo: a CUDA graph must not copy it.
    handle._dynamo_static_input_type = "unguarded"
    return handle


def resolve(handle: torch.Tensor) -> Weights:
    """The weights that a handle, or a copy of one, stands for."""
    if handle.is_cuda and (known := keys_by_address.get(handle.data_ptr())):
        key = known[0]
    elif handle.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "a CUDA graph cannot be captured from a copy of a program with crossgemm.Weights; "
            "capture the original"
        )
    else:
        key = handle.item()
    if (weights := weights_by_key.get(key)) is None:
        raise RuntimeError(
            "this program was traced with crossgemm.Weights that have been freed or belong to "
            "another process; trace it again"
        )
    return weights
