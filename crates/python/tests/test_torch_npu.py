"""torch_npu's tensors, with a stand-in for it over the simulator. No NPU has run these."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch", minversion="2.10")


def test_torch_npu_tensors_on_the_simulator():
    # A process can add only one device to PyTorch, and for good.
    words = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--noconftest"]
    cases, settings = Path(__file__).parent / "npu/cases.py", {"CROSSGEMM_BACKEND": "ascend-sim"}
    done = subprocess.run(
        [*words, cases], env=os.environ | settings, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
