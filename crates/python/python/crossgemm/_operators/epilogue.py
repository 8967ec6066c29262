"""The activations and the gating in PyTorch's own operations, with their derivatives."""

import torch
import torch.nn.functional as F

# The constants of gpt-oss's `swiglu_oai`.
LIMIT, STEEPNESS = 7.0, 1.702


def activate(x: torch.Tensor, name: str | None) -> torch.Tensor:
    match name:
        case None | "none":
            return x
        case "relu":
            return F.relu(x)
        case "gelu" | "gelu_tanh":
            return F.gelu(x, approximate="tanh" if name == "gelu_tanh" else "none")
        case "silu":
            return F.silu(x)
        case "swiglu_oai":
            return F.silu(STEEPNESS * x.clamp(max=LIMIT)) / STEEPNESS
    raise ValueError(f"the activation {name!r} is unknown")


def activate_backward(grad: torch.Tensor, x: torch.Tensor, name: str | None) -> torch.Tensor:
    match name:
        case None | "none":
            return grad
        case "relu":
            return torch.where(x <= 0, 0, grad)
        case "gelu" | "gelu_tanh":
            form = "tanh" if name == "gelu_tanh" else "none"
            return torch.ops.aten.gelu_backward(grad, x, approximate=form)
        case "silu":
            sigmoid = x.sigmoid()
            return grad * sigmoid * (1 + x * (1 - sigmoid))
        case "swiglu_oai":
            return torch.where(x > LIMIT, 0, activate_backward(grad, STEEPNESS * x, "silu"))
    raise ValueError(f"the activation {name!r} is unknown")


def halves(sums: torch.Tensor, interleaved: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """The columns of the gate, and those of up."""
    n = sums.shape[-1] // 2
    return (sums[..., ::2], sums[..., 1::2]) if interleaved else (sums[..., :n], sums[..., n:])


def factor(up: torch.Tensor, name: str | None) -> torch.Tensor:
    return up.clamp(-LIMIT, LIMIT) + 1 if name == "swiglu_oai" else up


def gate(sums: torch.Tensor, name: str | None, interleaved: bool) -> torch.Tensor:
    gate, up = halves(sums, interleaved)
    return activate(gate, name) * factor(up, name)


def gate_backward(
    grad: torch.Tensor, sums: torch.Tensor, name: str | None, interleaved: bool
) -> torch.Tensor:
    gate, up = halves(sums, interleaved)
    of_gate = activate_backward(grad * factor(up, name), gate, name)
    of_up = grad * activate(gate, name)
    if name == "swiglu_oai":
        of_up = torch.where(up.abs() > LIMIT, 0, of_up)
    return torch.stack([of_gate, of_up], -1 if interleaved else -2).flatten(-2)
