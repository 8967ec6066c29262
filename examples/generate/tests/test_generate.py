"""Holds the example's greedy tokens to those of Transformers. `.ci/checks/generate.sh` runs this.

The real model is HuggingFaceTB/SmolLM2-135M-Instruct (Apache-2.0). `GENERATE` names the program, and
`CROSSGEMM_BACKEND` the device for the real model.
"""

import json
import os
import shutil
import subprocess
from pathlib import Path

import gguf
import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

PROMPT = "<|im_start|>user\nWhat happened in 1969? Naïve answers only.<|im_end|>\n<|im_start|>assistant\n"
# It is longer than the tokens that the example takes at a time.
LONG_PROMPT = " ".join(f"{number} sheep," for number in range(40))
NEW = 16


def generate(model, prompt, *flags):
    command = [os.environ["GENERATE"], model, prompt, "--tokens", str(NEW), *flags]
    return subprocess.run(command, capture_output=True, text=True)


def tokens(model, prompt, *flags):
    done = generate(model, prompt, "--ids", *flags)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def greedy(reference, given):
    return reference.generate(torch.tensor([given]), max_new_tokens=NEW, do_sample=False)[
        0
    ].tolist()


@pytest.fixture(scope="module")
def smol():
    files = ["*.json", "model.safetensors"]
    skipped = ["*/*", "*_results.json", "trainer_state.json"]
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    return Path(snapshot_download(name, allow_patterns=files, ignore_patterns=skipped))


@pytest.fixture(scope="module")
def tokenizer(smol):
    return AutoTokenizer.from_pretrained(smol)


@pytest.fixture(scope="module")
def stock(smol):
    return LlamaForCausalLM.from_pretrained(smol, dtype=torch.float32)


@pytest.mark.parametrize("prompt", [PROMPT, LONG_PROMPT], ids=["chat", "long"])
def test_safetensors(smol, tokenizer, stock, prompt):
    assert tokens(smol, prompt, "--dtype", "f32") == greedy(stock, tokenizer.encode(prompt))


@pytest.mark.parametrize("flags", [[], ["--quantise", "int8", "--precision", "int8"]])
def test_text_in_fewer_bits(smol, flags):
    done = generate(smol, "The capital of France is", *flags)
    assert done.stdout.startswith("The capital of France is Paris"), done.stdout + done.stderr


def write_gguf(path, model, vocabulary, types):
    """Stores a model as llama.cpp does. `types` has the type of each kind of layer's weight."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])

    words = sorted(vocabulary["model"]["vocab"], key=vocabulary["model"]["vocab"].get)
    special = {token["content"] for token in vocabulary["added_tokens"]}
    kinds = [gguf.TokenType.CONTROL if it in special else gguf.TokenType.NORMAL for it in words]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(words)
    writer.add_token_types(kinds)
    writer.add_token_merges(vocabulary["model"]["merges"])
    writer.add_eos_token_id(config.eos_token_id)

    if config.rope_parameters["rope_type"] == "llama3":
        exponents = torch.arange(0, config.head_dim, 2) / config.head_dim
        plain = config.rope_parameters["rope_theta"] ** -exponents
        writer.add_tensor("rope_freqs.weight", (plain / model.model.rotary_emb.inv_freq).numpy())
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        name, values = names.get_name(name, [".weight"]), parameter.detach()
        role = name.split(".")[-2]
        if role in ["attn_q", "attn_k"]:
            halves = values.unflatten(0, (-1, 2, config.head_dim // 2))
            values = halves.transpose(1, 2).flatten(0, 2)
        kind = gguf.GGMLQuantizationType[types.get(role, "F32")]
        writer.add_tensor(name, gguf.quantize(values.numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_quantised_gguf(tmp_path, smol, tokenizer, stock):
    types = dict.fromkeys(["token_embd", "attn_v", "attn_output"], "Q8_0")
    types |= dict.fromkeys(["attn_q", "attn_k", "ffn_gate", "ffn_up"], "Q4_0") | {"ffn_down": "F16"}
    path = tmp_path / "model.gguf"
    write_gguf(path, stock, json.loads((smol / "tokenizer.json").read_text()), types)
    # Transformers reads the file by itself, and decodes its weights.
    decoded = LlamaForCausalLM.from_pretrained(tmp_path, gguf_file=path.name, dtype=torch.float32)
    assert tokens(path, PROMPT, "--dtype", "f32") == greedy(decoded, tokenizer.encode(PROMPT))


@pytest.fixture
def tiny(tmp_path, smol):
    """A random model with what SmolLM2 lacks: Llama 3's rotary scaling and a head of its own."""
    rope = {"rope_type": "llama3", "rope_theta": 1e4, "original_max_position_embeddings": 32}
    rope |= {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    sizes = {"hidden_size": 32, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 16}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 49152}
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(rope_parameters=rope, initializer_range=0.3, **sizes))
    model.save_pretrained(tmp_path)
    shutil.copy(smol / "tokenizer.json", tmp_path)
    return model.eval()


@pytest.mark.parametrize("backend", ["cpu", "ascend-sim"])
def test_llama_3(tmp_path, tokenizer, tiny, backend):
    wanted = greedy(tiny, tokenizer.encode(PROMPT))
    write_gguf(tmp_path / "m.gguf", tiny, json.loads((tmp_path / "tokenizer.json").read_text()), {})
    for path in [tmp_path, tmp_path / "m.gguf"][: 2 if backend == "cpu" else 1]:
        assert tokens(path, PROMPT, "--dtype", "f32", "--backend", backend) == wanted


def test_quantised_safetensors(tmp_path, tokenizer, tiny):
    tensors = load_file(tmp_path / "model.safetensors")
    for name, parameter in tiny.model.layers.named_parameters("model.layers"):
        if parameter.ndim == 2:
            scale = parameter.detach().abs().amax(1, keepdim=True) / 448
            tensors[name] = (parameter.detach() / scale).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale"] = scale
            parameter.data = tensors[name].float() * scale
    save_file(tensors, tmp_path / "model.safetensors")
    assert tokens(tmp_path, PROMPT, "--dtype", "f32") == greedy(tiny, tokenizer.encode(PROMPT))


@pytest.mark.parametrize(
    ("change", "prompt", "words"),
    [
        ({"model_type": "gpt2"}, PROMPT, 'the architecture is "gpt2"'),
        ({"num_key_value_heads": 0}, PROMPT, "4 heads cannot share 0"),
        ({"intermediate_size": 64}, PROMPT, "mlp.gate_proj is f32 (96, 32), not [64, 32]"),
        ({"num_hidden_layers": 3}, PROMPT, "there is no weight `model.layers.2."),
        ({"max_position_embeddings": 20}, PROMPT, "more than the model's 20"),
        ({}, "", "the prompt is empty"),
    ],
)
def test_refusals(tmp_path, tiny, change, prompt, words):
    (tmp_path / "config.json").write_text(json.dumps(tiny.config.to_dict() | change))
    done = generate(tmp_path, prompt)
    assert done.returncode == 1 and words in done.stderr, done.stderr
