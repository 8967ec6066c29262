"""`from_pretrained`: Transformers builds the model and loads what is dense, and we load the rest."""

from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ._find_experts import find_mixture, has_stacks
from ._layers import STACKS, is_transposed, linear_classes
from ._patch import Patcher, checked_options, obstacle, trying_out
from ._stored import Stored, read


def from_pretrained(
    path: str | PathLike[str],
    device: Any = "cpu",
    *,
    dtype: torch.dtype | None = None,
    precision: str | None = None,
    batch_invariant: bool = False,
) -> Any:
    """A patched Transformers model whose layers stay in the format that they were published in.

    path: a model's folder, or a GGUF file.
    dtype: that of the activations and of the dense weights. By default it is the configuration's,
        or else float32 on the CPU and bfloat16 on a GPU.
    precision, batch_invariant: as in `patch`.
    """
    # `patch` does without Transformers.
    from ._quantizer import CrossgemmConfig, restore

    path, device = Path(path).absolute(), torch.empty(0, device=device).device
    options = checked_options(precision, batch_invariant, {device})
    checkpoint = open_checkpoint(path)
    config = checkpoint.config
    dtype = dtype or config.dtype or (torch.float32 if device.type == "cpu" else torch.bfloat16)
    with torch.device("meta"):
        skeleton = checkpoint.model_class()(config)

    dense, stored = checkpoint.weights(skeleton)
    for name in list(stored):
        if not stays_quantised(skeleton, name, stored):
            dense[name] = decode(skeleton, name, stored.pop(name)).to(dtype)
    # A tied output layer keeps its codes for the product, beside the embedding's values.
    tied = skeleton.all_tied_weights_keys
    model, found = type(skeleton).from_pretrained(
        None,
        config=config,
        state_dict=dense,
        dtype=dtype,
        quantization_config=CrossgemmConfig([it for it in stored if it not in tied])
        if stored
        else None,
        output_loading_info=True,
    )
    unused = {name: dense[name] for name in found["unexpected_keys"] if name in dense}
    refuse_unused(unused, stored)
    del dense
    if found["missing_keys"]:
        raise ValueError(f"{path} lacks {', '.join(sorted(found['missing_keys'])[:5])}")
    for name, parameter in model.named_parameters():
        check_shape(name, tuple(parameter.shape), tuple(skeleton.get_parameter(name).shape))
    model.config.name_or_path = model.name_or_path = str(path)
    checkpoint.finish(model)

    model.to(device)
    restore(model)
    Patcher(model, options, None, {owner(model, it): stored[it] for it in stored}, device).run()
    return model


def open_checkpoint(path: Path) -> Any:
    if not path.exists():
        raise FileNotFoundError(
            f"{path} does not exist; huggingface_hub.snapshot_download fetches a model by its name"
        )
    if (path / "config.json").exists() and any(path.glob("*.safetensors")):
        from ._folder import Folder

        return Folder(path)
    files = list(path.glob("*.gguf")) if path.is_dir() else [path]
    if len(files) != 1 or files[0].suffix != ".gguf":
        raise ValueError(
            f"{path} is neither a GGUF file nor a folder with config.json and safetensors files"
        )
    from ._gguf import Gguf

    return Gguf(files[0])


def refuse_unused(unused: dict[str, torch.Tensor], stored: dict[str, Stored]) -> None:
    """Some methods scale or rotate a layer's input, and without that its output would be wrong."""
    layers = tuple(it.name.removesuffix("weight") for it in stored.values())
    for name, values in unused.items():
        # GPTQ's tools give a bias of zeros to a layer that has none.
        if (name.startswith(layers) or name.endswith(".scales")) and values.any():
            raise NotImplementedError(f"the quantised model needs {name}, which is not applied")


def owner(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    """The module of a parameter, and its name there."""
    module, _, own = name.rpartition(".")
    return model.get_submodule(module), own


def is_k_by_n(module: nn.Module) -> bool:
    """Whether a module keeps its weights transposed, which no quantised checkpoint does."""
    if has_stacks(module):
        return bool(module.gate_up_proj.shape[2] == 2 * module.down_proj.shape[1])
    return isinstance(module, linear_classes()) and is_transposed(module)


def check_shape(name: str, found: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if found != expected:
        raise ValueError(f"{name} is stored as {found}, but the configuration makes it {expected}")


def stays_quantised(model: nn.Module, name: str, stored: dict[str, Stored]) -> bool:
    """Whether the weight is one that a patched module multiplies."""
    module, own = owner(model, name)
    weight = module._parameters[own]
    check_shape(name, stored[name].shape, tuple((weight.mT if is_k_by_n(module) else weight).shape))
    if isinstance(module, linear_classes()):
        return not obstacle(module, ("weight",), on_meta=True)
    if own not in STACKS or not all(name.removesuffix(own) + it in stored for it in STACKS):
        return False
    with trying_out():
        return find_mixture(module) is not None


def decode(model: nn.Module, name: str, stored: Stored) -> torch.Tensor:
    values = torch.from_numpy(read([stored], "cpu").dequantize())
    return values.mT.contiguous() if is_k_by_n(owner(model, name)[0]) else values
