"""Right answers from mixed ranks, within their memory."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

GOLDEN = Path(__file__).resolve().parents[2] / "conformance/golden"
RUN = ["run", "a.npy", "b.npy", "-o", "c.npy", "--strict"]
MIXED = ["--backend", "ascend-sim,cpu"]
MIB = 1 << 20


def golden_cases():
    others = {GOLDEN / "quantised.safetensors", GOLDEN / "compound.safetensors"}
    for path in sorted(set(GOLDEN.glob("*.safetensors")) - others):
        with safe_open(path, "numpy") as file:
            for label, options in sorted(file.metadata().items()):
                if label != "format":
                    yield pytest.param(path, label, options.split(), id=label)


def rounded(values, dtype):
    with np.errstate(over="ignore", invalid="ignore"):
        return values.astype(dtype).astype(np.float64)


@pytest.mark.parametrize(("path", "label", "options"), list(golden_cases()))
def test_golden_data(cluster, path, label, options):
    output, precision, activation, alpha, beta = options
    with safe_open(path, "numpy") as file:
        names = [name for name in file.keys() if name.rpartition(":")[0] == label]
        given = {name.rpartition(":")[2]: file.get_tensor(name) for name in names}
    double = given["a"].dtype == np.float64
    args = ["run", f"{path}:{label}:a", f"{path}:{label}:b", "-o", "c.safetensors", "--strict"]
    args += ["--out-dtype", output, "--precision", precision, "--activation", activation]
    args += ["--alpha", alpha, "--beta", beta if "c" in given else 0]
    args += [
        word for x in ["c", "bias"] if x in given for word in [f"--{x}", f"{path}:{label}:{x}"]
    ]
    # The NPU has no f64, except through the integer products of the reproducible precision.
    args += ["--backend", "cpu"] if double and precision == "native" else MIXED
    report = cluster.json(3, *args)
    got = load_file(cluster.folder / "c.safetensors")["c"]
    rows = [rank["rows"] for rank in report["ranks"]]
    assert min(rows) > 0 or sum(rows) < 3

    if "bits" in given:
        assert got.tobytes() == given["bits"].tobytes()
    elif "exact" in given:
        np.testing.assert_array_equal(got.astype(np.float64), rounded(given["exact"], got.dtype))
    else:
        # The conformance suite's bound. These ranks have no TF32.
        epsilon = float(np.finfo(np.float64 if double else np.float32).eps)
        factor = (given["a"].shape[2] + 8) * epsilon
        if activation in ["gelu", "silu"]:
            factor = 1.13 * factor + 16 * epsilon
        bound = factor * given["magnitude"].astype(np.float64)
        low, high = (rounded(given["near"] + sign * bound, got.dtype) for sign in [-1, 1])
        assert np.all((low <= got.astype(np.float64)) & (got.astype(np.float64) <= high))


@pytest.mark.parametrize("memory", ["1GiB", "100KiB"])
def test_quantised_weights(cluster, memory):
    a, codes = cluster.operands((90, 200), (70, 200))
    scales = 2.0 ** np.arange(70, dtype=np.float32).reshape(70, 1).clip(0, 3)
    tensors = {"up.weight": codes.astype(np.int8), "up.weight_scale": scales}
    save_file(tensors, cluster.folder / "model.safetensors")
    args = ["run", "a.npy", "model.safetensors:up.weight", "--transpose-b", "-o", "c.npy"]
    cluster.json(3, *args, *MIXED, "--memory", memory)
    np.testing.assert_array_equal(cluster.result(), a @ (codes * scales).T)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.float64])
def test_reproducible_bits_do_not_depend_on_the_split(cluster, dtype):
    random = np.random.default_rng(1)
    a, b = random.standard_normal((131, 300)), random.standard_normal((300, 70))
    a *= 2.0 ** random.integers(-20, 20, (131, 1))
    cluster.save(a=a.astype(dtype), b=b.astype(dtype), bias=b[0].astype(np.float32))
    args = [*RUN, "--precision", "reproducible", "--bias", "bias.npy", "--activation", "relu"]
    args += ["--dtype", np.dtype(dtype).name]
    splits = [(1, "cpu", "1GiB"), (2, "cpu", "200KiB"), (4, "cpu,ascend-sim", "50KiB")]
    results = set()
    for ranks, backends, memory in splits:
        cluster.json(ranks, *args, "--backend", backends, "--memory", memory)
        results.add(cluster.result().tobytes())
    assert len(results) == 1


@pytest.mark.parametrize("memory", ["1GiB", "700B"])
@pytest.mark.parametrize(
    "shapes",
    [
        [(37, 9), (9, 23)],
        [(11, 4, 9), (11, 9, 5)],
        [(11, 4, 9), (9, 5)],
        [(4, 9), (11, 9, 5)],
        [(5, 1, 3, 9), (2, 9, 23)],
        [(9,), (7, 9, 23)],
        [(3, 10, 9), (9,)],
        [(9,), (9,)],
    ],
    ids=str,
)
def test_shapes_follow_numpy(cluster, shapes, memory):
    a, b = cluster.operands(*shapes)
    product = a @ b
    # The addend is broadcast along its second last axis, and stored in Fortran order.
    shape = [1 if i == product.ndim - 2 else side for i, side in enumerate(product.shape)]
    c = np.arange(np.prod(shape), dtype=np.float32).reshape(shape, order="F")
    cluster.save(old=c)
    cluster.json(3, *RUN, *MIXED, "--memory", memory, "--alpha", 2, "--beta", -1, "--c", "old.npy")
    np.testing.assert_array_equal(cluster.result(), 2 * product - c, strict=True)


@pytest.mark.parametrize("shapes", [[(0, 3), (3, 4)], [(5, 0), (0, 4)], [(2, 5, 3), (3, 0)]])
def test_empty_operands(cluster, shapes):
    a, b = cluster.operands(*shapes)
    cluster.json(3, *RUN, *MIXED)
    np.testing.assert_array_equal(cluster.result(), a @ b, strict=True)


def test_transposed_swapped_and_promoted_files(cluster):
    a, b = cluster.operands((50, 31), (31, 45))
    cluster.save(a=a.T.astype(">f4"), b=np.ascontiguousarray(b.T).astype(np.int8), bias=b[0])
    flags = ["--transpose-a", "--transpose-b", "--bias", "bias.npy", "--memory", "3KiB"]
    cluster.json(3, *RUN, *MIXED, *flags)
    np.testing.assert_array_equal(cluster.result(), a @ b + b[0], strict=True)


@pytest.mark.parametrize(("dtype", "scale"), [(np.int64, 2**27 + 1), (np.complex64, 1 + 2j)])
def test_integers_and_complex_numbers_in_archives(cluster, dtype, scale):
    a, b = (it * scale for it in cluster.operands((50, 31), (31, 45), dtype=dtype))
    np.savez_compressed(cluster.folder / "both", a=a, b=b)
    words = ["run", "both.npz:a", "both.npz:b", "--conj-b", "-o", "c.npz", "--strict"]
    cluster.json(2, *words, "--backend", "cpu", "--memory", "64KiB")
    np.testing.assert_array_equal(np.load(cluster.folder / "c.npz")["c"], a @ b.conj(), strict=True)


def test_one_rank_needs_no_launcher(cluster):
    a, b = cluster.operands((5, 3), (3, 4))
    assert cluster.call([cluster.command, *RUN]).returncode == 0
    np.testing.assert_array_equal(cluster.result(), a @ b)


def test_the_faster_rank_gets_more_and_each_reads_only_its_share(cluster):
    a, b = cluster.operands((16384, 1024), (1024, 1024))
    slow, fast = cluster.json(2, *RUN, *MIXED)["ranks"]
    np.testing.assert_array_equal(cluster.result(), a @ b)
    assert fast["rows"] > 2 * slow["rows"] > 0
    for rank in [slow, fast]:
        assert rank["read_bytes"] == b.nbytes + rank["rows"] * a[0].nbytes


def test_peak_memory_falls_as_ranks_are_added(cluster):
    a, b = cluster.operands((1 << 18, 128), (128, 128))
    peaks = []
    for ranks in [1, 6]:
        report = cluster.json(ranks, *RUN, "--backend", "cpu")
        peaks.append(max(rank["peak_memory_bytes"] for rank in report["ranks"]))
        np.testing.assert_array_equal(cluster.result(), a @ b)
    assert peaks[1] < 0.7 * peaks[0] and peaks[0] < 2 * a.nbytes, peaks


def test_b_may_be_larger_than_the_memory_budget(cluster):
    a, b = cluster.operands((90, 4096), (4096, 12288))
    report = cluster.json(2, *RUN, "--backend", "cpu", "--memory", "16MiB")
    np.testing.assert_array_equal(cluster.result(), a @ b)
    assert b.nbytes == 192 * MIB
    assert all(rank["peak_memory_bytes"] < (16 + 48) * MIB for rank in report["ranks"]), report


def test_a_wide_c_is_not_narrowed_first(cluster):
    a, b = cluster.operands((3, 40, 8), (8, 30), dtype=np.float16)
    old, bias = np.arange(40, dtype=np.float32)[:, None] * 1e5, np.arange(30.0)
    cluster.save(old=old, bias=bias)
    flags = ["--out-dtype", "f16", "--beta", 1e-5, "--c", "old.npy", "--bias", "bias.npy"]
    cluster.json(3, *RUN, *MIXED, "--memory", "600", *flags)
    wanted = a.astype(float) @ b + 1e-5 * old.astype(float) + bias
    np.testing.assert_array_equal(cluster.result(), wanted.astype(np.float16), strict=True)


@pytest.mark.parametrize(("memory", "added"), [(900, "f4"), (900, "f8"), ("16KiB", "f2")])
def test_a_gated_layer_with_a_residual(cluster, memory, added):
    a, b = cluster.operands((3, 40, 8), (8, 60))
    bias, residual = np.arange(60, dtype="f4") - 30, np.arange(120).reshape(3, 40, 1).astype(added)
    cluster.save(bias=bias, residual=residual)
    flags = ["--gated", "--activation", "relu", "--bias", "bias.npy", "--residual", "residual.npy"]
    cluster.json(3, *RUN, *MIXED, "--memory", memory, *flags)
    gate, up = np.split(a @ b + bias, 2, axis=-1)
    np.testing.assert_array_equal(cluster.result(), np.maximum(gate, 0) * up + residual)


@pytest.mark.parametrize("memory", ["1GiB", "40KiB"])
def test_a_gated_fp8_layer_with_block_scales(cluster, memory):
    a, w = cluster.operands((40, 130), (300, 130))
    of_a, of_w = (2 ** (np.arange(2 * rows, dtype="f4") % 3).reshape(-1, 2) for rows in (40, 3))
    codes = {"a": a.astype(ml_dtypes.float8_e4m3fn), "w": w.astype(ml_dtypes.float8_e5m2)}
    save_file(codes | {"a_scale": of_a, "w_scale": of_w}, cluster.folder / "m")
    args = ["run", "m:a", "m:w", "-o", "c.npy", "--strict", "--transpose-b", "--gated"]
    scales = ["--a-scale", "m:a_scale", "--b-scale", "m:w_scale"]
    cluster.json(3, *args, *scales, *MIXED, "--memory", memory)
    a *= of_a.repeat(128, 1)[:, :130]
    w *= of_w.repeat(128, 0).repeat(128, 1)[:300, :130]
    gate, up = np.split(a @ w.T, 2, axis=-1)
    np.testing.assert_array_equal(cluster.result(), gate * up)


def test_batch_invariance_needs_one_kind_of_device(cluster):
    random = np.random.default_rng(7)
    cluster.save(a=random.normal(size=(70, 900)), b=random.normal(size=(900, 30)))
    run = [*RUN, "--dtype", "f32", "--batch-invariant"]
    cluster.json(1, *run, "--backend", "cpu")
    alone = cluster.result()
    cluster.json(3, *run, "--backend", "cpu", "--memory", "150KiB")
    np.testing.assert_array_equal(cluster.result(), alone)
    assert "disagree on the kind of device" in cluster.job(3, *run, *MIXED).stderr
