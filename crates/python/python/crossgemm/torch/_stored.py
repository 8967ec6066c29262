"""A quantised weight in a checkpoint."""

from pathlib import Path
from typing import NamedTuple

import torch

import crossgemm
from crossgemm import _native


class Stored(NamedTuple):
    path: Path
    # As `crossgemm.load` takes it.
    name: str
    format: str
    # n×k, or experts×n×k.
    shape: tuple[int, ...]
    # For each row of the model's weight, the row of the stored one, if they differ.
    order: list[int] | None = None


def read(parts: list[Stored], device: torch.device | str) -> crossgemm.Weights:
    """One weight with the rows of all the parts."""
    return _native._load_joined(parts[0].path, [(it.name, it.order) for it in parts], device)
