"""A `Session`, driven from inside a framework's own loop.

    bridge.open(...)                    # the optimizers exist: take the folder, and restore
    ...                                 # the framework's start-up hooks
    bridge.begin(target)
    while not bridge.session.finished:
        with bridge.opening_epoch():
            ...                         # its start-of-epoch hooks
        for ...:
            batch = bridge.next_batch() # ends the step before, if the framework has counted one
            ...                         # its step, and its validation
        ...                             # its end-of-epoch hooks
        bridge.end_step()

So a step includes all that the framework does before it asks for the next batch, and a checkpoint
is never half way through validation or through an epoch's end.
"""

import math
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from numbers import Real
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from surefoot.data import Batch, Cursor, Feed, Loading, Purpose, Target, open_feed, reseed
from surefoot.data.seeds import reseed_in_epoch, undisturbed
from surefoot.engines import engine_of
from surefoot.folder.folder import RunFolder
from surefoot.group import join
from surefoot.integrations.keywords import Keywords
from surefoot.integrations.loaders import as_given
from surefoot.integrations.updates import UpdateWatch
from surefoot.run.guard import GUARD_ENTRY, Guard
from surefoot.run.lapses import of_wrappers
from surefoot.run.resume import Work
from surefoot.run.session import Session
from surefoot.run.survey import resolve_seed, starts_over
from surefoot.state import gradients
from surefoot.state.modes import MODES_ENTRY, Modes
from surefoot.state.state import State


class Bridge(ExitStack):
    """Steps are the framework's `global_step`. The cursor counts the batches of its loader."""

    session: Session

    def __init__(
        self, folder: RunFolder, keywords: Keywords, global_step: Callable[[], int]
    ) -> None:
        super().__init__()
        self.resumed = False
        self.started = False
        """Whether the framework's start-up hooks have run."""
        self.batch: Batch | None = None
        """The samples of the step that is under way."""
        self._folder, self._keywords, self._global_step = folder, keywords, global_step
        self._counts: dict[str, Any] = {"groups": []}
        self._guard = Guard()
        self._feed: Feed | None = None
        self._batches: Generator[Batch, None, None] | None = None
        self._losses: list[Tensor] = []
        self._began = 0.0

    def holds_run(self) -> bool:
        """Whether the folder wins over a checkpoint of the framework's own."""
        return bool(self._folder.steps()) and not starts_over(
            self._folder, self._keywords.options()
        )

    # Starting

    def open(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        schedulers: Sequence[Any],
        entries: Mapping[str, Any],
        *,
        seed: int | None,
        settings: Mapping[str, Any],
        conditions: Mapping[str, Any],
        keeps_gradients: bool = False,
        tokenizer: Any = None,
    ) -> None:
        """Take the folder, and restore the run that it holds."""
        group = join()
        self.enter_context(group.naming_failures())
        self._model, self._optimizers = model, list(optimizers)
        options = self._keywords.options(group.broadcast(seed), tokenizer)
        state = State({"model": model})
        self._engine = engine_of(state, group)
        session = Session(
            self._folder,
            options,
            {
                "model": model,
                "optimizer": _one_or_all(optimizers),
                "scheduler": _one_or_all(schedulers),
                gradients.ENTRY: gradients.Gradients(state, group) if keeps_gradients else None,
                MODES_ENTRY: Modes(state),
                GUARD_ENTRY: self._guard,
                "_counts": self._counts,
                **entries,
            },
            self._engine,
            seed=resolve_seed(self._folder, options, group),
            settings=settings,
            conditions=conditions,
        )
        self.session = self.enter_context(session)
        self.callback(self._close_feed)
        if session.plan().action != "start":
            with undisturbed():  # the start-up hooks must draw what they drew on the first start
                session.open()
            self.resumed = True
        session.checks.decide(of_wrappers(state, group, had_group=True))

    def use(self, loader: Any, *, most_batches: float, batches_per_step: int) -> None:
        """Train on a loader from now on, for at most so many batches in each epoch."""
        self._close_feed()
        session, group = self.session, self.session.topology.batch
        with undisturbed():
            self._feed = open_feed(as_given(loader, group.size), Loading(), session.seed, group)
        self._most_batches, self._batches_per_step = most_batches, batches_per_step

    def begin(self, target: Target, place: Cursor, *, data_may_change: bool = False) -> None:
        """`place` is where a new run begins, which a checkpoint of the framework's may have set."""
        assert self._feed is not None
        session, self.started = self.session, True
        known = not (data_may_change and self.resumed and session.cursor.batch == 0)
        data = self._feed.describe() if known else None
        work = Work(target, data, self._steps_in, seek=self._feed.seek)
        plan = session.take_on(replace(work, begins_at=(self._global_step(), place)))
        if not self.resumed:
            self._count_groups()
            session.open()
        session.begin()
        if plan.action == "finished":
            self._warn_of_unused_hparams(plan.reasons)
        self._updates = UpdateWatch(self._model, self._optimizers, self._engine)
        self.callback(self._updates.close)
        for optimizer in self._updates.unguarded:
            session.warn(
                "%s takes no hooks, so a gradient that is not finite cannot be skipped.",
                type(optimizer).__name__,
            )
        if self.resumed and session.cursor.batch == 0:
            session.undo_changes()  # the checkpoint holds what the hooks did on an earlier start

    def _warn_of_unused_hparams(self, reasons: Sequence[str]) -> None:
        """A script that was edited for a new experiment would go on to test the old weights."""
        if changes := [reason for reason in reasons if reason.startswith(("hparams", "precision"))]:
            self.session.warn(
                "Nothing was trained with the new settings (%s): the model now has the finished "
                "run's weights. To train with them, pass another folder= or fresh=True.",
                "; ".join(changes),
            )

    def _steps_in(self, epoch: int) -> int | None:
        assert self._feed is not None
        batches = min(self._feed.steps_in(epoch) or math.inf, self._most_batches)
        return None if batches == math.inf else math.ceil(batches / self._batches_per_step)

    @contextmanager
    def opening_epoch(self) -> Iterator[None]:
        """Around the start-of-epoch hooks, which also run when a resume enters an epoch part way.

        They may set up what the epoch needs and no checkpoint holds, such as an attribute.
        """
        session = self.session
        again = session.cursor.batch > 0
        if again:  # a hook that adds a parameter group cannot add it a second time
            for optimizer, count in zip(self._optimizers, self._counts["groups"], strict=True):
                del optimizer.param_groups[count:]
        else:
            self._count_groups()
        reseed(session.seed, session.cursor.epoch, -1, Purpose.BETWEEN)
        yield
        if again:
            session.undo_changes()  # the checkpoint holds what the hooks did on an earlier start

    def _count_groups(self) -> None:
        self._counts["groups"] = [len(each.param_groups) for each in self._optimizers]

    # Stepping

    def next_batch(self) -> Any:
        """This process's next batch, with the generators seeded for it."""
        session = self.session
        if self.batch is not None and self.batch.last:
            raise StopIteration
        if self._global_step() != session.step:
            self.end_step()
        began = perf_counter()
        loaded = self._load()
        session.log.spend("data", perf_counter() - began)
        if self.batch is None:
            self.batch, self._began = loaded, perf_counter()
            session.begin_step(loaded)
            self._updates.begin_step()
        else:
            self._began += perf_counter() - began
            self.batch.samples += loaded.samples
            if self.batch.indices is not None and loaded.indices is not None:
                self.batch.indices = [*self.batch.indices, *loaded.indices]
            self.batch.last, self.batch.after = loaded.last, loaded.after
        rank = session.topology.batch.rank
        reseed_in_epoch(session.seed, loaded.epoch, loaded.number, rank, Purpose.COMPUTE)
        return loaded.micro_batches[0].data

    def _load(self) -> Batch:
        assert self._feed is not None
        if self._batches is None:
            self._batches = self._feed.epoch(self.session.cursor)
            if self.session.cursor.batch == 0:
                self.session.change_data(self._feed.describe())
        loaded = next(self._batches)
        if loaded.last or loaded.number + 1 < self._most_batches:
            return replace(loaded)
        return replace(loaded, last=True, after=Cursor(loaded.epoch + 1))

    def add_loss(self, loss: Tensor) -> None:
        """The loss of one batch. A step's is the mean over its batches."""
        self._losses.append(loss.detach())

    def log(self, values: Mapping[str, Any]) -> None:
        """Copy into the run's log the numbers that the framework gives to its own loggers."""
        if self.batch is not None:
            numbers = {key: value for key, value in values.items() if _is_number(value)}
            numbers.pop("step", None)
            self.session.log.add(numbers)

    def framework_saved(self) -> None:
        """A resume should lose no more than it would with the framework's checkpoints alone."""
        if self.batch is not None and self._keywords.saves_with_framework:
            self.session.control.request(save_now=True)

    def cut_epoch(self) -> None:
        """The framework has left the epoch before its last batch, and goes on with the next."""
        if self.batch is not None and not self.batch.last:
            self.batch.last, self.batch.after = True, Cursor(self.batch.epoch + 1)

    def end_step(self, *, stop: bool = False) -> None:
        """Log the step, and save if it is time to. `stop`: the framework trains no further."""
        session, batch = self.session, self.batch
        assert batch is not None
        session.log.spend("compute", perf_counter() - self._began)
        session.advance(self._global_step() - session.step)
        self._judge(batch)
        self.batch = None
        if batch.last:
            self._leave_epoch()
        if stop:
            session.control.request(stop=True)
        session.end_step(session.agree())

    def _judge(self, batch: Batch) -> None:
        """Log the mean loss over the processes, and record a skip."""
        session, updates, losses = self.session, self._updates, self._losses
        mine = [float(sum(losses)), len(losses), updates.dropped, updates.updated]
        total, count, dropped, updated = session.topology.world.sum(mine)
        losses.clear()
        if count:
            session.log.add({"loss": total / count})
        # An update that was made cannot be skipped. A GradScaler skips for itself, and with a
        # finite loss that is an overflow, which is no fault.
        loss, norm = 0.0 if updated and not dropped else total, math.inf if dropped else 0.0
        skip = self._guard.check(session.step, "train", loss, norm, lambda: "the gradient")
        if skip is not None and skip.reason:
            updates.undo_forward_passes()
            self._guard.skipped(session, batch, skip.reason)

    def _leave_epoch(self) -> None:
        if self._batches is not None:
            self._batches.close()
            self._batches = None

    def _close_feed(self) -> None:
        self._leave_epoch()
        if self._feed is not None:
            self._feed.close()


def _one_or_all(items: Sequence[Any]) -> Any:
    return items[0] if len(items) == 1 else list(items) or None


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) or (torch.is_tensor(value) and value.numel() == 1)
