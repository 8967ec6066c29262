"""Tensors on an Ascend NPU, which the package torch_npu adds to PyTorch."""

import sys
from typing import Any

# ACL's storage formats that are plain strided arrays: NCHW, ND and NCDHW.
STRIDED_FORMATS = (0, 2, 30)


def start() -> None:
    """Lets torch_npu initialise ACL before crossgemm would: only the first settings count."""
    if torch_npu := sys.modules.get("torch_npu"):
        torch_npu.npu.init()


def check_format(tensor: Any, role: str) -> None:
    """DLPack would describe a blocked format, such as FRACTAL_NZ, as if it were strided."""
    format = int(sys.modules["torch_npu"].get_npu_format(tensor))
    if format not in STRIDED_FORMATS:
        raise BufferError(
            f"{role} is stored in the NPU's internal format {format}; pass "
            f"torch_npu.npu_format_cast({role}, 2)"
        )


def stream(ordinal: int) -> int:
    """torch_npu launches from a queue on the host, which reading this attribute empties."""
    return int(sys.modules["torch_npu"].npu.current_stream(ordinal).npu_stream)
