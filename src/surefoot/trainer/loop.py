"""The Trainer's loop and its step, in the order in which things happen."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any, NamedTuple

import torch

from surefoot.checkpoint.replicas import Diverged
from surefoot.checkpoint.retention import Goal
from surefoot.checkpoint.writer import NonFinite
from surefoot.data import Batch, Cursor, Purpose, nested, reseed
from surefoot.data.nested import copied
from surefoot.errors import SurefootError
from surefoot.folder.amendments import TRAINERS_ENTRY
from surefoot.run.guard import AMENDED, GUARD_ENTRY, BufferBackup, Guard, Rollback, Skip
from surefoot.run.resume import Plan
from surefoot.run.scoring import ScoreWatch
from surefoot.run.session import Session
from surefoot.state.modes import MODES_ENTRY, Modes
from surefoot.state.state import State
from surefoot.strategies.values import Context, Gradient, Started, Update
from surefoot.trainer.average import Average, average_of
from surefoot.trainer.early_stopping import EarlyStopping
from surefoot.trainer.loss import Info
from surefoot.trainer.metrics import Metrics
from surefoot.trainer.passes import Pass
from surefoot.trainer.phases import BuiltPhase, Objective, choose
from surefoot.trainer.prepared import Prepared
from surefoot.trainer.schedules import RateWatch
from surefoot.trainer.timeline import Timeline
from surefoot.trainer.totals import Totals


@dataclass(frozen=True)
class Hooks:
    """The user's code that the loop calls."""

    validate: Callable[[int | None], dict[str, float]] | None
    """It takes how many batches to look at, or None for all."""
    after_step: Sequence[Callable[[dict[str, Any]], None]]
    after_evaluation: Sequence[Callable[[dict[str, Any]], None]]
    may_peek: bool
    """Whether one more look at the validation data leaves it as it is."""


@dataclass(frozen=True)
class LoopState:
    """What the loop itself carries from one step to the next. Checkpoints hold all of it."""

    guard: Guard
    early_stopping: EarlyStopping
    metrics: Metrics
    modes: Modes
    latest: dict[str, Any]
    average: Average | None

    @classmethod
    def of(cls, prepared: Prepared, goal: Goal | None, repeatable: bool) -> "LoopState":
        settings = prepared.settings
        return cls(
            Guard(settings.spike, fp16=settings.precision == "fp16", replays=repeatable),
            EarlyStopping(goal, settings.patience, prepared.phases),
            prepared.new_metrics(),
            Modes(State({"model": prepared.model}), phased=True),
            {"phase": prepared.phases[0].name},
            average_of(prepared.model, prepared.trainables(), settings.ema),
        )

    def entries(self) -> dict[str, Any]:
        """Under the names that the format gives them."""
        return {
            GUARD_ENTRY: self.guard,
            TRAINERS_ENTRY: self.early_stopping,
            "_metrics": self.metrics,
            MODES_ENTRY: self.modes,
            "_latest": self.latest,
            "_average": self.average,
        }


class Computed(NamedTuple):
    """A step whose gradients are summed, and not yet judged or applied, for an observer."""

    prepared: Prepared
    objective: Objective
    info: Info
    result: Pass
    totals: Totals
    loss_scale: float
    buffers: BufferBackup
    """As they were before the step."""

    @property
    def factor(self) -> float:
        """Times this, the gradients are those of the batch's mean loss."""
        weight = self.totals.weight
        return self.result.factor(weight) / self.loss_scale if weight else 0.0


class _LoadAgain(Exception):
    """A step is to be redone, and its first try may have changed its batch in place."""


class Loop:
    def __init__(
        self,
        prepared: Prepared,
        session: Session,
        plan: Plan,
        started: Started,
        timeline: Timeline,
        state: LoopState,
        hooks: Hooks,
    ) -> None:
        self.session, self.average = session, state.average
        self._prepared, self._plan, self._started = prepared, plan, started
        self._timeline, self._state, self._hooks = timeline, state, hooks
        self._total = timeline.total(plan)
        self._buffers = BufferBackup(prepared.model)
        self._phase: BuiltPhase | None = None
        self._rate_watch = RateWatch(plan.info.origin)
        # Between an evaluation and its save, only a callback can change the weights.
        exposed = bool(hooks.after_step or hooks.after_evaluation) and state.average is None
        watched = [p for each in prepared.trainables() for p in each.parameters if exposed]
        self._scores = ScoreWatch(session, watched)
        self._epoch_ended = self._redoing = False

    def run(self) -> None:
        session, plan = self.session, self._plan
        if not plan.finished:
            self._set_schedules(plan.cursor)
        session.begin()
        while not session.finished:
            try:
                self._train()
            except _LoadAgain:
                continue
            except Rollback as rollback:
                self._roll_back(rollback)
            except NonFinite as failure:
                self._roll_back(self._state.guard.spoiled(failure.step, failure.tensor))
            except Diverged as diverged:  # the folder holds only states that the replicas agreed on
                self._roll_back(Rollback(diverged.step - 1, str(diverged)))

    def _train(self) -> None:
        session = self.session
        self._resume_strategy()
        draw = 0  # batches so far that made no step, as in a swarm. Each needs its own seeds.
        while not session.finished:
            with closing(self._started.feed.epoch(session.cursor)) as batches:
                began = perf_counter()
                for batch in batches:
                    session.log.spend("data", perf_counter() - began)
                    session.begin_step(batch)
                    values, update, skip = self._step(batch, draw)
                    session.advance(update.steps)
                    self._end_step(batch, values, update, skip)
                    if session.finished:
                        break
                    draw = 0 if update.steps else draw + 1
                    began = perf_counter()

    def _step(self, batch: Batch, draw: int) -> tuple[dict[str, Any], Update, Skip | None]:
        """From a batch to an update, or to a skip. Returns the values to log, and which it was."""
        prepared, session, guard = self._prepared, self.session, self._state.guard
        phase, info = self._enter_phase(batch)
        step, amendments = info.step + 1, session.control.inbox.amendments
        rates = self._rate_watch.checked(step, phase.trainable.optimizer, phase.scheduler)
        lr_scale = amendments.lr_scale(step)
        values: dict[str, Any] = {"lr": rates[0] * lr_scale} if rates else {}
        values["epoch"] = batch.epoch
        self._buffers.take()
        measures = self.average is not None and self.average.measures(step)
        sample = copied(batch.micro_batches[0].data) if measures else None  # a loss may change it

        skip = Skip(AMENDED) if amendments.skips(step) else guard.planned_skip(step)
        if (skip := session.observer.skip(step, skip)) is None:
            scale = guard.loss_scale
            result, totals = self._confirmed_gradients(phase, batch, info, draw)
            began = perf_counter()
            if prepared.settings.precision == "fp16":
                values["loss_scale"] = scale
            skip = guard.check(
                step, phase.name, totals.loss, totals.norm, prepared.first_bad_gradient
            )

        if skip is not None:  # the one place where a step is skipped
            if skip.overflow:  # the forward pass was sound
                values = totals.means | values
            else:
                self._buffers.put_back()
            return values, prepared.strategy.discard(phase.trainable), skip

        factor = result.factor(totals.weight) / scale
        clipping = totals.clipping(factor, prepared.settings.clip_norm)
        gradient = Gradient(factor, clipping, totals.means, totals.weight, totals.samples)
        waited = session.checkpoints.finish_copy()
        phase.rates.scale(lr_scale)
        update = prepared.strategy.update(phase.trainable, gradient)
        if self.average is not None and update.steps:
            self.average.update()
            if measures:
                self._measure_average(self.average, phase, info, sample)
        self._state.metrics.update(result.outputs)
        session.log.spend("save", waited)
        session.log.spend("optimizer", perf_counter() - began - waited)
        return totals.means | values | {"grad_norm": totals.norm * factor}, update, None

    def _measure_average(self, average: Average, phase: BuiltPhase, info: Info, data: Any) -> None:
        prepared = self._prepared

        def forward() -> None:
            reseed(self._started.seed, info.step, 0, Purpose.COMPUTE)
            with torch.no_grad(), prepared.strategy.evaluating():
                prepared.passes.call(phase.objective.forward, info, data)

        average.measure(info.step + 1, forward, prepared.topology.batch)

    def _gradients(
        self, phase: BuiltPhase, batch: Batch, info: Info, draw: int
    ) -> tuple[Pass, Totals]:
        prepared, log = self._prepared, self.session.log
        observer = self.session.observer
        seed, scale = self._started.seed, self._state.guard.loss_scale
        result = prepared.passes.train(
            phase, batch, info, seed=seed, scale=scale, draw=draw, entering=observer.micro_batch
        )
        log.spend("forward", result.forward_seconds)
        log.spend("backward", result.backward_seconds)
        began = perf_counter()
        totals = prepared.totals(phase, result, batch.samples)
        log.spend("optimizer", perf_counter() - began)
        observer.computed(
            Computed(prepared, phase.objective, info, result, totals, scale, self._buffers)
        )
        return result, totals

    def _confirmed_gradients(
        self, phase: BuiltPhase, batch: Batch, info: Info, draw: int
    ) -> tuple[Pass, Totals]:
        """A step is a pure function, so a NaN that does not come again was the machine's fault."""
        result, totals = self._gradients(phase, batch, info, draw)
        doubtful, redone = self._state.guard.doubts(totals.loss, totals.norm), self._redoing
        self._redoing = doubtful and not redone
        if self._redoing:
            self._buffers.put_back()
            self._prepared.strategy.discard(phase.trainable, rollback=True)
            changed = nested.may_have_changed([part.data for part in batch.micro_batches])
            if self.session.topology.world.any(changed):
                raise _LoadAgain
            self._buffers.take()
            return self._confirmed_gradients(phase, batch, info, draw)
        if redone and not doubtful:
            self.session.log.event(info.step + 1, "redo")
            self.session.warn("Step %d was not finite, and was sound when redone.", info.step + 1)
        return result, totals

    def _end_step(
        self, batch: Batch, values: dict[str, Any], update: Update, skip: Skip | None
    ) -> None:
        """Evaluate, run the callbacks, log, and save."""
        session, every = self.session, self._prepared.settings.eval_every
        step, last = session.step, session.target.reached(session.step, session.cursor)
        if skip is not None and skip.reason:
            session.checkpoints.check_finite(step)
            self._state.guard.skipped(session, batch, skip.reason, last=last)
        self._epoch_ended = self._epoch_ended or batch.last
        if not (update.steps or last):  # a swarm is still gathering samples
            session.end_step(session.agree())
            return
        if len(self._prepared.phases) > 1:
            values["phase"] = self._state.latest["phase"]
        values = {} if update.stale else values | update.values
        self._step_epoch_schedules()
        if step == (session.info.origin.step if session.info.origin else 0) + 1:
            self._check_goal(values)

        before = step - update.steps
        scheduled = self._epoch_ended if every is None else step // every > before // every
        self._epoch_ended = False
        if scheduled or last:
            self._evaluate(values, scheduled=scheduled)
        if self._hooks.after_step:
            reseed(session.seed, step, 0, Purpose.BETWEEN)
            values["skipped"] = skip is not None and skip.reason is not None
            for hook in self._hooks.after_step:
                hook(values)
            values.pop("skipped", None)  # events.jsonl is where skips are recorded
        if step <= self._state.guard.watch_until:
            session.checkpoints.check_finite(step)
        requests = session.agree()
        if skip is not None and skip.is_empty:
            self._state.guard.emptied(step, session.warn, last=last or requests.stop)
        if last or requests.stop:
            self._state.guard.finish(session)
        if requests.stop and not (scheduled or last):
            self._evaluate(values, scheduled=False)
        self._scores.end_step(step)
        session.log.add(values)
        session.end_step(requests)

    def _evaluate(self, values: dict[str, Any], *, scheduled: bool) -> None:
        """An evaluation that only the end of the run asks for steers nothing, so that a run that
        is extended later equals one that went straight through."""
        session, state, began = self.session, self._state, perf_counter()
        self._check_nothing_was_unfrozen()
        train = state.metrics.take(reset=scheduled)
        values.update({f"train/{key}": value for key, value in train.items()})
        if self._hooks.validate is None:
            return
        results = self._hooks.validate(None)
        score = state.early_stopping.score(results)
        session.offer_score(session.step, score)
        self._scores.scored()
        if scheduled and state.early_stopping.count(score):
            session.say("Stopping early at step %d: validation has not improved.", session.step)
            session.control.request(stop=True)
        shown = {f"valid/{key}": value for key, value in results.items()}
        if session.options.progress:
            text = "  ".join(f"{key} {value:.4g}" for key, value in shown.items())
            session.say("step %d  %s", session.step, text)
        reseed(session.seed, session.step, 1, Purpose.BETWEEN)
        for hook in self._hooks.after_evaluation:
            hook(shown)
        values.update(shown)
        session.log.spend("evaluation", perf_counter() - began)

    def _check_goal(self, values: dict[str, Any]) -> None:
        """Find a mistyped `best` after the first step, and not after the first epoch."""
        validate, stopping = self._hooks.validate, self._state.early_stopping
        known = ["loss", *(values.keys() - {"lr", "epoch", "grad_norm"})]
        known += self._prepared.settings.metrics
        if validate is None or not self._hooks.may_peek or stopping.is_among(known):
            return
        if not stopping.is_among(validate(1)):  # one batch may lack a stat that others have
            stopping.score(validate(None))

    # Phases

    @property
    def info(self) -> Info:
        """Where the run is, for an evaluation."""
        step, cursor = self.session.step, self.session.cursor
        info = self._timeline.info(step, cursor.epoch, cursor.batch, self._total)
        return replace(info, phase=self._state.latest["phase"], training=False)

    def _enter_phase(self, batch: Batch) -> tuple[BuiltPhase, Info]:
        prepared = self._prepared
        info = self._timeline.info(self.session.step, batch.epoch, batch.number, self._total)
        phase = choose(prepared.phases, info)
        if phase is not self._phase:
            self._phase, self._state.latest["phase"] = phase, phase.name
            trained = set(phase.trainable.parameters)
            for parameter in prepared.model.parameters():
                parameter.requires_grad_(parameter in trained)
            held = phase.given.eval_mode and phase.given.eval_mode(prepared.model)
            prepared.modes.train(held)
            self._state.modes.enter(phase.name)
        return phase, info if info.phase == phase.name else replace(info, phase=phase.name)

    def _step_epoch_schedules(self) -> None:
        """At the end of an epoch, those of the phases that took part in it."""
        assert self._phase is not None
        latest = self._state.latest
        if self._phase.epoch_schedule is not None:
            latest["in epoch"] = sorted({self._phase.name, *latest.get("in epoch", ())})
        took_part = latest.pop("in epoch", ()) if self._epoch_ended else ()
        for phase in self._prepared.phases if took_part else ():
            if phase.name in took_part and phase.epoch_schedule is not None:
                phase.epoch_schedule.step()

    def _check_nothing_was_unfrozen(self) -> None:
        trained = set(self._phase.trainable.parameters if self._phase else ())
        for name, parameter in self._prepared.model.named_parameters():
            if parameter.requires_grad and parameter not in trained:
                raise SurefootError(
                    f"{name} was unfrozen during the run, and no optimizer holds it. "
                    "To train other parameters from some step on, give the Trainer phases."
                )

    # Rollbacks and restores

    def _roll_back(self, rollback: Rollback) -> None:
        assert self._phase is not None
        self._prepared.strategy.discard(self._phase.trainable, rollback=True)
        self.session.roll_back(rollback.at_most, rollback.reason)
        self._set_schedules(self.session.cursor)
        self._phase = None

    def _set_schedules(self, cursor: Cursor) -> None:
        plan, step = self._plan, self.session.step
        for warning in self._timeline.set_schedules(plan, step, cursor, afresh=plan.retunes(step)):
            self.session.warn("%s", warning)

    def _resume_strategy(self) -> None:
        session = self.session

        def is_stopping() -> bool:
            session.keep_alive()
            return bool(session.control.exit_status())

        unbounded = session.checkpoints.unbounded
        context = Context(session.step, session.info, unbounded, is_stopping, session.log.event)
        if steps := self._prepared.strategy.resume(context):  # a swarm has given a later state
            session.advance(steps)
            session.control.request(save_now=True)
            session.end_step(session.agree())
