"""Setting up one call of `fit`: the strategy, the state, and the decision to start or resume."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, replace
from typing import Any

from surefoot.arguments import as_json
from surefoot.data import Cursor
from surefoot.errors import Stopped, SurefootError
from surefoot.folder.amendments import Amendment, Amendments
from surefoot.folder.records import RunInfo
from surefoot.run.options import Options
from surefoot.run.resume import Plan, Work
from surefoot.run.session import Session
from surefoot.strategies.values import Ending, Fit, Started
from surefoot.trainer.engine import Engine
from surefoot.trainer.loop import Hooks, Loop, LoopState
from surefoot.trainer.modes import set_up
from surefoot.trainer.replay import ReplayLoop
from surefoot.trainer.timeline import Timeline


@contextmanager
def fitting(
    engine: Engine, fit: Fit, options: Options, user_entries: Mapping[str, Any], hooks: Hooks
) -> Iterator[Loop]:
    """Gives the loop, ready to run, with the run's state restored."""
    settings = engine.settings
    ending: Ending = "failed"
    with engine.topology.world.naming_failures(), ExitStack() as outer:
        outer.callback(lambda: engine.strategy.close(ending))
        started = engine.strategy.start(fit)
        feed = outer.enter_context(closing(started.feed))
        state = LoopState.of(engine, options.goal, started.conditions.get("repeatable", True))
        session = _session(engine, fit, started, options, {**user_entries, **state.entries()})
        session.depends_on(eval_every=settings.eval_every)
        if hooks.validate is None and state.early_stopping.needs_validation:
            raise SurefootError("patience and a plateau schedule need validation data in fit().")
        if hooks.validate is None and options.goal is not None:
            session.warn("There is no validation data, so best= keeps no checkpoint.")

        timeline = Timeline(
            engine.phases, started.target, feed.steps_in, _cooldown(engine, fit, options)
        )
        work = Work(timeline.target, started.data, feed.steps_in, timeline.objection, feed.seek)
        # Schedules that could not even start are refused before fresh=True moves a run aside.
        new = Plan("start", RunInfo(), work, total_steps=work.target.total_steps(feed.steps_in))
        if objection := timeline.objection(new, {}):
            raise SurefootError(objection)

        checkpointing = settings.activation_checkpointing
        outer.enter_context(
            set_up(engine.model, dropout=settings.dropout, checkpointing=checkpointing)
        )
        try:
            with session:
                try:
                    plan = session.plan(work)
                except SurefootError:
                    ending = "stopped"  # every process is refused together
                    raise
                # Nothing has been changed up to here, and nothing is refused from here on.
                engine.model.zero_grad()
                timeline.set_schedules(new, 0, Cursor(), afresh=True)
                if state.average is not None:
                    state.average.leave()  # schedule-free optimizers are built in evaluation mode
                session.open(plan)
                if state.average is not None:
                    state.average.leave()  # and other trainers save them in it
                kind = Loop if session.replay is None else ReplayLoop
                yield kind(engine, session, plan, started, timeline, state, hooks)
            if state.average is not None:
                state.average.enter()
            ending = "finished"
        except Stopped:
            ending = "stopped"
            raise


def _cooldown(engine: Engine, fit: Fit, options: Options) -> Amendment | None:
    """It decides where the run ends, so it is read before the folder is taken."""
    if options.fresh:
        return None
    return engine.topology.world.first(lambda: Amendments.read(fit.folder)).cooldown


def _session(
    engine: Engine, fit: Fit, started: Started, options: Options, others: Mapping[str, Any]
) -> Session:
    settings = engine.settings
    entries: dict[str, Any] = {"model": engine.model}
    compared: dict[str, Any] = {"dropout": settings.dropout}
    for phase in engine.phases:
        entries |= phase.entries()
        compared |= phase.settings()
    if settings.clip_norm is not None:
        compared |= {"clip_norm": settings.clip_norm, "clip_norm_type": settings.clip_norm_type}
    if engine.first_weights:
        compared["init_from"] = engine.first_weights
    if settings.ema is not None:
        compared["ema"] = settings.ema
    if settings.spike is not None:
        compared["spike"] = asdict(settings.spike)
    if clash := entries.keys() & others.keys():
        raise SurefootError(f"The Trainer saves {min(clash)!r} itself. Rename it in state=.")
    replicated = tuple(entries)
    entries = engine.strategy.entries({**entries, **others})
    if entries.get("_average") and entries["model"] is not engine.model:
        raise SurefootError(
            f'strategy="{engine.strategy.name}" keeps the weights itself, so neither ema nor a '
            'schedule-free optimizer can average them. Use strategy="ddp" or "fsdp".'
        )

    saving = replace(
        options.saving,
        rollback_window=settings.spike.window if settings.spike else None,
        # Optimizer state changes only in the update, so its copy can overlap the next forward
        # pass. The weights cannot: a forward pass may change them, through .data without a trace.
        copy_later=tuple(name for phase in engine.phases for name in phase.private_state(entries)),
        replicated=replicated,
    )
    return Session(
        fit.folder,
        replace(options, saving=saving),
        entries,
        engine.topology,
        seed=fit.seed,
        settings=as_json(compared, "settings"),
        conditions={
            "strategy": engine.strategy.name,
            "micro_batch_size": settings.micro_batch_size,
            "precision": settings.precision,
            "compile": settings.compile is not None,
            "elastic_bits": settings.elastic_bits,
            **started.conditions,
        },
    )
