"""Tensor subclasses that wrap other tensors, such as torchao's, by torch's flattening protocol."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from surefoot.errors import SurefootError
from surefoot.state.tensors import Stored, Unread, is_distributed, is_wrapper


def can_flatten(value: Any) -> bool:
    wraps = is_wrapper(value) and not is_distributed(value) and value.layout == torch.strided
    return wraps and hasattr(value, "__tensor_flatten__")


def flatten(tensor: Any) -> tuple[dict[str, Tensor], Any]:
    """The inner tensors by name, and what else its class needs to make it again."""
    names, context = tensor.__tensor_flatten__()
    return {name: getattr(tensor, name) for name in names}, context


def spread(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """A module's value under its key, or a wrapper's inner tensors, as in "weight.scale"."""
    if not can_flatten(value):
        yield key, value
        return
    frozen = isinstance(value, nn.Parameter) and not value.requires_grad
    for name, inner in flatten(value)[0].items():
        yield from spread(f"{key}.{name}", nn.Parameter(inner, False) if frozen else inner)


def class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


@dataclass
class StoredSubclass(Unread):
    name: str
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    inner: dict[str, "Stored | StoredSubclass"]
    context: Any

    def fits(self, live: Any) -> bool:
        if not can_flatten(live) or class_name(type(live)) != self.name:
            return False
        inner, context = flatten(live)
        same_form = context == self.context and inner.keys() == self.inner.keys()
        return same_form and all(each.fits(inner[name]) for name, each in self.inner.items())

    def read_into(self, live: Any) -> None:
        for name, inner in flatten(live)[0].items():
            self.inner[name].read_into(inner)

    def load(self, device: torch.device | None = None) -> Tensor:
        inner = {
            name: each.read().to(device or each.saved_device)
            if isinstance(each, Stored)
            else each.load(device)
            for name, each in self.inner.items()
        }
        # Only a class that the program has imported: a checkpoint cannot make it run other code.
        kinds = [each for each in _descendants(Tensor) if class_name(each) == self.name]
        if not kinds or not hasattr(kinds[-1], "__tensor_unflatten__"):
            raise SurefootError(
                f"The checkpoint holds a tensor of the class {self.name!r}, which this program has "
                "not defined. Import it before the run starts."
            )
        return kinds[-1].__tensor_unflatten__(inner, self.context, self.shape, self.stride)


def _descendants(kind: type) -> Iterator[Any]:
    direct: list[type] = kind.__subclasses__()
    for each in direct:
        yield each
        yield from _descendants(each)
