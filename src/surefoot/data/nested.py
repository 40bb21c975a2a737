"""Working on the tensors inside a batch, whatever containers hold them."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence
from xxhash import xxh3_64

_SCALARS = frozenset({int, float, bool, str, bytes, type(None)})


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    """New containers of the same types, with `change` applied to what is not a container."""
    kind = type(value)
    if kind is torch.Tensor or kind is PackedSequence:
        return change(value)
    if kind in _SCALARS:
        return value
    if kind is dict:
        return {key: map_leaves(change, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [item if type(item) in _SCALARS else map_leaves(change, item) for item in value]
        if kind is list:
            return items
        return kind(*items) if hasattr(value, "_fields") else kind(items)
    if isinstance(value, dict | UserDict):
        clone = copy.copy(value)  # Keeps attributes, such as a BatchEncoding's offsets.
        for key, item in value.items():
            clone[key] = map_leaves(change, item)
        return clone
    if dataclasses.is_dataclass(kind):
        clone = copy.copy(value)
        for field in dataclasses.fields(value):
            if hasattr(value, field.name):
                item = map_leaves(change, getattr(value, field.name))
                object.__setattr__(clone, field.name, item)  # It may be frozen.
        return clone
    if isinstance(value, Mapping) and not hasattr(value, "to"):
        return {key: map_leaves(change, item) for key, item in value.items()}
    return change(value)


def to_device(batch: Any, device: torch.device | str) -> Any:
    """Move the tensors of a batch, and any other object in it that has a `to` method."""
    device = torch.device(device)
    # A copy towards the CPU that does not block could be read before it has arrived.
    non_blocking = device.type == "cuda"

    def move(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.to(device, non_blocking=non_blocking)
        return leaf.to(device) if callable(getattr(leaf, "to", None)) else leaf

    return map_leaves(move, batch)


def pinned(batch: Any) -> Any:
    """The batch in page-locked memory, from which a GPU copies without blocking."""

    def pin(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor) and not leaf.is_cpu:
            return leaf
        return leaf.pin_memory() if hasattr(leaf, "pin_memory") else leaf

    return map_leaves(pin, batch)


def copied(value: Any) -> Any:
    """A copy that shares no container, tensor or array. Objects of other classes are shared."""

    def clone(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.clone()
        return leaf.copy(order="K") if isinstance(leaf, np.ndarray) else leaf

    return map_leaves(clone, value)


def digest(value: Any) -> str:
    """A hash of the numbers and text in a value. Objects of other classes count by their type."""
    hasher = xxh3_64()

    def summary(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor) and leaf.layout is torch.strided and not leaf.is_nested:
            flat = leaf.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
            hasher.update(flat.view(torch.uint8).numpy().tobytes())
        elif isinstance(leaf, np.ndarray | np.generic) and not leaf.dtype.hasobject:
            hasher.update(leaf.tobytes())
        return type(leaf).__name__

    hasher.update(repr(map_leaves(summary, value)).encode())
    return hasher.hexdigest()


def rows(batch: Any) -> int:
    """How many samples a ready-made batch holds: the length of its first tensor, else 1."""
    found = []

    def note(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor | np.ndarray) and leaf.ndim:
            found.append(len(leaf))
        return leaf

    map_leaves(note, batch)
    return max(found[0], 1) if found else 1
