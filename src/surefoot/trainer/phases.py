"""Phases: each has its own loss, parameters, optimizer and schedule, and is chosen by step."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from surefoot.errors import SurefootError
from surefoot.strategies import Learner
from surefoot.trainer.loss import BatchLoss, Info, with_info
from surefoot.trainer.optimizers import parse_optimizer
from surefoot.trainer.schedules import Shaped, Stepped, parse_scheduler

log = logging.getLogger("surefoot")


@dataclass(frozen=True)
class Phase:
    """One way to take a step. The first phase whose `when(info)` is true takes it.

    `parameters(model)` gives what it trains, and `eval_mode(model)` the modules that it holds in
    evaluation mode. What is None falls back on the Trainer's own setting.
    """

    name: str
    loss_fn: Callable[..., Any] | BatchLoss | None = None
    _: KW_ONLY
    when: Callable[[Info], bool] | None = None
    parameters: Callable[[Any], Iterable[nn.Parameter]] | None = None
    optimizer: Any = None
    scheduler: Any = None
    eval_mode: Callable[[Any], Iterable[nn.Module] | nn.Module] | None = None


@dataclass(frozen=True)
class Objective:
    """A loss function of either form. Both parts take an `Info` first."""

    forward: Callable[..., Any]
    whole_batch: Callable[..., Any] | None = None

    @classmethod
    def of(cls, loss_fn: Any) -> "Objective":
        if isinstance(loss_fn, BatchLoss):
            forward = with_info(loss_fn.forward, "BatchLoss's forward")
            return cls(forward, with_info(loss_fn.loss, "BatchLoss's loss"))
        return cls(with_info(loss_fn, "loss_fn"))


class Stage:
    """A phase with its settings checked and, after `build`, its optimizer made."""

    def __init__(self, phase: Phase, *, alone: bool, maximise: bool) -> None:
        self.phase = phase
        self.name = phase.name
        self.objective = Objective.of(phase.loss_fn)
        self.suffix = "" if alone else f".{phase.name}"
        self._optimizer = parse_optimizer(phase.optimizer)
        self._scheduler = parse_scheduler(phase.scheduler, maximise=maximise)
        self.scheduler: Any = None
        self.learner: Learner

    def build(self, model: nn.Module, *, fuse: bool) -> None:
        chosen = set((self.phase.parameters or nn.Module.parameters)(model))
        parameters = [p for p in model.parameters() if p in chosen and p.requires_grad]
        if not parameters:
            raise SurefootError(
                f"There is nothing to train in the phase {self.name!r}: none of its parameters "
                "both belongs to the model and has requires_grad=True."
            )
        optimizer = self._optimizer.build(model, parameters, fuse=fuse)
        held = {p for group in optimizer.param_groups for p in group["params"]}
        if (chosen | held).difference(model.parameters()):
            raise SurefootError(
                f"The phase {self.name!r} trains a parameter that is not in the model, and would "
                "be neither saved nor synchronised. Make it an attribute of the model."
            )
        schedule: Any = None
        if self._scheduler is not None:
            schedule = self.scheduler = self._scheduler.build(optimizer)
            if not all(hasattr(schedule, name) for name in ("step", "state_dict")):
                raise SurefootError(
                    f"The scheduler function returned a {type(schedule).__qualname__}, "
                    "not a scheduler with step(), state_dict() and load_state_dict()."
                )
            if isinstance(schedule, ReduceLROnPlateau):
                schedule = None  # evaluations step it
            elif hasattr(schedule, "optimizer") and not isinstance(schedule, Shaped):
                schedule = Stepped(schedule)
        self.learner = Learner(self.name, parameters, optimizer, schedule)

    def entries(self) -> dict[str, Any]:
        return {
            f"optimizer{self.suffix}": self.learner.optimizer,
            f"scheduler{self.suffix}": self.scheduler,
        }

    @property
    def private_state(self) -> tuple[str, ...]:
        """How the names of the optimizer's tensors start, unless the user's code has held it."""
        shown = callable(self.phase.optimizer) or callable(self.phase.scheduler)
        return () if shown else (f"optimizer{self.suffix}/state/",)

    def settings(self) -> dict[str, Any]:
        if self._scheduler is None or self._scheduler.settings is None:
            return {}
        return {f"scheduler{self.suffix}": self._scheduler.settings}

    def plan(self, count_steps: Callable[[], int | None], *, keep_total: bool) -> None:
        """Give a named schedule its length: the one asked for, else the one that it began with."""
        schedule = self.scheduler
        if not isinstance(schedule, Shaped):
            return
        shape, before = schedule.shape, schedule.total if keep_total else None
        if shape.needs_total:
            steps = count_steps()
            schedule.total = shape.total or before or steps
            if schedule.total is None:
                raise SurefootError(
                    f"The {shape.name} schedule needs the number of steps, and the data has no "
                    'length. Pass steps= to fit, or give the scheduler a "total".'
                )
            if (
                steps is not None
                and steps > schedule.total
                and not shape.factor(steps, schedule.total)
            ):
                raise SurefootError(
                    f"The {shape.name} schedule reaches a rate of 0 after {schedule.total} steps, "
                    f"so going on to {steps} would train nothing. Give the scheduler a new length, "
                    f'"total": {steps} (scheduler.total={steps}), which raises the rate again; or '
                    "start over with fresh=True (--fresh)."
                )
        rate = self.rate
        if not keep_total or before != schedule.total:  # else keep what a callback may have set
            schedule.apply()
        if before is not None and before != schedule.total:
            log.warning(
                "The schedule now lasts %d steps, not %d, so the rate goes from %.3g to %.3g.",
                *(schedule.total, before, rate, self.rate),
            )

    @property
    def rate(self) -> float:
        return float(self.learner.optimizer.param_groups[0]["lr"])


def make_stages(
    phases: Sequence[Phase], loss_fn: Any, optimizer: Any, scheduler: Any, *, maximise: bool
) -> list[Stage]:
    phases = list(phases) or [Phase("train")]
    names = [getattr(phase, "name", None) for phase in phases]
    if not all(isinstance(phase, Phase) for phase in phases) or len(set(names)) < len(names):
        raise SurefootError("phases must be a list of surefoot.Phase, each with a name of its own.")
    stages = []
    for phase in phases:
        if phase.loss_fn is None and loss_fn is None:
            raise SurefootError("There is no loss_fn. Give the Trainer one, or each phase its own.")
        phase = replace(
            phase,
            loss_fn=loss_fn if phase.loss_fn is None else phase.loss_fn,
            optimizer=optimizer if phase.optimizer is None else phase.optimizer,
            scheduler=scheduler if phase.scheduler is None else phase.scheduler,
        )
        stages.append(Stage(phase, alone=len(phases) == 1, maximise=maximise))
    return stages


def choose(stages: Sequence[Stage], info: Info) -> Stage:
    for stage in stages:
        if stage.phase.when is None or stage.phase.when(info):
            return stage
    raise SurefootError(
        f"No phase takes step {info.step}. Leave out the last phase's when=, so that it takes "
        "every step that the others do not."
    )
