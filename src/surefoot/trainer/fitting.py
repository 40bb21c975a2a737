"""One call of `fit`: the loop over batches, and what happens at the end of each step."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from time import perf_counter
from typing import Any

from surefoot.checkpoint.saver import NonFinite
from surefoot.data import Batch, Feed, Loading, Purpose, open_feed, reseed
from surefoot.errors import SurefootError
from surefoot.folder.folder import RunFolder
from surefoot.run.options import Options, Target, as_json
from surefoot.run.session import Session
from surefoot.trainer.engine import Engine
from surefoot.trainer.guard import WINDOW, Guard, Rollback
from surefoot.trainer.judge import Judge
from surefoot.trainer.loss import Info
from surefoot.trainer.modes import Switches, set_training, set_up
from surefoot.trainer.phases import Stage, choose
from surefoot.trainer.schedules import Shaped, Stepped
from surefoot.trainer.step import Outcome, Stepper

log = logging.getLogger("surefoot")


@dataclass(frozen=True)
class Hooks:
    """The Trainer's side of the loop."""

    validate: Callable[[], dict[str, float]] | None
    after_step: Sequence[Callable[[dict[str, Any]], None]]
    after_evaluation: Sequence[Callable[[dict[str, Any]], None]]


class Fitting:
    def __init__(
        self,
        engine: Engine,
        folder: RunFolder,
        options: Options,
        user_entries: Mapping[str, Any],
        hooks: Hooks,
        seed: int,
        target: Target,
    ) -> None:
        settings, strategy = engine.settings, engine.strategy
        self._engine, self._hooks, self._target = engine, hooks, target
        repeatable = strategy.conditions().get("repeatable", True)
        self._guard = Guard(settings.spike, fp16=settings.precision == "fp16", replays=repeatable)
        self._judge = Judge(options.goal, settings.patience, engine.stages)
        self._metrics = engine.new_metrics()
        self._latest = {"phase": engine.stages[0].name}
        self._switches = Switches(engine.model)
        self._stage: Stage | None = None
        self._total: int | None = None
        self._epoch_ended = False
        self._feed: Feed
        if hooks.validate is None and self._judge.needs_validation:
            raise SurefootError("patience and a plateau schedule need validation data in fit().")
        if hooks.validate is None and options.goal is not None and engine.group.rank == 0:
            log.warning("There is no validation data, so best= keeps no checkpoint.")

        entries: dict[str, Any] = {"model": engine.model}
        compared: dict[str, Any] = {"dropout": settings.dropout}
        for stage in engine.stages:
            entries |= stage.entries()
            compared |= stage.settings()
        if settings.clip_norm is not None:
            compared |= {"clip_norm": settings.clip_norm, "clip_norm_type": settings.clip_norm_type}
        if settings.spike is not None:
            compared["spike"] = asdict(settings.spike)
        if clash := entries.keys() & user_entries.keys():
            raise SurefootError(f"The Trainer saves {min(clash)!r} itself. Rename it in state=.")
        own = {"_guard": self._guard, "_judge": self._judge, "_metrics": self._metrics}
        own["_switches"] = self._switches
        self.session = Session(
            folder,
            options,
            strategy.entries({**entries, **user_entries, **own, "_latest": self._latest}),
            engine.group,
            seed=seed,
            settings=as_json(compared, "settings"),
            conditions={
                "strategy": strategy.name,
                "micro_batch_size": settings.micro_batch_size,
                "precision": settings.precision,
                "compile": settings.compile is not None,
                "elastic_bits": settings.elastic_bits,
                **strategy.conditions(),
            },
        )
        self.session.history.rollback_window = settings.spike.window if settings.spike else None
        if strategy.steady_optimizers:
            # Not the weights: a forward pass may change them, through .data without a trace.
            names = (name for stage in engine.stages for name in stage.private_state)
            self.session.history.saver.steady = tuple(names)
            self.session.history.lenders = [stage.learner.optimizer for stage in engine.stages]
        self._stepper = Stepper(engine, self.session, self._guard, self._metrics)

    def run(self, data: Any, loading: Loading) -> None:
        engine, session, settings = self._engine, self.session, self._engine.settings
        with ExitStack() as stack:
            stack.enter_context(engine.group.naming_failures())
            stack.callback(engine.strategy.close)
            loading, seed = engine.strategy.loading(loading, session.seed, session)
            engine.passes.seed, engine.passes.seconds = seed, session.journal.seconds
            self._feed = stack.enter_context(closing(open_feed(data, loading, seed, engine.group)))
            self._target, described = engine.strategy.plan(self._target, self._feed.describe())
            self._total = self._target.total_steps(self._feed)
            self._plan_schedules(restored=False)
            checkpointing = settings.activation_checkpointing
            stack.enter_context(
                set_up(engine.model, dropout=settings.dropout, checkpointing=checkpointing)
            )
            engine.model.zero_grad()
            stack.enter_context(session)
            session.use_data(described, self._feed.steps_in)
            if session.start.surplus_steps:
                self._total = self._target.total_steps(self._feed, session.start.surplus_steps)
            if not session.is_done(self._target):
                self._plan_schedules(restored=True)
                if session.start.was_finished:
                    self._check_extension()
            session.begin(self._target, self._total)
            while not session.finished:
                try:
                    self._train()
                except Rollback as rollback:
                    self._roll_back(rollback)
                except NonFinite as failure:
                    self._roll_back(self._guard.spoiled(failure.step, failure.tensor))

    @property
    def info(self) -> Info:
        """Where the run is, for an evaluation."""
        session = self.session
        cursor = session.cursor
        info = self._info(session.step, cursor.epoch, cursor.batch)
        return replace(info, phase=self._latest["phase"], training=False)

    def _info(self, step: int, epoch: int, number: int) -> Info:
        steps = self._feed.steps_in(epoch) if number else None
        within = number / steps if steps else 0.0
        progress = step / self._total if self._total else epoch / (self._target.epochs or 1)
        return Info(step, epoch, min(progress, 1.0), within, self._engine.stages[0].name, True)

    # Schedules

    def _plan_schedules(self, *, restored: bool) -> None:
        history = self.session.history
        keep = restored and not history.is_origin(history.loaded) and not history.untrained
        if history.info.get("origin"):
            vars(self).pop("_steps_by_phase", None)
        for stage in self._engine.stages:
            stage.plan(lambda stage=stage: self._steps_of(stage), keep_total=keep)  # type: ignore[misc]

    def _check_extension(self) -> None:
        """A named schedule knows where it ends. Of the user's own, only the rate can be seen."""
        step, cursor = self.session.step, self.session.cursor
        stage = choose(self._engine.stages, self._info(step, cursor.epoch, cursor.batch))
        own = isinstance(stage.learner.schedule, Stepped)
        if own and step and not any(group["lr"] for group in stage.learner.optimizer.param_groups):
            raise SurefootError(
                "The run cannot be extended: its scheduler has brought the learning rate to 0. "
                f"Use `surefoot branch` to go on from step {step} with another schedule, or pass "
                "fresh=True to start over."
            )

    def _steps_of(self, stage: Stage) -> int | None:
        if self._total is None or len(self._engine.stages) == 1:
            return self._total
        return self._steps_by_phase[stage.name]

    @cached_property
    def _steps_by_phase(self) -> Counter[str]:
        stages, session = self._engine.stages, self.session
        if not session.history.info.get("origin"):
            return Counter(choose(stages, info).name for info in self._steps_from(0, 0, 0))
        # The steps before a branch or an import may have been shared out in another way.
        ahead = self._steps_from(session.step, session.cursor.epoch, session.cursor.batch)
        taken = Counter(
            {s.name: s.scheduler.count for s in stages if isinstance(s.scheduler, Shaped)}
        )
        return taken + Counter(choose(stages, info).name for info in ahead)

    def _steps_from(self, first: int, epoch: int, number: int) -> Iterator[Info]:
        for step in range(first, self._total or 0):
            yield self._info(step, epoch, number)
            number += 1
            if number == self._feed.steps_in(epoch):
                epoch, number = epoch + 1, 0

    # The loop

    def _train(self) -> None:
        session, seconds = self.session, self.session.journal.seconds
        session.jump(self._engine.strategy.resume(session))
        draw = 0
        while not session.finished:
            with closing(self._feed.epoch(session.cursor)) as batches:
                began = perf_counter()
                for batch in batches:
                    seconds["data"] += perf_counter() - began
                    stage, info = self._enter_phase(batch)
                    outcome = self._stepper.step(stage, batch, info, draw)
                    draw = draw + 1 if outcome.reached == info.step else 0
                    self._end_step(batch, outcome)
                    if session.finished:
                        break
                    began = perf_counter()

    def _enter_phase(self, batch: Batch) -> tuple[Stage, Info]:
        engine = self._engine
        info = self._info(self.session.step, batch.epoch, batch.number)
        stage = choose(engine.stages, info)
        if stage is not self._stage:
            self._stage, self._latest["phase"] = stage, stage.name
            trained = set(stage.learner.parameters)
            for parameter in engine.model.parameters():
                parameter.requires_grad_(parameter in trained)
            held = stage.phase.eval_mode and stage.phase.eval_mode(engine.model)
            set_training(engine.model, held, dropout=engine.settings.dropout)
            self._switches.enter(stage.name)
        return stage, info if info.phase == stage.name else replace(info, phase=stage.name)

    def _end_step(self, batch: Batch, outcome: Outcome) -> None:
        """Evaluate, run the callbacks, log, and save."""
        session, every = self.session, self._engine.settings.eval_every
        before, step, values = session.step, outcome.reached, outcome.values
        last = self._target.reached(step, batch.after)
        session.move(step, batch.after)
        attention = outcome.attention
        if outcome.skip_reason:
            self._check_state(step)
            self._note_skip(batch, step, outcome.skip_reason, last)
            attention = None
        self._epoch_ended = self._epoch_ended or batch.last
        if step == before and not last:  # a swarm is still gathering samples
            session.end_step(batch.samples, session.poll(attention))
            return
        if len(self._engine.stages) > 1:
            values["phase"] = self._latest["phase"]
        self._engine.strategy.report(values)

        scheduled = self._epoch_ended if every is None else step // every > before // every
        self._epoch_ended = False
        if scheduled or last:
            self._evaluate(values, scheduled=scheduled)
            attention = None
        if self._hooks.after_step:
            reseed(session.seed, step, 0, Purpose.BETWEEN)
            values["skipped"] = outcome.skip_reason is not None
            for hook in self._hooks.after_step:
                hook(values)
            values.pop("skipped", None)  # events.jsonl is where skips are recorded
            attention = None
        if step <= self._guard.watch_until:
            self._check_state(step)
        asks = session.poll(attention)
        if asks.stop and not (scheduled or last):
            self._evaluate(values, scheduled=False)
        session.journal.log(values)
        session.end_step(batch.samples, asks)

    def _evaluate(self, values: dict[str, Any], *, scheduled: bool) -> None:
        """An evaluation that only the end of the run asks for steers nothing, so that a run that
        is extended later equals one that went straight through."""
        session, began = self.session, perf_counter()
        self._check_nothing_was_unfrozen()
        train = self._metrics.take(reset=scheduled)
        values.update({f"train/{key}": value for key, value in train.items()})
        if self._hooks.validate is None:
            return
        results = self._hooks.validate()
        score = self._judge.score(results)
        if session.history.best.offer(session.step, score):
            session.save_asked = True
        if scheduled and self._judge.count(score):
            session.say("Stopping early at step %d: validation has not improved.", session.step)
            session.stop_asked = True
        shown = {f"valid/{key}": value for key, value in results.items()}
        if session.options.progress:
            text = "  ".join(f"{key} {value:.4g}" for key, value in shown.items())
            session.say("step %d  %s", session.step, text)
        reseed(session.seed, session.step, 1, Purpose.BETWEEN)
        for hook in self._hooks.after_evaluation:
            hook(shown)
        values.update(shown)
        session.journal.seconds["evaluation"] += perf_counter() - began

    def _check_nothing_was_unfrozen(self) -> None:
        trained = set(self._stage.learner.parameters if self._stage else ())
        for name, parameter in self._engine.model.named_parameters():
            if parameter.requires_grad and parameter not in trained:
                raise SurefootError(
                    f"{name} was unfrozen during the run, and no optimizer holds it. "
                    "To train other parameters from some step on, give the Trainer phases."
                )

    # The guard

    def _note_skip(self, batch: Batch, step: int, reason: str, last: bool) -> None:
        session = self.session
        session.journal.event(step, "skip", reason=reason)
        if reason != WINDOW and session.group.rank == 0:
            log.warning("Skipped step %d: %s.", step, reason)
        self._guard.skipped(step, batch, reason, last=last)
        if self._guard.condemned.get(step, WINDOW) != WINDOW:
            session.save_asked = True  # finding this step took two replays

    def _check_state(self, step: int) -> None:
        history, group = self.session.history, self.session.group
        names = group.gather(next(history.snapshot().non_finite(history.saver.exempt), None))
        if name := next(filter(None, names), None):
            raise NonFinite(step, name)

    def _roll_back(self, rollback: Rollback) -> None:
        assert self._stage is not None
        self._engine.strategy.abandon(self._stage.learner)
        self.session.roll_back(rollback.at_most, rollback.reason)
        self._plan_schedules(restored=True)
        self._stage = None
