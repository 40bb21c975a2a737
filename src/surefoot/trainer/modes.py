"""How the model is set up while it trains. All of it is undone afterwards."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from surefoot import _torch
from surefoot.errors import SurefootError
from surefoot.strategies.blocks import recomputed, repeated_blocks


def pick_device(device: Any, model: nn.Module) -> torch.device:
    """None is wherever the model is now; "auto" is CUDA, else MPS, else the CPU."""
    if device is None:
        return next(model.parameters(), torch.empty(0)).device
    if device == "auto":
        has_mps = torch.backends.mps.is_available()
        device = "cuda" if torch.cuda.is_available() else "mps" if has_mps else "cpu"
    try:
        chosen = torch.device(device)
        torch.empty(0, device=chosen)
    except (AssertionError, RuntimeError, TypeError) as error:
        reason = str(error).splitlines()[0]
        raise SurefootError(f'device={device!r} cannot be used ({reason}). Try "auto".') from error
    if chosen.type == "cuda" and chosen.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return chosen


class ModeSetter:
    """Training and evaluation mode, set through the modules' own `train` and `eval`.

    Those may do more than set a flag: loralib merges its adapters, and transformers swaps kernels.
    """

    def __init__(self, model: nn.Module, *, dropout: bool) -> None:
        self._model, self._dropout = model, dropout
        self._muted: set[nn.Module] = set()  # in training, but flagged as not, to stop dropout

    def train(self, held: Any) -> None:
        """Put the model in training mode, except for the modules that are `held`."""
        self._model.train()
        for module in [held] if isinstance(held, nn.Module) else held or ():
            module.eval()
        if not self._dropout:
            # Attention drops out by a function call, so turning off nn.Dropout alone would miss it.
            training = (module for module in self._model.modules() if module.training)
            keeps_training = _torch.RunningNorm | nn.RNNBase
            self._muted = {module for module in training if not isinstance(module, keeps_training)}
            for module in self._muted:
                module.training = False

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        flags = {module: module.training for module in self._model.modules()}
        self._model.eval()
        try:
            yield
        finally:
            for module, flag in flags.items():  # parents first, as their call reaches the children
                if module.training != (mode := flag or module in self._muted):
                    module.train(mode)
            for module, flag in flags.items():
                module.training = flag


@contextmanager
def set_up(model: nn.Module, *, dropout: bool, checkpointing: bool) -> Iterator[None]:
    with ExitStack() as undo:

        def change(owner: Any, name: str, value: Any) -> None:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        for parameter in model.parameters():
            undo.callback(parameter.requires_grad_, parameter.requires_grad)
        for module in model.modules():
            if not dropout and isinstance(module, nn.RNNBase):
                change(module, "dropout", 0.0)  # cuDNN's backward pass needs training mode
            if checkpointing and getattr(getattr(module, "config", None), "use_cache", False):
                change(module.config, "use_cache", False)  # a second pass would extend the cache
        for block in _blocks(model) if checkpointing else ():
            if "forward" not in vars(block):
                undo.callback(delattr, block, "forward")
            change(block, "forward", partial(recomputed, block, block.forward))
        yield


def _blocks(model: nn.Module) -> list[nn.Module]:
    blocks = repeated_blocks(model)
    if not blocks:
        raise SurefootError(
            "activation_checkpointing found no repeated blocks in the model. Keep them in an "
            "nn.ModuleList or nn.Sequential, or call torch.utils.checkpoint in the model itself."
        )
    return blocks
