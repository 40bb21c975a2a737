"""When the next save is due."""

import math
import time

from surefoot.run.options import Cadence

# Until a run has failed, expect one failure in this time.
_PRIOR_SECONDS = 3600.0


def young_daly(save_seconds: float, trained_seconds: float, failures: int) -> float:
    """The interval that wastes least time on saves and on lost work together."""
    # A failure replaces the guess outright: a run that is killed every minute cannot wait to be
    # sure. One early mishap costs little, as the estimate then grows with the time trained.
    between_failures = trained_seconds / failures if failures else _PRIOR_SECONDS + trained_seconds
    return max(math.sqrt(2 * save_seconds * between_failures), 2 * save_seconds)


class SaveSchedule:
    def __init__(self, cadence: Cadence, keep_every: int | None) -> None:
        self.trained_seconds = 0.0
        self._cadence, self._keep_every = cadence, keep_every
        self._failures = 0
        self._saved_at = time.monotonic()
        self._due_step = self._permanent_step = math.inf

    def carry_on(self, trained_seconds: float, failures: int) -> None:
        """Take over the history of the earlier starts, which sets an "auto" interval."""
        self.trained_seconds, self._failures = trained_seconds, failures

    def restart(self, step: int) -> None:
        """Count from a checkpoint that was just saved or loaded."""
        now = time.monotonic()
        self.trained_seconds += now - self._saved_at
        self._saved_at = now
        self._due_step = _next_multiple(step, self._cadence.steps)
        self._permanent_step = _next_multiple(step, self._keep_every)

    def count_from(self, saved_at: float | None) -> None:
        """Go on with the timer of an earlier start."""
        self._saved_at = saved_at or self._saved_at

    def is_permanent(self, step: int) -> bool:
        """Whether `keep_every` wants this step."""
        return step >= self._permanent_step

    def is_due(self, step: int, ends_epoch: bool) -> bool:
        return step >= self._due_step or (ends_epoch and self._cadence.epoch)

    def time_has_come(self, save_seconds: float | None) -> bool:
        """Clocks differ between processes, so they must agree before they act on this."""
        interval = self._cadence.seconds or math.inf
        if self._cadence.auto and save_seconds != math.inf:  # else a save is still under way
            # With no save measured yet, take one soon.
            interval = young_daly(save_seconds or 0.01, self.trained_seconds, self._failures)
        return time.monotonic() >= self._saved_at + interval


def _next_multiple(step: int, every: int | None) -> float:
    return math.inf if every is None else (step // every + 1) * every
