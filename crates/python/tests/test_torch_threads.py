"""A patched model's products run on PyTorch's OpenMP threads."""

import subprocess
import sys

import pytest
from torch_support import torch

SCRIPT = """
import os, pathlib, signal, numpy, torch, crossgemm

def own_threads():
    names = [it.read_text() for it in pathlib.Path("/proc/self/task").glob("*/comm")]
    return sum(name.startswith("crossgemm") for name in names)

torch.set_num_threads(2)
layer, x = torch.nn.Linear(1024, 1024), torch.randn(512, 1024)
with torch.no_grad():
    expected = layer(x)
    torch.testing.assert_close(crossgemm.torch.patch(layer)(x), expected)
assert own_threads() == 0

ones = numpy.ones((1024, 1024), "float32")
if os.fork() == 0:
    signal.alarm(60)
    is_right = (crossgemm.matmul(ones, ones, backend="cpu", threads=2) == 1024).all()
    os._exit(0 if is_right and own_threads() == 1 else 1)
assert os.wait()[1] == 0
"""


@pytest.mark.skipif(not torch.backends.openmp.is_available(), reason="PyTorch has no OpenMP")
def test_no_threads_of_our_own_start_until_a_fork():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
