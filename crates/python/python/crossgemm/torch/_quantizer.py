"""The quantizer through which Transformers is told to leave some weights to crossgemm."""

from typing import Any

import torch
from torch import nn
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

METHOD = "crossgemm"


class CrossgemmConfig(QuantizationConfigMixin):
    """The names of the weights that stay quantised."""

    def __init__(self, weights: list[str], **_: Any) -> None:
        self.quant_method, self.weights = METHOD, weights


class CrossgemmQuantizer(HfQuantizer):
    is_trainable = is_compileable = True

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return False

    def _process_model_before_weight_loading(self, model: nn.Module, **_: Any) -> None:
        """Turns those weights into plain attributes, which are neither loaded nor allocated."""
        for name in self.quantization_config.weights:
            path, _dot, own = name.rpartition(".")
            module = model.get_submodule(path)
            vars(module)[own] = torch.empty_like(module._parameters.pop(own), device="meta")


def restore(model: nn.Module) -> None:
    """Makes parameters of them again, still without values, for `patch` to replace."""
    for name in model.config.quantization_config.weights if hasattr(model, "hf_quantizer") else ():
        path, _, own = name.rpartition(".")
        module = model.get_submodule(path)
        module.register_parameter(own, nn.Parameter(vars(module).pop(own)))


register_quantization_config(METHOD)(CrossgemmConfig)
register_quantizer(METHOD)(CrossgemmQuantizer)
