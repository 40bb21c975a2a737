"""When the next save is due."""

import math
import time

from surefoot.checkpoint.saver import Saver
from surefoot.run.options import Options

# Until a run has failed, expect one failure in this time.
_PRIOR_SECONDS = 3600.0


def young_daly(save_seconds: float, trained_seconds: float, failures: int) -> float:
    """The interval that wastes least time on saves and on lost work together."""
    # A failure replaces the guess outright: a run that is killed every minute cannot wait to be
    # sure. One early mishap costs little, as the estimate then grows with the time trained.
    between_failures = trained_seconds / failures if failures else _PRIOR_SECONDS + trained_seconds
    return max(math.sqrt(2 * save_seconds * between_failures), 2 * save_seconds)


class Pace:
    def __init__(self, options: Options) -> None:
        self._options = options
        self.failures = 0
        self.trained_seconds = 0.0
        self._saved_at = time.monotonic()
        self.due_step = self.permanent_step = math.inf

    def restart(self, step: int) -> None:
        """Count from a checkpoint that was just saved or loaded."""
        now = time.monotonic()
        self.trained_seconds += now - self._saved_at
        self._saved_at = now
        self.due_step = _next_multiple(step, self._options.cadence.steps)
        self.permanent_step = _next_multiple(step, self._options.keep_every)

    def due_time(self, saver: Saver) -> float:
        """On the monotonic clock."""
        cadence = self._options.cadence
        if cadence.auto:
            if saver.busy:
                return math.inf  # its cost is not known yet, and another would only wait for it
            # With no save measured yet, take one soon.
            cost = saver.last.seconds if saver.last else 0.01
            return self._saved_at + young_daly(cost, self.trained_seconds, self.failures)
        return self._saved_at + (cadence.seconds or math.inf)


def _next_multiple(step: int, every: int | None) -> float:
    return math.inf if every is None else (step // every + 1) * every
