"""The state at one moment, as the JSON and the parts of tensors that this process must write."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from surefoot.checkpoint.state import State
from surefoot.checkpoint.tensors import (
    DTYPE_NAMES,
    Shard,
    is_distributed,
    is_finite,
    plain,
    raw,
    shard_of,
)
from surefoot.checkpoint.tree import Tensors, encode
from surefoot.folder.manifest import checksum
from surefoot.folder.staging import Blob

# Ends the prefix of a tensor that belongs to one process, as in "rank1::totals/seen".
OWN = "::"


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
        return Blob(self.key, DTYPE_NAMES[self.data.dtype], shape, raw(plain(self.data)))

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

    def non_finite(self, exempt: Collection[str] = ()) -> Iterator[str]:
        """The names of the user's tensors that hold a NaN or an infinity."""
        for part in self.parts:
            name = part.names[0].rpartition(OWN)[2]
            if not (name.startswith("_") or name in exempt or is_finite(part.data)):
                yield name


def take(state: State, rank: int, *, everything: bool = False) -> Snapshot:
    """What this process must write, or else all that it holds. The parts are views, not copies."""
    snapshot = Snapshot()
    tied: dict[Any, Part] = {}
    tensors: Tensors = {}
    for entry, value in state.capture().items():
        own = f"rank{rank}{OWN}" if rank and state.per_process(entry) else ""
        tree = encode(value, entry, tensors, own=own)
        if own or not rank:
            snapshot.trees[entry] = tree
    for name, tensor in tensors.items():
        sharded = isinstance(tensor, Shard) or is_distributed(tensor)
        if rank and not (everything or sharded or name.startswith(f"rank{rank}{OWN}")):
            continue  # every process has this one, and the first writes it
        shard = shard_of(tensor)
        snapshot.layouts[name] = (shard.dtype, shard.shape)
        frozen = shard.frozen or (isinstance(tensor, nn.Parameter) and not tensor.requires_grad)
        for start, data in [] if shard.replica and not everything else shard.parts:
            if data.numel() == 0:
                continue
            memory = (data.device, data.data_ptr(), data.dtype, data.stride(), data.is_conj())
            identity = (*memory, data.shape, shard.shape, start)
            if identity in tied:
                tied[identity].names.append(name)
            else:
                tied[identity] = Part([name], shard.shape, start, data, frozen)
    snapshot.parts = list(tied.values())
    return snapshot
