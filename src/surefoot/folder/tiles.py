"""Tensors that are stored tile by tile, because processes held different columns of them.

Pieces are ranges of a flat sequence of elements. In row-major order, a process's columns would be
a piece for each row. So such a tensor is cut along its later dimensions into tiles, each with all
rows, and the sequence is one tile after another.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

Cuts = tuple[tuple[int, ...], ...]
"""For each dimension after the first, its bounds from 0 to its size. Empty if nothing is cut."""

CHUNK_BYTES = 1 << 24


@dataclass(frozen=True)
class Tile:
    start: int
    """Where it begins in the stored sequence."""
    columns: tuple[slice, ...]

    @property
    def row_shape(self) -> tuple[int, ...]:
        return tuple(each.stop - each.start for each in self.columns)

    @property
    def width(self) -> int:
        return math.prod(self.row_shape)


def tiles(shape: tuple[int, ...], cuts: Cuts) -> Iterator[Tile]:
    start = 0
    for bounds in itertools.product(*map(itertools.pairwise, cuts)):
        tile = Tile(start, tuple(slice(*each) for each in bounds))
        yield tile
        start += shape[0] * tile.width


def parse(shape: tuple[int, ...], listed: Any) -> Cuts:
    """Cuts from a manifest. Raises ValueError or TypeError unless they divide this shape."""
    cuts = tuple(map(tuple, listed))
    for size, bounds in zip(shape[1:], cuts, strict=True):
        whole_numbers = all(type(bound) is int for bound in bounds)
        if not whole_numbers or list(bounds) != sorted({0, *bounds, size}):
            raise ValueError("the cuts are not in order")
        if (bounds[0], bounds[-1]) != (0, size):
            raise ValueError("the cuts do not fit the shape")
    return cuts


def read_in_rows(
    read: Callable[[int, memoryview], None],
    shape: tuple[int, ...],
    cuts: Cuts,
    item_bytes: int,
    start: int,
    out: memoryview,
) -> None:
    """Fill `out` with elements in row-major order. `read` gives them in their stored order."""
    import numpy as np  # Commands that only look at a folder start quicker without it.

    target, row_bytes = np.frombuffer(out, np.uint8), math.prod(shape[1:]) * item_bytes
    done = 0
    while done < len(target):
        first, skipped = divmod(start * item_bytes + done, row_bytes)
        count = math.ceil(min(skipped + len(target) - done, CHUNK_BYTES) / row_bytes)
        rows = np.empty((count, *shape[1:], item_bytes), np.uint8)
        for tile in tiles(shape, cuts):
            part = np.empty((count, *tile.row_shape, item_bytes), np.uint8)
            read(tile.start + first * tile.width, part.reshape(-1).data)
            rows[(slice(None), *tile.columns)] = part
        wanted = rows.reshape(-1)[skipped : skipped + len(target) - done]
        target[done : done + len(wanted)] = wanted
        done += len(wanted)


def cuts_by_name(node: Any) -> Iterator[tuple[str, Any]]:
    """The tiled tensors in a manifest's state, each with its cuts as they are listed."""
    if isinstance(node, dict) and node.get("type") == "tiled":
        yield node["name"], node["cuts"]
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from cuts_by_name(child)
