"""A model's perplexity in each format that `crossgemm.torch.patch` can quantise it to.

The text is by default the start of the language reference that comes with Python, for `help()`.
"""

import argparse
import copy
import importlib
import math
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from python_models import PUBLISHED, torch

from crossgemm.torch import patch

transformers: Any = importlib.import_module("transformers")

FORMATS = ["int8", "int8:int8", "fp8", "fp8-block", "int4", "int4:int8", "mxfp4"]


def perplexity(model: Any, windows: Any) -> float:
    with torch.no_grad():
        losses = [float(model(it[None], labels=it[None]).loss) for it in windows]
    return math.exp(sum(losses) / len(losses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=PUBLISHED["smollm2"])
    parser.add_argument("--formats", nargs="*", default=FORMATS, help="each FORMAT[:PRECISION]")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--windows", type=int, default=8, help="each of 512 tokens")
    args = parser.parse_args()

    text = args.text.read_text() if args.text else " ".join(" ".join(topics.values()).split())
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
    if len(tokens) < 512 * args.windows:
        parser.error(f"the text has only {len(tokens)} tokens")
    windows = tokens[: 512 * args.windows].view(-1, 512)
    stock = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    print(f"stock: {perplexity(stock, windows):.2f}", flush=True)
    for format in ["f32", *args.formats]:
        model = patch(copy.deepcopy(stock), *([] if format == "f32" else format.split(":")))
        print(f"{format}: {perplexity(model, windows):.2f}", flush=True)


if __name__ == "__main__":
    main()
