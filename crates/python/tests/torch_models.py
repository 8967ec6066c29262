"""Small Transformers models with random weights, and ways to compare models."""

import copy

import pytest
from torch_support import torch

from crossgemm import pack

SIZES = {"vocab_size": 96, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.08}
PLAIN = {"intermediate_size": 256}
GROUPED = {**PLAIN, "num_key_value_heads": 2, "head_dim": 32}
EXPERTS = {**GROUPED, "num_experts_per_tok": 2}
MODELS = {
    "llama": {**GROUPED, "tie_word_embeddings": True},
    "qwen2": GROUPED,
    "qwen3": GROUPED,
    "mistral": GROUPED,
    "gemma2": GROUPED,
    "phi3": GROUPED,
    "gpt_neox": PLAIN,
    "gpt2": {},
    "bert": {**PLAIN, "is_decoder": True},
    "mixtral": {**EXPERTS, "num_local_experts": 4},
    "qwen3_moe": {**EXPERTS, "num_experts": 8, "moe_intermediate_size": 128},
    "gpt_oss": {**EXPERTS, "num_local_experts": 4},
}


def small(kind, device="cpu", **settings):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **{**SIZES, **MODELS[kind], **settings})
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    return model.to(device).eval()


def tokens(model, batch=2, length=9):
    random = torch.Generator().manual_seed(1)
    return torch.randint(3, 96, (batch, length), generator=random).to(model.device)


def logits(model):
    with torch.no_grad():
        return model(tokens(model), use_cache=False).logits


def rounded(stock, lines, format):
    """A copy of the model with the values of `format` in the layers that a report says have it."""
    model = copy.deepcopy(stock)
    for name in (name for name, line in lines.items() if line.startswith(format)):
        module = model.get_submodule(name)
        is_k_by_n = type(module).__name__ in ("Conv1D", "GptOssExperts")
        for own, weight in module.named_parameters(recurse=False):
            if not own.endswith("bias"):
                weight = weight.data.mT if is_k_by_n else weight.data
                weight.copy_(torch.from_numpy(pack(weight.cpu(), format).dequantize()))
    return model
