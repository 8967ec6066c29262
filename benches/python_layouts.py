"""Times `crossgemm.matmul` on awkward arrays, beside the same work on convenient ones.

The two take turns, and each keeps its best time. A ratio of 1 means that the layout costs nothing.
"""

import argparse
import importlib
import json
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import crossgemm

# A name, then a, b and out: as awkward as a user has them, and as convenient as they could be.
Case = tuple[str, list[Any], list[Any]]


def broadcast_cases(upload: Callable[[Any], Any]) -> Iterator[Case]:
    """Broadcast batches, beside the same memory viewed as one product or one plain batch."""
    random = np.random.default_rng(0)

    def arrays(*shapes: tuple[int, ...]) -> list[Any]:
        return [upload(random.standard_normal(shape, np.float32)) for shape in shapes]

    for count in (192, 48):
        a, b, c, d = arrays((4096, 4096), *[(count, 4096, 1)] * 3)
        yield f"(4096, 4096) · ({count}, 4096, 1)", [a, b, c], [b[..., 0], a.T, d[..., 0]]

    a, c, d, b = arrays(*[(1024, 256, 1, 100)] * 3, (256, 100, 100))
    x, y = (array[:, :, 0].swapaxes(0, 1) for array in (a, d))
    yield "(1024, 256, 1, 100) · (256, 100, 100)", [a, b, c], [x, b, y]

    # Attention's heads lie within each token, so no view has one batch axis: the peer is a copy.
    q, k, c, d = arrays(*[(32, 128, 12, 64)] * 2, *[(32, 12, 128, 128)] * 2)
    q, k = q.swapaxes(1, 2), k.swapaxes(1, 2)
    x, y, z = (array.reshape(32 * 12, 128, -1) for array in (q, k, d))
    name = "(32, 12, 128, 64) · (32, 12, 64, 128), heads within tokens"
    yield name, [q, k.swapaxes(2, 3), c], [x, y.swapaxes(1, 2), z]


def misaligned_cases() -> Iterator[Case]:
    """GPT-2's weights where its published file has them, beside a copy at a multiple of 64."""
    hub = importlib.import_module("huggingface_hub")
    file = np.asarray(
        np.memmap(hub.hf_hub_download("openai-community/gpt2", "model.safetensors"), mode="r")
    )
    start = 8 + int(file[:8].view("<u8")[0])
    header = json.loads(file[8:start].tobytes())
    for name in ("wte.weight", "h.0.mlp.c_fc.weight", "h.0.mlp.c_proj.weight"):
        stored = file[start:][slice(*header[name]["data_offsets"])]
        room = np.empty(stored.size + 64, "u1")
        copy = room[-room.ctypes.data % 64 :][: stored.size]
        copy[:] = stored
        weights = [data.view("f4").reshape(header[name]["shape"]) for data in (stored, copy)]
        if name == "wte.weight":
            weights = [weight.T for weight in weights]
        k, n = weights[0].shape
        for m in (1, 8, 128):
            x = np.random.default_rng(0).standard_normal((m, k), np.float32)
            awkward, convenient = ([x, weight, np.empty((m, n), "f4")] for weight in weights)
            yield f"`{name}`, {m}×{n}×{k}, at {stored.ctypes.data % 64} mod 64", awkward, convenient


def best_times(
    calls: list[Callable[[], object]], finish: Callable[[], object], rounds: int
) -> list[float]:
    best, repeats = [math.inf for _ in calls], 1
    for _ in range(rounds):
        for who, call in enumerate(calls):
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            finish()
            best[who] = min(best[who], (time.perf_counter() - start) / repeats)
        repeats = math.ceil(0.003 / min(best))
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", choices=["broadcast", "misaligned"])
    parser.add_argument("--device", default="cpu", help="broadcast arrays on cuda need PyTorch")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()

    torch = importlib.import_module("torch") if args.device.startswith("cuda") else None
    upload = (lambda x: torch.from_numpy(x).to(args.device)) if torch else np.asarray
    finish = (lambda: torch.cuda.synchronize(args.device)) if torch else lambda: None

    def product(a: Any, b: Any, out: Any) -> Callable[[], object]:
        return lambda: crossgemm.matmul(a, b, out, args.device, threads=args.threads)

    print("| f32 | As given, µs | Convenient, µs | Ratio |\n|---|---|---|---|")
    cases = broadcast_cases(upload) if args.cases == "broadcast" else misaligned_cases()
    for name, awkward, convenient in cases:
        given, peer = best_times([product(*awkward), product(*convenient)], finish, args.rounds)
        sums = [float(abs(arrays[2]).sum()) for arrays in (awkward, convenient)]
        if not math.isclose(*sums, rel_tol=1e-4):
            raise SystemExit(f"{name}: the results differ")
        print(f"| {name} | {given * 1e6:.0f} | {peer * 1e6:.0f} | {given / peer:.2f} |", flush=True)


if __name__ == "__main__":
    main()
