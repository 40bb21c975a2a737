"""Comparing live objects with saved values, a tensor at a time."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from surefoot import _torch
from surefoot.state import kinds, optimizers, subclasses
from surefoot.state.kinds import Path
from surefoot.state.tensors import (
    Stored,
    StoredArray,
    Unread,
    array_bytes,
    held,
    plain,
    raw,
    shard_of,
)
from surefoot.storage.content import checksum

Mismatches = Iterator[tuple[Path, str]]
_SEQUENCES = (list, tuple, deque)


@dataclass(frozen=True)
class Comparison:
    names: optimizers.Names
    recast: bool = False
    """Whether the script builds its model in another type now. Values are then compared in that."""

    def same(self, live: Any, saved: Any) -> bool:
        return next(self.mismatches(live, saved, ()), None) is None

    def mismatches(self, live: Any, saved: Any, path: Path) -> Mismatches:
        """Each place that differs, and how."""
        if isinstance(live, kinds.Entry):
            return
        if kinds.is_stateful(live):
            yield from self._of_stateful(live, saved, path)
        elif isinstance(live, dict) and isinstance(saved, dict):
            yield from self._of_dicts(live, saved, path)
        elif isinstance(live, _SEQUENCES) and isinstance(saved, _SEQUENCES):
            if len(live) != len(saved):
                yield path, f"has {len(live)} items, and had {len(saved)}"
                return
            for index, pair in enumerate(zip(live, saved, strict=True)):
                yield from self.mismatches(*pair, (*path, index))
        elif isinstance(saved, subclasses.StoredSubclass) and subclasses.can_flatten(live):
            yield from self.mismatches(subclasses.flatten(live), (saved.inner, saved.context), path)
        elif isinstance(live, kinds.ARRAYS) or isinstance(saved, (Unread, *kinds.ARRAYS)):
            if problem := self._of_arrays(live, saved):
                yield path, problem
        elif not (type(live) is type(saved) and (live == saved or repr(live) == repr(saved))):
            yield path, f"is {live!r:.60}, and was {saved!r:.60}"

    def _of_stateful(self, live: Any, saved: Any, path: Path) -> Mismatches:
        def captured() -> Any:
            now = kinds.capture(live, self.names)
            # A newer release of its library may keep more.
            if isinstance(now, dict) and isinstance(saved, dict):
                now = {key: value for key, value in now.items() if key in saved}
            if optimizers.has_torch_layout(live):
                now = optimizers.comparable(now, saved)
            return now

        first = captured()
        found = list(self.mismatches(first, saved, path))
        # What differs between two captures, such as the time elapsed, is no fault of the restore.
        # A module is not asked again: that may be a collective, which only some would enter.
        if found and not isinstance(live, nn.Module):
            volatile = dict(replace(self, recast=False).mismatches(captured(), first, path))
            found = [(place, problem) for place, problem in found if place not in volatile]
        yield from found

    def _of_dicts(self, live: dict[Any, Any], saved: dict[Any, Any], path: Path) -> Mismatches:
        # A NaN as a key is not equal to itself.
        for key in (key for key in {**saved, **live} if key == key):
            if key in live and key in saved:
                yield from self.mismatches(live[key], saved[key], (*path, key))
            else:
                yield (*path, key), "was not saved" if key in live else "is missing"

    def _of_arrays(self, live: Any, saved: Any) -> str | None:
        if isinstance(live, np.ndarray) and isinstance(saved, np.ndarray | StoredArray):
            data = saved.data if isinstance(saved, StoredArray) else held(array_bytes(saved))
            return _other_form(live, saved) or _other_values(array_bytes(live), data)
        if not (isinstance(live, Tensor) and isinstance(saved, Tensor | Stored)):
            return f"is a {type(live).__qualname__}, and was not"
        if live.is_sparse and getattr(saved, "is_sparse", False):
            parts = _torch.sparse_parts(live), _torch.sparse_parts(saved)  # type: ignore[arg-type]
            return None if self.same(*parts) else "has other values"
        if isinstance(saved, Tensor):
            return None if live is saved else self._of_two_live(live, saved)
        if saved.fill is None:  # it was found to hold the saved hash, and has not been touched
            return None
        if live.is_sparse or subclasses.can_flatten(live):
            return "is another kind of tensor"
        return _other_form(live, saved, self.recast) or _other_values(live, saved)

    def _of_two_live(self, one: Tensor, other: Tensor) -> str | None:
        if subclasses.can_flatten(one) and subclasses.can_flatten(other):
            same = self.same(subclasses.flatten(one), subclasses.flatten(other))
        else:
            left, right = ([_checksum(part) for _, part in shard_of(t).parts] for t in (one, other))
            same = left == right
        return _other_form(one, other) or (None if same else "has other values")


def _other_form(live: Any, saved: Any, any_type: bool = False) -> str | None:
    if tuple(live.shape) != tuple(saved.shape):
        return f"has shape {list(live.shape)}, and had {list(saved.shape)}"
    if live.dtype != saved.dtype and not any_type:
        return f"is of type {live.dtype}, and was of type {saved.dtype}"
    return None


def _other_values(live: Tensor, saved: Stored) -> str | None:
    shard = shard_of(live)
    saved = saved.in_order_of(shard.cuts)
    for start, part in shard.parts:
        if part.numel() == 0 or saved.fill is None:
            continue
        # On the layout that saved it, the manifest has the checksum, and nothing is read again.
        wanted = saved.checksums.get((start, start + part.numel()))
        if wanted is None or part.dtype != saved.dtype:
            staged = torch.empty(part.shape, dtype=saved.dtype, device="cpu")
            saved.fill(start, staged)
            wanted = _checksum(staged.to(part.dtype))
        if _checksum(part) != wanted:
            return "has other values"
    return None


def _checksum(tensor: Tensor) -> str:
    return checksum(raw(plain(tensor)))
