"""Requests to stop from outside the process, and the watchdog that ends a hung one."""

import faulthandler
import os
import signal
import threading
from types import FrameType
from typing import Any

from surefoot.group import Group

_NAMES = ("SIGTERM", "SIGINT", "SIGUSR1")


class Signals:
    """Notes a signal for the loop to act on when its step is done."""

    def __init__(self) -> None:
        self.number = 0
        self._interrupted = False
        self._previous: dict[int, Any] = {}

    def install(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        self._pid = os.getpid()
        for name in _NAMES:
            if number := getattr(signal, name, None):
                self._previous[number] = signal.signal(number, self._note)

    def uninstall(self) -> None:
        while self._previous:
            number, handler = self._previous.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:
            # A child that the user's code forked has no loop to stop, and must stay killable.
            self.uninstall()
            signal.raise_signal(number)
            return
        if number == signal.SIGINT:
            if self._interrupted:
                raise KeyboardInterrupt
            self._interrupted = True
            os.write(2, b"\nSaving after this step. Press Ctrl-C again to stop at once.\n")
        self.number = self.number or number


class Watchdog:
    """Prints every thread's stack and exits with status 1, unless it is fed in time.

    It is a C thread, so it also ends a step that hangs while holding the interpreter's lock.
    """

    def __init__(self, seconds: float | None, group: Group) -> None:
        self._seconds, self._group = seconds, group

    def feed(self, slack_seconds: float) -> None:
        if self._seconds is not None:
            # The group goes first, as it can tell the process that hangs from those that wait.
            slack_seconds += self._group.wait_at_most(self._seconds)
            faulthandler.dump_traceback_later(self._seconds + slack_seconds, file=2, exit=True)

    def stop(self) -> None:
        if self._seconds is not None:
            self._group.wait_at_most(None)
            faulthandler.cancel_dump_traceback_later()
