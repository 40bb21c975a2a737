"""Which elements of a `DTensor` this process holds, whatever its placements."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from surefoot import _torch
from surefoot.errors import SurefootError
from surefoot.folder.tiles import Cuts, tiles


@dataclass(frozen=True)
class _Axis:
    """One of a mesh. It cuts a dimension into `strides` pieces, and each among its processes."""

    dimension: int | None
    strides: int
    processes: int
    place: int


@dataclass(frozen=True)
class Layout:
    cuts: Cuts
    local_shape: tuple[int, ...]
    parts: tuple[tuple[int, tuple[slice, ...]], ...]
    """Where each starts in the stored sequence, and where it lies in the local tensor."""
    replica: bool


def layout_of(tensor: Any, local: Tensor) -> Layout:
    mesh, shape = tensor.device_mesh, tuple(tensor.shape)
    if mesh.get_coordinate() is None:
        raise SurefootError(
            "its mesh leaves this process out. Register it only on the processes that hold it"
        )
    axes = []
    for placement, *place in zip(tensor.placements, mesh.shape, mesh.get_coordinate(), strict=True):
        if placement.is_partial():
            raise SurefootError(
                f"it is placed as {placement}, a reduction that is still to be done. "
                "Redistribute it to Replicate() or Shard() first"
            )
        dimension = None if placement.is_replicate() else placement.dim % len(shape)
        axes.append(_Axis(dimension, _torch.shard_strides(placement), *place))
    layout = _layout(shape, tuple(axes))
    if tuple(local.shape) != layout.local_shape and (local.numel() or layout.parts):
        raise SurefootError(
            f"this process holds {list(local.shape)} of it, and its placements say "
            f"{list(layout.local_shape)}. Give DTensor.from_local the whole shape and stride, and "
            "divide it as torch.chunk does"
        )
    return layout


@functools.lru_cache(maxsize=1024)
def _layout(shape: tuple[int, ...], axes: tuple[_Axis, ...]) -> Layout:
    splits = [[axis for axis in axes if axis.dimension == each] for each in range(len(shape))]
    replica = any(axis.dimension is None and axis.place > 0 for axis in axes)
    held = list(map(_held, shape, splits))
    local_shape = tuple(map(len, held))
    if not shape or 0 in shape:
        return Layout((), local_shape, () if shape else ((0, ()),), replica)

    cuts = tuple(map(_bounds, shape[1:], splits[1:]))
    # For each later dimension, where in the local tensor each run of columns begins.
    offsets = [
        {int(indices[at]): int(at) for at in np.flatnonzero(np.isin(indices, bounds))}
        for indices, bounds in zip(held[1:], cuts, strict=True)
    ]
    parts = []
    for tile in tiles(shape, cuts):
        firsts = [at.get(each.start, -1) for at, each in zip(offsets, tile.columns, strict=True)]
        if -1 not in firsts:
            columns = [slice(a, a + n) for a, n in zip(firsts, tile.row_shape, strict=True)]
            for rows in _runs(held[0]):
                parts.append((tile.start + int(held[0][rows.start]) * tile.width, (rows, *columns)))
    is_cut = any(len(bounds) > 2 for bounds in cuts)
    return Layout(cuts if is_cut else (), local_shape, tuple(parts), replica)


def _held(size: int, axes: Sequence[_Axis]) -> np.ndarray:
    """The indices along one dimension that a process holds, in its local order."""
    indices = np.arange(size)
    for axis in axes:
        pieces = [_chunk(indices, axis.strides, each) for each in range(axis.strides)]
        indices = np.concatenate([_chunk(each, axis.processes, axis.place) for each in pieces])
    return indices


def _chunk(indices: np.ndarray, count: int, place: int) -> np.ndarray:
    each = math.ceil(len(indices) / count)
    return indices[each * place : each * (place + 1)]


def _runs(indices: np.ndarray) -> list[slice]:
    """The positions of the stretches of consecutive indices."""
    breaks = [0, *(np.flatnonzero(np.diff(indices) != 1) + 1).tolist(), len(indices)]
    return [slice(a, b) for a, b in itertools.pairwise(breaks) if a < b]


def _bounds(size: int, axes: Sequence[_Axis]) -> tuple[int, ...]:
    """Wherever, along one dimension, some process's share begins."""
    places = ([replace(axis, place=each) for each in range(axis.processes)] for axis in axes)
    shares = (_held(size, process) for process in itertools.product(*places))
    return (*sorted({int(each[run.start]) for each in shares for run in _runs(each)}), size)
