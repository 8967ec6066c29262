"""A factor of a backward product, as its codes times its scale, and the way back to those two."""

import torch
import torch.nn.functional as F

# The elements along an axis that share a scale, unless one or all do.
BLOCK = 128


class Scaled:
    def __init__(self, codes: torch.Tensor, scale: torch.Tensor | None, scale_axes: int = 0):
        """A `scale` with fewer than `scale_axes` axes lacks the last ones, and not the first."""
        self.codes = codes.float() if codes.element_size() == 1 else codes
        self.dtype, self.scale = self.codes.dtype, scale
        if scale is None:
            return
        aligned = scale.to(codes.device, torch.float32)[(..., *[None] * (scale_axes - scale.ndim))]
        self.blocked_axes = [
            axis
            for axis in range(-min(2, aligned.ndim), 0)
            if aligned.shape[axis] != 1 and aligned.shape[axis] != codes.shape[axis]
        ]
        # The scale of each element, but for broadcasting.
        self.factors = aligned
        for axis in self.blocked_axes:
            repeated = self.factors.repeat_interleave(BLOCK, axis)
            self.factors = repeated.narrow(axis, 0, codes.shape[axis])

    def values(self) -> torch.Tensor:
        return self.codes if self.scale is None else self.codes * self.factors

    def gradients(
        self, of_values: torch.Tensor, role: str, scale_role: str, needs: set[str]
    ) -> dict[str, torch.Tensor]:
        if self.scale is None:
            return {role: of_values}
        gradients = {role: of_values * self.factors} if role in needs else {}
        if scale_role in needs:
            total = (of_values * self.codes).sum_to_size(self.factors.shape)
            for axis in self.blocked_axes:
                last = total.transpose(axis, -1)
                padded = F.pad(last, (0, -last.shape[-1] % BLOCK))
                total = padded.unflatten(-1, (-1, BLOCK)).sum(-1).transpose(axis, -1)
            gradients[scale_role] = total.reshape(self.scale.shape)
        return gradients
