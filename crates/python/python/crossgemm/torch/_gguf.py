"""A GGUF file, which is read with Transformers' own names and conversions for it."""

import re
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
import transformers
from torch import Tensor, nn
from transformers import modeling_gguf_pytorch_utils as conversions

from ._checkpoint import Checkpoint, Weights
from ._stored import Stored

STACK = re.compile(r"ffn_(gate|up|down)_exps\.weight$")
# What each rotary frequency is divided by, as in Llama 3.1.
ROPE_FACTORS = "rope_freqs.weight"


class Gguf(Checkpoint):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        reader = gguf.GGUFReader(path)
        self.tensors = {it.name: it for it in reader.tensors}
        self.architecture = reader.fields["general.architecture"].contents()
        if len(self.tensors) < len(self.quantised) + len(self.others):
            raise NotImplementedError(f"{path} is split; join it with llama-gguf-split --merge")
        known = {it.replace("_", "") for it in conversions.GGUF_SUPPORTED_ARCHITECTURES}
        if re.sub("[-_]", "", self.architecture) not in known:
            raise NotImplementedError(f"cannot read GGUF's architecture {self.architecture}")
        self.config = transformers.AutoConfig.from_pretrained(path.parent, gguf_file=path.name)
        # Transformers leaves these at their defaults for Qwen's models.
        for setting, key in [
            ("head_dim", "attention.key_length"),
            ("moe_intermediate_size", "expert_feed_forward_length"),
            ("shared_expert_intermediate_size", "expert_shared_feed_forward_length"),
        ]:
            field = reader.fields.get(f"{self.architecture}.{key}")
            if field and setting in vars(self.config) and self.architecture.startswith("qwen"):
                setattr(self.config, setting, field.contents())

    def weights(self, model: nn.Module) -> Weights:
        kind = conversions.TENSOR_PROCESSORS.get(self.architecture, conversions.TensorProcessor)
        processor = kind(self.config.to_dict())
        targets = conversions.get_gguf_hf_weights_map(model, processor)
        dense: dict[str, Tensor] = {}
        stored: dict[str, Stored] = {}

        def convert(name: str, values: Any, into: dict[str, Tensor]) -> None:
            """Undoes what llama.cpp has done to a tensor, and files it under its parameter."""
            context = {"tensor_key_mapping": targets, "parsed_parameters": {"tensors": into}}
            result = processor.process(weights=values, name=name, **context)
            if result.name in targets:
                into[targets[result.name]] = torch.from_numpy(np.array(result.weights))
            elif result.name not in (None, ROPE_FACTORS):
                raise NotImplementedError(f"{type(model).__name__} has no place for {name}")

        for name, tensor in self.tensors.items():
            weight = self.quantised.get(name)
            if weight is None:
                convert(name, gguf.dequantize(tensor.data, tensor.tensor_type), dense)
            elif STACK.search(name) and (target := targets.get(name.removesuffix(".weight"))):
                stored[target] = whole_stack(weight)
            else:
                # Rows that hold their own numbers show where the conversion puts each.
                moved: dict[str, Tensor] = {}
                rows = np.arange(weight.shape[-2], dtype=np.float32)[:, None]
                convert(name, np.broadcast_to(rows, weight.shape), moved)
                stored |= {it: weight._replace(order=row_order(moved[it])) for it in moved}
        for output, embedding in model.all_tied_weights_keys.items():
            if embedding in stored and output not in dense:
                stored.setdefault(output, stored[embedding])
        return dense, stored

    def finish(self, model: nn.Module) -> None:
        if ROPE_FACTORS in self.tensors:
            factors = torch.tensor(self.tensors[ROPE_FACTORS].data)
            for name, frequencies in model.named_buffers():
                if name.endswith("inv_freq"):
                    frequencies /= factors


def whole_stack(part: Stored) -> Stored:
    """The stack that a part of the experts belongs to. Their gates and up are one."""
    name = re.sub("ffn_(gate|up)_exps", "ffn_gate_up_exps", part.name)
    experts, n, k = part.shape
    return part._replace(name=name, shape=(experts, n if name == part.name else 2 * n, k))


def row_order(moved: Tensor) -> list[int] | None:
    """The numbers of the rows of a matrix, which may be transposed; None if they are in order."""
    order: list[int] = (moved[:, 0] if moved[0, 0] == moved[0, -1] else moved[0]).long().tolist()
    return None if order == sorted(order) else order
