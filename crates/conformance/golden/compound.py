"""Writes compound.safetensors: scaled and grouped products and mixtures of experts, in f64.

It shares no code with crossgemm. Weights are n×k, as `nn.Linear` has them. `--check` compares
instead of writing.

Needs numpy, ml_dtypes and safetensors.
"""

import sys
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file

Array = np.ndarray[Any, Any]

random = np.random.RandomState(16)
tensors: dict[str, Array] = {}


def normal(dtype: Any, *shape: int, deviation: float = 1.0) -> Array:
    return (deviation * random.standard_normal(shape)).astype(dtype).astype(np.float64)


def add(label: str, c: Array, **inputs: Array) -> None:
    tensors[f"{label} c"] = c
    tensors.update({f"{label} {role}": it.astype(np.float32) for role, it in inputs.items()})


def add_scaled() -> None:
    # Small integers, since FP8 instructions keep only 14 bits of a block's sum.
    a, b = (random.randint(-8, 9, (rows, 140)).astype(np.float64) for rows in (5, 131))
    a_scale, b_scale = normal(np.float32, 5, 2), normal(np.float32, 2, 2)
    wide_a = a * np.repeat(a_scale, 128, 1)[:, :140]
    wide_b = b * np.kron(b_scale, np.ones((128, 128)))[:131, :140]
    add("blocks", wide_a @ wide_b.T, a=a, b=b, a_scale=a_scale, b_scale=b_scale)

    a, b = (random.randint(-128, 128, (rows, 150)).astype(np.float64) for rows in (7, 9))
    a_scale, b_scale = normal(np.float32, 7, 1), normal(np.float32, 9, 1)
    add("lines", (a * a_scale) @ (b * b_scale).T, a=a, b=b, a_scale=a_scale, b_scale=b_scale)


def add_grouped() -> None:
    a, b, bias = normal("f2", 20, 40), normal("f2", 4, 11, 40), normal("f2", 4, 11)
    groups = np.split(a, [3, 3, 12])
    c = np.concatenate([rows @ w.T + own for rows, w, own in zip(groups, b, bias)])
    add("grouped", c, a=a, b=b, bias=bias)


def add_mixture(label: str, dtype: Any, is_gpt_oss: bool) -> None:
    x = normal(dtype, 6, 40)
    gate_up, down = normal(dtype, 4, 48, 40), normal(dtype, 4, 40, 24, deviation=0.2)
    bias, down_bias = (is_gpt_oss * normal(dtype, 4, rows) for rows in (48, 40))
    experts = np.array([random.permutation(4)[:2] for _ in x])
    weights = np.abs(normal(dtype, 6, 2))
    both = np.einsum("tk,tpnk->tpn", x, gate_up[experts]) + bias[experts]
    if is_gpt_oss:
        gate, up = np.minimum(both[..., ::2], 7), np.clip(both[..., 1::2], -7, 7)
        hidden = gate / (1 + np.exp(-1.702 * gate)) * (up + 1)
    else:
        gate, up = np.split(both, 2, -1)
        hidden = gate / (1 + np.exp(-gate)) * up
    results = np.einsum("tpn,tpkn->tpk", hidden, down[experts]) + down_bias[experts]
    c = np.einsum("tp,tpk->tk", weights, results)
    routing = {"experts": experts, "weights": weights}
    add(label, c, a=x, b=gate_up, down=down, bias=bias, down_bias=down_bias, **routing)


def main() -> int:
    add_scaled()
    add_grouped()
    add_mixture("swiglu", ml_dtypes.bfloat16, is_gpt_oss=False)
    add_mixture("gpt-oss", np.float32, is_gpt_oss=True)

    path = Path(__file__).with_suffix(".safetensors")
    if sys.argv[1:] != ["--check"]:
        save_file(tensors, path, {"format": "1"})
        return 0
    stored = load_file(path)
    same = stored.keys() == tensors.keys() and all(
        np.allclose(stored[key], tensors[key], rtol=1e-12, atol=1e-12) for key in tensors
    )
    print(f"{path.name} {'matches' if same else 'differs from'} {Path(__file__).name}")
    return 0 if same else 1


if __name__ == "__main__":
    sys.exit(main())
