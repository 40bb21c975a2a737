"""One of the processes that `--nproc` starts: the command itself, tied to its launcher's life."""

import ctypes
import os
import signal
import sys
import threading
import time

from surefoot.cli import main

GAVE_UP = 70
"""In place of status 1, when surefoot itself ended the run: a restart would only repeat that."""

_PR_SET_PDEATHSIG = 1


def _end_with(launcher: int) -> None:
    """torchrun gives each worker a session of its own, so nothing else would end this one."""

    def follow() -> None:
        while os.getppid() == launcher:
            time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGKILL)

    tied = sys.platform == "linux" and not ctypes.CDLL(None).prctl(
        _PR_SET_PDEATHSIG, signal.SIGKILL
    )
    if not tied or os.getppid() != launcher:
        threading.Thread(target=follow, daemon=True).start()


def _run() -> int:
    _end_with(int(os.environ.pop("SUREFOOT_LAUNCHER")))
    status = main()
    if status != 1:
        return status
    from surefoot.group import lost_a_process

    return 1 if lost_a_process() else GAVE_UP


if __name__ == "__main__":
    sys.exit(_run())
