"""Runs a PyTorch model on crossgemm."""

from ._patch import patch
from ._pretrained import from_pretrained
from ._report import report

__all__ = ["from_pretrained", "patch", "report"]
