"""Which samples make up each batch, and who gets them. Pure functions of their arguments."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from surefoot.data.permutation import Indices, permuted
from surefoot.data.seeds import Purpose, derive

S = TypeVar("S", list[Any], Indices)

_WINDOW_BATCHES = 50
"""Length buckets sort this many batches' worth of samples at a time."""
_BLOCK_SAMPLES = 4096
"""Without buckets, positions are evaluated this many at a time. It does not affect the order."""
_COUNTED_AT_ONCE = 2**17


@dataclass(frozen=True, eq=False)
class Plan:
    """The batches of every epoch. It has either `batch_size`, or `max_tokens` with `lengths`."""

    size: int
    seed: int
    batch_size: int | None
    shuffle: bool = True
    drop_last: bool = False
    lengths: Indices | None = None
    max_tokens: int | None = None
    sort: bool = True
    """Whether to bucket by `lengths`. Evaluation keeps the data's order."""
    section: Callable[[int, int], range] | None = None
    """The stretch of indices, given an epoch and one of them, that a shuffle must stay inside."""

    def batches(self, epoch: int, start: int = 0) -> Iterator[Indices]:
        """The batches of an epoch that follow its first `start` samples."""
        if self.lengths is None:
            return self._plain(epoch, start)
        return self._by_length(self.lengths, epoch, start)

    def steps_in(self, epoch: int) -> int:
        if self.batch_size is not None:
            return -(-self._end(0) // self.batch_size)
        if not self.sort:
            return sum(1 for _ in self.batches(epoch))
        assert self.lengths is not None and self.max_tokens is not None
        window, steps = self._window, 0
        block = window * max(1, _COUNTED_AT_ONCE // window)
        for first in range(0, self.size, block):
            lengths = self.lengths[self._order(epoch, first, min(first + block, self.size))]
            whole, rest = np.split(lengths, [len(lengths) // window * window])
            for windows in (whole.reshape(-1, window), rest[None]):
                steps += _count_batches(windows, self.max_tokens)
        return steps

    def locate(self, epoch: int, batch: int) -> tuple[int, int, int]:
        """The epoch, batch and sample that lie `batch` batches after the start of `epoch`."""
        if self.batch_size is not None:
            epochs, batch = divmod(batch, self.steps_in(epoch))
            return epoch + epochs, batch, batch * self.batch_size
        while batch >= (steps := self.steps_in(epoch)):
            epoch, batch = epoch + 1, batch - steps
        return epoch, batch, sum(map(len, islice(self.batches(epoch), batch)))

    def _end(self, start: int) -> int:
        if self.drop_last and self.batch_size is not None:
            return self.size - (self.size - start) % self.batch_size
        return self.size

    def _order(self, epoch: int, start: int, stop: int) -> Indices:
        if not self.shuffle:
            return np.arange(start, stop, dtype=np.int64)
        key, parts = derive(self.seed, epoch, 0, Purpose.ORDER), []
        while start < stop:
            section = self.section(epoch, start) if self.section else range(self.size)
            first, end = section.start, min(stop, section.stop)
            parts.append(first + permuted(len(section), key ^ first, start - first, end - first))
            start = end
        return np.concatenate(parts)

    @cached_property
    def _window(self) -> int:
        if self.batch_size is not None:
            return _WINDOW_BATCHES * self.batch_size
        assert self.lengths is not None and self.max_tokens is not None
        typical = self.max_tokens * self.size // max(int(self.lengths.sum()), self.size)
        return _WINDOW_BATCHES * max(1, typical)

    def _plain(self, epoch: int, start: int) -> Iterator[Indices]:
        assert self.batch_size is not None
        width, end = self.batch_size, self._end(start)
        block = width * max(1, _BLOCK_SAMPLES // width)
        for first in range(start, end, block):
            order = self._order(epoch, first, min(first + block, end))
            for offset in range(0, len(order), width):
                yield order[offset : offset + width]

    def _by_length(self, lengths: Indices, epoch: int, start: int) -> Iterator[Indices]:
        window = self._window
        # Samples are dropped before sorting, or the shortest would never be trained on.
        end = self._end(0)
        for first in range(start - start % window, end, window):
            order = self._order(epoch, first, min(first + window, end))
            position = first
            for indices in self._buckets(order, lengths, epoch, first // window):
                # `start` falls inside a batch only after a branch has changed the batch size.
                if position + len(indices) > start:
                    yield indices[max(0, start - position) :]
                position += len(indices)

    def _buckets(self, order: Indices, lengths: Indices, epoch: int, window: int) -> list[Indices]:
        if self.sort:
            order = order[np.argsort(-lengths[order], kind="stable")]
        if self.max_tokens is not None:
            batches = np.split(order, _budget_cuts(lengths[order].tolist(), self.max_tokens))
            movable = len(batches)
        else:
            assert self.batch_size is not None
            batches = split(order, self.batch_size)
            movable = len(order) // self.batch_size  # A short batch stays last.
        if self.shuffle:
            key = derive(self.seed, epoch, 1 + window, Purpose.ORDER)
            batches[:movable] = [batches[i] for i in permuted(movable, key, 0, movable)]
        return batches


def _budget_cuts(lengths: list[int], max_tokens: int) -> list[int]:
    """Where to cut so that each batch, padded to its longest sample, fits the budget."""
    cuts, first, longest = [], 0, 1
    for position, length in enumerate(lengths):
        longest = max(longest, length)
        if longest * (position - first + 1) > max_tokens:
            cuts.append(position)
            first, longest = position, max(length, 1)
    return cuts


def _count_batches(windows: Indices, max_tokens: int) -> int:
    """How many batches `_budget_cuts` makes of rows of lengths, each sorted longest first."""
    ascending = np.sort(windows, axis=1)
    rows, left, count = np.arange(len(windows)), np.full(len(windows), windows.shape[1]), 0
    while (going := left > 0).any():
        rows, left = rows[going], left[going]
        left -= max_tokens // np.maximum(ascending[rows, left - 1], 1)
        count += len(rows)
    return count


def split(items: S, width: int | None) -> list[S]:
    """Pieces of `width` items and a shorter last one. None: a single piece."""
    if width is None:
        return [items]
    return [items[first : first + width] for first in range(0, len(items), width)]


def share(total: int, rank: int, processes: int) -> range:
    """One process's contiguous block of `total` things. The first processes get the odd ones."""
    each, odd = divmod(total, processes)
    first = rank * each + min(rank, odd)
    return range(first, first + each + (rank < odd))


def micro_batches(indices: Indices, micro_batch_size: int | None, processes: int) -> list[Indices]:
    """Split a global batch. Given a size, the split does not depend on the process count."""
    if micro_batch_size is not None or processes == 1:
        return split(indices, micro_batch_size)
    count = min(processes, len(indices))
    blocks = (share(len(indices), number, count) for number in range(count))
    return [indices[block.start : block.stop] for block in blocks]
