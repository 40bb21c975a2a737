"""The user's live objects: what to save from each, and how to put it back."""

from collections import deque
from collections.abc import Collection, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from surefoot.errors import SurefootError
from surefoot.findings import Finding, Kind
from surefoot.state import identities, kinds, metric_states, modules, optimizers
from surefoot.state.digest import diff, diff_with_saved, digest
from surefoot.state.kinds import Entry
from surefoot.state.outline import WAY_ROUND, Outline
from surefoot.state.restoring import Restore
from surefoot.state.tensors import Unread
from surefoot.state.tree import map_leaves

__all__ = ["EXTRAS", "Entry", "State", "not_as_saved"]

T = TypeVar("T")

EXTRAS = (identities.ENTRY, metric_states.ENTRY)
"""What a checkpoint may hold beside the entries, for each process."""


class State:
    """Named entries. Names that start with an underscore are surefoot's own."""

    def __init__(self, entries: Mapping[str, Any]) -> None:
        self.entries = {name: value for name, value in entries.items() if value is not None}
        for name, value in self.entries.items():
            changeable = isinstance(value, (Entry, *kinds.CONTAINERS, *kinds.ARRAYS))
            if not (changeable or kinds.is_stateful(value)):
                raise SurefootError(
                    f"state[{name!r}] is a {type(value).__qualname__}, which cannot be restored in "
                    "place. Put plain values in a dict, as in state={'counters': {'best': 0.0}}, "
                    "or give the object state_dict() and load_state_dict() methods."
                )
        self._identities = identities.Identities(self.entries)
        self._built_keys = [
            (path, each, list(each)) for path, each in self.find(dict) if not path.startswith("_")
        ]
        self._outline: Outline | None = None
        self._recast = False  # whether the script builds its model in another type than was saved

    def find(self, kind: type[T]) -> Iterator[tuple[str, T]]:
        """Every object of a kind, also inside dicts and lists, with its path."""
        return _find(self.entries, kind)

    def parameter_names(self) -> dict[Tensor, str]:
        """The model's parameters by their bare keys, and all others by entry and key."""
        names: dict[Tensor, str] = {}
        for path, module in sorted(self.find(nn.Module), key=lambda item: item[0] != "model"):
            prefix = "" if path == "model" else f"{path}/"
            for key, parameter in module.named_parameters():
                names.setdefault(parameter, prefix + modules.bare_key(module, key))
        for path, tensor in self.find(Tensor):
            names.setdefault(tensor, f"{path}/")
        return names

    def per_process(self, name: str) -> bool:
        """Whether each process saves an entry. Of models and optimizers, one copy is the rule."""
        if name in EXTRAS:
            return True
        value = self.entries[name]
        if isinstance(value, Entry):
            return value.per_process
        return not any(_find({name: value}, nn.Module)) and not any(_find({name: value}, Optimizer))

    def buffer_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of all modules' saved buffers, by their tensors' names."""
        return {
            f"{path}/{key}": shape
            for path, module in self.find(nn.Module)
            for key, shape in modules.buffer_shapes(module).items()
        }

    # Saving

    def capture(self, only: Collection[str] | None = None) -> dict[str, Any]:
        """Each entry as nested values. Tensors are the live ones, not copies."""
        names = self.parameter_names()
        return {
            name: map_leaves(value, lambda leaf: kinds.capture(leaf, names))
            for name, value in self.entries.items()
            if only is None or name in only
        }

    def extras(self, captured: Mapping[str, Any]) -> dict[str, Any]:
        """The values of `EXTRAS`, which are mostly empty."""
        return {
            identities.ENTRY: self._identities.notes(self.entries, captured),
            metric_states.ENTRY: metric_states.capture(self.find(nn.Module)),
        }

    def unloadable(self, captured: Mapping[str, Any]) -> Iterator[Finding]:
        """What has changed since the first call, such that a new start could not load it."""
        now = Outline(self.entries, captured)
        self._outline = self._outline or now
        if problems := list(self._outline.cannot_load(now, self.parameter_names())):
            yield Finding(
                Kind.NOTE,
                "The same script cannot resume from what is saved from now on, as its loop has "
                f"changed what it builds: {_some(problems, '; ')}. {WAY_ROUND}",
            )

    # Restoring

    def differences(self, name: str, saved: Any, reshaped: Collection[str] = ()) -> list[str]:
        """Why an entry cannot take its saved value, if it cannot. `reshaped` buffers always can."""
        live = self.entries[name]
        if _is_replaced(live, saved):
            return [_replaced(name)]
        return list(_differences(live, saved, name, self.parameter_names(), reshaped))

    def restore(self, saved: Mapping[str, Any], *, noted: bool = True) -> list[Finding]:
        """Put the given entries back.

        `noted` is false for a checkpoint from before saves noted what the loop had replaced.
        """
        # Only keys that the dicts were built with are missed: a rollback is meant to undo the rest.
        held = [(path, d, [key for key in keys if key in d]) for path, d, keys in self._built_keys]
        restore = Restore(self.entries, self._identities, saved, noted=noted)
        restore.modules()
        names = self.parameter_names()
        for name, live in self.entries.items():
            if name in saved and restore.entry(name, names) is not live:
                raise SurefootError(_replaced(name))
        metric_states.restore(self.find(nn.Module), saved.get(metric_states.ENTRY, {}))
        self._built_keys, self._recast = [], bool(restore.recast)
        lost = ((path, [key for key in keys if key not in each]) for path, each, keys in held)
        return [_lost_keys(path, keys) for path, keys in lost if keys]

    def mismatches(self, saved: Mapping[str, Any]) -> Iterator[str]:
        """What the live objects do not hold as it was saved. An `Entry` is not compared."""
        names = self.parameter_names()
        live = {k: v for k, v in self.entries.items() if k in saved and not isinstance(v, Entry)}
        saved_values = {name: saved[name] for name in live}
        now = _comparable(live, saved, names, of_modules=True)
        if found := diff_with_saved(saved_values, now, any_type=self._recast):
            # What differs between two captures, such as the time elapsed, is no fault of a restore.
            # A module is not asked again: that may be a collective, which only some would enter.
            again = digest(_comparable(live, saved, names, of_modules=False))
            volatile = diff(digest(now), again).keys() & again.keys()
            yield from (f"{name} {how}" for name, how in found.items() if name not in volatile)
        for name in metric_states.missing(self.find(nn.Module), saved.get(metric_states.ENTRY, {})):
            yield f"the metric {name} is missing"
        notes: identities.Notes = saved.get(identities.ENTRY, {})
        places = dict(kinds.walk(self.entries)) if notes else {}
        for path, note in notes.items():
            if "stateful" in note and path in places and not kinds.is_stateful(places[path]):
                yield f"{kinds.text(path)} was a {note['stateful']}, and is now only its state"


def not_as_saved(mismatches: list[str]) -> Finding:
    return Finding(
        Kind.INEXACT,
        f"The restored state is not what was saved: {_some(mismatches, '; ')}. So this run may not "
        "go on as it would have. Make load_state_dict() take back all that state_dict() gives, and "
        "build each object as it was when it was saved.",
    )


def _comparable(live: Any, saved: Any, names: optimizers.Names, *, of_modules: bool) -> Any:
    """A capture of `live`, without what a restore from `saved` is not meant to bring back."""
    if isinstance(live, nn.Module) and not of_modules:
        return {}
    if kinds.is_stateful(live):
        now = kinds.capture(live, names)
        if not (isinstance(now, dict) and isinstance(saved, dict)):
            return now
        now = {key: now[key] for key in now if key in saved}  # a newer library may keep more
        return optimizers.comparable(now, saved) if optimizers.has_torch_layout(live) else now
    if not any(type(child) not in kinds.SCALARS for _, child in kinds.children(live)):
        return live
    old = dict(kinds.children(saved))
    return {
        key: _comparable(child, old.get(key), names, of_modules=of_modules)
        for key, child in kinds.children(live)
    }


def _find(entries: Mapping[str, Any], kind: type[T]) -> Iterator[tuple[str, T]]:
    for path, value in kinds.walk(entries):
        if isinstance(value, kind):
            yield kinds.text(path), value
        if isinstance(value, Entry) and isinstance(value.wraps, kind):
            yield kinds.text(path), value.wraps


def _differences(
    live: Any, saved: Any, path: str, names: optimizers.Names, reshaped: Collection[str]
) -> Iterator[str]:
    found = []
    if isinstance(live, Entry):
        found = live.differences(saved)
    elif isinstance(live, nn.Module | Optimizer) and not isinstance(saved, dict):
        found = ["it was saved as another kind of object"]
    elif isinstance(live, nn.Module):
        found = modules.differences(
            modules.capture(live), saved, modules.keys_under(path, reshaped)
        )
    elif optimizers.has_torch_layout(live):
        found = optimizers.differences(live, saved, names)
    yield from (f"{path}: {difference}" for difference in found)
    old = dict(kinds.children(saved))
    for key, child in kinds.children(live):
        if old.get(key) is not None:
            yield from _differences(child, old[key], f"{path}/{key}", names, reshaped)


def _is_replaced(live: Any, saved: Any) -> bool:
    """Whether `live` is an array or a container that cannot take `saved` in place."""
    if isinstance(live, np.ndarray):
        return live.shape != getattr(saved, "shape", None)
    pairs = ((dict, dict), (set, set), (list | deque, type(live)), (Tensor, Unread | Tensor))
    plain = not kinds.has_state_dict(live)
    return plain and any(isinstance(live, a) and not isinstance(saved, b) for a, b in pairs)


def _replaced(name: str) -> str:
    return (
        f"state[{name!r}] has another type or shape than the one that was saved. "
        "Put it in a dict, so that it can be replaced when the run resumes."
    )


def _lost_keys(path: str, keys: list[Any]) -> Finding:
    """Keeping them would change the bits if the loop deleted them, or added them after the save."""
    return Finding(
        Kind.NOTE,
        f"The checkpoint has no {_some(list(map(repr, keys)), ', ')} in {path}, so resuming "
        "removed that from the dict. This is right if the loop adds or deletes such keys. To bring "
        "a new key into a run, set it once the run has resumed, as with setdefault() inside the "
        "`with` block or in a callback.",
        local=True,
    )


def _some(items: list[str], separator: str) -> str:
    return separator.join(items[:5]) + (f" and {len(items) - 5} more" if len(items) > 5 else "")
