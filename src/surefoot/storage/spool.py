"""Local copies of a remote checkpoint's files, shared by the processes of one machine.

A checkpoint has one folder in the temporary directory. Its users hold a shared lock on it, and a
folder that nobody holds is deleted, so a kill leaves one only until the next use of any spool.
"""

import contextlib
import errno
import fcntl
import glob
import logging
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable

from surefoot.storage import disk
from surefoot.storage.local import FileSource, write_all
from surefoot.storage.store import Source

log = logging.getLogger("surefoot")


class Spool:
    """Holds the copies until `close`, or until it is collected."""

    def __init__(self, identity: str) -> None:
        """`identity` is a checksum of all that the files should hold, and of where they are."""
        self.identity = identity
        self._folder = _prefix() + identity
        self._leave: Callable[[], object] | None = None
        self._warned = False

    def open(self, file: str, size: int, remote: Callable[[], Source]) -> Source:
        """The copy, downloaded now unless some process has done so. With no room, the original."""
        path = f"{self._folder}/{file}"
        with contextlib.ExitStack() as stack:
            try:
                self._join()
                fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
                stack.callback(os.close, fd)
                fcntl.flock(fd, fcntl.LOCK_EX)  # waits for a process that is downloading it
                stack.callback(fcntl.flock, fd, fcntl.LOCK_UN)
            except OSError as error:
                self._warn(error)
                return remote()
            # A copy grows in order, so one of the right size is complete.
            if os.fstat(fd).st_size != size:
                original = remote()
                if original.size != size or not self._download(original, fd):
                    return original
                original.close()
            return FileSource(os.dup(fd))

    def forget(self, file: str) -> None:
        with contextlib.suppress(OSError):
            os.unlink(f"{self._folder}/{file}")

    def close(self) -> None:
        if self._leave:
            self._leave()

    def _download(self, original: Source, fd: int) -> bool:
        os.ftruncate(fd, 0)
        if (free := disk.free_bytes(self._folder)) is not None and free < original.size:
            self._warn(OSError(errno.ENOSPC, f"{original.size:,} bytes needed, {free:,} free"))
            return False
        for chunk in original.chunks():
            try:
                write_all(fd, [chunk])
            except OSError as error:
                os.ftruncate(fd, 0)
                self._warn(error)
                return False
        return True

    def _join(self) -> None:
        if self._leave is None:
            _sweep()
        while self._leave is None:
            with contextlib.suppress(FileExistsError):
                os.mkdir(self._folder, 0o700)
            # Another process may sweep it away before it is locked.
            with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as stack:
                fd = _open_own(self._folder)
                stack.callback(os.close, fd)
                fcntl.flock(fd, fcntl.LOCK_SH)
                if os.path.samestat(os.fstat(fd), os.stat(self._folder)):
                    self._leave = weakref.finalize(self, _leave, fd, os.getpid())
                    stack.pop_all()

    def _warn(self, error: OSError) -> None:
        if not self._warned:
            self._warned = True
            log.warning(
                "The checkpoint cannot be copied to %s (%s), so it is read from the store piece "
                "by piece, which is slow. Set TMPDIR to a local disk with room for it.",
                *(os.path.dirname(self._folder), error.strerror),
            )


def _prefix() -> str:
    return f"{tempfile.gettempdir()}/surefoot-spool-{os.getuid()}-"


def _open_own(folder: str) -> int:
    """The temporary directory is everyone's, and the name can be guessed."""
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    if os.fstat(fd).st_uid != os.getuid():
        os.close(fd)
        raise PermissionError(errno.EACCES, f"{folder} belongs to another user")
    return fd


def _leave(fd: int, pid: int) -> None:
    if pid == os.getpid():  # a fork shares the lock, and must not undo it
        fcntl.flock(fd, fcntl.LOCK_UN)
        _sweep()
    os.close(fd)


def _sweep() -> None:
    for folder in glob.glob(glob.escape(_prefix()) + "*"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            fd = _open_own(folder)
            stack.callback(os.close, fd)
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(fd), os.stat(folder)):
                shutil.rmtree(folder)
