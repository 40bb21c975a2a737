"""The supervisor's locks on the folders of its script's runs, which last across restarts.

A URL is held by a process of its own, as the script may have set the store's address or
credentials in its environment.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import wait

from surefoot.errors import SurefootError
from surefoot.launch.endings import STOP_SIGNALS
from surefoot.launch.output import say
from surefoot.lifetime import ask_kernel
from surefoot.storage import ownership
from surefoot.storage.locations import open_store
from surefoot.storage.lock import Lock

_LEAVING_SECONDS = 15.0


class Holds:
    def __init__(self, job: str) -> None:
        self._job = job
        self._releases: dict[str, Callable[[], object]] = {}
        self._keepers: dict[str, subprocess.Popen[bytes]] = {}

    def take(self, location: str, environment: dict[str, str] | None) -> None:
        """A URL comes with the environment in which to open it."""
        if location in self._releases:
            return
        if environment is None:
            if lock := _acquired(location, self._job):
                self._releases[location] = lock.release
            return
        self._await_keeper(location)
        keeper = self._keepers[location] = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            bufsize=0,
            env=environment,
            start_new_session=True,
        )
        self._releases[location] = partial(_dismiss, keeper)
        assert keeper.stdin is not None
        with contextlib.suppress(OSError):  # not as an argument, as a URL may hold a password
            keeper.stdin.write(json.dumps([location, self._job]).encode() + b"\n")

    def release(self, location: str) -> None:
        self._releases.pop(location, bool)()

    def close(self) -> None:
        for location in list(self._releases):
            self.release(location)
        for location in list(self._keepers):
            self._await_keeper(location)

    def _await_keeper(self, location: str) -> None:
        if keeper := self._keepers.pop(location, None):
            with contextlib.suppress(subprocess.TimeoutExpired):
                keeper.wait(_LEAVING_SECONDS)
            keeper.kill()
            keeper.wait()


def _dismiss(keeper: subprocess.Popen[bytes]) -> None:
    assert keeper.stdin is not None
    keeper.stdin.close()


def _acquired(location: str, job: str) -> Lock | None:
    try:
        store = open_store(location)
        if not ownership.holds_run(store, store.names()):
            return None  # it is gone, or only the script knows how to reach it
        lock = Lock(store, job)
        lock.acquire()
    except (SurefootError, OSError) as error:
        say(str(SurefootError(f"{location} is not locked between restarts: {error}")))
        return None
    return lock


def _keep() -> None:
    """Hold a URL until the supervisor closes this process's input."""
    ask_kernel()
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    location, job = json.loads(sys.stdin.readline())
    if not wait([sys.stdin.fileno()], 0) and (lock := _acquired(location, job)):
        os.read(sys.stdin.fileno(), 1)
        lock.release()


if __name__ == "__main__":
    _keep()
