"""`report`: what `patch` changed and what it left."""

from torch import nn

from ._blocks import Block, Fusion
from ._find_experts import has_stacks
from ._layers import STACKS, Experts, Linear, Quantised, linear_classes
from ._patch import obstacle


def report(model: nn.Module) -> dict[str, str]:
    """For each linear layer and block of experts, by name: how it runs, or "left: " and why."""
    lines = {}
    notes: dict[nn.Module, str] = {}
    for name, module in model.named_modules():
        if isinstance(module, Block):
            notes |= fusions(module)
        if isinstance(module, Linear | Experts):
            weights = module.decoded().values() if isinstance(module, Quantised) else ()
            formats = dict.fromkeys(it.packed.weights.format for it in weights)
            lines[name] = " and ".join(formats) or "dense"
            if isinstance(module, Experts):
                lines[name] += f", experts with {module._mixture.activation}"
            elif module in notes:
                lines[name] += f", {notes[module]}"
        elif isinstance(module, linear_classes()):
            lines[name] = f"left: {obstacle(module, ('weight',)) or 'it has not been patched'}"
        elif has_stacks(module):
            lines[name] = f"left: {obstacle(module, STACKS) or 'it is not a known mixture'}"
    return lines


def fusions(block: Block) -> dict[nn.Module, str]:
    """What each of the block's layers is fused with."""
    children, notes = block._modules, {}
    for group in block._groups:
        names = [name for name, it in children.items() if getattr(it, "_group", None) is group]
        for name in names:
            notes[children[name]] = "fused with " + " and ".join(it for it in names if it != name)
    for step in block._chain.steps if block._chain and block._chain.holds_for(block) else ():
        if isinstance(step, Fusion):
            activation = f"gated {step.activation}" if step.gated else step.activation
            for name in step.layers:
                others = [*(it for it in step.layers if it != name), activation]
                notes[children[name]] = "fused with " + " and ".join(others)
    return notes
