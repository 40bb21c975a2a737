"""Which object stands where, which a checkpoint's values do not say.

After `counts["sum"] += x`, a resume must write into the tensor that the script built, which other
variables may name. After `counts["sum"] = counts["sum"] + x` it must not: that tensor may be a
view of the user's data, or stand in another place too. So a save notes each place that no longer
holds the object that it started with. Most runs have no such note.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from surefoot.state import kinds, modules, overlaps
from surefoot.state.kinds import Path
from surefoot.state.tensors import has_memory

ENTRY = "_identities"


class Note(TypedDict, total=False):
    same: Path
    """It is the object that also stands there."""
    built: Path
    """It is the object that started there."""
    new: bool
    """The loop made it, in place of the one that started here."""
    stateful: str
    """The class of an object that the loop made, and that a resume cannot make."""
    moved: bool
    """It is the same tensor with other memory, as after `tensor.data = ...`."""
    converted: bool
    """Its type or device is not what it started with."""
    aliases: dict[Path, Path]
    """Places within an object's `state_dict` that hold the very object of an earlier place."""
    overlap: overlaps.Overlap
    strides: list[int]
    parameter: bool
    requires_grad: bool


Notes = Mapping[Path, Note]


@dataclass(frozen=True)
class _Built:
    """References are weak where they can be: what the loop has dropped must not stay in memory."""

    value: Callable[[], Any]
    form: tuple[torch.dtype, torch.device] | None
    storage: Callable[[], Any] | None

    @classmethod
    def of(cls, value: Any) -> "_Built":
        try:
            reference: Callable[[], Any] = weakref.ref(value)
        except TypeError:
            reference = lambda: value  # noqa: E731
        form = (value.dtype, value.device) if isinstance(value, Tensor) else None
        storage = weakref.ref(value.untyped_storage()) if has_memory(value) else None
        return cls(reference, form, storage)


class Identities:
    """The objects that the state held when the run was opened."""

    def __init__(self, entries: Mapping[str, Any]) -> None:
        self._built = {path: _Built.of(value) for path, value, _ in _objects(entries)}

    def built(self, path: Path) -> Any:
        """The object that started at a place, if there was one and it still exists."""
        return self._built[path].value() if path in self._built else None

    def has_moved(self, path: Path, tensor: Tensor) -> bool:
        storage = self._built[path].storage if path in self._built else None
        if storage is None or not has_memory(tensor):
            return False
        return storage() is not tensor.untyped_storage()

    def notes(self, entries: Mapping[str, Any], captured: Mapping[str, Any]) -> dict[Path, Note]:
        objects = list(_objects(entries))
        origins = {
            id(value): path for path in self._built if (value := self.built(path)) is not None
        }
        # Of an object's places, the one that is restored for it: a module's, or where it started.
        primary: dict[int, Path] = {}
        for path, value, _ in sorted(
            objects, key=lambda o: (not o[2], self.built(o[0]) is not o[1])
        ):
            primary.setdefault(id(value), path)
        notes: dict[Path, Note] = {}
        made: set[Path] = set()
        for path, value, in_module in objects:
            if self.built(path) is value:
                notes[path] = self._changes(path, value)
            elif in_module:
                replaced = path in self._built and not isinstance(value, nn.Parameter)
                notes[path] = self._new(path, value) if replaced else {}
            elif primary[id(value)] != path:
                notes[path] = {"same": primary[id(value)]}
            elif kinds.is_stateful(value):
                notes[path] = _new_stateful(value, entries)
            elif id(value) in origins:
                notes[path] = {"built": origins[id(value)]}
                notes[path].update(self._changes(origins[id(value)], value))
            else:
                notes[path] = self._new(path, value)
                made.add(path)
        distinct = {path: value for path, value, _ in objects if primary[id(value)] == path}
        for path, overlap in overlaps.find(made, distinct) if made else ():
            notes[path]["overlap"] = overlap
        for path, value in distinct.items():
            own_format = kinds.has_state_dict(value) and not isinstance(
                value, nn.Module | Optimizer
            )
            above = (distinct.get(path[:n]) for n in range(1, len(path)))
            if own_format and not any(map(kinds.is_stateful, above)):
                state = reduce(getitem, path, captured)
                notes[path].update({"aliases": found} if (found := _aliases(state, path)) else {})
        return {path: note for path, note in notes.items() if note}

    def _is_converted(self, path: Path, value: Any) -> bool:
        form = self._built[path].form if path in self._built else None
        return isinstance(value, Tensor) and form not in (None, (value.dtype, value.device))

    def _changes(self, path: Path, value: Any) -> Note:
        if self._is_converted(path, value):
            return {"moved": True, "converted": True}
        return {"moved": True} if self.has_moved(path, value) else {}

    def _new(self, path: Path, value: Any) -> Note:
        note: Note = {"new": True} if path in self._built else {}
        if self._is_converted(path, value):
            note["converted"] = True
        if isinstance(value, nn.Parameter):
            note["parameter"] = True
        if isinstance(value, Tensor) and value.requires_grad and value.is_leaf:
            note["requires_grad"] = True
        # Kernels add up in the order of memory, so the strides are part of the bits.
        if has_memory(value) and not value.is_contiguous():
            note["strides"] = list(torch.empty_like(value, device="meta").stride())
        elif isinstance(value, np.ndarray) and np.isfortran(value):
            note["strides"] = list(value.strides)
        return note


def _aliases(state: Any, path: Path) -> dict[Path, Path]:
    first: dict[int, Path] = {}
    found = {}
    for place, value in kinds.walk({kinds.text(path): state}):
        changeable = isinstance(value, (*kinds.CONTAINERS, *kinds.ARRAYS))
        if changeable and first.setdefault(id(value), place) is not place:
            found[place[1:]] = first[id(value)][1:]
    return found


def _new_stateful(value: Any, entries: Mapping[str, Any]) -> Note:
    note: Note = {"stateful": type(value).__qualname__}
    return note if shares_tensors(value, entries) else {**note, "new": True}


def shares_tensors(value: Any, entries: Mapping[str, Any]) -> bool:
    """Whether this is a module with a tensor that another module of the state has too."""
    if not isinstance(value, nn.Module):
        return False
    own = set(modules.own_tensors(value).values())
    found = (each for _, each in kinds.walk(entries) if isinstance(each, nn.Module))
    others = (modules.own_tensors(each).values() for each in found if each is not value)
    return not all(map(own.isdisjoint, others))


def _objects(entries: Mapping[str, Any]) -> Iterator[tuple[Path, Any, bool]]:
    """All that can change in place, and whether it is a module's tensor."""
    for path, value in kinds.walk(kinds.users(entries)):
        if isinstance(value, (*kinds.CONTAINERS, *kinds.ARRAYS)) or kinds.is_stateful(value):
            yield path, value, False
        if isinstance(value, nn.Module):
            for key, tensor in modules.own_tensors(value).items():
                yield (*path, key), tensor, True
