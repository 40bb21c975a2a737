"""One flag from each process of one machine, through shared memory.

`Run` must know at every step whether any process wants to stop or save. Asking through gloo takes
as long as summing a small model's gradients.
"""

import contextlib
import mmap
import os
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

_FOLDER = "/dev/shm"
_YIELD_SECONDS = _LONGEST_SLEEP_SECONDS = 0.001
_ROLL_CALL_SECONDS = 0.25


class Board:
    """Each process writes one byte a call: the call's number, and its flag in the lowest bit.

    Calls use two rows in turn, as a process can be one call ahead of another's reading.
    """

    def __init__(self, fd: int, rank: int, size: int) -> None:
        self.calls = 0
        self._fd, self._rank, self._size = fd, rank, size
        self._memory = mmap.mmap(fd, 2 * size)
        # The system drops this lock when the process ends, and a forked worker does not hold it.
        if not self._lock(rank):
            raise OSError("The board cannot be locked.")

    @classmethod
    def open(cls, rank: int, size: int, gather: Callable[[Any], list[Any]]) -> "Board | None":
        """The same on every process: None unless they all share memory."""
        path = gather(f"{_FOLDER}/surefoot-{os.urandom(16).hex()}")[0]
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                if rank == 0:
                    first = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
                    stack.callback(os.unlink, path)
                    with open(first, "wb") as file:
                        file.write(bytes(2 * size))
            gather(None)
            board = fd = None
            with contextlib.suppress(OSError, ValueError):
                fd = os.open(path, os.O_RDWR)
                board = cls(fd, rank, size)
            if all(gather(board is not None)):
                return board
        if fd is not None:
            os.close(fd)
        return None

    def post(self, flag: bool) -> None:
        self.calls += 1
        self._memory[self.calls % 2 * self._size + self._rank] = self.calls % 128 * 2 + bool(flag)

    def read(self) -> bool | None:
        """Whether any flag is set, or None if a process has not yet posted."""
        first, mark = self.calls % 2 * self._size, self.calls % 128 * 2
        row = self._memory[first : first + self._size]
        raised = row.count(mark + 1)
        return raised > 0 if raised + row.count(mark) == self._size else None

    def wait(self) -> bool:
        began = called = time.monotonic()
        while (found := self.read()) is None:
            now = time.monotonic()
            if now - called >= _ROLL_CALL_SECONDS:
                called = now
                ended = any(self._lock(r, test=True) for r in range(self._size) if r != self._rank)
                if ended and self.read() is None:
                    raise dist.DistError("Another process of this job has ended.")
            # Never a bare spin: the process that is late may need this core.
            if now - began < _YIELD_SECONDS:
                os.sched_yield()
            else:
                time.sleep(min((now - began) / 16, _LONGEST_SLEEP_SECONDS))
        return found

    def close(self) -> None:
        """The others now see this process as ended."""
        if not self._memory.closed:
            self._memory.close()
            os.close(self._fd)

    def _lock(self, rank: int, *, test: bool = False) -> bool:
        """Take a process's lock, or only see that it is free."""
        os.lseek(self._fd, rank, os.SEEK_SET)
        try:
            os.lockf(self._fd, os.F_TEST if test else os.F_TLOCK, 1)
        except OSError:
            return False
        return True
