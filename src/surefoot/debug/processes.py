"""A command and everything that it starts, which can be killed as a power cut would."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from surefoot.errors import SurefootError

_GONE_SECONDS = 30


class Tree:
    """Runs in a session of its own, with its output in a file. Leaving the block kills it."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str], log: Path) -> None:
        with log.open("wb") as output:
            try:
                self._root = subprocess.Popen(
                    command,
                    env=env,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,
                )
            except OSError as error:
                raise SurefootError(
                    f"Cannot run {command[0]!r}: {error.strerror}. Give the program and each "
                    "argument as words of their own, as in: surefoot drill -- python train.py {}"
                ) from None

    def __enter__(self) -> "Tree":
        return self

    def __exit__(self, *error: object) -> None:
        self.kill()

    def poll(self) -> int | None:
        return self._root.poll()

    def wait(self) -> int:
        return self._root.wait()

    def kill(self) -> bool:
        """SIGKILL the whole tree. False if the command had already ended."""
        if self.poll() is not None:
            return False
        # torchrun's workers lead sessions of their own, so no one signal reaches them all. A
        # stopped process can neither start another, nor exit and leave its children untraceable.
        _send(-self._root.pid, signal.SIGSTOP)
        members = {self._root.pid}
        while found := {pid for pid, parent in _living() if parent in members} - members:
            for pid in found:
                _send(pid, signal.SIGSTOP)
            members |= found
        for pid in (-self._root.pid, *members):
            _send(pid, signal.SIGKILL)
        status = self._root.wait()
        # The next start needs their lock on the run folder.
        deadline = time.monotonic() + _GONE_SECONDS
        while members & {pid for pid, _ in _living()} and time.monotonic() < deadline:
            time.sleep(0.01)
        return status == -signal.SIGKILL


def _send(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def _living() -> list[tuple[int, int]]:
    """Each process that is not a zombie, with its parent."""
    found = (process.info for process in psutil.process_iter(["pid", "ppid", "status"]))
    return [(each["pid"], each["ppid"]) for each in found if each["status"] != psutil.STATUS_ZOMBIE]
