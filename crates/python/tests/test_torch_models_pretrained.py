"""`crossgemm.torch.from_pretrained`, beside the stock model with the decoded weights."""

import json
import re

import pytest
from torch_models import logits, small, tokens
from torch_support import assert_near, needs_gpu, on_each_device, torch

from crossgemm import load
from crossgemm.torch import from_pretrained, report

transformers = pytest.importorskip("transformers")
files = pytest.importorskip("safetensors.torch")

GROUP = 32


def words(codes):
    """Eight codes of 4 bits to an int32, along the last axis."""
    return (codes.unflatten(-1, (-1, 8)).long() << torch.arange(0, 32, 4)).sum(-1).int()


def gptq(weight, order=None):
    n, k = weight.shape
    groups = (torch.arange(k) if order is None else order) // GROUP
    scales = (0.02 + 0.01 * torch.rand(n, k // GROUP)).half()
    codes = (weight / scales[:, groups]).round().clamp(-8, 7) + 8
    tensors = {"qweight": words(codes).T, "qzeros": words(torch.full((k // GROUP, n), 7))}
    tensors |= {"scales": scales.T, "g_idx": groups.int()}
    return tensors, (codes - 8) * scales[:, groups].float()


def act_order(weight):
    return gptq(weight, torch.randperm(weight.shape[1]))


def fp8(weight):
    scale = weight.abs().amax(1, keepdim=True) / 448
    codes = (weight / scale).to(torch.float8_e4m3fn)
    return {
        "weight": codes,
        "weight_scale": scale,
        "input_scale": torch.ones(1),
    }, codes.float() * scale


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP}
METHODS = {gptq: GPTQ, act_order: {**GPTQ, "desc_act": True}}
METHODS[fp8] = {"quant_method": "compressed-tensors", "format": "float-quantized"}


def write(folder, tensors, settings):
    files.save_file({k: it.contiguous() for k, it in tensors.items()}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "quantization_config": settings}))


def quantised_folder(folder, kind, method):
    """Writes a checkpoint, and returns the stock model with its values."""
    stock = small(kind)
    stock.generation_config.max_length = 11
    stock.save_pretrained(folder)
    stored, values = {}, files.load_file(folder / "model.safetensors")
    for name, weight in values.items():
        if weight.ndim == 2 and re.search(r"\.\d+\.", name) and ".gate.weight" not in name:
            parts, decoded = method(weight.T if kind == "gpt2" else weight)
            stored |= {name.removesuffix("weight") + part: it for part, it in parts.items()}
            values[name] = decoded.T.contiguous() if kind == "gpt2" else decoded
        else:
            stored[name] = weight.clone()
    write(folder, stored, METHODS[method])
    return type(stock).from_pretrained(None, config=stock.config, state_dict=values)


def assert_never_expanded(model):
    lines = [line for name, line in report(model).items() if re.search(r"\.\d+\.", name)]
    assert lines and not any(line.startswith(("dense", "left")) for line in lines)


@on_each_device
@pytest.mark.parametrize(
    "kind, method",
    [("llama", it) for it in METHODS]
    + [(it, gptq) for it in ("qwen2", "phi3", "gpt2", "gpt_neox", "mixtral")]
    + [("qwen3_moe", fp8)],
)
def test_a_folder_gives_the_logits_of_its_decoded_weights(tmp_path, kind, method, device):
    stock = quantised_folder(tmp_path, kind, method)
    model = from_pretrained(tmp_path, device)
    assert type(model) is type(stock) and model.device.type == device and not model.training
    assert_never_expanded(model)
    assert_near(logits(model), logits(stock))
    assert model.generate(tokens(model)).shape == (2, 11)
    if kind == "llama":
        assert ("gated" in report(model)["model.layers.0.mlp.up_proj"]) == (method != act_order)
        assert model.lm_head.weight is model.model.embed_tokens.weight


@on_each_device
def test_gpt_oss_keeps_its_mxfp4_experts(tmp_path, device):
    stock = small("gpt_oss")
    stock.save_pretrained(tmp_path)
    tensors = {name: it.clone() for name, it in stock.state_dict().items()}
    for name in [it for it in tensors if it.endswith("_proj")]:
        experts, k, n = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, n, k // 32, 16)).byte()
        tensors[f"{name}_scales"] = torch.randint(120, 123, (experts, n, k // 32)).byte()
        stock.get_parameter(name).data = torch.tensor(load(tensors, name).dequantize()).mT
    write(tmp_path, tensors, {"quant_method": "mxfp4"})
    model = from_pretrained(tmp_path, device)
    assert report(model)["model.layers.1.mlp.experts"] == "mxfp4, experts with swiglu_oai"
    assert_near(logits(model), logits(stock))


def write_gguf(path, kind, extra=()):
    """Random tensors in several types, under llama.cpp's names."""
    gguf = pytest.importorskip("gguf")
    writer, types = gguf.GGUFWriter(path, kind), gguf.GGMLQuantizationType
    writer.add_name("small")
    writer.add_block_count(1)
    writer.add_embedding_length(128)
    writer.add_feed_forward_length(256)
    writer.add_head_count(4)
    writer.add_head_count_kv(2)
    writer.add_key_length(32)
    writer.add_rope_dimension_count(32)
    writer.add_vocab_size(96)
    layer = {"attn_norm": (128,), "ffn_norm": (128,), "attn_output": (128, 128)}
    layer |= {"attn_q": (128, 128), "attn_k": (64, 128), "attn_v": (64, 128)}
    tensors = {"token_embd": (96, 128), "output_norm": (128,)}
    if kind == "llama":
        layer |= {"ffn_gate": (256, 128), "ffn_up": (256, 128), "ffn_down": (128, 256)}
    else:
        writer.add_expert_count(4)
        writer.add_expert_used_count(2)
        writer.add_expert_feed_forward_length(768)
        layer |= {"attn_q_norm": (32,), "attn_k_norm": (32,), "ffn_gate_inp": (4, 128)}
        layer |= {f"ffn_{it}_exps": (4, 768, 128) for it in ("gate", "up")}
        layer["ffn_down_exps"], tensors["output"] = (4, 128, 768), (96, 128)
    torch.manual_seed(0)
    for name, shape in (tensors | {f"blk.0.{it}": layer[it] for it in layer}).items():
        values = torch.randn(shape).numpy() / (1 if len(shape) == 1 else 10)
        stored = types.Q8_0 if name.endswith(("attn_v", "embd")) else types.Q4_0
        stored = types.F32 if len(shape) == 1 or name.endswith("inp") else stored
        writer.add_tensor(f"{name}.weight", gguf.quantize(values, stored), raw_dtype=stored)
    for name, values in extra:
        writer.add_tensor(name, values.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@on_each_device
@pytest.mark.parametrize("kind", ["llama", "qwen3moe"])
def test_a_gguf_file_gives_the_logits_of_its_decoded_weights(tmp_path, kind, device):
    path = write_gguf(tmp_path / "model.gguf", kind)
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=path.name)
    model = from_pretrained(path, device, dtype=torch.float32)
    assert_never_expanded(model)
    assert report(model)["model.layers.0.self_attn.q_proj"] == "Q4_0, fused with k_proj"
    assert report(model)["lm_head"] == ("Q8_0" if kind == "llama" else "Q4_0")
    assert_near(logits(model), logits(stock))


def test_a_gguf_file_scales_the_rotary_frequencies(tmp_path):
    factors = torch.linspace(1, 8, 16)
    plain = from_pretrained(write_gguf(tmp_path / "a.gguf", "llama"))
    scaled = from_pretrained(
        write_gguf(tmp_path / "b.gguf", "llama", [("rope_freqs.weight", factors)])
    )
    assert_near(scaled.model.rotary_emb.inv_freq * factors, plain.model.rotary_emb.inv_freq)


def test_a_dense_folder_is_patched(tmp_path):
    stock = small("mixtral")
    stock.save_pretrained(tmp_path, max_shard_size="1MB")
    model = from_pretrained(tmp_path)
    assert all(line.startswith("dense") for line in report(model).values())
    assert_near(logits(model), logits(stock))
    assert logits(from_pretrained(tmp_path, dtype=torch.bfloat16)).dtype == torch.bfloat16


@needs_gpu
def test_a_loaded_model_moves_to_the_gpu(tmp_path):
    stock = quantised_folder(tmp_path, "mixtral", gptq)
    assert_near(logits(from_pretrained(tmp_path).cuda()), logits(stock))


def test_errors_name_the_cause(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        from_pretrained(tmp_path / "absent")
    with pytest.raises(ValueError, match="neither a GGUF file nor a folder"):
        from_pretrained(tmp_path)
    with pytest.raises(NotImplementedError, match="no place for blk.0.odd"):
        from_pretrained(write_gguf(tmp_path / "a.gguf", "llama", [("blk.0.odd", torch.ones(4))]))
    quantised_folder(tmp_path, "llama", gptq)
    with pytest.raises(ValueError, match="not serializable"):
        from_pretrained(tmp_path).save_pretrained(tmp_path / "copy")
    whole = {k: it.clone() for k, it in files.load_file(tmp_path / "model.safetensors").items()}
    for left_out, words in [
        ("0.mlp.up_proj.scales", "scales` is missing"),
        ("1.mlp.up_proj", "lacks"),
    ]:
        write(tmp_path, {name: it for name, it in whole.items() if left_out not in name}, GPTQ)
        with pytest.raises(ValueError, match=words):
            from_pretrained(tmp_path)
    write(tmp_path, {**whole, "model.layers.0.mlp.up_proj.pre_quant_scale": torch.ones(128)}, GPTQ)
    with pytest.raises(NotImplementedError, match="pre_quant_scale"):
        from_pretrained(tmp_path)
    write(tmp_path, {**whole, "model.layers.0.mlp.up_proj.bias": torch.zeros(256)}, GPTQ)
    assert_never_expanded(from_pretrained(tmp_path))
    config = (tmp_path / "config.json").read_text()
    (tmp_path / "config.json").write_text(config.replace('size": 256', 'size": 512'))
    with pytest.raises(ValueError, match=r"is stored as \(128, 256\)"):
        from_pretrained(tmp_path)
