"""The operators' backward formulas, made of the same operators, so they can be differentiated too.

A fused product keeps no sums from before its activation, so its backward pass computes them again.
"""

from typing import Any

import torch

from . import epilogue
from .autograd import Forward, Gradients, backward_of
from .definitions import (
    grouped_linear,
    grouped_weight_gradient,
    linear,
    matmul,
    moe,
    packed_input_gradient,
)
from .groups import group_of_rows, only_grouped
from .scales import Scaled


@backward_of(matmul)
def matmul_backward(forward: Forward, grad: torch.Tensor) -> Gradients:
    given, needs, options = forward.tensors, forward.needs, forward.options
    of_sums = sums_gradient(forward, grad)
    gradients = {"residual": grad}
    if "c" in needs:
        gradients["c"] = conjugate(options["beta"]) * of_sums

    # A vector is a row on the left and a column on the right.
    left, right = given["a"], given["b"]
    if right.ndim == 1:
        right, of_sums = right[:, None], of_sums[..., None]
    if left.ndim == 1:
        left, of_sums = left[None], of_sums[..., None, :]
    a = Scaled(left, given["a_scale"], scale_axes=min(2, given["a"].ndim))
    b = Scaled(right, given["b_scale"])
    gradients["bias"] = of_sums

    of_sums = of_sums.to(torch.promote_types(a.dtype, b.dtype))
    settings = forward.settings(of_sums) | {"alpha": conjugate(options["alpha"])}
    if needs & {"a", "a_scale"}:
        of_a = matmul(a=of_sums, b=b.values().mH, **settings)
        gradients |= a.gradients(of_a, "a", "a_scale", needs)
    if needs & {"b", "b_scale"}:
        # One matrix b meets all rows of a batch.
        pair = [rows(it) if right.ndim == 2 else it for it in (a.values(), of_sums)]
        gradients |= b.gradients(matmul(a=pair[0].mH, b=pair[1], **settings), "b", "b_scale", needs)
        if "b" in needs and given["b"].ndim == 1:
            gradients["b"] = gradients["b"][..., 0]
    return gradients


@backward_of(linear)
@backward_of(grouped_linear)
def linear_backward(forward: Forward, grad: torch.Tensor) -> Gradients:
    given, needs, w_shape = forward.tensors, forward.needs, forward.options["w_shape"]
    offsets = given.get("offsets")
    of_sums = only_grouped(offsets, sums_gradient(forward, grad))
    gradients = {"residual": grad}
    if "bias" in needs:
        gradients["bias"] = group_sums(of_sums, offsets) if given["bias"].ndim == 2 else of_sums
    if not needs - {"bias", "residual"}:
        return gradients
    if w_shape and given["x"].element_size() == 1:
        raise NotImplementedError(
            "8-bit inputs and their scales get no gradient through packed weights; pass w as a tensor"
        )

    x = Scaled(torch.atleast_2d(given["x"]), given["a_scale"], min(2, given["x"].ndim))
    w = Scaled(given["w"], given["b_scale"], given["w"].ndim)
    of_sums = torch.atleast_2d(of_sums).to(torch.promote_types(x.dtype, w.dtype))
    settings = forward.settings(of_sums)
    if needs & {"x", "a_scale"}:
        of_x = input_gradient(of_sums, w.values(), w_shape, offsets, settings)
        gradients |= x.gradients(of_x, "x", "a_scale", needs)
    if needs & {"w", "b_scale"}:
        of_w = weight_gradient(of_sums, x.values(), offsets, settings)
        gradients |= w.gradients(of_w, "w", "b_scale", needs)
    return gradients


@backward_of(moe)
def moe_backward(forward: Forward, grad: torch.Tensor) -> Gradients:
    given, needs, options = forward.tensors, forward.needs, forward.options
    x, gate_up, down = given["x"], given["gate_up"], given["down"]
    gate_up_shape, down_shape = options["gate_up_shape"], options["down_shape"]
    gating, settings = (options["activation"], options["interleaved"]), forward.settings(x)
    wide = torch.promote_types(x.dtype, torch.float32)

    # Each of a token's experts is a row, and the rows are sorted by expert. One that does not exist
    # goes after the last group, and gets no gradient.
    count, (tokens, top_k) = (down_shape or down.shape)[0], given["experts"].shape
    chosen = given["experts"].to(x.device, torch.int32).flatten()
    chosen, order = torch.where(chosen < 0, count, chosen).sort(stable=True)
    experts = torch.arange(count, dtype=torch.int32, device=x.device)
    ends = torch.searchsorted(chosen, experts, right=True, out_int32=True)
    token = order // max(1, top_k)
    weights = given["weights"].to(x.device, wide).flatten()[order, None]

    def by_token(sorted_rows: torch.Tensor) -> torch.Tensor:
        return sorted_rows[order.argsort()].unflatten(0, (tokens, top_k))

    inputs, of_outputs = x[token], grad[token].to(x.dtype)
    sums = grouped_linear(
        x=inputs,
        w=gate_up,
        w_shape=gate_up_shape,
        offsets=ends,
        bias=given["gate_up_bias"],
        **settings | {"out_dtype": wide, "precision": options["precision"]},
    )
    sums = only_grouped(ends, sums)
    hidden = epilogue.gate(sums, *gating)
    # As if each routing weight were 1.
    of_hidden = input_gradient(of_outputs, down, down_shape, ends, settings)
    of_sums = epilogue.gate_backward(of_hidden * weights, sums, *gating)

    gradients = {}
    if "x" in needs:
        of_inputs = input_gradient(of_sums.to(x.dtype), gate_up, gate_up_shape, ends, settings)
        gradients["x"] = by_token(of_inputs).sum(1)
    if "gate_up" in needs:
        gradients["gate_up"] = weight_gradient(of_sums.to(x.dtype), inputs, ends, settings)
    if "down" in needs:
        weighted = (hidden * weights).to(x.dtype)
        gradients["down"] = weight_gradient(of_outputs, weighted, ends, settings)
    if "weights" in needs:
        of_weights = (of_hidden * hidden).sum(1, keepdim=True)
        if (bias := given["down_bias"]) is not None:
            biases = bias.expand(count, -1).to(wide)[chosen.clamp(max=count - 1)]
            of_weights = of_weights + (of_outputs * biases).sum(1, keepdim=True)
        gradients["weights"] = by_token(only_grouped(ends, of_weights))[..., 0]
    if "gate_up_bias" in needs:
        gradients["gate_up_bias"] = group_sums(of_sums, ends)
    if "down_bias" in needs:
        gradients["down_bias"] = group_sums(of_outputs * weights, ends)
    return gradients


@backward_of(packed_input_gradient)
def packed_input_gradient_backward(forward: Forward, grad: torch.Tensor) -> Gradients:
    w, offsets, w_shape = (
        forward.tensors["w"],
        forward.tensors["offsets"],
        forward.options["w_shape"],
    )
    return {"grad": layer(grad, w, w_shape, offsets, forward.settings(grad))}


@backward_of(grouped_weight_gradient)
def grouped_weight_gradient_backward(forward: Forward, grad: torch.Tensor) -> Gradients:
    given, settings = forward.tensors, forward.settings(grad)
    return {
        "grad": layer(given["x"], grad, None, given["offsets"], settings),
        "x": layer(given["grad"], grad.mT, None, given["offsets"], settings),
    }


def sums_gradient(forward: Forward, grad: torch.Tensor) -> torch.Tensor:
    """The gradient of a product's sums, from that of its activated or gated result."""
    if not forward.is_activated():
        return grad
    options, wide = dict(forward.options), torch.promote_types(grad.dtype, torch.float32)
    activation, interleaved = options.pop("activation"), options.pop("interleaved", False)
    gated = options.pop("gated", False) or interleaved
    given: dict[str, Any] = forward.tensors | {"residual": None}
    if given.get("c") is not None:
        given["c"] = given["c"].to(wide)
    sums = forward.operator(**given, **options | {"out_dtype": wide})
    if gated:
        return epilogue.gate_backward(grad.to(wide), sums, activation, interleaved)
    return epilogue.activate_backward(grad.to(wide), sums, activation)


def conjugate(scalar: Any) -> Any:
    return scalar.conjugate() if isinstance(scalar, complex) else scalar


def rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.flatten(0, -2)


def layer(x: torch.Tensor, w: torch.Tensor, w_shape: Any, offsets: Any, settings: Any) -> Any:
    """x·wᵀ, in groups if there are `offsets`."""
    if offsets is None:
        return linear(x=x, w=w, w_shape=w_shape, **settings)
    result = grouped_linear(x=x, w=w, w_shape=w_shape, offsets=offsets, **settings)
    return only_grouped(offsets, result)


def input_gradient(
    of_sums: torch.Tensor, w: torch.Tensor, w_shape: Any, offsets: Any, settings: Any
) -> torch.Tensor:
    if not w_shape:
        return layer(of_sums, w.mH, None, offsets, settings)
    flat = packed_input_gradient(
        grad=rows(of_sums), w=w, w_shape=w_shape, offsets=offsets, **settings
    )
    return only_grouped(offsets, flat).unflatten(0, of_sums.shape[:-1])


def weight_gradient(
    of_sums: torch.Tensor, x: torch.Tensor, offsets: Any, settings: Any
) -> torch.Tensor:
    if offsets is None:
        return matmul(a=rows(of_sums).T, b=rows(x).conj(), **settings)
    return grouped_weight_gradient(grad=of_sums, x=x.to(of_sums.dtype), offsets=offsets, **settings)


def group_sums(values: torch.Tensor, offsets: Any) -> torch.Tensor:
    """The sum of each group's rows."""
    wide = values.to(torch.promote_types(values.dtype, torch.float32))
    # The extra row takes those after the last end.
    totals = wide.new_zeros((offsets.shape[0] + 1, wide.shape[1]))
    return totals.index_add(0, group_of_rows(offsets, wide), wide)[:-1]
