"""The learning rates that a step really uses."""

from typing import Any

from torch.optim import Optimizer

from surefoot.errors import TrainingError
from surefoot.folder.records import Origin

_IN_A_BRANCH = (
    "A branch's rate may be 0 only for one step, as a warm-up starts or a cycle turns. Give it a "
    "schedule that stays above 0: one that goes on from its parent's needs the length of the whole "
    "run. To cool down from a kept step, use `surefoot branch --cooldown STEPS`."
)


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
