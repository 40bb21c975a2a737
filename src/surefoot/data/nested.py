"""Working on the tensors inside a batch, whatever containers hold them."""

import copy
import dataclasses
import marshal
from collections import UserDict
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import MemberDescriptorType
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence
from xxhash import xxh3_64

from surefoot import _torch

_SCALARS = frozenset({int, float, bool, str, bytes, type(None)})
_NUMBERS = (int, float)
_LARGE_BYTES = 2**16
_LOCATIONS = ("__url__", "__local_path__")
"""Where webdataset found a sample, which changes when the same shards are staged again."""


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    """New containers of the same types, with `change` applied to what is not a container."""

    # The usual containers, without the cost of torch's general walk.
    if type(value) is list:
        return value.copy() if _holds_numbers(value) else [map_leaves(change, v) for v in value]
    if type(value) is dict:
        return {key: map_leaves(change, item) for key, item in value.items()}
    if type(value) in _SCALARS:
        return value
    if type(value) is torch.Tensor:
        return change(value)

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


def _holds_numbers(values: list[Any]) -> bool:
    """Whether it has only Python's numbers, as a list of token ids does."""
    if not values or type(values[0]) not in _NUMBERS:
        return False
    try:
        return type(sum(values)) in _NUMBERS  # several times faster than asking each for its type
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return False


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


def may_have_changed(batch: Any) -> bool:
    """Whether anything may have written to its tensors or arrays since they were made."""
    found: list[Any] = []
    map_leaves(found.append, batch)
    tensors = (each for each in found if isinstance(each, torch.Tensor))
    written = any(each.is_inference() or _torch.version(each) for each in tensors)
    return written or any(isinstance(each, np.ndarray) for each in found)


def digest(value: Any, *, text: bool = True) -> str:
    """A hash of the numbers and text in a value.

    Objects of other classes count by their type, and by the tensors and arrays among their
    attributes: the rest of such an object may be a handle, a cache or a whole data set.
    """
    hasher = xxh3_64()

    def add(item: Any) -> None:
        if type(item) is str and not text:
            hasher.update(b'"')
        elif type(item) in _SCALARS:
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


def owned(make: Callable[[], Any]) -> Any:
    """As `copied(make())`, but a large tensor whose memory nothing else holds is not copied."""
    large = []

    def take(leaf: Any) -> Any:
        plain = type(leaf) is torch.Tensor and leaf.layout is torch.strided and not leaf.is_nested
        if not (plain and leaf.nbytes >= _LARGE_BYTES and not leaf.requires_grad):
            return copied(leaf) if isinstance(leaf, torch.Tensor | np.ndarray) else leaf
        large.append(leaf.data)  # another tensor on that memory, which only this batch holds
        return large[-1]

    batch = map_leaves(take, make())
    for tensor in large:
        # Memory that cannot be resized is lent, as by a NumPy array or a mapped file.
        is_own = tensor.untyped_storage().resizable() and _torch.storage_users(tensor) == 1
        if not (is_own and tensor.is_contiguous()):
            tensor.data = tensor.clone()
    return batch


def quick_digest(value: Any) -> str:
    """Another hash than `digest`'s, which takes lists of numbers whole and not one at a time."""

    def packed(item: Any) -> Any:
        if isinstance(item, dict | UserDict):
            return {key: packed(each) for key, each in item.items()}
        if type(item) not in (list, tuple) or not item:
            return item
        first = item[0][0] if type(item[0]) is list and item[0] else item[0]
        if type(first) in _NUMBERS:
            with suppress(ValueError):  # it holds a tensor or another object too
                return marshal.dumps(item, 2)  # later versions depend on which objects are shared
        return [packed(each) for each in item]

    return digest(packed(value))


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
