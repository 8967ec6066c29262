"""A model's folder, with a config.json and safetensors files."""

import json
import re
from collections import defaultdict
from pathlib import Path

import torch
import transformers
from safetensors import safe_open
from torch import Tensor, nn
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from ._checkpoint import Checkpoint, Weights
from ._layers import STACKS
from ._stored import read

# The end of the name of one expert's weight.
EXPERT = re.compile(r"\.\d+\.\w+\.weight$")
# The scales of activations and of the cache, neither of which is quantised here.
UNUSED = re.compile(r"\.(input|output|activation|[qkv])_(global_)?(scale|scale_ub|zero_point)$")


class Folder(Checkpoint):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.config = transformers.AutoConfig.from_pretrained(path, trust_remote_code=False)
        # Transformers would hand these settings to their maker's library.
        for config in (self.config, self.config.get_text_config(decoder=True)):
            settings = vars(config).pop("quantization_config", None) or {}
            if settings.get("transform_config"):
                raise NotImplementedError(f"{path} has a transform_config, which is not applied")

    def weights(self, model: nn.Module) -> Weights:
        transforms, parameters = get_model_conversion_mapping(model), model.state_dict()
        renamings = [it for it in transforms if isinstance(it, loading.WeightRenaming)]
        converters = [it for it in transforms if isinstance(it, loading.WeightConverter)]
        dense, stored, experts = self.dense(), {}, defaultdict(list)
        for name, weight in self.quantised.items():
            target, converter = loading.rename_source_key(
                name, renamings, converters, model.base_model_prefix, parameters
            )
            if name in parameters or target in parameters and converter is None:
                stored[name if name in parameters else target] = weight
            elif target in parameters and target.endswith(STACKS) and EXPERT.search(name):
                experts[target].append(weight)
            elif target in parameters:
                # Transformers splits or joins it, which takes its values.
                dense[name] = torch.from_numpy(read([weight], "cpu").dequantize())
        for target, parts in experts.items():
            name = EXPERT.sub("." + target.rpartition(".")[2], parts[0].name)
            count, k = len({it.name.split(".")[-3] for it in parts}), parts[0].shape[1]
            shape = count, sum(it.shape[0] for it in parts) // count, k
            stored[target] = parts[0]._replace(name=name, shape=shape)
        return dense, stored

    def dense(self) -> dict[str, Tensor]:
        files, index = {"model.safetensors"}, self.path / "model.safetensors.index.json"
        if index.exists():
            files = set(json.loads(index.read_bytes())["weight_map"].values())
        wanted = {it for it in self.others if not UNUSED.search(it)}
        tensors: dict[str, Tensor] = {}
        for file in files:
            with safe_open(self.path / file, "pt") as opened:
                tensors |= {it: opened.get_tensor(it) for it in wanted.intersection(opened.keys())}
        return tensors

    def finish(self, model: nn.Module) -> None:
        if (self.path / "generation_config.json").exists():
            model.generation_config = transformers.GenerationConfig.from_pretrained(self.path)
