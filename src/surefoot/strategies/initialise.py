"""Giving values to a model that was built on the meta device, a block at a time.

A model's initialisation covers all of it, and would take all of its memory. So it runs once for
each block, on a copy in which only that block has memory: writing to the rest does nothing. Each
block is seeded by its name, so the values do not depend on how the model is then sharded.
"""

import copy
from collections.abc import Callable, Collection
from itertools import chain

import torch
from torch import Tensor, nn
from xxhash import xxh3_64_intdigest

from surefoot.data import Purpose, reseed
from surefoot.errors import SurefootError
from surefoot.strategies.blocks import repeated_blocks

_UNWRITTEN = 0xA5
"""Fills the bytes of tensors that cannot hold a NaN, to tell whether anything wrote to them."""


class Initialiser:
    def __init__(self, model: nn.Module, seed: int, loaded: Collection[str]) -> None:
        """`loaded` names the tensors that a file will fill, which need only memory."""
        _refuse_other_tensors(model)
        self._model, self._seed, self._loaded = model, seed, set(loaded)
        self._copy = copy.deepcopy(model)
        blocks = set(repeated_blocks(model))
        paths = [path for path, module in model.named_modules() if module in blocks]
        self._drawn: dict[tuple, str] = {}
        self._waiting: dict[str, dict[str, Tensor]] = {}
        for name, tensor in _tensors(model).items():
            path = next((path for path in paths if name.startswith(f"{path}.")), "")
            self._waiting.setdefault(path, {})[name] = tensor

    def fill(self, unit: nn.Module) -> None:
        """Give values, on the CPU, to the tensors of `unit` that have none yet."""
        wanted = set(_tensors(unit).values())
        for path, tensors in list(self._waiting.items()):
            if not wanted.isdisjoint(tensors.values()):
                self._fill(path, self._waiting.pop(path))

    def _fill(self, path: str, live: dict[str, Tensor]) -> None:
        needed = [name for name in live if name not in self._loaded]
        twins = _tensors(self._copy)
        for name in live:
            torch.utils.swap_tensors(twins[name], _room_for(twins[name], mark=name in needed))
        if needed:
            reseed(self._seed, 0, xxh3_64_intdigest(path.encode()) >> 1, Purpose.BUILD)
            with torch.no_grad():
                _initialisation(self._copy, needed[0])()
            twins = _tensors(self._copy)  # it may have put new buffers in place of the old
        for name in needed:
            if twins[name].is_meta or _is_unwritten(twins[name]):
                raise SurefootError(
                    f'build="sharded" runs the constructor without memory, and the model\'s own '
                    f"initialisation then leaves {name} unset. Set it in init_weights(), or leave "
                    "build out."
                )
        self._refuse_repeat(path, [twins[name] for name in needed])
        for name, tensor in live.items():
            torch.utils.swap_tensors(tensor, twins[name])

    def _refuse_repeat(self, path: str, tensors: list[Tensor]) -> None:
        matrices = [each for each in tensors if isinstance(each, nn.Parameter) and each.ndim > 1]
        drawn = tuple(tuple(each.detach().flatten()[:8].tolist()) for each in matrices)
        if any(len(set(each)) > 2 for each in drawn):  # not a constant, nor an identity
            if drawn in self._drawn:
                raise SurefootError(
                    f'build="sharded" would give {self._drawn[drawn]} and {path} the same weights. '
                    "Let init_weights() draw from torch's own generator, and not seed it."
                )
            self._drawn[drawn] = path


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(chain(module.named_parameters(), module.named_buffers()))


def _initialisation(model: nn.Module, needed: str) -> Callable[[], object]:
    # transformers would initialise an adapter as any other layer, and not to 0.
    if not hasattr(model, "peft_config"):
        if hasattr(model, "initialize_weights") and hasattr(model, "_init_weights"):
            for module in model.modules():
                vars(module).pop("_is_hf_initialized", None)
            return model.initialize_weights  # type: ignore[return-value]
        if hasattr(model, "init_weights"):
            return model.init_weights  # type: ignore[return-value]
    raise SurefootError(
        f'build="sharded" needs a model that can initialise itself, and nothing sets {needed} of '
        f"this {type(model).__name__}. Give it a method init_weights() that sets every parameter "
        "and buffer, or leave build out."
    )


def _room_for(tensor: Tensor, *, mark: bool) -> Tensor:
    room = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    if mark and room.is_floating_point():
        room.fill_(torch.nan)
    elif mark:
        room.view(-1).view(torch.uint8).fill_(_UNWRITTEN)
    return nn.Parameter(room, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else room


def _is_unwritten(tensor: Tensor) -> bool:
    if tensor.numel() == 0:
        return False
    if tensor.is_floating_point():
        return bool(tensor.max().isnan())
    return bool((tensor.reshape(-1).view(torch.uint8) == _UNWRITTEN).all())


def _refuse_other_tensors(model: nn.Module) -> None:
    if whole := [name for name, p in model.named_parameters() if not p.is_meta]:
        raise SurefootError(
            f'With build="sharded" the model must not hold values yet, and {whole[0]} does. Give '
            "the Trainer a function that builds the model from its configuration, and pass "
            "pretrained weights as init_from=."
        )
    for path, module in model.named_modules():
        for name, value in vars(module).items():
            if isinstance(value, Tensor) and value.is_meta:
                raise SurefootError(
                    f'build="sharded" cannot give values to {f"{path}.{name}".lstrip(".")}, which '
                    "is neither a parameter nor a buffer. Register it with register_buffer()."
                )
