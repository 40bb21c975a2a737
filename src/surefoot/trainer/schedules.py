"""Learning-rate schedules: by name, or the user's own."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch.optim import Optimizer, lr_scheduler

from surefoot import _torch
from surefoot.arguments import as_json, choice, count
from surefoot.errors import SurefootError, TrainingError, nearest
from surefoot.folder.records import Origin
from surefoot.trainer.naming import check_arguments, classes_of, function_in, split_name

_SHAPES: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1.0,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "wsd": lambda done: 1 - done,
}
_USUAL = {"warmup": 0, "floor": 0.0, "total": None}
_DEFAULTS: dict[str, dict[str, Any]] = {
    **dict.fromkeys(_SHAPES, _USUAL),
    "wsd": {**_USUAL, "decay": "10%"},
    "noam": {**_USUAL, "warmup": 4000},
}
_IN_A_BRANCH = (
    "A branch's rate may be 0 only for one step, as a warm-up starts or a cycle turns. Give it a "
    "schedule that stays above 0: one that goes on from its parent's needs the length of the whole "
    "run. To cool down from a kept step, use `surefoot branch --cooldown STEPS`."
)


@dataclass(frozen=True)
class Span:
    """A number of steps, or a share of all."""

    steps: int = 0
    share: float = 0.0

    def of(self, total: int) -> int:
        return self.steps + round(self.share * total)


@dataclass(frozen=True)
class Shape:
    """A warm-up, then a decay to `floor` times the base rate."""

    name: str
    warmup: Span
    floor: float
    total: int | None
    decay: Span | None
    """The last steps, before which the rate stays at the base. None: all after the warm-up."""

    @property
    def needs_total(self) -> bool:
        return self.name not in ("constant", "noam") or self.warmup.share > 0

    def factor(self, step: int, total: int) -> float:
        """The multiple of the base rate for the step that follows `step` finished ones."""
        warmup = self.warmup.of(total)
        if step < warmup:
            return (step + 1) / warmup
        if self.name == "noam":
            return max(self.floor, math.sqrt(max(1, warmup) / (step + 1)))
        start = warmup if self.decay is None else max(warmup, total - self.decay.of(total))
        done = min(1.0, max(0, step - start) / max(1, total - start))
        return self.floor + (1 - self.floor) * _SHAPES[self.name](done)

    def length(self, steps: int | None, before: int | None) -> int | None:
        """The one asked for, else the one that the schedule began with, else the run's."""
        return self.total or before or steps

    def objection(self, steps: int | None, before: int | None) -> str | None:
        """Why it cannot serve a run of so many steps."""
        total = self.length(steps, before)
        if total is None:
            return (
                f"The {self.name} schedule needs the number of steps, and the data has no "
                'length. Pass steps= to fit, or give the scheduler a "total".'
            )
        if steps is not None and steps > total and not self.factor(steps, total):
            return (
                f"The {self.name} schedule reaches a rate of 0 after {total} steps, "
                f"so going on to {steps} would train nothing. Give the scheduler a new length, "
                f'"total": {steps} (scheduler.total={steps}), which raises the rate again; or '
                "start over with fresh=True (--fresh)."
            )
        return None


class Shaped:
    """A `Shape` applied to an optimizer. Its rates follow from the count of steps alone."""

    def __init__(self, optimizer: Optimizer, shape: Shape) -> None:
        self.optimizer = optimizer
        self.shape = shape
        self.count = 0
        self.total: int | None = None
        self._base_rates = [group["lr"] for group in optimizer.param_groups]
        for group in optimizer.param_groups:
            group["initial_lr"] = group["lr"]

    def step(self) -> None:
        self.count += 1
        self.apply()

    def set_length(self, steps: int | None, *, afresh: bool) -> str | None:
        """Returns a warning, if the length has changed."""
        group = self.optimizer.param_groups[0]
        before, rate = None if afresh else self.total, float(group["lr"])
        if self.shape.needs_total:
            self.total = self.shape.length(steps, before)
        if afresh or before != self.total:  # else keep what a callback may have set
            self.apply()
        if before is None or before == self.total:
            return None
        return (
            f"The schedule now lasts {self.total} steps, not {before}, so the rate goes from "
            f"{rate:.3g} to {float(group['lr']):.3g}."
        )

    def apply(self) -> None:
        factor = self.shape.factor(self.count, self.total or 0)
        for group, base in zip(self.optimizer.param_groups, self._base_rates, strict=False):
            group["lr"] = base * factor

    def state_dict(self) -> dict[str, Any]:
        return {"count": self.count, "total": self.total}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.count, self.total = state["count"], state["total"]


class Stepped:
    """A torch scheduler, stepped with every step or epoch of its phase, skipped steps too."""

    def __init__(self, scheduler: Any) -> None:
        self.scheduler = scheduler

    def step(self) -> None:
        # torch warns if it has seen no optimizer step yet, which after a skip is as intended.
        _torch.mark_stepped(self.scheduler.optimizer)
        self.scheduler.step()


@dataclass(frozen=True)
class SchedulerSpec:
    build: Callable[[Optimizer], Any]
    settings: Any = None
    """What a resume compares, for schedules that cannot be read back from the object."""
    by_epoch: bool = False
    is_users: bool = False


def parse_scheduler(spec: Any, *, maximise: bool) -> SchedulerSpec | None:
    if spec is None:
        return None
    if not (isinstance(spec, Mapping) and "interval" in spec):
        return _scheduler(spec, maximise)
    rest = dict(spec)
    by_epoch = choice("The scheduler's interval", rest.pop("interval"), ("step", "epoch")) != "step"
    parsed = _scheduler(rest, maximise)
    if by_epoch and parsed.settings is not None:
        raise SurefootError(
            f'The {rest["name"]} schedule moves with each step, so it takes no "interval". To '
            'step by epoch, name one of torch\'s, such as "StepLR" or "CosineAnnealingLR".'
        )
    return replace(parsed, by_epoch=by_epoch)


def _scheduler(spec: Any, maximise: bool) -> SchedulerSpec:
    if function := function_in(spec):
        return SchedulerSpec(function, is_users=True)
    name, options = split_name("scheduler", spec, "a function of the optimizer")
    if name.lower() in _DEFAULTS:
        return _shaped(name.lower(), options)
    classes = classes_of(lr_scheduler, lr_scheduler.LRScheduler)
    classes["plateau"] = lr_scheduler.ReduceLROnPlateau
    kind = classes.get(name.lower())
    if kind is None:
        names = [*_DEFAULTS, "plateau", *(each.__name__ for each in classes.values())]
        raise SurefootError(f"There is no scheduler {name!r}. {nearest(name, names)}")
    if kind is lr_scheduler.ReduceLROnPlateau:
        options.setdefault("mode", "max" if maximise else "min")
    check_arguments(kind, options)

    def build(optimizer: Optimizer) -> Any:
        try:
            return kind(optimizer, **options)
        except (TypeError, ValueError) as error:
            raise SurefootError(f"The scheduler {name} refused its settings: {error}") from error

    return SchedulerSpec(build)


def _shaped(name: str, given: Mapping[str, Any]) -> SchedulerSpec:
    defaults = _DEFAULTS[name]
    for key in given.keys() - defaults:
        raise SurefootError(f"The {name} scheduler has no option {key!r}. {nearest(key, defaults)}")
    options = defaults | {key: value for key, value in given.items() if value is not None}
    floor, total = options["floor"], count("The scheduler's total", options.pop("total"))
    if not isinstance(floor, int | float) or not 0 <= floor <= 1:
        raise SurefootError(f"floor is a share of the base rate, from 0 to 1, not {floor!r}.")
    decay = _span("decay", options["decay"]) if "decay" in options else None
    shape = Shape(name, _span("warmup", options["warmup"] or 0), float(floor), total, decay)
    settings = as_json({"name": name, **options, "floor": shape.floor}, name)
    return SchedulerSpec(lambda optimizer: Shaped(optimizer, shape), settings)


def _span(name: str, value: Any) -> Span:
    percent = re.fullmatch(r"(\d+(?:\.\d+)?) ?%", value) if isinstance(value, str) else None
    if percent and float(percent[1]) <= 100:
        return Span(share=float(percent[1]) / 100)
    if not isinstance(value, int) or value < 0:
        raise SurefootError(f'{name} is a number of steps or a share such as "5%", not {value!r}.')
    return Span(steps=value)


def rates_of(optimizer: Optimizer) -> list[float]:
    """Of each group that has one. Some optimizers find their own."""
    return [float(lr) for group in optimizer.param_groups if (lr := group.get("lr")) is not None]


class Rates:
    """A phase's schedule, if it has one, and the factor that an amendment puts on one update.

    The factor is taken off again before the schedule moves, as many build on the last rate.
    """

    def __init__(self, optimizer: Optimizer, schedule: Any) -> None:
        self._optimizer, self._schedule = optimizer, schedule
        self._unscaled: list[tuple[dict[str, Any], Any]] = []

    def scale(self, factor: float) -> None:
        for group in self._optimizer.param_groups if factor != 1 else ():
            if group.get("lr") is not None:
                self._unscaled.append((group, group["lr"]))
                group["lr"] = group["lr"] * factor

    def step(self) -> None:
        while self._unscaled:
            group, rate = self._unscaled.pop()
            group["lr"] = rate
        if self._schedule is not None:
            self._schedule.step()


class RateWatch:
    """Stops a run before it trains at a negative rate, and a branch that would train nothing.

    One step at 0 passes, as the low point of a cycle or the start of a warm-up. As the branch's
    first step, it must be the latter.
    """

    def __init__(self, origin: Origin | None) -> None:
        self._branched_at = origin.step if origin and not origin.imported else 0
        self._at_zero = self._branched_at

    def checked(self, step: int, optimizer: Optimizer, scheduler: Any) -> list[float]:
        rates, warms_up = rates_of(optimizer), getattr(scheduler, "last_epoch", None) == 0
        idle = bool(self._branched_at and rates) and not any(rates)
        if min(rates, default=0) < 0 or (idle and self._at_zero == step - 1 and not warms_up):
            raise TrainingError(
                f"The learning rate of step {step} would be {min(rates):.3g}, so it was not taken. "
                + (_IN_A_BRANCH if self._branched_at else "Make the schedule last the whole run.")
            )
        if idle:
            self._at_zero = step
        return rates
