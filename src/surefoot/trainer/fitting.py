"""Setting up one call of `fit`: the strategy, the state, and the decision to start or resume."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from typing import Any

from surefoot.arguments import as_json
from surefoot.checkpoint.disk import Saving
from surefoot.data import Cursor
from surefoot.errors import Stopped, SurefootError
from surefoot.folder.amendments import Amendment, Amendments
from surefoot.folder.records import RunInfo
from surefoot.run.lapses import Rebinding
from surefoot.run.options import Options
from surefoot.run.resume import Plan, Work
from surefoot.run.session import Session
from surefoot.strategies.values import Ending, Fit, Started
from surefoot.trainer.loop import Hooks, Loop, LoopState
from surefoot.trainer.modes import set_up
from surefoot.trainer.prepared import Prepared
from surefoot.trainer.timeline import Timeline


@contextmanager
def fitting(
    prepared: Prepared,
    fit: Fit,
    options: Options,
    user_entries: Mapping[str, Any],
    rebinding: Rebinding,
    hooks: Hooks,
) -> Iterator[Loop]:
    """Gives the loop, ready to run, with the run's state restored."""
    settings = prepared.settings
    ending: Ending = "failed"
    with prepared.topology.world.naming_failures(), ExitStack() as outer:
        outer.callback(lambda: prepared.strategy.close(ending))
        started = prepared.strategy.start(fit)
        feed = outer.enter_context(closing(started.feed))
        state = LoopState.of(prepared, options.best, started.conditions.get("repeatable", True))
        session = _session(
            prepared, fit, started, options, {**user_entries, **state.entries()}, rebinding
        )
        session.checks.depends_on(eval_every=settings.eval_every)
        if hooks.validate is None and state.early_stopping.needs_validation:
            raise SurefootError("patience and a plateau schedule need validation data in fit().")
        if hooks.validate is None and options.best is not None:
            session.warn("There is no validation data, so best= keeps no checkpoint.")

        timeline = Timeline(
            prepared.phases, started.target, feed.steps_in, _cooldown(prepared, fit, options)
        )
        work = Work(timeline.target, started.data, feed.steps_in, timeline.objection, feed.seek)
        # Schedules that could not even start are refused before fresh=True moves a run aside.
        new = Plan("start", RunInfo(), work, total_steps=work.target.total_steps(feed.steps_in))
        if objection := timeline.objection(new, {}):
            raise SurefootError(objection)

        checkpointing = settings.activation_checkpointing
        outer.enter_context(
            set_up(prepared.model, dropout=settings.dropout, checkpointing=checkpointing)
        )
        try:
            with session:
                try:
                    plan = session.plan(work)
                except SurefootError:
                    ending = "stopped"  # every process is refused together
                    raise
                # Nothing has been changed up to here, and nothing is refused from here on.
                prepared.model.zero_grad()
                timeline.set_schedules(new, 0, Cursor(), afresh=True)
                if state.average is not None:
                    state.average.leave()  # schedule-free optimizers are built in evaluation mode
                session.open()
                if state.average is not None:
                    state.average.leave()  # and other trainers save them in it
                yield Loop(prepared, session, plan, started, timeline, state, hooks)
            if state.average is not None:
                state.average.enter()
            ending = "finished"
        except Stopped:
            ending = "stopped"
            raise


def _cooldown(prepared: Prepared, fit: Fit, options: Options) -> Amendment | None:
    """It decides where the run ends, so it is read before the folder is taken."""
    if options.fresh:
        return None
    return prepared.topology.world.first(lambda: Amendments.read(fit.folder)).cooldown


def _session(
    prepared: Prepared,
    fit: Fit,
    started: Started,
    options: Options,
    others: Mapping[str, Any],
    rebinding: Rebinding,
) -> Session:
    settings = prepared.settings
    entries: dict[str, Any] = {"model": prepared.model}
    compared: dict[str, Any] = {"dropout": settings.dropout}
    for phase in prepared.phases:
        entries |= phase.entries()
        compared |= phase.settings()
    if settings.clip_norm is not None:
        compared |= {"clip_norm": settings.clip_norm, "clip_norm_type": settings.clip_norm_type}
    if prepared.first_weights:
        compared["init_from"] = prepared.first_weights
    if settings.ema is not None:
        compared["ema"] = settings.ema
    if settings.spike is not None:
        compared["spike"] = asdict(settings.spike)
    if clash := entries.keys() & others.keys():
        raise SurefootError(f"The Trainer saves {min(clash)!r} itself. Rename it in state=.")
    engine = prepared.strategy.engine
    if others.get("_average") and engine.keeps_state:
        raise SurefootError(
            f'strategy="{prepared.strategy.name}" keeps the weights itself, so neither ema nor a '
            'schedule-free optimizer can average them. Use strategy="ddp" or "fsdp".'
        )

    private = tuple(name for phase in prepared.phases for name in phase.private_state())
    saving = Saving(
        rollback_window=settings.spike.window if settings.spike else None,
        # Optimizer state changes only in the update, so its copy can overlap the next forward
        # pass. The weights cannot: a forward pass may change them, through .data without a trace.
        copy_later=() if engine.keeps_state else private,
        replicated=tuple(entries),
    )
    return Session(
        fit.folder,
        options,
        prepared.strategy.entries({**entries, **others}),
        engine,
        rebinding=rebinding,
        saving=saving,
        seed=fit.seed,
        settings=as_json(compared, "settings"),
        conditions={
            "strategy": prepared.strategy.name,
            "micro_batch_size": settings.micro_batch_size,
            "precision": settings.precision,
            "compile": settings.compile is not None,
            "elastic_bits": settings.elastic_bits,
            **started.conditions,
        },
    )
