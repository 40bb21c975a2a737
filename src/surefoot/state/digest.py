"""The one way to compare state: a table of hashes by name, and the difference of two tables.

Values may be live, as `State.capture` gives them, or saved, with their tensors still unread.
"""

import json
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import takewhile
from operator import eq
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from surefoot import _torch
from surefoot.errors import SurefootError
from surefoot.state import subclasses
from surefoot.state.checksums import checksums, checksums_later, checksums_on_host
from surefoot.state.kinds import SCALARS
from surefoot.state.tensors import (
    ARRAY_KINDS,
    Shard,
    Stored,
    StoredArray,
    array_bytes,
    has_memory,
    is_distributed,
    memory_of,
    shard_of,
)
from surefoot.state.tree import encode, key_text


class Mark(NamedTuple):
    """What stands for a tensor or an array."""

    dtype: str
    shape: tuple[int, ...]
    hashes: tuple[tuple[int, str], ...]
    """Of each part that this process holds, with the element at which the part starts."""


Digest = dict[str, Mark | str]
"""By names such as "optimizer/state/bias/exp_avg". Other values than tensors stand as text."""


class _Dense(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    data: Shard | Stored


_Leaves = dict[str, _Dense | str]
_MOST_ITEMS = 64
"""A longer list of numbers or texts is one value, for speed."""


def digest(values: Mapping[str, Any]) -> Digest:
    """Tensors are hashed where they are, so compare digests from one kind of device only.

    It raises `SurefootError` for a value that no checkpoint could hold.
    """
    found = _leaves(values)
    parts = _distinct_parts(found)
    return _table(found, dict(zip(parts, checksums(list(parts.values())), strict=True)))


def digest_later(values: Mapping[str, Any]) -> Callable[[], Digest]:
    """`digest` of the values as they are now. The host waits only when the result is called."""
    found = _leaves(values)
    parts = _distinct_parts(found)
    fetch = checksums_later(list(parts.values()))
    return lambda: _table(found, dict(zip(parts, fetch(), strict=True)))


def diff(old: Mapping[str, Mark | str], new: Mapping[str, Mark | str]) -> dict[str, str]:
    """Each name that differs, with how, as in {"counts/best": "is 0, and was 7"}."""
    changed = (name for name in {**old, **new} if old.get(name) != new.get(name))
    return {name: _how(old.get(name), new.get(name)) for name in changed}


def diff_with_saved(
    saved: Mapping[str, Any], live: Mapping[str, Any], *, any_type: bool = False
) -> dict[str, str]:
    """`diff`, where the live tensors may be sharded in another way, or be on another device.

    With `any_type`, saved tensors are first converted to the types of the live ones.
    """
    old, new = _leaves(saved), _leaves(live)
    parts = _distinct_parts(old) | _distinct_parts(new)
    hashes = dict(zip(parts, checksums_on_host(list(parts.values())), strict=True))
    before, now = _table(old, hashes), _table(new, hashes)
    for name, then in old.items():
        match then, new.get(name):
            case _Dense(data=Stored(fill=None)), _Dense():
                before[name] = now[name]  # it was found to hold the saved hash, and not touched
            case _Dense(dtype, shape, Stored() as stored), _Dense(data=Shard() as shard) as dense:
                if shape == dense.shape and (any_type or dtype == dense.dtype):
                    before[name] = Mark(dense.dtype, shape, _hashes_like(shard, stored))
    return diff(before, now)


def is_same(live: Any, saved: Any) -> bool:
    try:
        return not diff_with_saved({"": saved}, {"": live})
    except SurefootError:  # no saved value is like one that cannot be stored
        return False


def _how(old: Mark | str | None, new: Mark | str | None) -> str:
    if old is None or new is None:
        return "was not saved" if old is None else "is missing"
    if isinstance(old, str) or isinstance(new, str):
        then, now = (each if isinstance(each, str) else "a tensor" for each in (old, new))
        if (same := len(list(takewhile(bool, map(eq, then, now))))) > 50:
            then, now = (f"...{each[same - 10 :]}" for each in (then, now))
        return f"is {now:.60}, and was {then:.60}"
    if old.shape != new.shape:
        return f"has shape {list(new.shape)}, and had {list(old.shape)}"
    if old.dtype != new.dtype:
        return f"is of type {new.dtype}, and was of type {old.dtype}"
    return "has other values"


def leaves(values: Mapping[str, Any]) -> dict[str, Any]:
    """What containers hold, by name. A restore may change their class or the order of a dict."""
    found: dict[str, Any] = {}
    for entry, value in values.items():
        for name, leaf in _walk(value, entry):
            while name in found:  # the keys 1 and "1" give the same name
                name += "'"
            found[name] = leaf
    return found


def _walk(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if type(value) in SCALARS or has_memory(value) or is_distributed(value):
        yield name, value
    elif isinstance(value, dict) and value:
        for key, item in value.items():
            yield from _walk(item, f"{name}/{key_text(key)}")
    elif isinstance(value, list | tuple | deque):
        if not 0 < len(value) <= _MOST_ITEMS and SCALARS.issuperset(map(type, value)):
            yield name, list(value)
        else:
            yield from _walk(dict(enumerate(value)), name)
    elif isinstance(value, subclasses.StoredSubclass):
        yield from _walk((value.inner, value.context), name)
    elif subclasses.can_flatten(value):
        yield from _walk(subclasses.flatten(value), name)
    elif isinstance(value, Tensor) and value.is_sparse:
        yield from _walk(_torch.sparse_parts(value), name)
    else:
        yield name, {} if isinstance(value, dict) else value


def _leaves(values: Mapping[str, Any]) -> _Leaves:
    return {name: _comparable(name, leaf) for name, leaf in leaves(values).items()}


def _comparable(name: str, value: Any) -> _Dense | str:
    if type(value) in SCALARS or isinstance(value, list | dict):
        return repr(value)
    if isinstance(value, Shard) or has_memory(value) or is_distributed(value):
        return _Dense(str(value.dtype), tuple(value.shape), shard_of(value))
    if isinstance(value, Stored | StoredArray):
        stored = value if isinstance(value, Stored) else value.data
        return _Dense(str(value.dtype), value.shape, stored)
    if isinstance(value, np.ndarray) and value.dtype.kind in ARRAY_KINDS:
        return _Dense(str(value.dtype), value.shape, shard_of(array_bytes(value)))
    return json.dumps(encode(value, name, {}))


def _parts(leaf: _Dense | str) -> Sequence[tuple[int, Tensor]]:
    if isinstance(leaf, str) or isinstance(leaf.data, Stored):
        return ()
    return [(start, part) for start, part in leaf.data.parts if part.numel()]


def _distinct_parts(found: _Leaves) -> dict[Any, Tensor]:
    """Tied tensors are hashed once."""
    parts = {memory_of(part): part for leaf in found.values() for _, part in _parts(leaf)}
    if any(part.is_meta for part in parts.values()):
        raise SurefootError("The state holds a tensor on the meta device, which has no values.")
    return parts


def _table(found: _Leaves, hashes: Mapping[Any, str]) -> Digest:
    def mark(leaf: _Dense) -> Mark:
        if isinstance(leaf.data, Stored):
            stored = leaf.data.tiled[1] if leaf.data.tiled else leaf.data
            known = [(start, each) for (start, _), each in stored.checksums.items()]
        else:
            known = [(start, hashes[memory_of(part)]) for start, part in _parts(leaf)]
        return Mark(leaf.dtype, leaf.shape, tuple(known))

    return {name: leaf if isinstance(leaf, str) else mark(leaf) for name, leaf in found.items()}


def _hashes_like(live: Shard, saved: Stored) -> tuple[tuple[int, str], ...]:
    """Of the saved elements that `live` holds."""
    saved, found = saved.in_order_of(live.cuts), []
    assert saved.fill is not None
    for start, part in live.parts:
        if part.numel():
            # On the layout that saved it, the manifest has the checksum, and nothing is read.
            known = saved.checksums.get((start, start + part.numel()))
            if known is None or part.dtype != saved.dtype:
                staged = torch.empty(part.shape, dtype=saved.dtype, device="cpu")
                saved.fill(start, staged)
                (known,) = checksums_on_host([staged.to(part.dtype)])
            found.append((start, known))
    return tuple(found)
