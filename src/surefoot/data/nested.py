"""Working on the tensors inside a batch, whatever containers hold them."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Mapping
from types import MemberDescriptorType
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence
from xxhash import xxh3_64

from surefoot import _torch

_SCALARS = frozenset({int, float, bool, str, bytes, type(None)})
_LOCATIONS = ("__url__", "__local_path__")
"""Where webdataset found a sample, which changes when the same shards are staged again."""


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    """New containers of the same types, with `change` applied to what is not a container."""

    def visit(leaf: Any) -> Any:
        """Opens the containers that torch takes for leaves."""
        if type(leaf) in _SCALARS:
            return leaf
        if isinstance(leaf, dict | UserDict):
            clone = copy.copy(leaf)  # Keeps attributes, such as a BatchEncoding's offsets.
            for key, item in leaf.items():
                clone[key] = map_leaves(change, item)
            return clone
        if dataclasses.is_dataclass(type(leaf)):
            clone = copy.copy(leaf)
            for name in (f.name for f in dataclasses.fields(leaf) if hasattr(leaf, f.name)):
                object.__setattr__(clone, name, map_leaves(change, getattr(leaf, name)))
            return clone
        if isinstance(leaf, Mapping) and not hasattr(leaf, "to"):
            return map_leaves(change, dict(leaf))
        if isinstance(leaf, list | tuple) and not isinstance(leaf, PackedSequence):
            return type(leaf)(map_leaves(change, list(leaf)))
        return change(leaf)

    # A PackedSequence is a tuple that must move as a whole: its batch sizes stay on the CPU.
    return _torch.tree_map(visit, value, is_leaf=lambda item: isinstance(item, PackedSequence))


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
    """A hash of the numbers and text in a value.

    Objects of other classes count by their type, and by the tensors and arrays among their
    attributes: the rest of such an object may be a handle, a cache or a whole data set.
    """
    hasher = xxh3_64()

    def add(item: Any) -> None:
        if type(item) in _SCALARS:
            hasher.update(f"{item!r},".encode() if type(item) is not bytes else item)
        elif isinstance(item, torch.Tensor) and item.layout is torch.strided and not item.is_nested:
            flat = item.detach().cpu().resolve_conj().resolve_neg().reshape(-1)
            if flat.stride() != (1,):
                flat = flat.clone(memory_format=torch.contiguous_format)
            hasher.update(flat.view(torch.uint8).numpy().data)
        elif isinstance(item, np.ndarray | np.generic) and not item.dtype.hasobject:
            hasher.update(item.tobytes())
        elif isinstance(item, Mapping):
            add([pair for pair in item.items() if pair[0] not in _LOCATIONS])
        elif dataclasses.is_dataclass(type(item)):
            add([getattr(item, field.name, None) for field in dataclasses.fields(item)])
        elif isinstance(item, list | tuple):
            hasher.update(b"[")
            for each in item:
                add(each)
            hasher.update(b"]")
        else:
            hasher.update(type(item).__name__.encode())
            if not isinstance(item, torch.Tensor | np.ndarray | np.generic | torch.nn.Module):
                add(_arrays_in(_attributes(item)))

    add(value)
    return hasher.hexdigest()


def sample_digest(sample: Any) -> str:
    """As `digest`, for a sample that is not collated yet, whose images count by their pixels."""

    def pixels(leaf: Any) -> Any:
        return np.asarray(leaf) if hasattr(leaf, "__array_interface__") else leaf

    return digest(map_leaves(pixels, sample))


def _attributes(item: Any) -> list[Any]:
    slots = (k for k, v in vars(type(item)).items() if isinstance(v, MemberDescriptorType))
    names = sorted({*getattr(item, "__dict__", ()), *slots})
    return [getattr(item, name, None) for name in names if not name.startswith("__")]


def _arrays_in(value: Any, depth: int = 4) -> list[Any]:
    """Through containers, to a depth that also ends any cycle."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return [value]
    members = value.values() if isinstance(value, Mapping) else value
    if not (depth and isinstance(value, Mapping | list | tuple)):
        return []
    return [each for member in members for each in _arrays_in(member, depth - 1)]


def rows(batch: Any) -> int:
    """How many samples a ready-made batch holds: the length of its first tensor, else 1."""
    found = []

    def note(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor | np.ndarray) and leaf.ndim:
            found.append(len(leaf))
        return leaf

    map_leaves(note, batch)
    return max(found[0], 1) if found else 1
