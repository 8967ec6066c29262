"""Times FP8 products, grouped products and whole mixtures of experts on a GPU, beside PyTorch.

DeepGEMM joins in if it is installed. Each contender is a CUDA graph whose calls go through enough
copies of the weights, or through different experts, that L2 does not hold them. The contenders take
turns, and each keeps its median. `--cpu` times the layer on the CPU instead.
"""

import argparse
import importlib
import importlib.util
import json
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import crossgemm

torch: Any = importlib.import_module("torch")
BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn

WEIGHTS = [(4096, 4096), (28672, 4096), (4096, 14336)]
# Experts, those of a token, the hidden width, and an expert's.
MODELS = {"qwen3-30b-a3b": (128, 8, 2048, 768), "mixtral-8x7b": (8, 2, 4096, 14336)}
COLD_BYTES = 180 << 20

# The calls of one graph.
Calls = list[Callable[[], Any]]


class Case(NamedTuple):
    group: str
    shape: str
    # Ours is first. Names in brackets are shown, but do not count as peers.
    contenders: dict[str, Calls]
    weight_bytes: int
    tolerance: float = 0.02


def normal(*shape: int, deviation: float = 1.0, device: str = "cuda") -> Any:
    return torch.empty(shape, dtype=BF16, device=device).normal_(std=deviation)


def quantise(matrix: Any, rows: int, cols: int) -> tuple[Any, Any]:
    """FP8 codes, and a scale for each block of rows×cols."""
    *stack, height, width = matrix.shape
    blocks = matrix.view(*stack, height // rows, rows, width // cols, cols)
    scales = blocks.abs().amax((-3, -1), keepdim=True).float() / 448
    codes = (blocks / scales.to(BF16)).clamp_(-448, 448).to(FP8)
    return codes.view(matrix.shape), scales.squeeze((-3, -1))


def deep_gemm() -> Any:
    return importlib.util.find_spec("deep_gemm") and importlib.import_module("deep_gemm")


def by_columns(scales: Any) -> Any:
    """The layout that cuBLASLt and DeepGEMM want for the scales of rows."""
    rows = len(scales)
    padded = scales.new_zeros(scales.shape[1], -(-rows // 4) * 4)
    padded[:, :rows] = scales.t()
    return padded[:, :rows].t()


def deep_product(a: Any, b: Any, out: Any) -> Any:
    deep_gemm().fp8_gemm_nt(a, b, out, compiled_dims="nk")
    return out


def scaled(all_rows: list[int]) -> Iterator[Case]:
    ours = partial(crossgemm.linear, out_dtype=BF16)
    theirs = partial(torch._scaled_mm, out_dtype=BF16)
    for n, k in WEIGHTS:
        weight = normal(n, k, deviation=0.02)
        for group, rows, cols in (("block scales", 128, 128), ("row scales", 1, k)):
            codes, b_scale = quantise(weight, rows, cols)
            copies = [codes.clone() for _ in range(-(-COLD_BYTES // (n * k)))]
            for m in all_rows:
                # cuBLASLt takes block scales for rows in fours only.
                x, a_scale = quantise(normal(-(-m // 4) * 4 if rows > 1 else m, k), 1, cols)
                columns = by_columns(a_scale) if rows > 1 else a_scale
                own = x[:m], columns[:m]
                calls: dict[str, Calls] = {
                    "ours": [
                        partial(ours, own[0], w, a_scale=own[1], b_scale=b_scale) for w in copies
                    ],
                    "PyTorch": [partial(theirs, x, w.t(), columns, b_scale.t()) for w in copies],
                }
                if rows > 1 and deep_gemm():
                    a, out = (own[0], by_columns(a_scale[:m])), normal(m, n)
                    calls["DeepGEMM"] = [
                        partial(deep_product, a, (w, b_scale), out) for w in copies
                    ]
                yield Case(group, f"{m}x{n}x{k}", calls, n * k)
        x, packed = normal(all_rows[-1], k), crossgemm.pack(weight, "fp8-block")
        inside: dict[str, Calls] = {
            "ours": [partial(crossgemm.linear, x, packed, precision="fp8")] * 2,
            "cuBLAS bf16": [partial(torch.nn.functional.linear, x, weight)] * 2,
        }
        yield Case("bf16 in, FP8 inside", f"{len(x)}x{n}x{k}", inside, n * k, tolerance=0.06)


def routings(
    tokens: int, experts: int, top_k: int, skewed: bool, device: str = "cuda"
) -> list[Any]:
    """Each token's experts, renumbered from call to call. Skewed ones are drawn by Zipf's law."""
    odds = 1 / torch.arange(1, experts + 1.0) if skewed else torch.ones(experts)
    random = torch.Generator().manual_seed(tokens)
    chosen = torch.multinomial(odds.expand(tokens, -1), top_k, generator=random)
    used, chosen = chosen.unique(return_inverse=True)
    shifts = range(0, max(experts, 2 * len(used)), len(used))
    return [((chosen + shift) % experts).to(device) for shift in shifts]


def ends_of(chosen: Any, experts: int) -> Any:
    return chosen.flatten().bincount(minlength=experts).cumsum(0).int()


def deep_grouped(x: Any, w: Any, ends: Any) -> Callable[[], Any]:
    """DeepGEMM's contiguous form, with each group padded beforehand as it requires."""
    align = deep_gemm().get_mk_alignment_for_contiguous_layout()
    sizes = ends.diff(prepend=ends.new_zeros(1))
    groups = torch.arange(len(ends), device="cuda").int()
    groups = groups.repeat_interleave((sizes + align - 1) // align * align)
    codes, scales = quantise(normal(len(groups), x.shape[1]), 1, 128)
    a, out = (codes, by_columns(scales)), normal(len(groups), w[0].shape[1])
    return partial(deep_gemm().m_grouped_fp8_gemm_nt_contiguous, a, w, out, groups)


def grouped(all_tokens: list[int]) -> Iterator[Case]:
    ours = partial(crossgemm.grouped_linear, out_dtype=BF16)
    theirs = partial(torch._scaled_grouped_mm, out_dtype=BF16)
    for model, (experts, top_k, hidden, width) in MODELS.items():
        for part, n, k in (("up", 2 * width, hidden), ("down", hidden, width)):
            w = normal(experts, n, k, deviation=0.02)
            (codes, scales), blocks = quantise(w, 1, k), quantise(w, 128, 128)
            b_scale = scales[..., 0].contiguous()
            for tokens, skewed in ((it, skewed) for it in all_tokens for skewed in (False, True)):
                chosen = routings(tokens, experts, top_k, skewed)
                all_ends, x = [ends_of(it, experts) for it in chosen], normal(tokens * top_k, k)
                shape = f"{model} {part} {tokens} {'skewed' if skewed else 'uniform'}"
                size = len(chosen[0].unique()) * n * k
                calls: dict[str, Calls] = {
                    "ours": [partial(ours, x, w, ends) for ends in all_ends],
                    "PyTorch": [partial(torch._grouped_mm, x, w.mT, ends) for ends in all_ends],
                }
                yield Case("grouped bf16", shape, calls, 2 * size)
                a, a_scale = quantise(x, 1, k)
                both = {"a_scale": a_scale.flatten(), "b_scale": b_scale}
                calls = {
                    "ours": [partial(ours, a, codes, ends, **both) for ends in all_ends],
                    "PyTorch": [
                        partial(theirs, a, codes.mT, *both.values(), it) for it in all_ends
                    ],
                }
                if deep_gemm():
                    calls["(DeepGEMM)"] = [deep_grouped(x, blocks, ends) for ends in all_ends]
                yield Case("grouped FP8", shape, calls, size)


def torch_layer(x: Any, stacks: list[Any], chosen: Any, weights: Any) -> Callable[[], Any]:
    """Its sort is done beforehand, and is not timed."""
    order = chosen.flatten().argsort(stable=True)
    ends, tokens, back = ends_of(chosen, len(stacks[0])), order // chosen.shape[1], order.argsort()

    def layer() -> Any:
        gate, up = torch._grouped_mm(x[tokens], stacks[0].mT, ends).chunk(2, 1)
        results = torch._grouped_mm(torch.nn.functional.silu(gate) * up, stacks[1].mT, ends)
        return (results[back].view(*chosen.shape, -1) * weights[..., None]).sum(1)

    return layer


def layers(all_tokens: list[int], formats: list[str]) -> Iterator[Case]:
    for model, (experts, top_k, hidden, width) in MODELS.items():
        sides = (2 * width, hidden), (hidden, width)
        stacks = [normal(experts, n, k, deviation=0.02) for n, k in sides]
        packs = {it: [crossgemm.pack(stack, it) for stack in stacks] for it in formats}
        for tokens in all_tokens:
            x, weights = normal(tokens, hidden), normal(tokens, top_k).softmax(1)
            chosen = routings(tokens, experts, top_k, skewed=False)
            shape, used = f"{model} {tokens}", len(chosen[0].unique())
            ours: dict[str, Calls] = {
                name: [partial(crossgemm.moe, x, own[0], own[1], it, weights) for it in chosen]
                for name, own in {"bf16": stacks, **packs}.items()
            }
            theirs = [torch_layer(x, stacks, it, weights) for it in chosen]
            calls = {"ours": ours["bf16"], "PyTorch": theirs}
            yield Case("layer bf16", shape, calls, used * 6 * hidden * width)
            for name in formats if tokens <= 64 else ():
                size = used * sum(it.nbytes for it in packs[name]) // experts
                calls = {"ours": ours[name], "our bf16": ours["bf16"]}
                yield Case(f"layer {name}", shape, calls, size, tolerance=0.3)


def time_graphs(contenders: dict[str, Calls], rounds: int) -> dict[str, float]:
    """The microseconds of one call."""
    graphs, samples = {name: torch.cuda.CUDAGraph() for name in contenders}, defaultdict(list)
    for name, calls in contenders.items():
        graphs[name].capture_begin()
        for call in calls:
            call()
        graphs[name].capture_end()
    for turn in range(rounds):
        for name in list(graphs)[:: 1 if turn % 2 else -1]:
            # An untimed replay goes first, so that the device never waits for the host.
            events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
            for event in events:
                graphs[name].replay()
                event.record()
            events[1].synchronize()
            samples[name].append(1e3 * events[0].elapsed_time(events[1]) / len(contenders[name]))
    return {name: statistics.median(samples[name]) for name in contenders}


def measure(case: Case, rounds: int) -> dict[str, Any]:
    ours, peer, *_ = (calls[0]() for calls in case.contenders.values())
    error = float((ours.float() - peer[: len(ours)]).norm() / ours.float().norm())
    assert error <= case.tolerance, f"{case.group}, {case.shape}: the results differ by {error:.3f}"
    times = time_graphs(case.contenders, rounds)
    best = min(micros for name, micros in list(times.items())[1:] if name[0] != "(")
    ratio, rate = best / times["ours"], case.weight_bytes / times["ours"] / 1e6
    each = ", ".join(f"{name} {micros:.1f}" for name, micros in times.items())
    print(f"{case.group}, {case.shape}: {ratio:.2f}× at {rate:.2f} TB/s; µs: {each}")
    return {"group": case.group, "shape": case.shape, "ratio": ratio, "microseconds": times}


def cpu_layer(rounds: int) -> None:
    """Qwen's layer, beside a loop of our own products over the experts in use."""
    experts, top_k, hidden, width = MODELS["qwen3-30b-a3b"]
    sides = (2 * width, hidden), (hidden, width)
    stacks = [normal(experts, n, k, deviation=0.02, device="cpu") for n, k in sides]
    gate_up, down = (crossgemm.pack(stack) for stack in stacks)
    apart = [[crossgemm.pack(matrix) for matrix in stack] for stack in stacks]

    def loop(x: Any, chosen: Any, weights: Any) -> None:
        sums = torch.zeros(x.shape)
        for expert in chosen.unique().tolist():
            tokens, places = (chosen == expert).nonzero(as_tuple=True)
            inner = crossgemm.linear(x[tokens], apart[0][expert], activation="silu", gated=True)
            result = crossgemm.linear(inner, apart[1][expert])
            sums.index_add_(0, tokens, result * weights[tokens, places, None])

    torch.set_num_threads(1)
    for tokens in (1, 64):
        x, weights = normal(tokens, hidden, device="cpu"), torch.rand(tokens, top_k)
        samples: dict[str, list[float]] = defaultdict(list)
        for chosen in routings(tokens, experts, top_k, skewed=False, device="cpu") * rounds:
            for name, call in (
                ("moe", partial(crossgemm.moe, x, gate_up, down, chosen, weights)),
                ("loop", partial(loop, x, chosen, weights)),
            ):
                start = time.perf_counter()
                call()
                samples[name].append(1e3 * (time.perf_counter() - start))
        ours, theirs = (statistics.median(samples[name]) for name in ("moe", "loop"))
        print(f"{tokens} tokens: {theirs / ours:.2f}×; ms: moe {ours:.2f}, loop {theirs:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=["scaled", "grouped", "layers"])
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 16, 64, 256, 4096])
    parser.add_argument("--formats", nargs="*", default=["int4", "mxfp4"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--json", help="also write the rows to this file")
    args = parser.parse_args()
    if args.cpu:
        return cpu_layer(args.rounds)
    cases: dict[str, Callable[[list[int]], Iterator[Case]]] = {"scaled": scaled, "grouped": grouped}
    cases["layers"] = partial(layers, formats=args.formats)
    with torch.cuda.stream(torch.cuda.Stream()):
        rows = [measure(case, args.rounds) for name in args.only for case in cases[name](args.rows)]
    for group in dict.fromkeys(row["group"] for row in rows):
        ratios = [row["ratio"] for row in rows if row["group"] == group]
        mean = math.exp(statistics.mean(map(math.log, ratios)))
        print(f"{group}: geometric mean {mean:.2f}×, lowest {min(ratios):.2f}×")
    if args.json:
        with open(args.json, "w", encoding="utf-8") as file:
            json.dump({"version": 1, "hardware": torch.cuda.get_device_name(), "rows": rows}, file)


if __name__ == "__main__":
    main()
