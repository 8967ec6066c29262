"""Times models that `crossgemm.torch.patch` has converted, beside the stock ones.

On a GPU a row is a few decoder layers with random weights, compiled and captured in a CUDA graph.
The output layer is timed apart, and the whole model's figures are worked out from the two.
`--cpu` times SmolLM2 and GPT-2 instead, whole and uncompiled.
"""

import argparse
import copy
import importlib
import json
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from python_experts import Calls, time_graphs

from crossgemm.torch import patch

torch: Any = importlib.import_module("torch")
transformers: Any = importlib.import_module("transformers")

SIZES = "hidden_size intermediate_size num_attention_heads num_key_value_heads head_dim".split()
SIZES += ["num_hidden_layers", "vocab_size"]
LLAMA = dict(zip(SIZES, (4096, 14336, 32, 8, 128, 32, 128256)))
QWEN = dict(zip(SIZES, (2048, 6144, 32, 4, 128, 48, 151936)))
QWEN |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
TINY = {**dict(zip(SIZES, (128, 256, 4, 2, 32, 4, 256))), "moe_intermediate_size": 64}
PUBLISHED = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "gpt2": "openai-community/gpt2"}


class Variant(NamedTuple):
    kind: str
    sizes: dict[str, int]
    # The arguments of `patch`.
    options: tuple[Any, ...]
    # How far its output may be from the stock one. Rounding flips a few tokens' choice of experts.
    tolerance: float


VARIANTS = {
    "bf16": Variant("llama", LLAMA, (), 0.05),
    "int4": Variant("llama", LLAMA, ("int4",), 0.7),
    "fp8": Variant("llama", LLAMA, ("fp8", "fp8"), 0.3),
    "experts": Variant("qwen3_moe", QWEN, (), 0.15),
}
# A variant, the work, and the sequences that are decoded or the tokens of the prompt.
ROWS = ["bf16-decode-1", "bf16-decode-32", "bf16-prefill-700", "bf16-prefill-4096"]
ROWS += ["int4-decode-1", "int4-decode-16", "fp8-prefill-4096"]
ROWS += ["experts-decode-16", "experts-prefill-4096"]


class Case(NamedTuple):
    name: str
    # Ours is first. The output layer's are "our head" and "stock head".
    layers: dict[str, Calls]
    heads: dict[str, Calls]
    # How many times the whole model has these layers.
    repeats: float
    # The whole model's weights, as a share of the stock model's.
    memory: float
    difference: float
    tolerance: float


class FullCache:
    """A cache whose last place is the new token's, so that attention needs no mask."""

    def __init__(self, layers: int, shape: tuple[int, ...], normal: Callable[..., Any]) -> None:
        self.layers = [(normal(shape), normal(shape)) for _ in range(layers)]

    def update(self, keys: Any, values: Any, layer: int) -> Any:
        for held, new in zip(self.layers[layer], (keys, values)):
            held[:, :, -1:] = new
        return self.layers[layer]


def decoder_layers(model: Any, x: Any, rotation: Any, cache: FullCache | None) -> Any:
    for layer in model.layers:
        x = layer(x, position_embeddings=rotation, past_key_values=cache)
    return x


def with_experts(model: Any, implementation: str, call: Callable[[], Any]) -> Any:
    model.config._experts_implementation = implementation
    return call()


def weight_bytes(module: Any) -> int:
    tensors = list(module.state_dict().values())
    packs = {it.packed for it in tensors if hasattr(it, "packed")}
    dense = sum(it.nbytes for it in tensors if not hasattr(it, "packed"))
    return int(dense + sum(it.weights.nbytes for it in packs))


def cases(variant: str, rows: list[str], args: argparse.Namespace) -> Iterator[Case]:
    """The rows of one variant, built and compiled."""
    kind, sizes, options, tolerance = VARIANTS[variant]
    sizes, device = {**sizes, **(TINY if args.tiny else {})}, args.device
    normal = partial(torch.randn, device=device, dtype=torch.bfloat16)
    few = {**sizes, "num_hidden_layers": args.layers, "vocab_size": 8}
    config, hidden = transformers.AutoConfig.for_model(kind, **few), sizes["hidden_size"]
    with torch.device(device):
        stock = transformers.AutoModel.from_config(config, dtype=torch.bfloat16).eval()
        head = torch.nn.Linear(hidden, sizes["vocab_size"], False, dtype=torch.bfloat16)
    ours, our_head = patch(copy.deepcopy(stock), *options), patch(copy.copy(head))
    repeats = sizes["num_hidden_layers"] / args.layers
    memory = [repeats * weight_bytes(it.layers) + 2 * weight_bytes(head) for it in (ours, stock)]
    # On the CPU, Transformers' own experts break the graph.
    is_whole = device != "cpu" or variant != "experts"
    compiled = torch.compile(
        decoder_layers, fullgraph=is_whole, dynamic=False, backend=args.compiler
    )

    for row in rows:
        _, work, count = row.split("-")
        batch, length = (int(count), 1) if work == "decode" else (1, int(count))
        x, cache = normal(batch, length, hidden), None
        if work == "decode":
            shape = batch, sizes["num_key_value_heads"], args.context, sizes["head_dim"]
            cache = FullCache(args.layers, shape, normal)
        inputs = x, stock.rotary_emb(x, torch.arange(length, device=device)[None]), cache
        layers: dict[str, Calls] = {"ours": [partial(compiled, ours, *inputs)]}
        theirs = partial(compiled, stock, *inputs)
        if variant != "experts":
            layers["stock"] = [theirs]
        else:
            # The second copies an expert for each token, and `generate` uses it only to decode.
            for name in ["grouped_mm", "batched_mm"][: 2 if work == "decode" else 1]:
                layers[name] = [partial(with_experts, stock, name, theirs)]
        last = x[:, -1].contiguous()
        heads: dict[str, Calls] = {
            "our head": [partial(our_head, last)],
            "stock head": [partial(head, last)],
        }
        found, expected, *_ = [calls[0]().float() for calls in (layers | heads).values()]
        difference = float((found - expected).norm() / expected.norm())
        yield Case(row, layers, heads, repeats, memory[0] / memory[1], difference, tolerance)


def time_calls(contenders: dict[str, Calls], rounds: int) -> dict[str, float]:
    """The median microseconds of one call on the CPU. The contenders take turns."""
    samples = defaultdict(list)
    for turn in range(rounds):
        for name in list(contenders)[:: 1 if turn % 2 else -1]:
            for call in contenders[name]:
                start = time.perf_counter()
                call()
                samples[name].append(1e6 * (time.perf_counter() - start))
    return {name: statistics.median(samples[name]) for name in contenders}


def measure(case: Case, args: argparse.Namespace) -> dict[str, Any]:
    timer = time_calls if args.device == "cpu" else time_graphs
    times = timer(case.layers | case.heads, args.rounds)
    ours, best = times["ours"], min(times[name] for name in list(case.layers)[1:])
    whole = (case.repeats * best + times["stock head"]) / (case.repeats * ours + times["our head"])
    each = ", ".join(f"{name} {micros:.0f}" for name, micros in times.items())
    print(
        f"{case.name}: layers {best / ours:.2f}×, whole model {whole:.2f}× in {case.memory:.0%} of "
        f"the memory; outputs differ by {case.difference:.3f}; µs: {each}",
        flush=True,
    )
    row = {"name": case.name, "ratio": best / ours, "whole": whole, "memory": case.memory}
    row |= {"difference": case.difference, "agrees": case.difference <= case.tolerance}
    return {**row, "microseconds": times}


def random_layers(args: argparse.Namespace) -> list[dict[str, Any]]:
    rows = defaultdict(list)
    for name in args.only:
        for row in [it for it in ROWS if it.startswith(f"{name}-")] or [name]:
            rows[row.split("-")[0]].append(row)
    # Every row and contender compiles the same function.
    torch._dynamo.config.recompile_limit = 64
    with torch.cuda.stream(None if args.device == "cpu" else torch.cuda.Stream()):
        built = [case for variant in rows for case in cases(variant, rows[variant], args)]
        # A later case may have made an earlier one compile again.
        for calls in (it for case in built for it in case.layers.values()):
            calls[0]().cpu()
        if args.ready:
            args.ready.touch()
        while args.wait_for and not args.wait_for.exists():
            time.sleep(0.02)
        return [measure(case, args) for case in built]


def decode(model: Any, token: Any, cache: Any) -> None:
    model(token, past_key_values=cache)
    cache.crop(-1)


def published(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """A token of one sequence after a prompt, and that prompt."""
    for name in args.models:
        load = transformers.AutoModelForCausalLM.from_pretrained
        models = {"stock": load(PUBLISHED[name], dtype=torch.float32)}
        for format in ["f32", *args.formats]:
            options = [] if format == "f32" else format.split(":")
            models[format] = patch(copy.deepcopy(models["stock"]), *options)
        prompt = torch.arange(100, 100 + args.context)[None]
        prefills = {own: partial(it, prompt, logits_to_keep=1) for own, it in models.items()}
        steps = {
            own: partial(decode, models[own], prompt[:, :1], call().past_key_values)
            for own, call in prefills.items()
        }
        for work, calls, count in (("decode", steps, 4), ("prefill", prefills, 1)):
            times = time_calls({own: [call] * count for own, call in calls.items()}, args.rounds)
            ratios = {own: times["stock"] / micros for own, micros in times.items()}
            each = ", ".join(f"{own} {times[own] / 1e3:.1f} ({ratios[own]:.2f}×)" for own in times)
            print(f"{name} {work}, ms: {each}", flush=True)
            yield {"name": f"{name}-{work}", "ratios": ratios, "microseconds": times}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", default=ROWS, help=f"of {', '.join([*VARIANTS, *ROWS])}, or like them")
    add("--layers", type=int, default=4, help="enough that L2 does not hold their weights")
    add("--context", type=int, default=256, help="the tokens in the cache, and in the CPU's prompt")
    add("--rounds", type=int, default=9)
    add("--ready", type=Path, help="create this file once everything is compiled")
    add("--wait-for", type=Path, help="then time nothing until this file exists")
    add("--device", default="cuda", help="with --tiny, `cpu` tries the GPU's rows out")
    add("--tiny", action="store_true", help="use very small layers")
    add("--compiler", default="inductor", help="torch.compile's back end")
    add("--cpu", action="store_true")
    add("--models", nargs="+", choices=PUBLISHED, default=list(PUBLISHED), help="with --cpu")
    add("--formats", nargs="*", default=["int4", "int4:int8"], help="each FORMAT[:PRECISION]")
    add("--json", type=Path, help="also write the rows to this file")
    args = parser.parse_args()
    with torch.no_grad():
        rows = list(published(args)) if args.cpu else random_layers(args)
    if args.json:
        hardware = "cpu" if args.cpu or args.device == "cpu" else torch.cuda.get_device_name()
        args.json.write_text(json.dumps({"version": 1, "hardware": hardware, "rows": rows}))
    if wrong := [row["name"] for row in rows if not row.get("agrees", True)]:
        raise SystemExit(f"the outputs differ too much in {', '.join(wrong)}")


if __name__ == "__main__":
    main()
