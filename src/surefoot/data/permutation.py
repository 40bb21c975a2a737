"""A keyed permutation that is evaluated by position, so seeking costs nothing.

It uses only 64-bit integer arithmetic, so no NumPy or torch release can change it.
"""

from math import isqrt

import numpy as np
from numpy.typing import NDArray

PLAN_VERSION = 1
"""Raise it with any change to the order of samples or to seeds: old runs resume differently."""

Indices = NDArray[np.int64]
_Words = NDArray[np.uint64]

_ROUNDS = 8
_SMALL = 4096


def permuted(size: int, key: int, start: int, stop: int) -> Indices:
    """Positions `start` to `stop` of the permutation of `range(size)` that `key` picks."""
    if size <= _SMALL:
        # With halves of a few bits, a Feistel network favours some orders and never gives
        # others. Sorting by a hash is uniform, and at this size it is also quicker.
        return np.argsort(_draws(key, size), kind="stable")[start:stop].astype(np.int64)
    rows = isqrt(size - 1) + 1
    columns = -(-size // rows)
    keys = _draws(key, _ROUNDS)
    values = _feistel(np.arange(start, stop, dtype=np.uint64), rows, columns, keys)
    # The grid has a few cells too many. Walking on along the cycle always leads back inside.
    while (outside := np.flatnonzero(values >= np.uint64(size))).size:
        values[outside] = _feistel(values[outside], rows, columns, keys)
    return values.astype(np.int64)


def _feistel(values: _Words, rows: int, columns: int, keys: _Words) -> _Words:
    """Permute the cells of a grid, by shifting its rows and its columns in turn."""
    height, width = np.uint64(rows), np.uint64(columns)
    row, column = np.divmod(values, width)
    for first, second in keys.reshape(-1, 2):
        row = _shifted(row, height, column, width, first)
        column = _shifted(column, width, row, height, second)
    return row * width + column


def _shifted(
    values: _Words, size: np.uint64, by: _Words, bound: np.uint64, key: np.uint64
) -> _Words:
    """`values` plus a hash of `by`, modulo `size`. Each of `by` is below `bound`."""
    if len(by) <= bound:
        return (values + (_mix(by ^ key) >> np.uint64(1))) % size
    # With many positions, it is quicker to hash each row or column once.
    shifts = (_mix(np.arange(bound, dtype=np.uint64) ^ key) >> np.uint64(1)) % size
    total = values + shifts.take(by.view(np.int64))
    return np.minimum(total, total - size)  # Below `size`, the difference wraps to a huge number.


def _draws(key: int, count: int) -> _Words:
    """The first outputs of SplitMix64, which are all different."""
    counter = np.arange(1, count + 1, dtype=np.uint64)
    return _mix(counter * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key))


def _mix(x: _Words) -> _Words:
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
