"""Requests to a remote store: tried again when they fail, and made several at a time."""

import contextlib
import errno
import logging
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextvars import ContextVar
from typing import TypeVar

from surefoot.errors import SurefootError
from surefoot.storage.content import Invalid
from surefoot.storage.disk import Bytes
from surefoot.storage.store import MISSING

T = TypeVar("T")
R = TypeVar("R")
log = logging.getLogger("surefoot")

RETRY_SECONDS = 600.0
BRIEF_SECONDS = 10.0
PART_BYTES = 16 << 20
IN_FLIGHT = 8
_MAX_PARTS = 9000  # S3, like most stores, takes 10,000
_HOPELESS = ("NoCredentialsError", "PartialCredentialsError", "ParamValidationError")
_part_of_whole = ContextVar("part_of_whole", default=False)


class GaveUp(OSError):
    """A request failed for as long as it may be retried."""


def retry_seconds() -> float:
    text = os.environ.get("SUREFOOT_RETRY_SECONDS", str(RETRY_SECONDS))
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise SurefootError(f"SUREFOOT_RETRY_SECONDS is {text!r}. Set it to a number of seconds.")


def retry(
    action: Callable[[], T],
    where: str,
    *,
    briefly: Callable[[], bool],
    before_each: Callable[[], None] | None = None,
) -> T:
    """Repeat an action, which must be safe to repeat, until it works or time is up.

    `briefly` is asked at each failure, as the job may have begun to leave meanwhile.
    """
    if _part_of_whole.get():
        return action()
    longest, first_failure, pause = retry_seconds(), None, 0.1
    while True:
        try:
            if before_each:
                as_whole(before_each)
            return action()
        except (*MISSING, PermissionError, NotImplementedError, GaveUp, SurefootError, Invalid):
            raise
        except Exception as error:  # each backend has its own, few of them OSError
            cause = f"{type(error).__name__}: {error}"
            if type(error).__name__ in _HOPELESS:
                raise PermissionError(errno.EACCES, cause) from error
            patience = min(longest, BRIEF_SECONDS) if briefly() else longest
            if first_failure is None:
                # Not from the start of the action: an upload may take longer than the patience.
                first_failure = time.monotonic()
                log.warning("%s failed (%s). Trying for %g s.", where, cause, patience)
            waited = time.monotonic() - first_failure
            if waited >= patience:
                raise GaveUp(errno.EIO, f"{cause} (tried for {waited:.0f} s)") from error
            time.sleep(min(pause, patience - waited))
            pause = min(2 * pause, 10.0)


def as_whole(action: Callable[[], T]) -> T:
    """Run an action whose requests are not retried one by one."""
    before = _part_of_whole.set(True)
    try:
        return action()
    finally:
        _part_of_whole.reset(before)


def in_parallel(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Like `map`, with a few calls running at once. Items are drawn only as calls can start."""

    def call(item: T, future: Future[R]) -> None:
        try:
            future.set_result(function(item))
        except BaseException as error:
            future.set_exception(error)

    running: deque[Future[R]] = deque()
    for item in items:
        running.append(Future())
        # Not an executor, whose threads are joined at exit: Ctrl-C would wait out an outage.
        threading.Thread(target=call, args=(item, running[-1]), daemon=True).start()
        if len(running) == IN_FLIGHT:
            yield running.popleft().result()
    while running:
        yield running.popleft().result()


def part_bytes(size: int) -> int:
    """The size of each part of an upload."""
    return max(PART_BYTES, math.ceil(size / _MAX_PARTS))


def equal_parts(chunks: Iterable[Bytes], size: int) -> Iterator[bytes]:
    """The same bytes in parts of one size, but for the last."""
    views: list[memoryview] = []
    room = size
    for chunk in chunks:
        rest = memoryview(chunk)
        while len(rest) >= room:
            yield b"".join([*views, rest[:room]])
            views, rest, room = [], rest[room:], size
        views.append(rest)
        room -= len(rest)
    if room < size:
        yield b"".join(views)
