"""When to restart and when to end, decided from how the ranks exited."""

import signal
from collections.abc import Sequence
from dataclasses import dataclass

from surefoot.errors import TIME_LIMIT_STATUS

MOST_IDLE_RESTARTS = 3
"""How many restarts in a row may get no further than the start before."""
STOP_GRACE_SECONDS = 60.0
FAILURE_GRACE_SECONDS = 2.0
EXIT_GRACE_SECONDS = 60.0
"""How long a rank may take to exit after an exception. Python waits for ever for its threads."""
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)


@dataclass(frozen=True)
class Exit:
    """How one rank's process ended."""

    rank: int
    status: int
    """Negative for a signal."""
    time: float
    deliberate: bool = False
    """By `sys.exit` or by an error of surefoot's, which a restart would only repeat."""
    traceback: str = ""
    place: str = ""
    """The same whenever the same error comes from the same lines."""

    @property
    def is_stop(self) -> bool:
        return self.deliberate and (self.status == TIME_LIMIT_STATUS or self.status > 128)


@dataclass(frozen=True)
class Ending:
    """How one start of all the ranks ended."""

    status: int | None
    """The job's exit status, or None to restart it."""
    cause: str = ""
    traceback: str = ""
    place: str = ""
    failure: bool = False
    node: int = 0


def judge(exits: Sequence[Exit | None], received: int, now: float) -> Ending | None:
    """None while there is reason to wait. A rank that still runs has None for its exit."""
    failed = [each for each in exits if each and each.status]
    if not failed:
        return Ending(0) if all(exits) else None
    # The others have most likely failed because this one did.
    first = min(failed, key=lambda each: each.time)
    if not all(exits) and now < first.time + _grace_seconds(first, exits[0]):
        return None
    told = {"traceback": first.traceback, "place": first.place}
    if first.deliberate:
        return Ending(first.status, **told)  # type: ignore[arg-type]
    # Before a run starts and after it ends, a request to stop finds no handler.
    if number := received or (-first.status if -first.status in STOP_SIGNALS else 0):
        return Ending(128 + number, **told)  # type: ignore[arg-type]
    if first.status < 0:
        what = f"was ended by signal {-first.status} ({signal.strsignal(-first.status)})"
    else:
        what = "raised an exception" if first.place else f"exited with status {first.status}"
    return Ending(None, f"rank {first.rank} {what}", first.traceback, first.place, failure=True)


def _grace_seconds(first: Exit, speaker: Exit | None) -> float:
    """The others may still be closing logs, or saying what went wrong."""
    if first.status < 0:
        return 0.0
    if first.is_stop or (first.deliberate and speaker is None):
        return STOP_GRACE_SECONDS
    return FAILURE_GRACE_SECONDS


class Progress:
    """Whether the restarts are getting anywhere."""

    def __init__(self) -> None:
        self.saved_at: dict[str, float] = {}
        self._before: dict[str, int] = {}
        self._reached: dict[str, int] = {}
        self._furthest_before = self._furthest = (0, 0)
        self._idle_restarts = 0

    def note(self, folder: str, step: int, durable: bool, now: float, run: int = 0) -> None:
        """`run` counts the runs that the script has opened in this start."""
        if step:
            self._furthest = max(self._furthest, (run, step))
        self._reached[folder] = max(step, self._reached.get(folder, 0))
        if durable or folder not in self.saved_at:
            self.saved_at[folder] = now

    @property
    def _advanced(self) -> bool:
        # A new folder counts by its place in the script, which may make one at every start.
        known = any(self._reached[name] > step for name, step in self._before.items())
        return known or self._furthest > self._furthest_before

    @property
    def hopeless(self) -> bool:
        """Whether a failure now should end the job."""
        return not self._advanced and self._idle_restarts >= MOST_IDLE_RESTARTS

    def restart(self, *, failure: bool) -> None:
        self._idle_restarts = (0 if self._advanced else self._idle_restarts) + failure
        self._before, self._furthest_before = dict(self._reached), self._furthest
