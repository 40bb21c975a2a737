"""`Run`: your own training loop, made resumable."""

import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from time import perf_counter
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from surefoot.checkpoint.saver import NonFinite
from surefoot.checkpoint.snapshot import take
from surefoot.checkpoint.state import State
from surefoot.data import Batch, Cursor, Feed, Loading, Purpose, in_order, open_feed, reseed
from surefoot.errors import SurefootError, TrainingError
from surefoot.folder.folder import RunFolder
from surefoot.group import join
from surefoot.run.gradients import Gradients
from surefoot.run.options import Target, parse_options, required
from surefoot.run.record import resolve_seed
from surefoot.run.session import Asks, Session

_EPOCH_FORM = """
    for epoch in run.epochs(3):
        for batch in run.batches(data, batch_size=32):
            ..."""


class Run:
    """A run folder and the state that it keeps. Entering the block restores the newest checkpoint.

    with Run("runs/a", state={"model": model, "optimizer": optimizer}) as run:
        for x, y in run.batches(dataset, batch_size=32, epochs=3):
            ...
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        state: Mapping[str, Any],
        *,
        seed: int | None = None,
        save_every: int | str = "10min",
        keep: int = 3,
        keep_best: int = 1,
        keep_every: int | None = None,
        best: str | None = None,
        config: Mapping[str, Any] | None = None,
        extra: Mapping[str, Any] | None = None,
        fresh: bool = False,
        frozen: str = "share",
        background_save: bool = True,
        max_time: float | str | None = None,
        watchdog: float | str | None = None,
        trackers: Sequence[str | Mapping[str, Any]] = (),
        progress: bool = True,
        deterministic: bool = False,
    ) -> None:
        self._folder = RunFolder(folder)
        self._state = user_state(state)
        if not self._state.entries:
            raise SurefootError('state is empty. Pass state={"model": model, "optimizer": ...}.')
        self._options = parse_options(
            seed=seed,
            save_every=save_every,
            keep=keep,
            keep_best=keep_best,
            keep_every=keep_every,
            best=best,
            config=config,
            extra=extra,
            fresh=fresh,
            frozen=frozen,
            background_save=background_save,
            max_time=max_time,
            watchdog=watchdog,
            trackers=trackers,
            progress=progress,
            deterministic=deterministic,
        )
        self._exits: ExitStack | None = None
        self._step, self._epoch, self._weight = 0, 0, 1.0

    def __enter__(self) -> "Run":
        if self._exits is not None:
            raise SurefootError("This Run is already open. Use one `with` block at a time.")
        group = join()
        with ExitStack() as stack:
            stack.enter_context(group.naming_failures())
            self._gradients = stack.enter_context(closing(Gradients(self._state, group)))
            session = Session(
                self._folder,
                self._options,
                {**self._state.entries, "_gradients": self._gradients},
                group,
                seed=resolve_seed(self._folder, self._options, group),
                settings={},
                conditions={},
            )
            self._session = stack.enter_context(session)
            stack.callback(self._close_feed)
            self._exits = stack.pop_all()
        self._options = replace(self._options, fresh=False)
        self._step, self._epoch = session.step, session.cursor.epoch
        self._loop: _Loop | None = None
        self._feed: tuple[Any, Loading, Feed] | None = None
        if group.size > 2 and group.rank == 0:
            _warn_of_rebuilt_buckets(self._state)
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        exits, self._exits = self._exits, None
        assert exits is not None
        if error is None and self._loop is None and self._session.journal.values:
            exits.callback(self._write_log)
        try:
            exits.__exit__(kind, error, traceback)
        except NonFinite as failure:
            raise self._diverged(failure) from None
        if error is None and self._loop is not None and not self._loop.ended:
            warnings.warn(
                f"The loop was left early, so nothing after step {self._session.history.saved_step}"
                " is saved and the run is not finished. To end a run early, call run.stop() "
                "instead of break.",
                stacklevel=2,
            )

    @property
    def step(self) -> int:
        """How many steps are finished."""
        return self._step

    @property
    def epoch(self) -> int:
        """The epoch of the current batch, from 0."""
        return self._epoch

    @property
    def weight(self) -> float:
        """The factor for this process's mean loss, as shares of a batch can be unequal."""
        return self._weight

    def log(self, values: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Log numbers under the current step. Outside the loop, under the last finished one."""
        session = self._open_session()
        session.journal.log({**values, **named} if values else named)
        # Before the loop of a resumed run, wait: the first start has logged these already.
        if self._loop.ended if self._loop else session.step == 0:
            self._write_log()

    def _write_log(self) -> None:
        self._session.announce()
        self._session.journal.end_step(self._session.step)

    def stop(self) -> None:
        """End the run after this step, saved and finished."""
        self._open_session().stop_asked = True

    def steps(self, steps: int) -> Iterator[int]:
        """The numbers of the unfinished steps, from 0, for a loop that draws its own batches."""
        target = Target(required("steps", steps, least=0), None)
        if self._options.cadence.epoch:
            raise SurefootError('run.steps() has no epochs, so save_every cannot be "epoch".')
        self._start(target)
        self._begin(target.steps)
        return self._steps()

    def epochs(self, epochs: int) -> Iterator[int]:
        """The numbers of the unfinished epochs, from 0. Call `batches` once in each."""
        return self._epochs(self._start(Target(None, required("epochs", epochs, least=0))))

    def batches(
        self,
        data: Any,
        batch_size: int | None = None,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        shuffle: bool = True,
        collate_fn: Callable[[Any], Any] | None = None,
        workers: int = 0,
        drop_last: bool = False,
        lengths: Any = None,
        max_tokens: int | None = None,
    ) -> Iterator[Any]:
        """The unfinished batches of the run or, inside `epochs`, of this epoch."""
        loop = self._loop if self._exits else None
        in_epoch = loop is not None and loop.awaits_batches
        loading = Loading(
            batch_size=batch_size,
            shuffle=shuffle,
            collate_fn=collate_fn,
            workers=workers,
            drop_last=drop_last,
            lengths=lengths,
            max_tokens=max_tokens,
            persistent=not in_epoch,
        )
        if loop is None or not in_epoch:
            target = Target.of(steps, epochs)
            self._start(target)
            feed = self._open_feed(data, loading)
            self._begin(target.total_steps(feed))
            return self._all_batches(feed)
        if epochs is not None or steps is not None:
            raise SurefootError("Inside run.epochs(), batches takes neither epochs= nor steps=.")
        loop.awaits_batches = False
        if self._session.cursor.batch:  # the epoch's opening lines were logged before the resume
            self._session.journal.values.clear()
        feed = self._open_feed(data, loading)
        if not loop.begun:
            self._begin(loop.target.total_steps(feed))
        return self._epoch_batches(feed, loop)

    def evaluate(
        self,
        data: Any,
        measure: Callable[[Any], Mapping[str, Any]],
        *,
        batch_size: int | None = None,
        collate_fn: Callable[[Any], Any] | None = None,
        workers: int = 0,
    ) -> dict[str, float]:
        """Means over all samples of what `measure(batch)` gives as means over a batch.

        The processes share the work, and all get the result. No gradients are recorded.
        """
        session = self._open_session()
        loading = Loading(batch_size=batch_size, collate_fn=collate_fn, workers=workers)
        rows = []
        with torch.no_grad(), closing(in_order(data, loading, session.seed, session.group)) as all:
            for batch in all:
                session.keep_alive()
                for part in batch.micro_batches:
                    reseed(session.seed, batch.number, part.index, Purpose.EVALUATE)
                    values = measure(part.data)
                    if part.samples:
                        rows += [(k, float(v), part.samples) for k, v in values.items()]
        reseed(session.seed, session.step, 1 + session.group.rank, Purpose.BETWEEN)
        sums: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
        for key, value, samples in (row for each in session.group.gather(rows) for row in each):
            sums[key][0] += value * samples
            sums[key][1] += samples
        return {key: total / samples for key, (total, samples) in sums.items()}

    # The three loops

    def _steps(self) -> Iterator[int]:
        session = self._session
        seconds = session.journal.seconds
        while not session.finished:
            reseed(session.seed, session.step, session.group.rank, Purpose.COMPUTE)
            began = perf_counter()
            yield session.step
            seconds["compute"] += perf_counter() - began
            self._end_step(session.cursor, 0, self._poll())

    def _all_batches(self, feed: Feed) -> Iterator[Any]:
        session = self._session
        while not session.finished:
            with closing(self._served(feed)) as served:
                for batch in served:
                    yield batch.micro_batches[0].data
                    self._end_step(batch.after, batch.samples, self._poll())
                    if session.finished:
                        break

    def _epochs(self, loop: "_Loop") -> Iterator[int]:
        session = self._session
        if session.is_done(loop.target):
            self._begin(None)
        while not session.finished:
            loop.awaits_batches, loop.last_batch = True, None
            self._epoch = session.cursor.epoch
            reseed(session.seed, self._epoch, -1, Purpose.BETWEEN)
            yield self._epoch
            if loop.awaits_batches:
                raise SurefootError(f"Each epoch must loop over run.batches once:{_EPOCH_FORM}")
            if loop.last_batch is None:
                return  # the inner loop was left early, and leaving the block will say so
            self._end_step(loop.last_batch.after, loop.last_batch.samples, self._poll())

    def _epoch_batches(self, feed: Feed, loop: "_Loop") -> Iterator[Any]:
        with closing(self._served(feed)) as served:
            for batch in served:
                yield batch.micro_batches[0].data
                asks = None if batch.last else self._poll()
                if asks is None or asks.stop:
                    # This step stays open, so that it takes in the code after the inner loop.
                    loop.last_batch = batch
                    break
                self._end_step(batch.after, batch.samples, asks)
        reseed(self._session.seed, self._step, -2, Purpose.BETWEEN)

    def _served(self, feed: Feed) -> Any:
        """The rest of the epoch, each batch with its step's seed in place."""
        session = self._session
        seconds, rank, size = session.journal.seconds, session.group.rank, session.group.size
        with closing(feed.epoch(session.cursor)) as batches:
            began = perf_counter()
            for batch in batches:
                self._epoch, self._batch = batch.epoch, batch
                if size > 1:
                    self._weight = batch.micro_batches[0].samples * size / batch.samples
                reseed(session.seed, session.step, rank, Purpose.COMPUTE)
                loaded = perf_counter()
                seconds["data"] += loaded - began
                saving = seconds["save"]
                yield batch
                began = perf_counter()
                seconds["compute"] += began - loaded - (seconds["save"] - saving)

    # Their shared parts

    def _open_session(self) -> Session:
        if self._exits is None:
            raise SurefootError("A Run works inside its block: `with surefoot.Run(...) as run:`.")
        return self._session

    def _start(self, target: Target) -> "_Loop":
        self._open_session()
        if self._loop is not None:
            raise SurefootError(
                "A run has one loop, and this is a second. To do something between epochs, write:"
                + _EPOCH_FORM
            )
        self._session.journal.values.clear()
        self._loop = _Loop(target)
        return self._loop

    def _begin(self, total_steps: int | None) -> None:
        session, loop = self._session, self._loop
        assert loop is not None
        if session.was_finished and not session.is_done(loop.target):
            for path, scheduler in self._state.find(LRScheduler):
                if not any(group["lr"] for group in scheduler.optimizer.param_groups):
                    raise SurefootError(
                        f"The run cannot be extended: {path} has brought the learning rate to 0. "
                        f"Use `surefoot branch` to go on from step {session.step} with another "
                        "schedule, or pass fresh=True to start over."
                    )
        loop.begun = True
        session.begin(loop.target, total_steps)
        loop.ended = session.finished

    def _open_feed(self, data: Any, loading: Loading) -> Feed:
        if self._feed is not None:
            old_data, old_loading, feed = self._feed
            same = old_data is data and loading.lengths is old_loading.lengths
            if same and replace(loading, lengths=None) == replace(old_loading, lengths=None):
                return feed
            self._close_feed()
        feed = open_feed(data, loading, self._session.seed, self._session.group)
        self._feed = data, loading, feed
        self._session.use_data(feed.describe())
        return feed

    def _close_feed(self) -> None:
        if self._feed is not None:
            self._feed[2].close()
            self._feed = None

    def _poll(self) -> Asks:
        session = self._session
        journal, best = session.journal, session.history.best
        if best.goal is not None and best.offer(self._step + 1, journal.value(best.goal.key)):
            session.save_asked = True
        loss = journal.values.get("loss")
        session.inspect_asked = type(loss) is float and loss - loss != 0
        return session.poll()

    def _end_step(self, cursor: Cursor, samples: int, asks: Asks) -> None:
        session, loop = self._session, self._loop
        assert loop is not None
        try:
            if asks.inspect:
                session.group.each(self._inspect)
            session.move(self._step + 1, cursor)
            session.end_step(samples, asks, self._gradients.hold)
        except NonFinite as failure:
            raise self._diverged(failure) from None
        finally:
            self._step, loop.ended = session.step, session.finished
        self._gradients.stepped = False

    def _inspect(self) -> None:
        """After a non-finite loss, look at the state now, and not only at the next save."""
        session = self._session
        snapshot = take(session.history.state, session.group.rank)
        for name in snapshot.non_finite(session.history.saver.exempt):
            raise NonFinite(self._step + 1, name)

    def _diverged(self, failure: NonFinite) -> TrainingError:
        session = self._session
        sound = max(self._folder.steps())
        began = session.journal.first_non_finite_loss
        if began is None and session.inspect_asked:
            began = failure.step
        if began is None or began > failure.step:
            where = f"It began after step {sound}; no non-finite loss was logged."
        else:
            where = f"It began at step {began}, whose loss was not finite."
        batch: Batch | None = getattr(self, "_batch", None)
        if began == failure.step and session.inspect_asked and batch and batch.indices:
            where += f" Its samples were {batch.indices[:32]}."
        session.journal.event(failure.step, "stop", reason=str(failure))
        return TrainingError(
            f"{failure} {where} That state was not saved, and step {sound} is sound. Fix the "
            f"cause and run again, or use `surefoot branch {self._folder.location} --step {sound} "
            "--out NEW` to go on with other settings."
        )


class _Loop:
    """Where the user's loop is."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.begun = self.ended = self.awaits_batches = False
        self.last_batch: Batch | None = None


def user_state(entries: Mapping[str, Any]) -> State:
    if not isinstance(entries, Mapping):
        raise SurefootError('state is a dict of named objects, such as {"model": model}.')
    for name in entries:
        if not isinstance(name, str) or not name or name[0] == "_" or "/" in name or "::" in name:
            raise SurefootError(
                f"{name!r} cannot name an entry of state. Use text that does not start with an "
                'underscore, and holds no "/" or "::".'
            )
    return State(entries)


def _warn_of_rebuilt_buckets(state: State) -> None:
    for path, wrapper in state.find(nn.parallel.DistributedDataParallel):
        if wrapper.static_graph or not wrapper.find_unused_parameters:
            warnings.warn(
                f"{path} is a DistributedDataParallel that rearranges its buckets after the first "
                "step of each start, so on three or more processes a resume is not bit for bit. "
                "Pass it find_unused_parameters=True, and no static_graph.",
                stacklevel=3,
            )
