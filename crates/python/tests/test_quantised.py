"""`load`, and `pack` with a format."""

import json

import numpy as np
import pytest
from support import Arrays, assert_equal, assert_near, integers, layer, normal

from crossgemm import linear, load, pack

FORMATS = ["int4", "int8", "fp8", "fp8-block", "mxfp4"]
GGUF_TYPES = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "MXFP4", "F32", "F16", "BF16"]


def int8_checkpoint(n, k):
    """The tensors of a weight of small integers, and its values."""
    codes, scales = integers(n, k, seed=1), np.abs(integers(n, 1, seed=2)) + 1
    return {"up.weight": codes.astype("i1"), "up.weight_scale": scales}, codes * scales


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("gated", [False, True])
def test_a_layer_is_exact_on_integers(arrays, dtype, gated):
    (tensors, w), bias = int8_checkpoint(160, 75), integers(160, seed=2)
    weight = load(tensors, "up.weight", arrays.device)
    for rows in [(), (1,), (2, 3, 37), (0,)]:
        x, residual = integers(*rows, 75), integers(*rows, 80 if gated else 160, seed=3)
        options = {"gated": gated, "residual": arrays(residual), "out_dtype": "float32"}
        y = linear(arrays(x, dtype), weight, arrays(bias), activation="relu", **options)
        assert_equal(arrays.back(y), layer(x, w, bias, residual, gated))


@pytest.mark.parametrize("format", FORMATS)
def test_a_packed_weight_multiplies_as_its_values(arrays, format):
    w, x = normal(192, 1024), integers(5, 1024)
    weight = pack(arrays(w), format)
    assert (weight.format, weight.shape) == (format, (192, 1024))
    assert weight.nbytes <= 1.15 * w.size * (0.5 if "4" in format else 1)
    assert_near(weight.dequantize(), w, 0.13 if "4" in format else 0.03)
    assert_near(arrays.back(linear(arrays(x), weight)), x @ weight.dequantize().T, 1e-5)


def test_int8_activations_are_close():
    weight, x = pack(normal(64, 512), "int4"), normal(3, 512, seed=1)
    assert_near(linear(x, weight, precision="int8"), linear(x, weight), 0.01)


@pytest.mark.parametrize("rows", [9, 200])
def test_a_torch_graph_replays_the_layer(rows):
    arrays, (tensors, w), x = Arrays("torch-cuda"), int8_checkpoint(512, 256), integers(rows, 256)
    inputs, graph = arrays(x * 0, "bfloat16"), arrays.module.cuda.CUDAGraph()
    weight = load(tensors, "up.weight", inputs.device)
    with arrays.module.cuda.graph(graph):
        y = linear(inputs, weight, out_dtype="float32")
    inputs.copy_(arrays(x))
    graph.replay()
    assert_equal(arrays.back(y), x @ w.T)


@pytest.mark.parametrize("name", GGUF_TYPES)
def test_a_gguf_file_has_the_values_that_its_maker_decodes(tmp_path, name):
    gguf = pytest.importorskip("gguf")
    kind, path = gguf.GGMLQuantizationType[name], tmp_path / "modèle.gguf"
    blocks = gguf.quantize(normal(3, 21, 96), kind)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_token_list(["a", "b"])
    writer.add_tensor("stack", blocks, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    values, x = gguf.dequantize(blocks, kind), integers(2, 96)
    if "F" not in name[:2]:
        assert_equal(load(path, "stack").dequantize(), values)
    weight = load(str(path), "stack[2]")
    assert_equal(weight.dequantize(), values[2])
    assert_near(linear(x, weight), x @ values[2].T, 1e-5)


def test_a_folder_has_the_configuration(tmp_path):
    save_file = pytest.importorskip("safetensors.numpy").save_file
    tensors = {
        "up.qweight": np.full((4, 8), 0x76543210, "i4"),
        "up.qzeros": np.full((1, 1), 0x22222222, "i4"),
        "up.scales": np.full((1, 8), 0.5, "f2"),
    }
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"config\.json"):
        load(tmp_path, "up.weight")
    # The first version of the format stores each zero point less one.
    for version, zero_point in [("gptq", 3), ("gptq_v2", 2)]:
        config = {"quant_method": "gptq", "bits": 4, "group_size": 32, "checkpoint_format": version}
        (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config}))
        values = np.tile(np.arange(8) - zero_point, (8, 4)) / 2
        assert_equal(load(tmp_path, "up.weight").dequantize(), values)
        assert_equal(load(tensors, "up.weight", config=config).dequantize(), values)


def test_errors_name_the_cause(tmp_path):
    (tensors, _), x = int8_checkpoint(3, 4), integers(2, 4)
    weight, stack = load(tensors, "up.weight"), pack(normal(2, 3, 4), "int8")
    (tmp_path / "cut.gguf").write_bytes(b"GGUF\3\0\0\0\1")
    for call, error, words in [
        (lambda: load(tmp_path / "none.gguf", "w"), FileNotFoundError, "none.gguf"),
        (lambda: load(tmp_path / "cut.gguf", "w"), ValueError, "is truncated"),
        (lambda: load(tensors, "down.weight"), ValueError, "down.weight"),
        (lambda: load({"w": x * 1j}, "w"), TypeError, "complex64"),
        (lambda: linear(x.astype("f8"), weight), TypeError, "convert x"),
        (lambda: linear(x[:, :3], weight), ValueError, "last axes"),
        (lambda: linear(x, stack), ValueError, "grouped_linear"),
        (lambda: pack(x * np.nan, "int4"), ValueError, "not finite"),
    ]:
        with pytest.raises(error, match=words):
            call()
