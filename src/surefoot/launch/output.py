"""A job's output, whose reader may leave and whose disk may fill. Neither ends the training."""

import errno
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

_NOBODY_READS = (errno.EPIPE, errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EBADF)


def say(message: str) -> None:
    print(f"surefoot: {message}", file=sys.stderr, flush=True)


def forgive_failed_writes() -> None:
    """Have this process and its forks drop what they cannot print."""
    # A closed stream's number would go to the next file that is opened, and so would its text.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    for name, number in (("stdout", 1), ("stderr", 2)):
        if getattr(sys, name) is None:
            setattr(sys, name, open(number, "w", closefd=False))  # noqa: SIM115
        # The stream itself must stay, as libraries have kept it.
        buffer = getattr(getattr(sys, name), "buffer", None)
        if (raw := getattr(buffer, "raw", buffer)) is not None:
            raw.write = partial(_write, raw.write)


def _write(write: Callable[[Any], int], data: Any) -> int:
    try:
        return write(data)
    except OSError as error:
        if error.errno not in _NOBODY_READS:
            raise
        return memoryview(data).nbytes
