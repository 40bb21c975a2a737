"""One restore: saved values into the live objects, in place wherever the loop worked in place."""

import copy
import logging
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from surefoot.data.seeds import GENERATORS, set_generator_state
from surefoot.state import kinds, modules, optimizers, overlaps, subclasses
from surefoot.state.digest import is_same
from surefoot.state.identities import ENTRY, Identities, Note, Notes, shares_tensors
from surefoot.state.kinds import Path
from surefoot.state.tensors import Stored, StoredArray, has_memory, is_distributed
from surefoot.state.tree import map_leaves, materialise

log = logging.getLogger("surefoot")


class Restore:
    """Call `modules` first, as all else depends on them, and then `entry` for each."""

    def __init__(
        self,
        entries: Mapping[str, Any],
        identities: Identities,
        saved: Mapping[str, Any],
        *,
        noted: bool,
    ) -> None:
        self._noted = noted
        self.recast: set[Tensor] = set()  # parameters that were saved with another type
        self._unmoved: set[Tensor] = set()  # parameters that are on the device that saved them
        self._entries, self._identities = entries, identities
        self._notes: Notes = saved.get(ENTRY, {})
        self._live = dict(kinds.walk(entries))
        self._saved = dict(kinds.walk({name: saved[name] for name in entries if name in saved}))
        self._done: dict[Path, Any] = {}
        self._blocks: dict[Path, Any] = {}  # memory that several new views share
        self._filled: set[Any] = set()  # the ids and extents of what holds a saved value already
        self._names: optimizers.Names = {}

    def modules(self) -> None:
        for path, live in self._live.items():
            if not (isinstance(live, nn.Module) and path in self._saved):
                continue
            if not any(kinds.is_stateful(self._live[path[:n]]) for n in range(1, len(path))):
                self._at(path, self._saved[path])

    def entry(self, name: str, names: optimizers.Names) -> Any:
        """The live entry, or else the value that it could not take."""
        self._names = names
        return self._at((name,), self._saved[name,])

    def _at(self, path: Path, saved: Any) -> Any:
        if len(path) > 1 and (saved is None or not (path in self._live or path in self._saved)):
            return saved  # a number or text, where the script has no object either
        if path not in self._done:
            self._done[path] = self._restore(path, saved, self._notes.get(path, {}))
        return self._done[path]

    def _other(self, path: Path) -> Any:
        """The restored object at a place that a note names, if this restore has one there."""
        if path in self._done or path not in self._saved:
            return self._done.get(path)
        return self._at(path, self._saved[path])

    def _restore(self, path: Path, saved: Any, note: Note) -> Any:
        if "same" in note and len(path) > 1 and (other := self._other(note["same"])) is not None:
            return other
        live = self._live.get(path)
        built = None if note.get("new") else self._identities.built(note.get("built", path))
        if len(path) == 1:
            built = live
        if not self._noted and len(path) > 1:
            note = note or self._assumed_note(path, built, saved)
            built = None if note.get("new") else built
        if isinstance(live, kinds.Entry):
            live.restore(saved)
            return live
        if kinds.is_stateful(built):
            return self._stateful(path, built, saved)
        # With a note that names no class, the loop has put a plain value in its place.
        if kinds.is_stateful(live) and built is None and ("stateful" in note or not note):
            separate = note.get("new") and self._is_shared(live)
            return self._stateful(path, copy.deepcopy(live) if separate else live, saved)
        if isinstance(saved, Stored | subclasses.StoredSubclass | Tensor):
            return self._tensor(path, built, saved, note)
        if isinstance(saved, StoredArray):
            return self._array(path, built, saved, note)
        if type(saved) is tuple:
            return tuple(self._at((*path, index), item) for index, item in enumerate(saved))
        if isinstance(saved, kinds.CONTAINERS):
            return self._container(path, live if built is None and not note else built, saved)
        return saved

    def _assumed_note(self, path: Path, built: Any, saved: Any) -> Note:
        """Nothing says whether the loop replaced `built`, whose memory may be the user's data."""
        if isinstance(built, Tensor):
            unsure = has_memory(built) and not isinstance(built, nn.Parameter)
        else:
            unsure = isinstance(built, np.ndarray) and built.base is not None
        if not unsure or self._is_filled(built) or is_same(built, saved):
            return {}
        if isinstance(built, np.ndarray) or built.untyped_storage().nbytes() > built.nbytes:
            log.warning(
                "%s is built as a view, and this older checkpoint does not say whether the loop "
                "changed it in place. It is restored into new memory, and is no longer a view.",
                kinds.text(path),
            )
        return {"moved": True} if isinstance(built, Tensor) else {"new": True}

    def _is_shared(self, live: Any) -> bool:
        twice = sum(each is live for each in self._live.values()) > 1
        return twice or shares_tensors(live, self._entries)

    # Objects with a state of their own

    def _stateful(self, path: Path, live: Any, saved: Any) -> Any:
        if isinstance(live, nn.Module):
            self._module(path, live, saved)
        elif optimizers.has_torch_layout(live):
            optimizers.restore(live, saved, self._names, self.recast, self._unmoved)
        elif isinstance(live, GENERATORS):
            set_generator_state(live, materialise(saved))
        else:
            state = _sharded_like(live.state_dict(), saved)
            aliases = self._notes.get(path, {}).get("aliases")
            live.load_state_dict(self._aliased(state, aliases) if aliases else state)
        return live

    def _aliased(self, state: Any, aliases: Mapping[Path, Path]) -> Any:
        """`state`, with one object again in the places that had one when it was saved."""
        done: dict[Path, Any] = {}

        def visit(place: Path, value: Any) -> Any:
            first = done.get(aliases[place]) if place in aliases else None
            if first is not None and is_same(first, value):
                return first
            items = [(key, visit((*place, key), item)) for key, item in kinds.children(value)]
            if type(value) is tuple:
                value = tuple(item for _, item in items)
            for key, item in () if isinstance(value, tuple) else items:
                value[key] = item
            done[place] = value
            return value

        return visit((), state)

    def _module(self, path: Path, module: nn.Module, saved: Mapping[str, Any]) -> None:
        replacements = {}
        for key, tensor in modules.own_tensors(module).items():
            place, old = (*path, key), saved.get(key)
            note = self._notes.get(place, {})
            if not (isinstance(old, Stored) and old.fill and has_memory(tensor)):
                continue
            if not self._noted:
                note = note or self._assumed_note(place, tensor, old)
            # A count that became a mean would be rounded, whether or not a note tells of it.
            if tensor.is_floating_point() != old.dtype.is_floating_point:
                note = {**note, "converted": True, "moved": True}
            if note.get("new"):
                dtype = old.dtype if note.get("converted") else tensor.dtype
                replacements[key] = _empty(old, dtype, tensor, note)
            elif note.get("moved"):
                self._move(place, tensor, old, old.dtype if note.get("converted") else None, note)
        modules.restore(module, saved, replacements)
        for key, tensor in modules.own_tensors(module).items():
            self._done[*path, key], old = tensor, saved.get(key)
            self._filled.add(overlaps.extent(tensor))
            if isinstance(old, Stored) and isinstance(tensor, nn.Parameter):
                self.recast.update([tensor] if old.dtype != tensor.dtype else [])
                self._unmoved.update([tensor] if old.saved_device == tensor.device else [])

    # Plain values

    def _container(self, path: Path, built: Any, saved: Any) -> Any:
        kind = next(each for each in kinds.CONTAINERS if isinstance(saved, each))
        if id(built) in self._filled and is_same(built, saved):
            return built
        usable = isinstance(built, kind) and id(built) not in self._filled
        target = built if usable else copy.copy(saved)
        self._filled.add(id(target))
        items = [(key, self._at((*path, key), item)) for key, item in kinds.children(saved)]
        members = list(saved) if kind is set else []
        target.clear()
        if kind is dict:
            for key, item in items:  # not update(), which a Counter reads as "add"
                target[key] = item
        elif isinstance(target, list | deque):
            target.extend(item for _, item in items)
        else:
            target.update(members)
        return target

    def _tensor(self, path: Path, built: Any, saved: Any, note: Note) -> Any:
        live: Any = self._live.get(path)
        if not isinstance(saved, Stored):
            return _special_tensor(built, saved)
        if saved.fill is None and isinstance(live, Tensor):
            return live
        if isinstance(built, Tensor) and (has_memory(built) or is_distributed(built)):
            if note.get("moved") and has_memory(built):
                self._move(note.get("built", path), built, saved, saved.dtype, note)
            if not self._is_filled(built):
                if not saved.fits(built):
                    built.data = built.new_empty(saved.shape, dtype=saved.dtype)
                saved.read_into(built)
                self._filled.add(overlaps.extent(built))
                return built
            if isinstance(built, nn.Parameter) or is_same(built, saved):
                return built
        tensor = self._view(saved, note)
        if tensor is None:
            tensor = _empty(saved, saved.dtype, live, note)
            saved.read_into(tensor)
        if note.get("new") and has_memory(live) and self._is_optimised(live):
            live.data = tensor  # the optimizer that the script built is to train it
            return live
        trained = note.get("requires_grad", False)
        return (
            nn.Parameter(tensor, trained) if "parameter" in note else tensor.requires_grad_(trained)
        )

    def _is_filled(self, array: Any) -> bool:
        """Only a checkpoint without notes, or a changed script, can want other values there."""
        extent = overlaps.extent(array)
        return extent is not None and extent in self._filled

    def _move(
        self, path: Path, tensor: Tensor, saved: Stored, dtype: torch.dtype | None, note: Note
    ) -> None:
        """Give a tensor memory of its own, as the loop did, and leave the old memory as it is."""
        if note.get("converted") or not self._identities.has_moved(path, tensor):
            device = saved.saved_device if note.get("converted") else tensor.device
            tensor.data = torch.empty_like(tensor, dtype=dtype, device=device)

    def _is_optimised(self, tensor: Any) -> bool:
        in_use = any(each is tensor for each in self._done.values())
        found = (each for each in self._live.values() if isinstance(each, Optimizer))
        groups = (group for each in found for group in each.param_groups)
        return not in_use and any(p is tensor for group in groups for p in group["params"])

    def _array(self, path: Path, built: Any, saved: StoredArray, note: Note) -> np.ndarray:
        if isinstance(built, np.ndarray) and built.shape == saved.shape:
            writable = built.flags.writeable and not self._is_filled(built)
            if writable and built.dtype == saved.dtype:
                saved.read_into(built)
                self._filled.add(overlaps.extent(built))
                return built
            if is_same(built, saved):
                return built
            if writable and len(path) == 1:  # the script now builds it with another type
                built[...] = saved.load()
                return built
        if (view := self._view(saved, note)) is not None:
            return view
        return np.asfortranarray(saved.load()) if "strides" in note else saved.load()

    def _view(self, saved: Stored | StoredArray, note: Note) -> Any:
        """The view that the note describes, if it can be made and holds the saved values."""
        if "overlap" not in note:
            return None
        overlap = note["overlap"]
        base, size = overlap["base"], overlap["size"]
        if size and base not in self._blocks:
            self._blocks[base] = (
                torch.empty(size, dtype=saved.dtype, device=saved.saved_device)
                if isinstance(saved, Stored)
                else np.empty(size, saved.dtype)
            )
        view = overlaps.view(
            self._blocks[base] if size else self._other(base), saved.shape, overlap
        )
        if size and view is not None:
            saved.read_into(view)
        return view if is_same(view, saved) else None


def _empty(saved: Stored, dtype: torch.dtype, like: Any, note: Note) -> Tensor:
    """Room for a tensor that the loop made in place of `like`, which it follows to a new device."""
    if is_distributed(like) and tuple(like.shape) == saved.shape:
        return torch.empty_like(like, dtype=dtype, requires_grad=False)
    follows = isinstance(like, Tensor) and not note.get("converted")
    device = like.device if follows else saved.saved_device
    if "strides" in note:
        return torch.empty_strided(saved.shape, note["strides"], dtype=dtype, device=device)
    return torch.empty(saved.shape, dtype=dtype, device=device)


def _special_tensor(built: Any, saved: Any) -> Tensor:
    """A sparse one, or a wrapper of others."""
    if isinstance(saved, subclasses.StoredSubclass):
        if not saved.fits(built):
            return saved.load()
        saved.read_into(built)
        return built
    if not (saved.is_sparse and isinstance(built, Tensor) and built.is_sparse):
        return saved
    built.data = saved.to(built.device)
    return built


def _sharded_like(template: Any, saved: Any) -> Any:
    """Read `saved`, sharding each tensor whose counterpart in `template` is sharded."""
    if is_distributed(template) and isinstance(saved, Stored):
        tensor = torch.empty_like(template)
        saved.read_into(tensor)
        return tensor
    if type(saved) is not list and not isinstance(saved, dict):
        # A copy, so that the object cannot change what its restore is then compared with.
        return map_leaves(
            materialise(saved), lambda each: each.copy() if type(each) is set else each
        )
    counterparts, read = dict(kinds.children(template)), copy.copy(saved)
    for key, item in kinds.children(saved):
        read[key] = _sharded_like(counterparts.get(key), item)
    return read
