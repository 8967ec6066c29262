"""`crossgemm.torch.patch` on Transformers' models: small random ones, SmolLM2 and GPT-2."""

import copy

import pytest
from torch_models import MODELS, logits, rounded, small, tokens
from torch_support import assert_near, needs_gpu, on_each_device, torch

from crossgemm.torch import patch, report

transformers = pytest.importorskip("transformers")

PUBLISHED = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"]
# What the layers of each model must be fused with.
FUSIONS = dict.fromkeys(["llama", "qwen2", "qwen3", "mistral"], ["k_proj and v_proj", "gated silu"])
FUSIONS |= {
    "gemma2": ["k_proj and v_proj", "gated gelu_tanh"],
    "phi3": ["gated silu"],
    "gpt_neox": ["with gelu"],
    "gpt2": ["with gelu_tanh"],
    "bert": ["key and value", "with gelu"],
    "mixtral": ["experts with silu"],
    "qwen3_moe": ["experts with silu"],
    "gpt_oss": ["experts with swiglu_oai"],
}


def generate(model, prompt, count):
    mask = torch.ones_like(prompt)
    options = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False}
    return model.generate(prompt, attention_mask=mask, pad_token_id=0, **options).tolist()


@on_each_device
@pytest.mark.parametrize("format", [None, "int4"])
@pytest.mark.parametrize("kind", MODELS)
def test_a_model_is_fused_and_gives_the_stock_logits(kind, format, device):
    stock = small(kind, device)
    ours = patch(copy.deepcopy(stock), format)
    lines = report(ours)
    assert not any(line.startswith("left") for line in lines.values())
    for fusion in FUSIONS[kind]:
        assert sum(line.endswith(fusion) for line in lines.values()) >= 2
    if format:
        assert [line[:5] for line in lines.values()].count("dense") == 1
        stock = rounded(stock, lines, format)
    assert_near(logits(ours), logits(stock))
    assert generate(ours, tokens(ours), 3) == generate(stock, tokens(stock), 3)


@on_each_device
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_model_gives_the_stock_tokens(name, device):
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError:
        if device == "cpu" and not torch.cuda.is_available():
            raise
        pytest.skip(f"this GPU's host cannot fetch {name}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt = tokenizer("To multiply two matrices, first", return_tensors="pt").input_ids.to(device)
    expected = generate(model.to(device), prompt, 16)
    assert generate(patch(model), prompt, 16) == expected
    assert all(line.startswith("dense") for line in report(model).values())


@on_each_device
@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen3_moe", "gpt_oss"])
def test_a_fine_tuning_step_gives_the_stock_gradients(kind, device):
    stock = small(kind, device)
    ours = patch(copy.deepcopy(stock))
    for model in (stock, ours):
        torch.manual_seed(0)
        model.train()(tokens(model), labels=tokens(model)).loss.backward()
        torch.optim.SGD(model.eval().parameters(), 0.1).step()
    for found, expected in zip(ours.parameters(), stock.parameters(), strict=True):
        assert_near(found.grad, expected.grad)
    assert_near(logits(ours), logits(stock))


@on_each_device
@pytest.mark.parametrize("format", [None, "int4"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen3_moe"])
def test_a_batch_invariant_layer_gives_a_sequence_the_same_bits(kind, dtype, format, device):
    model = patch(small(kind, device).to(dtype), format, batch_invariant=True)
    names = [*report(model), *[it for it, _ in model.named_modules() if it.endswith(".mlp")]]
    for name in names:
        module = model.get_submodule(name)
        if hasattr(module, "experts"):
            continue
        width = getattr(module, "in_features", None) or getattr(module, "nx", 128)
        inputs = [torch.randn(150, width, device=device, dtype=dtype)]
        if name.endswith("experts"):
            weights, experts = torch.rand(150, 8, device=device, dtype=dtype).topk(2)
            inputs += [experts, weights]
        with torch.no_grad():
            together = module(*inputs)
            for rows in (slice(0, 1), slice(70, 75), slice(110, 150)):
                assert torch.equal(module(*(it[rows] for it in inputs)), together[rows]), name


@on_each_device
@pytest.mark.parametrize("format", [None, "int4"])
def test_lora_trains_on_a_patched_model(format, device):
    peft, stock = pytest.importorskip("peft"), small("llama", device)
    ours = patch(copy.deepcopy(stock), format)
    stock, gradients = rounded(stock, report(ours), format) if format else stock, []
    for model in (stock, ours):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
        adapted = peft.get_peft_model(model, config)
        adapted.gradient_checkpointing_enable()
        adapted.train()(tokens(model), labels=tokens(model)).loss.backward()
        gradients.append([it.grad for it in adapted.parameters() if it.requires_grad])
    assert len(gradients[0]) == 8
    for expected, found in zip(*gradients, strict=True):
        assert_near(found, expected)
    assert_near(logits(ours), logits(stock))


@pytest.mark.parametrize("change", ["clamp", "scale", "activation"])
def test_experts_that_compute_something_else_are_left(change):
    stock = small("gpt_oss" if change == "clamp" else "mixtral")
    experts = stock.model.layers[0].mlp.experts
    if change == "clamp":
        experts.limit = 9.0
    elif change == "activation":
        experts.act_fn = torch.nn.Mish()
    else:

        class Normalising(type(experts)):
            def forward(self, x, chosen, weights):
                return super().forward(x, chosen, weights / weights.sum(-1, keepdim=True))

        experts.__class__ = Normalising
    lines = report(ours := patch(copy.deepcopy(stock)))
    assert lines["model.layers.0.mlp.experts"].startswith("left")
    assert lines["model.layers.1.mlp.experts"].startswith("dense")
    assert_near(logits(ours), logits(stock))


def test_a_dense_model_is_saved_resized_and_inspected_as_before(tmp_path):
    stock = small("llama")
    ours = patch(copy.deepcopy(stock))
    assert ours.lm_head.weight is ours.model.embed_tokens.weight
    ours.save_pretrained(tmp_path)
    assert torch.equal(logits(type(stock).from_pretrained(tmp_path)), logits(stock))
    states = [it(tokens(it), output_hidden_states=True).hidden_states for it in (ours, stock)]
    assert_near(*map(torch.stack, states))
    ours.resize_token_embeddings(100, mean_resizing=False)
    assert_near(logits(ours)[..., :96], logits(stock))


def test_a_quantised_model_refuses_to_be_saved_without_its_weights(tmp_path):
    with pytest.raises(RuntimeError, match="quantised weight"):
        patch(small("llama"), "int4").save_pretrained(tmp_path)


@pytest.mark.parametrize("kind, format", [("llama", None), ("qwen3_moe", "int4")])
def test_a_model_compiles_to_one_graph(kind, format):
    model = patch(small(kind, num_hidden_layers=1), format)
    torch.compiler.reset()
    assert_near(logits(torch.compile(model, fullgraph=True, backend="aot_eager")), logits(model))


@needs_gpu
@pytest.mark.parametrize("format", [None, "int4"])
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "gpt_oss"])
def test_a_graph_replays_a_block(kind, format):
    block = patch(small(kind, "cuda").bfloat16(), format).model.layers[0].mlp
    if kind == "gpt_oss" and not format:
        assert block.experts.down_proj.mT.is_contiguous()
    x, graph = torch.zeros(2, 8, 128, device="cuda", dtype=torch.bfloat16), torch.cuda.CUDAGraph()
    with torch.no_grad():
        block(x)
        with torch.cuda.graph(graph):
            y = block(x)
        x.normal_()
        graph.replay()
        assert torch.equal(y[0], block(x)[0])
