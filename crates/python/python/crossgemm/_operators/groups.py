"""Which rows belong to which group, found without waiting for the GPU."""

import torch


def clamped_ends(offsets: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """The groups' ends among `rows`, as a product on a device reads them."""
    return offsets.to(rows.device, torch.int32).clamp(0, rows.shape[0]).cummax(0).values


def group_of_rows(offsets: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """Each row's group. After the last end, that is the number of groups."""
    indices = torch.arange(rows.shape[0], dtype=torch.int32, device=rows.device)
    return torch.searchsorted(clamped_ends(offsets, rows), indices, right=True)


def only_grouped(
    offsets: torch.Tensor | None, rows: torch.Tensor, other: torch.Tensor | int = 0
) -> torch.Tensor:
    """`rows`, with `other` after the last end, where a product on a device writes nothing."""
    if offsets is None or rows.is_cpu:
        return rows
    return torch.where((group_of_rows(offsets, rows) < offsets.shape[0])[:, None], rows, other)
