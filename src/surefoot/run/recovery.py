"""A session's part in `surefoot run`: when to copy to memory, and the clocks that span restarts."""

import math
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from surefoot.checkpoint.manager import CheckpointManager
from surefoot.folder.folder import RunFolder
from surefoot.supervision import supervisor

_SHARE = 0.015
"""Of the time, for copying. Agreeing on each copy takes some more, and 2% is the limit."""


class CopySchedule:
    def __init__(self) -> None:
        self._seconds: deque[float] = deque(maxlen=3)
        self._ended = -math.inf

    def is_due(self, now: float) -> bool:
        # The least of a few: the first copy into each slot is slow, and so is any that the
        # system interrupts. Neither says what the next will cost.
        if len(self._seconds) < 3:
            return True
        return now >= self._ended + min(self._seconds) * (1 / _SHARE - 1)

    def copied(self, began: float, ended: float) -> None:
        self._seconds.append(ended - began)
        self._ended = ended


class Recovery:
    """With no supervisor, it never asks for anything."""

    def __init__(self, folder: RunFolder, checkpoints: CheckpointManager, *, decides: bool) -> None:
        self._supervisor, self._name = supervisor(), folder.store.root
        self._checkpoints, self._decides = checkpoints, decides
        self._schedule = CopySchedule()
        self._owed = 0
        self._told: int | None = None

    @property
    def earlier_seconds(self) -> float:
        """What earlier starts of this job have used of `max_time`."""
        return self._supervisor.earlier_seconds if self._supervisor else 0.0

    @property
    def saved_at(self) -> float | None:
        """When an earlier start of this job last saved. A job that is killed often must too."""
        return self._supervisor.saved_at.get(self._name) if self._supervisor else None

    def copy_is_due(self) -> bool:
        """Ask at every step."""
        self.report()
        if not (self._decides and self._checkpoints.copies):
            return False
        # A later copy would let a restart pass over a checkpoint that must exist.
        if self._checkpoints.committed_step < min(self._owed, self._checkpoints.saved_step):
            return False
        return self._schedule.is_due(time.monotonic())

    def owe(self, step: int) -> None:
        """Note a save that is more than due: the best, a permanent one, or one asked for."""
        self._owed = step

    @contextmanager
    def copying(self, step: int) -> Iterator[None]:
        assert self._supervisor is not None
        began = time.monotonic()
        yield
        self._supervisor.reached(self._name, step, durable=False)
        self._schedule.copied(began, time.monotonic())

    def report(self) -> None:
        """Tell the supervisor of a new checkpoint in the folder."""
        if self._supervisor and (step := self._checkpoints.committed_step) != self._told:
            self._supervisor.reached(self._name, step, durable=self._told is not None)
            self._told = step
