"""Why a start must end before its run does: a signal, the time limit or `surefoot stop`."""

import math
import time

from surefoot.run.inbox import Inbox
from surefoot.run.requests import TIME_LIMIT_STATUS
from surefoot.run.signals import Signals


class Stopping(Signals):
    def __init__(self, inbox: Inbox, max_seconds: float | None, earlier_seconds: float) -> None:
        """`earlier_seconds` of the limit went to this job's earlier starts."""
        super().__init__()
        self.put_off_status = 0
        """The exit status, while a strict stop takes one more step for its record alone."""
        self._inbox = inbox
        self._deadline = time.monotonic() - earlier_seconds + (max_seconds or math.inf)

    def status(self) -> int:
        """Not 0 once a reason to stop has come to this process."""
        if self.number:
            return 128 + self.number
        stops = self._inbox.wants_stop or time.monotonic() >= self._deadline
        return TIME_LIMIT_STATUS if stops else 0

    def put_off(self, status: int) -> None:
        self.put_off_status = status

    def reason(self, status: int) -> str:
        if self._inbox.wants_stop:
            return "surefoot stop"
        return "time limit" if status == TIME_LIMIT_STATUS else f"signal {status - 128}"
