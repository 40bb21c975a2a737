"""The generators behind the user's loop. A step is done when the loop asks for the next one."""

from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from time import perf_counter
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from surefoot.checkpoint.saver import NonFinite
from surefoot.data import Batch, Cursor, Feed, Loading, Purpose, open_feed, reseed
from surefoot.errors import SurefootError, TrainingError
from surefoot.run.gradients import Gradients
from surefoot.run.options import Target
from surefoot.run.session import Asks, Session

EPOCH_FORM = """
    for epoch in run.epochs(3):
        for batch in run.batches(data, batch_size=32):
            ..."""


class Loop:
    def __init__(self, session: Session, gradients: Gradients, target: Target) -> None:
        self.epoch = session.cursor.epoch
        self.weight = 1.0
        self.awaits_batches = False  # inside `epochs`, before this epoch's `batches`
        self._session, self._gradients, self._target = session, gradients, target
        self._begun = False
        self._feed: tuple[Any, Loading, Feed] | None = None
        self._batch: Batch | None = None
        self._open_batch: Batch | None = None  # the last of an epoch, until the outer loop goes on

    # The three forms

    def steps(self) -> Iterator[int]:
        self._begin(self._target.steps)
        return self._steps()

    def _steps(self) -> Iterator[int]:
        session = self._session
        seconds = session.journal.seconds
        while not session.finished:
            reseed(session.seed, session.step, session.group.rank, Purpose.COMPUTE)
            began = perf_counter()
            yield session.step
            seconds["compute"] += perf_counter() - began
            self._end_step(session.cursor, 0, self._poll())

    def batches(self, data: Any, loading: Loading) -> Iterator[Any]:
        return self._all_batches(self._open_feed(data, replace(loading, persistent=True)))

    def _all_batches(self, feed: Feed) -> Iterator[Any]:
        session = self._session
        while not session.finished:
            with closing(self._served(feed)) as served:
                for batch in served:
                    yield batch.micro_batches[0].data
                    self._end_step(batch.after, batch.samples, self._poll())
                    if session.finished:
                        break

    def epochs(self) -> Iterator[int]:
        session = self._session
        if session.is_done(self._target):
            self._begin(None)
        while not session.finished:
            self.awaits_batches, self._open_batch = True, None
            self.epoch = session.cursor.epoch
            reseed(session.seed, self.epoch, -1, Purpose.BETWEEN)
            yield self.epoch
            if self.awaits_batches:
                raise SurefootError(f"Each epoch must loop over run.batches once:{EPOCH_FORM}")
            if self._open_batch is None:
                return  # the inner loop was left early, and leaving the block will say so
            self._end_step(self._open_batch.after, self._open_batch.samples, self._poll())

    def epoch_batches(self, data: Any, loading: Loading) -> Iterator[Any]:
        self.awaits_batches = False
        if self._session.cursor.batch:  # the epoch's opening lines were logged before the resume
            self._session.journal.values.clear()
        feed = self._open_feed(data, loading)
        # An imported run can find, once it knows its batches, that this epoch was its last.
        return iter(()) if self._session.finished else self._epoch_batches(feed)

    def _epoch_batches(self, feed: Feed) -> Iterator[Any]:
        with closing(self._served(feed)) as served:
            for batch in served:
                yield batch.micro_batches[0].data
                asks = None if batch.last else self._poll()
                if asks is None or asks.stop:
                    # This step stays open, so that it takes in the code after the inner loop.
                    self._open_batch = batch
                    break
                self._end_step(batch.after, batch.samples, asks)
        reseed(self._session.seed, self._session.step, -2, Purpose.BETWEEN)

    # What they share

    def _served(self, feed: Feed) -> Generator[Batch, None, None]:
        """The rest of the epoch, each batch with its step's seed in place."""
        session = self._session
        seconds, rank, size = session.journal.seconds, session.group.rank, session.group.size
        with closing(feed.epoch(session.cursor)) as batches:
            began = perf_counter()
            for batch in batches:
                self.epoch, self._batch = batch.epoch, batch
                if size > 1:
                    self.weight = batch.micro_batches[0].samples * size / batch.samples
                reseed(session.seed, session.step, rank, Purpose.COMPUTE)
                loaded = perf_counter()
                seconds["data"] += loaded - began
                saving = seconds["save"]
                yield batch
                began = perf_counter()
                seconds["compute"] += began - loaded - (seconds["save"] - saving)

    def _open_feed(self, data: Any, loading: Loading) -> Feed:
        session = self._session
        if self._feed is not None:
            old_data, old_loading, feed = self._feed
            same = old_data is data and loading.lengths is old_loading.lengths
            if same and replace(loading, lengths=None) == replace(old_loading, lengths=None):
                return feed
            self.close()
        feed = open_feed(data, loading, session.seed, session.group)
        self._feed = data, loading, feed
        session.use_data(feed.describe(), feed.steps_in)
        if not self._begun:
            self._begin(self._target.total_steps(feed, session.start.surplus_steps))
        return feed

    def close(self) -> None:
        if self._feed is not None:
            self._feed[2].close()
            self._feed = None

    def _begin(self, total_steps: int | None) -> None:
        session = self._session
        if session.start.was_finished and not session.is_done(self._target):
            for path, scheduler in session.history.state.find(LRScheduler):
                if not any(group["lr"] for group in scheduler.optimizer.param_groups):
                    raise SurefootError(
                        f"The run cannot be extended: {path} has brought the learning rate to 0. "
                        f"Use `surefoot branch` to go on from step {session.step} with another "
                        "schedule, or pass fresh=True to start over."
                    )
        self._begun = True
        session.begin(self._target, total_steps)

    def _poll(self) -> Asks:
        session = self._session
        journal, best = session.journal, session.history.best
        if best.goal is not None and best.offer(session.step + 1, journal.value(best.goal.key)):
            session.save_asked = True
        loss = journal.values.get("loss")
        session.inspect_asked = type(loss) is float and loss - loss != 0
        return session.poll()

    def _end_step(self, cursor: Cursor, samples: int, asks: Asks) -> None:
        session = self._session
        try:
            if asks.inspect:
                session.group.each(self._inspect)
            session.move(session.step + 1, cursor)
            session.end_step(samples, asks, self._gradients.hold)
        except NonFinite as failure:
            raise self.diverged(failure) from None
        self._gradients.end_step()

    def _inspect(self) -> None:
        """After a non-finite loss, look at the state now, and not only at the next save."""
        session = self._session
        for name in session.history.snapshot().non_finite(session.history.saver.exempt):
            raise NonFinite(session.step + 1, name)

    def diverged(self, failure: NonFinite) -> TrainingError:
        session, batch = self._session, self._batch
        with suppress(NonFinite):
            session.history.saver.wait()  # an earlier, sound step may be on its way to the disk
        sound = max(session.folder.steps())
        session.journal.flush()
        began = session.journal.first_non_finite_loss
        if began is None and session.inspect_asked:
            began = failure.step
        if began is None or began > failure.step:
            where = f"It began after step {sound}; no non-finite loss was logged."
        else:
            where = f"It began at step {began}, whose loss was not finite."
        if began == failure.step and session.inspect_asked and batch and batch.indices:
            where += f" Its samples were {batch.indices[:32]}."
        session.journal.event(failure.step, "stop", reason=str(failure))
        return TrainingError(
            f"{failure} {where} That state was not saved, and step {sound} is sound. Fix the "
            f"cause and run again, or use `surefoot branch {session.folder.location} "
            f"--step {sound} --out NEW` to go on with other settings."
        )
