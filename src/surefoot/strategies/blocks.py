"""A model's repeated blocks: the unit of sharding and of activation checkpointing."""

from collections import Counter

from torch import nn


def repeated_blocks(module: nn.Module) -> list[nn.Module]:
    """The outermost modules that stand in a list with others of their class."""
    candidates = []
    if isinstance(module, nn.ModuleList | nn.Sequential):
        # A bare layer is too small to be a block, and a list of lists is never called.
        candidates = [
            child
            for child in module
            if list(child.children())
            and next(child.parameters(), None) is not None
            and not isinstance(child, nn.ModuleList | nn.ModuleDict)
        ]
    counts = Counter(map(type, candidates))
    least = 1 if isinstance(module, nn.ModuleList) else 2
    blocks = []
    for child in module.children():
        is_block = child in candidates and counts[type(child)] >= least
        blocks += [child] if is_block else repeated_blocks(child)
    return list(dict.fromkeys(blocks))
