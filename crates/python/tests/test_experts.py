"""`grouped_linear`, `moe`, and stacks of experts."""

import numpy as np
import pytest
from support import Arrays, assert_equal, assert_near, integers, layer, normal

from crossgemm import grouped_linear, linear, load, moe, pack

ENDS = [0, 3, 3, 40, 41, 41]
GROUPS = np.repeat(range(6), np.diff([0, *ENDS]))
FORMATS = [None, "int4", "int8", "fp8", "fp8-block", "mxfp4"]


def by_row(compute):
    return np.stack([compute(row, group) for row, group in enumerate(GROUPS)])


def mixture(x, gate_up, down, experts, weights):
    hidden = [[layer(row, gate_up[e], 0, 0, True) for e in own] for row, own in zip(x, experts)]
    return np.einsum("tk,tkn,tkhn->th", weights, np.array(hidden), down[experts])


@pytest.mark.parametrize("form", [lambda w: w, pack], ids=["array", "packed"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("gated", [False, True])
def test_each_group_is_a_layer(arrays, form, dtype, gated):
    x, w, bias = integers(41, 75), integers(6, 70, 75, seed=1), integers(6, 70, seed=2)
    residual = integers(41, 35 if gated else 70, seed=3)
    expected = by_row(lambda row, at: layer(x[row], w[at], bias[at], residual[row], gated))
    options = {"gated": gated, "residual": arrays(residual), "out_dtype": "float32"}
    inputs, ends = (arrays(x, dtype), form(arrays(w, dtype))), np.array(ENDS)
    for offsets in [ENDS, arrays(ends, "int32"), arrays(ends, "int64")]:
        y = grouped_linear(*inputs, offsets, arrays(bias), activation="relu", **options)
        assert_equal(arrays.back(y), expected)


@pytest.mark.parametrize("format", FORMATS)
def test_a_packed_stack_multiplies_as_its_values(arrays, format):
    x, w = integers(41, 160), normal(6, 70, 160)
    stack = pack(arrays(w), format)
    values = stack.dequantize()
    assert_near(values, w, 0.13)
    y = grouped_linear(arrays(x), stack, ENDS)
    assert_near(arrays.back(y), by_row(lambda row, at: values[at] @ x[row]), 1e-5)
    assert grouped_linear(arrays(x[:0]), stack, [0] * 6).shape == (0, 70)


def test_groups_have_scales_of_their_own(arrays):
    x, w, rows = integers(41, 75), integers(6, 70, 75, seed=1), 2 ** integers(41, 1, seed=2)
    codes = [arrays(it, "float8_e4m3fn") for it in (x, w)]
    for shape in [(6,), (6, 70), (6, 70, 1)]:
        scale = 2 ** integers(*shape, seed=3)
        y = grouped_linear(*codes, ENDS, a_scale=arrays(rows), b_scale=arrays(scale))
        expected = by_row(lambda row, at, scale=scale: w[at] @ x[row] * scale[at].ravel())
        assert_equal(arrays.back(y), expected * rows)


def test_interleaved_rows_are_the_gate_and_up(arrays):
    x, w, bias = integers(3, 75), integers(70, 75, seed=1), integers(70, seed=2)
    halves = np.r_[0:70:2, 1:70:2]
    for weight in [arrays(w), pack(arrays(w))]:
        y = linear(arrays(x), weight, arrays(bias), activation="relu", interleaved=True)
        assert_equal(arrays.back(y), layer(x, w[halves], bias[halves], 0, True))


@pytest.mark.parametrize("format", FORMATS)
def test_a_mixture_sums_each_tokens_experts(arrays, format):
    x, weights = normal(37, 96), normal(37, 3, seed=1)
    experts = np.random.default_rng(0).choice([0, 1, 3, 4], (37, 3))
    stacks = [pack(arrays(normal(5, *shape, seed=2)), format) for shape in [(128, 96), (96, 64)]]

    def run(tokens, **options):
        routing = arrays(experts[tokens], "int64"), arrays(weights[tokens])
        return moe(arrays(x[tokens]), *stacks, *routing, "relu", batch_invariant=True, **options)

    out = arrays(x * np.nan)
    assert run(slice(None), out=out) is out
    expected = mixture(x, *(it.dequantize() for it in stacks), experts, weights)
    assert_near(arrays.back(out), expected, 1e-5)
    for tokens in [slice(5, 6), slice(9, 30), slice(0)]:
        assert_equal(arrays.back(run(tokens)), arrays.back(out)[tokens])


@pytest.mark.parametrize("quantised", [False, True])
@pytest.mark.parametrize(
    "module, parts",
    [("mlp", ["gate_proj", "up_proj", "down_proj"]), ("block_sparse_moe", ["w1", "w3", "w2"])],
)
def test_load_stacks_experts_that_are_stored_apart(quantised, module, parts):
    values, tensors = integers(3, 12, 8, 8), {"0.mlp.gate.weight": integers(12, 8)}
    for (part, expert), _ in np.ndenumerate(values[..., 0, 0]):
        name, own = f"0.{module}.experts.{expert}.{parts[part]}.weight", values[part, expert]
        tensors[name] = own.astype("i1") if quantised else own
        if quantised:
            tensors[f"{name}_scale"] = np.full((8, 1), expert + 1, "f4")
            own *= expert + 1
    for name, expected in [
        ("0.mlp.experts.gate_up_proj", np.concatenate(values[:2], 1)),
        ("0.mlp.experts.down_proj", values[2]),
        (f"0.{module}.experts.*.{parts[1]}.weight", values[1]),
    ]:
        assert_equal(load(tensors, name).dequantize(), expected)
    del tensors[f"0.{module}.experts.4.{parts[1]}.weight"]
    with pytest.raises(ValueError, match=f"experts.4.{parts[1]}"):
        load(tensors, "0.mlp.experts.gate_up_proj")


def test_load_takes_experts_that_are_one_tensor():
    name, w, x = "0.mlp.experts.down_proj", integers(6, 10, 8), integers(41, 8, seed=1)
    stack = load({name: w.astype("f2")}, name)
    assert_equal(grouped_linear(x, stack, ENDS), by_row(lambda row, at: w[at] @ x[row]))
    assert_equal(load({name: w}, f"{name}[4]").dequantize(), w[4])


def small_model(family, dtype):
    """One layer of a model of Transformers, with a block whose weights are of a telling size."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers", "5")
    config = getattr(transformers, f"{family}Config")(
        **{"vocab_size": 8, "hidden_size": 64, "num_hidden_layers": 1, "num_experts_per_tok": 2},
        **{"intermediate_size": 96, "moe_intermediate_size": 96, "num_local_experts": 6},
    )
    config.num_attention_heads = config.num_key_value_heads = 2
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(config, experts_implementation="eager")
    for parameter in model.requires_grad_(False).layers[0].mlp.parameters():
        # gpt-oss's clamp then binds for some elements.
        parameter.copy_(parameter.normal_(std=0.6).to(getattr(torch, dtype)))
    return model.eval(), torch.randn(1, 23, 64).to(getattr(torch, dtype))


both_types = pytest.mark.parametrize("dtype, tolerance", [("float32", 1e-5), ("bfloat16", 0.01)])


@both_types
@pytest.mark.parametrize("family", ["Mixtral", "Qwen3Moe"])
def test_moe_is_the_torch_block_of_transformers(tmp_path, family, dtype, tolerance):
    model, x = small_model(family, dtype)
    block, names = model.layers[0].mlp, ["gate_up_proj", "down_proj"]
    _, weights, experts = block.gate(x[0].float())
    model.save_pretrained(tmp_path)
    for stacks in [
        [getattr(block.experts, name).to(x.dtype) for name in names],
        [load(model.state_dict(), f"layers.0.mlp.experts.{name}") for name in names],
        [load(tmp_path, f"layers.0.mlp.experts.{name}") for name in names],
    ]:
        y = moe(x[0], *stacks, experts, weights)
        assert_near(y.float().numpy(), block(x.float())[0].numpy(), tolerance)


@both_types
def test_moe_is_the_torch_block_of_gpt_oss(dtype, tolerance):
    model, x = small_model("GptOss", dtype)
    block = model.layers[0].mlp
    own, (_, weights, experts) = block.experts, block.router(x[0].float())
    options = {"gate_up_bias": own.gate_up_proj_bias, "down_bias": own.down_proj_bias}
    stacks = own.gate_up_proj, own.down_proj
    for form in [lambda w: w, pack, lambda w: pack(w, "mxfp4")]:
        given = [form(w.mT.to(x.dtype)) for w in stacks]
        for w, stack in zip(stacks, given):
            if getattr(stack, "format", None):
                w.mT.copy_(w.new_tensor(stack.dequantize()))
        y = moe(x[0], *given, experts, weights, "swiglu_oai", interleaved=True, **options)
        assert_near(y.float().numpy(), block(x.float())[0][0].numpy(), tolerance)


@pytest.mark.parametrize("name", ["numpy-cpu", "torch-cpu"])
def test_errors_name_the_cause(name):
    arrays = Arrays(name)
    x, w, down = (arrays(integers(*shape)) for shape in [(4, 6), (2, 8, 6), (2, 6, 4)])
    experts, weights = arrays(np.ones((4, 1)), "int64"), arrays(np.ones((4, 1)))
    for ends in [[3, 2], [-1, 4], [2, 5], [1, 3], [2, 2**32 + 4]]:
        with pytest.raises(ValueError, match="must rise to the 4 rows"):
            grouped_linear(x, w, arrays(np.array(ends), "int64"))
    for call, error, words in [
        (lambda: grouped_linear(x, w, [4]), ValueError, "one end for each"),
        (lambda: grouped_linear(x, w, [2.0, 4.0]), TypeError, "integers"),
        (lambda: grouped_linear(x, w, [[2, 4]]), ValueError, "vector"),
        (lambda: grouped_linear(x, w[0], [4]), ValueError, "groups×n×k"),
        (lambda: grouped_linear(x, w, [2, 4], x), ValueError, "bias"),
        (lambda: moe(x, w, down, experts * 2, weights), ValueError, "expert 2 of 2"),
        (lambda: moe(x, w, down, experts << 32, weights), ValueError, "asks for expert"),
        (lambda: moe(x, w, down, weights, weights), TypeError, "integers"),
        (lambda: moe(x, w, down, experts[:3], weights), ValueError, "top_k"),
        (lambda: moe(x, w, w, experts, weights), ValueError, "does not lead into"),
        (lambda: moe(x, w[0], down, experts, weights), ValueError, "3 axes"),
        (lambda: moe(x, w, down, experts, weights, out=x), ValueError, "overlap"),
        (lambda: moe(x, w, down, experts, weights, out=x[:3] * 1), ValueError, "3×6"),
    ]:
        with pytest.raises(error, match=words):
            call()
