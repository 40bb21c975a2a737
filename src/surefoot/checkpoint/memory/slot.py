"""One copy of one process's state, in a file in memory.

The file holds a stamp, the tensors, and a JSON header. The stamp says where the header is. It is
cleared first and set last, so a kill at any moment leaves a whole copy or none.
"""

import json
import mmap
import os
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from surefoot import _torch
from surefoot.checkpoint.snapshot import Part
from surefoot.state.tensors import DTYPE_NAMES, DTYPES

_STAMP = struct.Struct("<QQ")
_ALIGNMENT = 64


@dataclass(frozen=True)
class Copy:
    header: dict[str, Any]
    data: Tensor
    """The bytes that the header's offsets point into."""

    def parts(self) -> list[Part]:
        """Flat views, by their place in their tensors."""
        return [
            Part(names, (), start, _view(self.data, offset, DTYPES[dtype], (count,)), False)
            for names, start, dtype, count, offset in self.header["parts"]
        ]


class Slot:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._bytes = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._shapes: list[tuple[torch.dtype, torch.Size]] = []
        self._views: list[Tensor] = []
        self._offsets = [_ALIGNMENT]

    @property
    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    def read(self) -> Copy | None:
        stamp = os.pread(self._descriptor, _STAMP.size, 0)
        offset, length = _STAMP.unpack(stamp.ljust(_STAMP.size, b"\0"))
        if not length:
            return None
        return Copy(json.loads(os.pread(self._descriptor, length, offset)), self._map(offset))

    def clear(self) -> None:
        os.pwrite(self._descriptor, _STAMP.pack(0, 0), 0)

    def write(self, header: dict[str, Any], parts: Sequence[Part]) -> None:
        self.clear()
        tensors = [part.data for part in parts]
        self._lay_out([(each.dtype, each.shape) for each in tensors])
        _torch.copy_each(self._views, tensors)
        table = [
            (part.names, part.start, DTYPE_NAMES[part.data.dtype], part.data.numel(), offset)
            for part, offset in zip(parts, self._offsets, strict=False)
        ]
        text, end = json.dumps({**header, "parts": table}).encode(), self._offsets[-1]
        if os.pwrite(self._descriptor, text, end) == len(text):
            os.pwrite(self._descriptor, _STAMP.pack(end, len(text)), 0)

    def _lay_out(self, shapes: list[tuple[torch.dtype, torch.Size]]) -> None:
        if shapes == self._shapes:
            return
        self._shapes, self._offsets = shapes, [_ALIGNMENT]
        for dtype, shape in shapes:
            size = shape.numel() * dtype.itemsize
            self._offsets.append(self._offsets[-1] + size + -size % _ALIGNMENT)
        data = self._map(self._offsets[-1])
        self._views = [
            _view(data, at, *each) for at, each in zip(self._offsets, shapes, strict=False)
        ]

    def _map(self, size: int) -> Tensor:
        if size > self._bytes.numel():
            if size > self.size:  # it never shrinks, which would pull pages from under old views
                os.ftruncate(self._descriptor, size)
            flags = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
            self._bytes = torch.frombuffer(
                mmap.mmap(self._descriptor, size, flags), dtype=torch.uint8
            )
        return self._bytes[:size]


def _view(data: Tensor, offset: int, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    size = torch.Size(shape).numel() * dtype.itemsize
    return data[offset : offset + size].view(dtype).view(tuple(shape))
