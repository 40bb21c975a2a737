"""Ending a child process when its parent ends, even if the parent is killed."""

import ctypes
import os
import signal
import sys
import threading
from collections.abc import Sequence
from multiprocessing.connection import wait

_PR_SET_PDEATHSIG = 1
# Looked up now: between a fork and an exec, loading a library could wait for ever on a lock.
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None


def ask_kernel() -> None:
    """Have Linux kill this process when the *thread* that started it ends. It outlasts an exec."""
    if _prctl is not None:
        _prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))


def die_with_parent(
    parent: int, *, by_kernel: bool = True, group: bool = False, sentinels: Sequence[int] = ()
) -> None:
    """Kill this process, or its whole `group`, once `parent` is gone or a sentinel is readable.

    The kernel can end even a process that is stuck in native code. Pass `by_kernel=False` if the
    thread that started this process may end before its program does.
    """
    if by_kernel and not group:
        ask_kernel()

    def watch() -> None:
        while os.getppid() == parent and not wait(sentinels, 0.05):
            pass
        (os.killpg if group else os.kill)(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, name="surefoot-parent", daemon=True).start()
