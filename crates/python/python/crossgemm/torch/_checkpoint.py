"""What a model's files hold, under the names of a Transformers model's parameters."""

from pathlib import Path
from typing import Any

import transformers
from torch import Tensor, nn

from crossgemm import _native

from ._stored import Stored

# The dense tensors as Transformers loads them, and the quantised weights by parameter.
Weights = tuple[dict[str, Tensor], dict[str, Stored]]


class Checkpoint:
    config: Any

    def __init__(self, path: Path) -> None:
        quantised, self.others = _native._contents(path)
        self.path = path
        self.quantised = {
            name: Stored(path, name, format, tuple(shape))
            for name, (format, shape) in quantised.items()
        }

    def model_class(self) -> Any:
        for name in self.config.architectures or ():
            if hasattr(transformers, name):
                return getattr(transformers, name)
        kind = type(self.config)
        for classes in ("MODEL_FOR_CAUSAL_LM_MAPPING", "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING"):
            if kind in getattr(transformers, classes):
                return getattr(transformers, classes)[kind]
        return transformers.MODEL_MAPPING[kind]

    def weights(self, model: nn.Module) -> Weights:
        raise NotImplementedError

    def finish(self, model: nn.Module) -> None:
        """Gives the loaded model whatever in the files is no parameter."""
