"""The feed for data without a length. Each process reads a stream of its own."""

import inspect
import logging
from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import Any

from surefoot.data.batch import Batch, Cursor
from surefoot.data.feed import Feed, Loading
from surefoot.data.lockstep import Share, in_lockstep
from surefoot.data.nested import digest
from surefoot.data.plan import share
from surefoot.data.reader import Chunk, Mark, Reader, start_mark
from surefoot.data.source import set_epoch
from surefoot.data.workers import Crew, Workers
from surefoot.errors import SurefootError
from surefoot.group import Group

log = logging.getLogger("surefoot")

_ONE_SHOT_ADVICE = (
    "A generator can be read only once: pass a list, or an object whose __iter__ starts over."
)


class StreamFeed(Feed):
    def __init__(
        self, dataset: Any, loading: Loading, crew: Crew, seed: int, group: Group, training: bool
    ) -> None:
        width = None
        if loading.batch_size is not None:
            if loading.batch_size < group.size:
                raise SurefootError(
                    f"batch_size={loading.batch_size} counts the samples of all {group.size} "
                    f"processes, and each reads its own stream. Raise it to {group.size} or more."
                )
            width = len(share(loading.batch_size, group.rank, group.size))
        self._dataset = dataset
        self._loading = loading
        self._seed = seed
        self._group = group
        self._training = training
        self._reader = Reader(dataset, width, loading, seed, training)
        self._one_shot = isinstance(dataset, Iterator) and not inspect.isfunction(
            type(dataset).__iter__
        )
        self._crew = Crew() if self._one_shot else crew
        self._readers = max(self._crew.count, 1)
        self._workers: Workers | None = None
        self._marks: list[Mark] = []
        self._started = False

    def steps_in(self, epoch: int) -> int | None:
        # With several readers, a length could be that of one share or of all.
        if self._group.size * self._readers > 1:
            return None
        try:
            length = len(self._dataset)
        except (TypeError, NotImplementedError):
            return None
        width = self._loading.batch_size or 1
        return (length // width if self._loading.drop_last else -(-length // width)) or None

    def describe(self) -> dict[str, Any]:
        loading = self._loading
        return {"stream": True, "batch_size": loading.batch_size, "drop_last": loading.drop_last}

    def epoch(self, cursor: Cursor) -> Generator[Batch, None, None]:
        if self._one_shot and (self._started or cursor.epoch > 0):
            raise SurefootError(f"The run needs the data a second time. {_ONE_SHOT_ADVICE}")
        at_start = cursor.batch == 0
        seeks = not self._group.any(not self._fits(cursor))
        if not (seeks or at_start) and self._group.rank == 0:
            log.warning(
                "Reading the stream's first %d batches of epoch %d again to find the place. %s",
                cursor.batch,
                cursor.epoch,
                "A stream with state_dict and load_state_dict resumes at once (a shuffled "
                "Hugging Face stream aside), given the same workers and processes.",
            )
        origin = cursor if seeks else Cursor(cursor.epoch)
        seen, used, ended = 0, False, False
        try:
            for batch in in_lockstep(
                self._shares(origin),
                origin,
                self._group,
                wait_for_all=not self._training,
                pin_memory=self._loading.pin_memory,
            ):
                if not self._started:
                    self._started = True
                    self._warn_if_unsharded(batch)
                if batch.last:
                    ended = True
                    marks = [start_mark(mark) for mark in self._marks]
                    if any(mark["state"] for mark in marks):
                        batch.after = replace(batch.after, stream=self._state(marks, 0))
                if cursor.sample is None:
                    behind = batch.number < cursor.batch
                else:
                    behind = seen < cursor.sample
                seen += batch.samples if cursor.sample is not None else 1
                if seeks or not behind:
                    used = True
                    yield batch
        finally:
            if not (ended and self._crew.persistent and all(m["done"] for m in self._marks)):
                self._end_workers()
        if used:
            return
        if origin.batch == 0 and not ended:
            raise SurefootError(self._empty(cursor.epoch))
        # The place lies beyond this epoch: it was imported as a count, or the layout has changed.
        left = cursor.batch - seen if cursor.sample is None else 0
        yield from self.epoch(Cursor(cursor.epoch + 1, left, None if left else 0))

    def close(self) -> None:
        self._end_workers()
        self._reader.release()

    def _end_workers(self) -> None:
        if self._workers is not None:
            self._workers.close()
            self._workers = None

    def _fits(self, cursor: Cursor) -> bool:
        state = cursor.stream
        return (
            isinstance(state, dict)
            and (state["rank"], state["processes"]) == (self._group.rank, self._group.size)
            and len(state["readers"]) == self._readers
        )

    def _state(self, marks: list[Mark], turn: int) -> dict[str, Any] | None:
        """What a cursor needs to seek, or None if a reader cannot."""
        if not all(mark["state"] or mark["batches"] == 0 for mark in marks):
            return None
        group = self._group
        return {"rank": group.rank, "processes": group.size, "turn": turn, "readers": list(marks)}

    def _shares(self, cursor: Cursor) -> Iterator[Share]:
        """A chunk from each reader in turn, as DataLoader takes them."""
        if cursor.stream is None:
            marks, turn = [start_mark() for _ in range(self._readers)], 0
        else:
            marks, turn = list(cursor.stream["readers"]), cursor.stream["turn"]
        self._marks = marks
        chunks = [self._chunks(cursor.epoch, reader, mark) for reader, mark in enumerate(marks)]
        while not all(mark["done"] for mark in marks):
            reader, turn = turn, (turn + 1) % self._readers
            if not marks[reader]["done"]:
                parts, marks[reader] = next(chunks[reader])
                if parts:
                    yield Share(parts, stream=self._state(marks, turn))

    def _chunks(self, epoch: int, reader: int, mark: Mark) -> Iterator[Chunk]:
        """Set a reader going, now rather than at the first `next`, so that all start together."""
        first, more = (epoch, (mark, self._group.rank * self._readers + reader)), (epoch, None)
        if self._crew.count == 0:
            return _from_reader(self._reader, first, more)
        if self._workers is None:
            if self._training:
                set_epoch(self._dataset, self._seed, epoch)
            self._workers = Workers(self._reader, self._crew, self._seed, self._group.rank, epoch)
        if mark["done"]:
            return iter(())
        for request in [first] + [more] * (self._crew.prefetch - 1):
            self._workers.submit(reader, request)
        return _from_worker(self._workers, reader, more, self._crew.prefetch)

    def _warn_if_unsharded(self, batch: Batch) -> None:
        if self._group.size == 1:
            return
        first = batch.micro_batches[0]
        digests = self._group.gather(digest(first.data) if first.samples else None)
        if len(set(digests)) == 1 and self._group.rank == 0:
            log.warning(
                "All %d processes read the same first batch from the stream, so each sample may "
                "count that many times. Give each process its own part of the stream (for "
                "Hugging Face: datasets.distributed.split_dataset_by_node).",
                self._group.size,
            )

    def _empty(self, epoch: int) -> str:
        batch = f"full batch of {self._loading.batch_size}" if self._loading.drop_last else "sample"
        where = " on one of the processes" if self._training and self._group.size > 1 else ""
        if epoch > 0 or self._one_shot:
            return f"The stream is empty in epoch {epoch}{where}. {_ONE_SHOT_ADVICE}"
        return f"The stream is empty: it gave no {batch}{where}. Check its path and any filter."


def _from_reader(reader: Reader, first: Any, more: Any) -> Iterator[Chunk]:
    yield reader(first)
    while True:
        yield reader(more)


def _from_worker(workers: Workers, worker: int, more: Any, asked: int) -> Iterator[Chunk]:
    while not (chunk := workers.receive(worker))[1]["done"]:
        workers.submit(worker, more)
        yield chunk
    # Answers left in the pipe would end the next epoch of a persistent worker at once.
    for _ in range(asked - 1):
        workers.receive(worker)
    yield chunk
