"""A model's repeated blocks: the unit of sharding and of activation checkpointing."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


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


def recomputed(
    block: nn.Module, forward: Callable[..., Any], /, *arguments: Any, **keywords: Any
) -> Any:
    """Run a block's `forward`, keep none of its work, and run it again in the backward pass."""
    if not torch.is_grad_enabled():
        return forward(*arguments, **keywords)
    # torch replays random draws and autocast only on the devices of the tensors that it is handed.
    # The block's inputs may be keywords, or hidden in an object, so it gets a stand-in for each.
    devices = dict.fromkeys(parameter.device for parameter in block.parameters())
    stand_ins = [torch.empty(0, device=device) for device in devices]

    def call(*given: Any) -> Any:
        return forward(*given[len(stand_ins) :], **keywords)

    return checkpoint(call, *stand_ins, *arguments, use_reentrant=False)
