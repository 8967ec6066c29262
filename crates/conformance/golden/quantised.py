"""Writes quantised.safetensors: a small weight in each format, and checksums of its values.

It shares no code with crossgemm. GGUF's blocks are random bytes, which the `gguf` package decodes.
The others start from random codes and scales, whose values are worked out here, and which are then
stored as their makers store them. src/quantised.rs describes the file. `--check` compares instead of
writing.

Needs numpy, ml_dtypes, gguf and safetensors.
"""

import json
import sys
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes
import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

Array = np.ndarray[Any, Any]

BF16, E4M3, E5M2 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
NAMES = {"float16": "F16", "bfloat16": "BF16", "float32": "F32", "uint8": "U8", "int8": "I8"}
NAMES |= {"uint32": "I32", "int32": "I32", "int64": "I64"}
NAMES |= {"float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"}
FP4 = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
# Where each GGUF block has its f16 scales.
HALVES = {"Q4_0": [0], "Q4_1": [0, 2], "Q5_0": [0], "Q5_1": [0, 2], "Q8_0": [0], "IQ4_NL": [0]}
HALVES |= {"Q2_K": [80, 82], "Q3_K": [108], "Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208]}
HALVES |= {"IQ4_XS": [0], "MXFP4": []}

# NumPy promises that this generator's stream never changes.
random = np.random.RandomState(20240229)
tensors: dict[str, Array] = {}
metadata = {"format": "1"}


def store(label: str, name: str, array: Array, dtype: str = "", shape: Any = None) -> None:
    sides = "x".join(map(str, array.shape if shape is None else shape))
    key = f"{label} {name} {dtype or NAMES[array.dtype.name]} {sides}"
    tensors[key] = np.frombuffer(array.tobytes(), np.uint8)


def add(label: str, values: Array, parts: dict[str, Array], config: Any = None) -> None:
    assert values.dtype == np.float32 and np.isfinite(values).all()
    for name, array in parts.items():
        store(label, name, array)
    # Adding 0 gives every zero one sign.
    bits = (values + np.float32(0)).view(np.uint32)
    factors = 2 * np.arange(values.shape[1], dtype=np.uint32) + 1
    store(label, "checksums", ((bits ^ bits >> 16) * factors).sum(1, dtype=np.uint32))
    metadata[label] = json.dumps(config)


def scales(shape: tuple[int, ...], dtype: Any, size: float) -> Array:
    return np.asarray(random.uniform(0.5, 2, shape) * size).astype(dtype)


def spread(grid: Array, rows: int, columns: int, n: int, k: int) -> Array:
    """The number of its block for each weight."""
    return grid.astype(np.float32).repeat(rows, 0).repeat(columns, 1)[:n, :k]


def words(codes: Array, bits: int, order: Any = None) -> Array:
    """Packs the last axis into 32-bit words, from the lowest bits up."""
    each = 32 // bits
    padded = np.pad(codes, [(0, 0), (0, -codes.shape[1] % each)]).astype(np.uint32)
    fields = padded.reshape(len(codes), -1, each)[..., order or slice(None)]
    return np.asarray((fields << bits * np.arange(each, dtype=np.uint32)).sum(2, dtype=np.uint32))


def pairs(codes: Array) -> Array:
    return np.asarray(codes[..., 0::2] | codes[..., 1::2] << 4).astype(np.uint8)


def add_gguf(name: str) -> None:
    kind = gguf.GGMLQuantizationType[name]
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    n, k = 19, 512 if weights == 256 else 352
    blocks = random.randint(0, 256, (n * k // weights, size)).astype(np.uint8)
    for place in HALVES[name]:
        signs = random.choice([-1, 1], (len(blocks), 1)).astype(np.float16)
        halves = signs * scales(signs.shape, np.float16, 2**-11 if weights == 256 else 2**-7)
        blocks[:, place : place + 2] = halves.view(np.uint8)
    if name == "MXFP4":
        blocks[:, 0] = random.randint(121, 127, len(blocks))
    store(name, "w.weight", blocks, name, (n, k))
    add(name, gguf.quants.dequantize(blocks.reshape(n, -1), kind), {})


def grouped(n: int, k: int, bits: int, group: int, dtype: Any, shuffled: bool) -> list[Array]:
    """Codes, zero points, scales, the group of each column, and the values."""
    groups = -(-k // group)
    codes, zeros = (random.randint(0, 2**bits, (n, count)) for count in (k, groups))
    scale = scales((n, groups), dtype, 2.0**-bits)
    g_idx = ((random.permutation(k) if shuffled else np.arange(k)) // group).astype(np.int32)
    values = (codes - zeros[:, g_idx]).astype(np.float32) * scale.astype(np.float32)[:, g_idx]
    return [codes, zeros, scale, g_idx, values]


def add_gptq(label: str, bits: int, group: int, version: str, shuffled: bool = False) -> None:
    k = 360
    codes, zeros, scale, g_idx, values = grouped(24, k, bits, group % (k + 1), np.float16, shuffled)
    # The first format takes 1 off each field, in one subtraction for the whole word.
    ones = words(np.ones((1, 32 // bits), int), bits) if version == "gptq" else np.uint32(0)
    parts = {"w.qweight": words(codes, bits).T, "w.qzeros": words(zeros.T, bits) - ones}
    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": shuffled}
    config |= {"checkpoint_format": version, "meta": {"quantizer": ["gptqmodel:2.2.0"]}}
    add(label, values, parts | {"w.scales": scale.T, "w.g_idx": g_idx}, config)


def add_awq() -> None:
    codes, zeros, scale, _, values = grouped(24, 300, 4, 128, np.float16, False)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    parts = {"w.qweight": words(codes.T, 4, order), "w.qzeros": words(zeros.T, 4, order)}
    config = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm"}
    add("awq", values, parts | {"w.scales": scale.T}, config)


def compressed(**weights: Any) -> Any:
    return {"quant_method": "compressed-tensors", "config_groups": {"0": {"weights": weights}}}


def add_packed(label: str, bits: int, group: int, dtype: Any, symmetric: bool) -> None:
    n, k = 19, 299
    codes, zeros, scale, g_idx, values = grouped(n, k, bits, group, dtype, not symmetric)
    parts = {"w.weight_packed": words(codes, bits), "w.weight_scale": scale}
    parts["w.weight_shape"] = np.array([n, k], np.int64)
    if symmetric:
        values = (codes - 2 ** (bits - 1)).astype(np.float32) * spread(scale, 1, group, n, k)
    else:
        parts |= {"w.weight_zero_point": words(zeros.T, bits).T, "w.weight_g_idx": g_idx}
    config = compressed(num_bits=bits, type="int", group_size=group, symmetric=symmetric)
    add(label, values, parts, config)


def add_bytes(label: str, dtype: Any, block: Any, name: str, config: Any = None) -> None:
    n, k = 19, 299
    codes = random.randint(0, 256, (n, k)).astype(np.uint8).view(dtype)
    # The rest are so much smaller than E5M2's largest that a fault in them would not show.
    codes[~(np.abs(codes.astype(np.float32)) <= 448)] = 0
    scale = scales((-(-n // block[0]), -(-k // block[1])), np.float32, 2**-8)
    values = codes.astype(np.float32) * spread(scale, block[0], block[1], n, k)
    add(label, values, {"w.weight": codes, f"w.{name}": scale}, config)


def add_fp4() -> None:
    n, k = 19, 352
    codes, exponents = random.randint(0, 16, (n, k)), random.randint(121, 127, (n, k // 32))
    parts = {"w.weight_blocks": pairs(codes).reshape(n, -1, 16)}
    values = FP4[codes] * spread(2.0 ** (exponents - 127), 1, 32, n, k)
    add("gpt-oss", values, parts | {"w.weight_scales": exponents.astype(np.uint8)})

    k = 336
    codes, scale = codes[:, :k], scales((n, k // 16), E4M3, 32)
    scale[0] = np.arange(k // 16, dtype=np.uint8).view(E4M3)
    wide, parts = spread(scale, 1, 16, n, k), {"w.weight_scale": scale}
    over, times = np.array([301.7], np.float32), np.array(0.0037, np.float32)
    divided = {"w.weight_packed": pairs(codes), "w.weight_global_scale": over}
    add("nvfp4", FP4[codes] * (wide / over), parts | divided)
    multiplied = {"w.weight": pairs(codes), "w.weight_scale_2": times}
    add("nvfp4-modelopt", FP4[codes] * (wide * times), parts | multiplied)


def add_nf4(label: str, k: int, nested: bool) -> None:
    n = 19
    codes, blocks = random.randint(0, 16, n * k), -(-n * k // 64)
    table = np.sort(random.uniform(-1, 1, 16)).astype(np.float32)
    state: dict[str, Any] = {"quant_type": "nf4", "blocksize": 64, "shape": [n, k]}
    absmax = scales((blocks,), np.float32, 1)
    parts = {"w.weight.absmax": absmax, "w.weight.quant_map": table}
    if nested:
        state |= {"nested_blocksize": 32, "nested_offset": 1.3}
        inner, outer = random.randint(0, 256, blocks), scales((-(-blocks // 32),), np.float32, 0.5)
        second = np.sort(random.uniform(-1, 1, 256)).astype(np.float32)
        absmax = second[inner] * outer.repeat(32)[:blocks] + np.float32(1.3)
        parts |= {"w.weight.absmax": inner.astype(np.uint8), "w.weight.nested_absmax": outer}
        parts["w.weight.nested_quant_map"] = second
    text = np.frombuffer(json.dumps(state).encode(), np.uint8)
    parts["w.weight.quant_state.bitsandbytes__nf4"] = text
    high_first = np.pad(codes, (0, n * k % 2)).reshape(-1, 2)[:, ::-1]
    values = (table[codes] * absmax.repeat(64)[: n * k]).reshape(n, k)
    add(label, values, parts | {"w.weight": pairs(high_first)})


def main() -> int:
    for name in HALVES:
        add_gguf(name)
    add_gptq("gptq4-v1", 4, 128, "gptq")
    add_gptq("gptq4-v2-act-order", 4, 32, "gptq_v2", shuffled=True)
    add_gptq("gptq8-v1-act-order", 8, 96, "gptq", shuffled=True)
    add_gptq("gptq8-v2-rows", 8, -1, "gptq_v2")
    add_awq()
    add_packed("int4", 4, 128, BF16, symmetric=True)
    add_packed("int4-act-order", 4, 16, np.float32, symmetric=False)
    add_packed("int8-packed", 8, 64, np.float16, symmetric=True)
    add_bytes("int8-rows", np.int8, [1, 299], "weight_scale")
    add_bytes("fp8-tensor", E4M3, [19, 299], "weight_scale")
    add_bytes("fp8-e5m2-rows", E5M2, [1, 299], "weight_scale")
    add_bytes("fp8-block", E4M3, [128, 128], "weight_scale_inv")
    small = compressed(num_bits=8, type="float", block_structure=[8, 64])
    add_bytes("fp8-small-block", E4M3, [8, 64], "weight_scale", small)
    add_fp4()
    add_nf4("nf4", 320, nested=False)
    add_nf4("nf4-nested", 352, nested=True)
    add_nf4("nf4-odd", 75, nested=False)

    path = Path(__file__).with_suffix(".safetensors")
    if sys.argv[1:] != ["--check"]:
        save_file(tensors, path, metadata)
        return 0
    with safe_open(path, "numpy") as file:
        same = file.metadata() == metadata and set(file.keys()) == set(tensors)
        same = same and all(np.array_equal(file.get_tensor(key), tensors[key]) for key in tensors)
    print(f"{path.name} {'matches' if same else 'differs from'} {Path(__file__).name}")
    return 0 if same else 1


if __name__ == "__main__":
    sys.exit(main())
