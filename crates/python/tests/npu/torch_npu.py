"""A stand-in for torch_npu, whose tensors are in the memory of the simulated NPU.

It has the real one's traps. Writes wait in a queue until a stream's handle is read, and a tensor in
the NZ format looks strided. Its operations run on the host.
"""

import ctypes
import math
import os
import re
import types
from ctypes import byref, c_size_t, c_void_p
from pathlib import Path

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

import crossgemm

ND, NZ, UPLOAD, DOWNLOAD = 2, 29, 1, 2

# Opening the simulator loads its ACL library, and makes device 0.
crossgemm.matmul(np.ones((1, 1), "f"), np.ones((1, 1), "f"), backend="ascend-sim")
mapped = re.findall(r"(/.*/crossgemm-\w+) \(deleted\)", Path("/proc/self/maps").read_text())
loaded = (ctypes.CDLL(path, os.RTLD_NOLOAD) for path in mapped)
library = next(it for it in loaded if hasattr(it, "aclrtMalloc"))


def acl(name, *arguments):
    status = getattr(library, f"aclrt{name}")(*arguments)
    library.aclGetRecentErrMsg.restype = ctypes.c_char_p
    assert status == 0, library.aclGetRecentErrMsg()


queue, formats = [], {}


def drain():
    while queue:
        queue.pop(0)()


class Stream:
    def __init__(self):
        self.handle, self.times_asked = c_void_p(), 0
        acl("CreateStream", byref(self.handle))

    @property
    def npu_stream(self):
        drain()
        self.times_asked += 1
        return self.handle.value


def copy_bytes(to, source, size, direction):
    acl("SetDevice", 0)
    acl("SynchronizeDevice")
    if size:
        acl("Memcpy", c_void_p(to), c_size_t(size), c_void_p(source), c_size_t(size), direction)


def allocate(size):
    """A vector of bytes that no float would take for a number."""
    address, host = c_void_p(), torch.full((max(size, 1),), 255, dtype=torch.uint8)
    acl("SetDevice", 0)
    acl("Malloc", byref(address), c_size_t(len(host)), 0)
    copy_bytes(address.value, host.data_ptr(), len(host), UPLOAD)
    return torch._C._construct_storage_from_data_pointer(address.value, torch.device("npu:0"), size)


def whole_storage(tensor):
    """A host copy of all of a tensor's storage, and the tensor's view of that."""
    storage = tensor.untyped_storage()
    host = torch.empty(storage.nbytes(), dtype=torch.uint8)
    copy_bytes(host.data_ptr(), storage.data_ptr(), len(host), DOWNLOAD)
    place = tensor.storage_offset(), tensor.shape, tensor.stride()
    return host, torch.empty(0, dtype=tensor.dtype).set_(host.untyped_storage(), *place)


def read(tensor):
    if tensor.is_cpu:
        return tensor
    drain()
    return whole_storage(tensor)[1]


def write(tensor, values):
    def launch():
        host, view = whole_storage(tensor)
        view.copy_(values)
        copy_bytes(tensor.untyped_storage().data_ptr(), host.data_ptr(), len(host), UPLOAD)

    values = values.clone()
    queue.append(launch)


def on_host_kernel(operator, *arguments):
    """For operations that only describe memory."""
    return operator.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *arguments)


def empty_strided(size, stride, dtype=None, **_):
    dtype = dtype or torch.get_default_dtype()
    count = 1 + sum((n - 1) * step for n, step in zip(size, stride)) if math.prod(size) else 0
    tensor = torch._C._acc.create_empty_tensor((0,), dtype)
    setter = torch.ops.aten.set_.source_Storage_storage_offset
    return on_host_kernel(setter, tensor, allocate(count * dtype.itemsize), 0, size, stride)


def empty(size, dtype=None, **_):
    return empty_strided(size, torch.empty(size, device="meta").stride(), dtype)


def copy_from(source, to, non_blocking=False):
    to.copy_(read(source)) if to.is_cpu else write(to, read(source))
    return to


def fallback(operator, *arguments, **options):
    pairs = []

    def fetch(tensor):
        pairs.append((tensor, read(tensor)))
        return pairs[-1][1]

    def send(result):
        given = next((tensor for tensor, host in pairs if host is result), None)
        if given is None or given.shape != result.shape:
            given = empty(result.shape, result.dtype)
        write(given, result)
        return given

    arguments, options = tree_map_only(torch.Tensor, fetch, (arguments, options))
    if "device" in options:
        options["device"] = "cpu"
    return tree_map_only(torch.Tensor, send, operator(*arguments, **options))


def get_npu_format(tensor):
    return formats.get(tensor.untyped_storage().data_ptr(), ND)


def npu_format_cast(tensor, format):
    copy = tensor.clone()
    formats[copy.untyped_storage().data_ptr()] = format
    return copy


acl("SetDevice", 0)
npu = types.SimpleNamespace(stream=Stream(), init=lambda: None, empty_cache=lambda: None)
npu.current_stream = lambda device=None: npu.stream
npu.is_available = npu.is_initialized = lambda: True
npu.current_device, npu.device_count = lambda: 0, lambda: 1
npu.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
npu._is_in_bad_fork, npu.manual_seed_all = lambda: False, lambda seed: None
torch.utils.backend_registration._setup_privateuseone_for_python_backend("npu", npu)

kernels, others = (torch.library.Library(it, "IMPL") for it in ("aten", "_"))
others.fallback(fallback, "PrivateUse1")
others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
kernels.impl("empty.memory_format", empty, "PrivateUse1")
kernels.impl("empty_strided", empty_strided, "PrivateUse1")
kernels.impl("_copy_from", copy_from, "PrivateUse1")
for name in ("as_strided", "view", "_reshape_alias"):
    view = getattr(torch.ops.aten, name).default
    kernels.impl(
        name, lambda *arguments, view=view: on_host_kernel(view, *arguments), "PrivateUse1"
    )
