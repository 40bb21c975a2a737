"""Learning-rate schedules: by name, or the user's own."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer, lr_scheduler

from surefoot.errors import SurefootError, nearest
from surefoot.run.options import as_json, count
from surefoot.trainer.naming import check_arguments, classes_of, split_name

_SHAPES: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1.0,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}
_SHAPE_OPTIONS = ("warmup", "floor", "total")


@dataclass(frozen=True)
class Shape:
    """A warm-up, then a decay to `floor` times the base rate."""

    name: str
    warmup_steps: int = 0
    warmup_share: float = 0.0
    floor: float = 0.0
    total: int | None = None

    @property
    def needs_total(self) -> bool:
        return self.name != "constant" or self.warmup_share > 0

    def factor(self, step: int, total: int) -> float:
        """The multiple of the base rate for the step that follows `step` finished ones."""
        warmup = self.warmup_steps + round(self.warmup_share * total)
        if step < warmup:
            return (step + 1) / warmup
        done = min(1.0, (step - warmup) / max(1, total - warmup))
        return self.floor + (1 - self.floor) * _SHAPES[self.name](done)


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

    def apply(self) -> None:
        factor = self.shape.factor(self.count, self.total or 0)
        for group, base in zip(self.optimizer.param_groups, self._base_rates, strict=False):
            group["lr"] = base * factor

    def state_dict(self) -> dict[str, Any]:
        return {"count": self.count, "total": self.total}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.count, self.total = state["count"], state["total"]


class Stepped:
    """A torch scheduler, stepped with every step of its phase, skipped ones too."""

    def __init__(self, scheduler: Any) -> None:
        self.scheduler = scheduler

    def step(self) -> None:
        # torch warns if it has seen no optimizer step yet, which after a skip is as intended.
        self.scheduler.optimizer._opt_called = True
        self.scheduler.step()


@dataclass(frozen=True)
class SchedulerSpec:
    build: Callable[[Optimizer], Any]
    settings: Any = None
    """What a resume compares, for schedules that cannot be read back from the object."""


def parse_scheduler(spec: Any, *, maximise: bool) -> SchedulerSpec | None:
    if spec is None:
        return None
    if callable(spec):
        return SchedulerSpec(spec)
    name, options = split_name("scheduler", spec, "a function of the optimizer")
    if name.lower() in _SHAPES:
        shape = _shape(name.lower(), options)
        settings = {"name": shape.name, "warmup": options.get("warmup") or 0, "floor": shape.floor}
        return SchedulerSpec(lambda optimizer: Shaped(optimizer, shape), as_json(settings, name))
    classes = classes_of(lr_scheduler, lr_scheduler.LRScheduler)
    classes["plateau"] = lr_scheduler.ReduceLROnPlateau
    kind = classes.get(name.lower())
    if kind is None:
        names = [*_SHAPES, "plateau", *(each.__name__ for each in classes.values())]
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


def _shape(name: str, options: Mapping[str, Any]) -> Shape:
    for key in options.keys() - _SHAPE_OPTIONS:
        raise SurefootError(
            f"The {name} scheduler has no option {key!r}. {nearest(key, _SHAPE_OPTIONS)}"
        )
    floor, warmup = options.get("floor", 0.0), options.get("warmup") or 0
    if not isinstance(floor, int | float) or not 0 <= floor <= 1:
        raise SurefootError(f"floor is a share of the base rate, from 0 to 1, not {floor!r}.")
    total = count("The scheduler's total", options.get("total"))
    percent = re.fullmatch(r"(\d+(?:\.\d+)?) ?%", warmup) if isinstance(warmup, str) else None
    if percent and float(percent[1]) <= 100:
        return Shape(name, 0, float(percent[1]) / 100, float(floor), total)
    if not isinstance(warmup, int) or warmup < 0:
        raise SurefootError(f'warmup is a number of steps or a share such as "5%", not {warmup!r}.')
    return Shape(name, warmup, 0.0, float(floor), total)
