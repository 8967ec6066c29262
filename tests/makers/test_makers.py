"""Holds decoded values to the makers' own, on files that their tools write from a real model.

The weights are those of HuggingFaceTB/SmolLM2-135M-Instruct (Apache-2.0). `.ci/makers` runs this.
"""

import subprocess

import bitsandbytes.functional as bnb
import compressed_tensors.quantization as ct
import gguf
import numpy as np
import pytest
import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

import crossgemm

GGUF_TYPES = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]
GGUF_TYPES += ["IQ4_NL", "IQ4_XS", "MXFP4", "BF16"]
PRESETS = ["W4A16", "W4A16_ASYM", "W8A16", "W2A16", "W8A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK"]
PRESETS += ["NVFP4A16", "MXFP4A16"]


@pytest.fixture(scope="module")
def down():
    """A 576×1536 weight in bf16."""
    path = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")
    return load_file(path)["model.layers.7.mlp.down_proj.weight"]


def check(path, name, expected):
    """Ours are exact in f32, and a maker rounds its own to the type of `expected`."""
    weight = crossgemm.load(path, name)
    values = torch.from_numpy(weight.dequantize())
    torch.testing.assert_close(values.to(expected.dtype), expected, rtol=0, atol=0)
    x = torch.randn(3, values.shape[1], generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(crossgemm.linear(x, weight), x @ values.T, rtol=0, atol=2e-4)


@pytest.mark.parametrize("kind", GGUF_TYPES)
def test_llama_cpp(tmp_path, down, kind):
    name, dense, path = "blk.0.ffn_down.weight", tmp_path / "f32.gguf", tmp_path / "model.gguf"
    writer = gguf.GGUFWriter(dense, "llama")
    writer.add_block_count(1)
    writer.add_context_length(8192)
    writer.add_embedding_length(576)
    writer.add_feed_forward_length(1536)
    writer.add_head_count(9)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tensor(name, down.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    choice = ["--tensor-type", f"ffn_down={kind}"]
    subprocess.run(["llama-quantize", *choice, dense, path, "Q8_0"], check=True)
    [tensor] = gguf.GGUFReader(path).tensors
    assert tensor.tensor_type.name == kind
    check(path, name, torch.tensor(np.array(gguf.dequantize(tensor.data, tensor.tensor_type))))


@pytest.mark.parametrize("preset", PRESETS)
def test_compressed_tensors(tmp_path, down, preset):
    layer = torch.nn.Linear(1536, 576, bias=False, dtype=down.dtype).requires_grad_(False)
    layer.weight.copy_(down)
    model = torch.nn.ModuleDict({"down": layer})
    ct.apply_quantization_config(model, ct.QuantizationConfig(config_groups={preset: ["Linear"]}))
    args, outer = layer.quantization_scheme.weights, None
    if hasattr(layer, "weight_global_scale"):
        outer = layer.weight_global_scale.copy_(generate_gparam(down.min(), down.max()))
    # The least and the greatest value under each scale.
    rows, groups = (*layer.weight_scale.shape, 1)[:2]
    block = args.block_structure or (576 // rows, 1536 // groups)
    most, least = (
        sign * torch.max_pool2d(sign * down[None].float(), block, ceil_mode=True)[0]
        for sign in (1, -1)
    )
    scales, zero_points = calculate_qparams(least, most, args, outer)
    layer.weight_scale.copy_(scales.reshape(layer.weight_scale.shape))
    if hasattr(layer, "weight_zero_point"):
        layer.weight_zero_point.copy_(zero_points.reshape(layer.weight_scale.shape))

    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    compressor.update_config(tmp_path)
    compressor.decompress_model(model)
    check(tmp_path, "down.weight", model["down"].weight.data)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
def test_bitsandbytes(tmp_path, down, kind, nested):
    codes, state = bnb.quantize_4bit(down.float(), compress_statistics=nested, quant_type=kind)
    parts = {f"down.weight.{key}": value for key, value in state.as_dict(packed=True).items()}
    save_file(parts | {"down.weight": codes}, tmp_path / "model.safetensors")
    check(tmp_path, "down.weight", bnb.dequantize_4bit(codes, state))


def test_torchao_mxfp4_under_gpt_oss_names(tmp_path, down):
    made = MXTensor.to_mx(down, torch.float4_e2m1fn_x2, 32)
    codes, scales = made.qdata.view(torch.uint8), made.scale.view(torch.uint8)
    parts = {"down_blocks": codes.reshape(576, -1, 16), "down_scales": scales.reshape(576, -1)}
    save_file(parts, tmp_path / "model.safetensors")
    check(tmp_path, "down", made.dequantize(torch.float32))


def test_torchao_nvfp4_under_model_optimizer_names(tmp_path, down):
    outer = per_tensor_amax_to_scale(down.abs().max())
    made = NVFP4Tensor.to_nvfp4(down, per_tensor_scale=outer)
    parts = {"weight": made.qdata.view(torch.uint8), "weight_scale": made.scale.reshape(576, -1)}
    save_file(parts | {"weight_scale_2": outer}, tmp_path / "model.safetensors")
    check(tmp_path, "weight", made.dequantize(torch.float32))
