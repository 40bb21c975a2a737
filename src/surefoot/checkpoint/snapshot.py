"""The state at one moment, as the JSON and the parts of tensors that this process must write."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from surefoot.checkpoint import own
from surefoot.errors import SurefootError
from surefoot.folder.staging import Blob
from surefoot.group import Group
from surefoot.state import identities, kinds
from surefoot.state.state import State
from surefoot.state.tensors import (
    DTYPE_NAMES,
    is_finite,
    is_frozen,
    memory_of,
    plain,
    raw,
    shard_of,
)
from surefoot.state.tree import Tensors, encode
from surefoot.storage.content import checksum

ON_DEVICE = "_frozen"
"""The checksums that a device computed of frozen parts."""


@dataclass
class Part:
    """A range of one tensor. Tied tensors are one part with several names."""

    names: list[str]
    shape: tuple[int, ...]
    start: int
    data: Tensor
    frozen: bool

    @property
    def stop(self) -> int:
        return self.start + self.data.numel()

    @property
    def whole(self) -> bool:
        return self.data.numel() == math.prod(self.shape)

    @property
    def key(self) -> str:
        """Its key in a safetensors file."""
        return self.names[0] if self.whole else f"{self.names[0]}@{self.start}:{self.stop}"

    def blob(self) -> Blob:
        shape = self.shape if self.whole else (self.data.numel(),)
        # Only when its turn comes, so that a blocking save holds one tensor at a time on the host.
        return Blob(self.key, DTYPE_NAMES[self.data.dtype], shape, lambda: raw(plain(self.data)))

    def checksum(self) -> str:
        return checksum(raw(plain(self.data)))

    def within(self, start: int, stop: int) -> "Part":
        """The elements from `start` to `stop` of the whole tensor, which this part must hold."""
        data = self.data.reshape(-1)[start - self.start : stop - self.start]
        return replace(self, start=start, data=data)


@dataclass
class Snapshot:
    trees: dict[str, Any] = field(default_factory=dict)
    parts: list[Part] = field(default_factory=list)
    layouts: dict[str, tuple[torch.dtype, tuple[int, ...]]] = field(default_factory=dict)

    @property
    def bytes(self) -> int:
        return sum(part.data.nbytes for part in self.parts)

    def add(self, name: str, value: Any) -> None:
        """Store a value that says how to treat the state, and holds no tensors."""
        self.trees[name] = encode(value, name, {})

    def non_finite(self, exempt: Collection[str] = ()) -> Iterator[str]:
        """The names of the user's tensors that hold a NaN or an infinity."""
        for part in self.parts:
            name = own.shared_name(part.names[0])
            if not (name.startswith("_") or name in exempt or is_finite(part.data)):
                yield name


def take(state: State, rank: int, *, everything: bool = False) -> Snapshot:
    """What this process must write, or else all that it holds. The parts are views, not copies.

    Of models and optimizers, the first process's copy stands for all. `take_together` checks that.
    """
    return cut(encode_state(state, rank), rank, everything=everything)


def take_together(
    encoded: Callable[[], own.Encoded], state: State, group: Group, replicated: Collection[str]
) -> Snapshot:
    """`take` on every process at once, each adding whatever it does not hold as the first does.

    `encoded` is cached, and may fail on one process. The `replicated` entries are known to be the
    same everywhere, and are not compared.
    """
    if group.size == 1:
        return cut(encoded(), 0)
    summary = cache(lambda: own.summarise(encoded(), group, replicated))
    summaries = group.each(lambda: summary().for_others())
    return cut(encoded(), group.rank, own.compare(state, encoded(), summary(), summaries))


def check_storable(state: State) -> None:
    """Refuse now what the next save would. It looks only at the user's own objects."""
    for entry, value in state.capture(kinds.users(state.entries)).items():
        _encode_entry(entry, value, {}, "")


def _encode_entry(entry: str, value: Any, tensors: Tensors, prefix: str) -> Any:
    try:
        return encode(value, entry, tensors, own=prefix)
    except RecursionError:
        raise SurefootError(
            f"The state of {entry!r} holds itself, so it cannot be stored. Take that reference out."
        ) from None


def encode_state(state: State, rank: int) -> own.Encoded:
    encoded = own.Encoded(captured := state.capture())
    # A process with no notes of its own must say so, or it would be given the first's.
    extras = {
        k: v for k, v in state.extras(captured).items() if v or (rank and k == identities.ENTRY)
    }
    for entry, value in {**captured, **extras}.items():
        prefix = own.prefix(rank) if state.per_process(entry) else ""
        encoded.trees[entry] = _encode_entry(entry, value, encoded.tensors, prefix)
        if not state.per_process(entry):
            encoded.shared.add(entry)
    return encoded


def cut(
    encoded: own.Encoded, rank: int, mine: own.Own = own.NOTHING, *, everything: bool = False
) -> Snapshot:
    """Keep what this process writes, and cut its tensors into parts."""
    left_out = set() if everything or not rank else encoded.shared - mine.trees
    snapshot = Snapshot({k: tree for k, tree in encoded.trees.items() if k not in left_out})
    if mine.names:
        snapshot.add(own.ENTRY, {"names": mine.names, "trained": mine.trained})
    tied: dict[Any, Part] = {}
    for common_name, tensor in encoded.tensors.items():
        name, shard = mine.names.get(common_name, common_name), shard_of(tensor)
        # Of the processes, or meshes, that hold it alike, the one with the first process writes.
        elsewhere = own.holders(tensor, shard, rank)[0] != 0 and not own.is_own(name)
        if elsewhere and not everything:
            continue
        snapshot.layouts[name] = (shard.dtype, shard.shape)
        frozen = is_frozen(tensor)
        for start, data in [] if shard.replica and not everything else shard.parts:
            if data.numel() == 0:
                continue
            identity = (*memory_of(data), shard.shape, start)
            if identity in tied:
                tied[identity].names.append(name)
            else:
                tied[identity] = Part([name], shard.shape, start, data, frozen)
    snapshot.parts = list(tied.values())
    return snapshot
