"""What a stream without `state_dict` carries from one epoch into the next.

Such a stream may count its epochs, keep a random generator, or shuffle a list of its own in
place. Reading all earlier epochs again would bring that back, at any cost in time. Instead, the
attributes that reading changes are found by watching them, and are saved with the cursor.
"""

import random
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any

import numpy as np
import torch

from surefoot.data.nested import digest
from surefoot.data.seeds import GENERATORS, generator_state, set_generator_state

Carried = dict[str, tuple[str, Any] | None]
"""By attribute path: a digest of its value as built, and its value. None marks an excluded one."""

_MOST_OBJECTS = 256
_MOST_ITEMS = 2**16


class Carryover:
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._places: dict[str, tuple[Any, str]] = {}
        self._as_built: dict[str, Any] = {}  # values before reading, or a restore, changed them
        self._inherited: dict[str, str] = {}  # what earlier epochs changed, with digests as built
        self._excluded: set[str] = set()  # set by the user's code, or a position within the epoch
        self._last_seen: dict[str, Any] = {}  # of the attributes that are being watched
        self._changes: Counter[str] = Counter()  # how many of this epoch's reads changed each

    def begin_epoch(self, carried: Carried, *, restore: bool) -> Carried:
        """Take up what the last epoch left, and return what this one starts from.

        `restore` is for a stream that did not just read that epoch: a resume, or a rollback.
        """
        self._places = dict(_attributes(self._dataset))
        saved = {path: entry for path, entry in carried.items() if entry and path in self._places}
        if restore:
            self._restore(saved)
        kept = {path: entry for path, entry in saved.items() if self._holds(path, entry[1])}
        self._inherited = {path: built for path, (built, _) in kept.items()}
        self._excluded = carried.keys() - kept.keys()
        self._last_seen = {path: self._get(path) for path in self._places}
        self._changes.clear()
        return {path: kept.get(path) for path in carried}

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around each read. What changes between reads is the training loop's doing."""
        for path in self._changed():
            self._last_seen[path] = self._get(path)
        yield
        for path in self._changed():
            self._changes[path] += 1
            self._as_built.setdefault(path, self._last_seen.pop(path))
            # An integer that changes again is a position. Of the rest, one change tells all.
            if type(live := self._live(path)) is int and self._changes[path] == 1:
                self._last_seen[path] = live

    def capture(self) -> Carried:
        """What the epoch has left so far."""
        carried: Carried = dict.fromkeys(sorted(self._excluded))
        for path in (*self._inherited, *self._changes):
            if path in self._excluded or path not in self._places:
                continue
            value, first = self._get(path), self._as_built.get(path)
            fits = value is not None and (first is None or _shape(value) == _shape(first))
            built = self._inherited.get(path) or digest(first)
            carried[path] = (built, value) if fits and self._changes[path] <= 1 else None
        return carried

    def _restore(self, saved: dict[str, tuple[str, Any]]) -> None:
        """Undo what reading did, then put back the saved values of what is built as it was."""
        for path, entry in self.capture().items():
            if entry and path in self._as_built:
                self._put(path, self._as_built[path])
        for path, (built, value) in saved.items():
            if path in self._as_built or digest(self._get(path)) == built:
                self._as_built.setdefault(path, self._get(path))
                self._put(path, value)

    def _changed(self) -> list[str]:
        return [path for path, value in self._last_seen.items() if not self._holds(path, value)]

    def _holds(self, path: str, value: Any) -> bool:
        live = self._live(path)
        if type(live) in (int, list) and type(value) is type(live):
            with suppress(ValueError, RuntimeError):  # the list has come to hold arrays or tensors
                return bool(live == value)  # far cheaper than a digest, and this runs at each read
        return digest(self._get(path)) == digest(value)

    def _live(self, path: str) -> Any:
        return getattr(*self._places[path], None)

    def _get(self, path: str) -> Any:
        """A copy of the attribute's value that a checkpoint can hold, or None."""
        live = self._live(path)
        if type(live) is int:
            return live
        if not _is_restorable(live):
            return None
        # A cursor holds a digest of the value, so these two forms are part of the format.
        if isinstance(live, random.Random):
            version, words, gauss = live.getstate()
            return [version, np.array(words, np.int64), gauss]
        if isinstance(live, np.random.RandomState):
            return live.get_state(legacy=False)
        return generator_state(live) if isinstance(live, GENERATORS) else live.copy()

    def _put(self, path: str, value: Any) -> None:
        live = self._live(path)
        if type(live) is int:
            setattr(*self._places[path], value)
        elif isinstance(live, GENERATORS):
            set_generator_state(live, value)
        else:
            live[:] = value


def _shape(value: Any) -> Any:
    """A list that grows is a log or a cache, not an order."""
    return type(value), len(value) if isinstance(value, list | np.ndarray) else None


def _is_restorable(value: Any) -> bool:
    if type(value) is list:
        return 0 < len(value) <= _MOST_ITEMS and all(type(item) in (int, str) for item in value)
    if type(value) is np.ndarray:
        return value.ndim == 1 and len(value) <= _MOST_ITEMS and value.dtype.kind in "iu"
    if isinstance(value, GENERATORS):
        return not isinstance(value, random.SystemRandom)
    return type(value) is int


def _attributes(dataset: Any) -> Iterator[tuple[str, tuple[Any, str]]]:
    """The restorable attributes of a stream and of the stages that it is made of, by path."""
    pending, seen = deque([("", dataset)]), {id(dataset)}
    while pending:
        path, holder = pending.popleft()
        if isinstance(holder, list | tuple):
            members = [(str(index), item) for index, item in enumerate(holder[:_MOST_OBJECTS])]
        else:
            # `epoch = 0` in the class body is an attribute too, before it is first counted up.
            defaults = {
                name: value
                for kind in reversed(type(holder).__mro__)
                for name, value in vars(kind).items()
                if type(value) is int and not name.startswith("__")
            }
            members = list((defaults | getattr(holder, "__dict__", {})).items())
            yield from ((path + n, (holder, n)) for n, value in members if _is_restorable(value))
        for name, value in members:
            if len(seen) < _MOST_OBJECTS and id(value) not in seen and _may_be_stage(value):
                seen.add(id(value))
                pending.append((f"{path}{name}.", value))


def _may_be_stage(value: Any) -> bool:
    if isinstance(value, (type, ModuleType, torch.nn.Module, torch.Tensor, *GENERATORS)):
        return False
    return isinstance(value, list | tuple) or isinstance(getattr(value, "__dict__", None), dict)
