"""Every operation that the run folder makes on a file system.

Callers write `disk.rename(...)` and never import these names, so a test can replace each function
to fail it, to kill the process at it, or to record what a power cut would undo.
"""

import contextlib
import errno
import fcntl
import os
from collections.abc import Sequence

Bytes = bytes | bytearray | memoryview

UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOLCK}


def create(path: str) -> int:
    """Open a new file. It never reuses an old one, which a checkpoint may share by hard link."""
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)


def open_to_append(path: str) -> int:
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)


def open_to_read(path: str) -> int:
    # Without O_NONBLOCK, a pipe in a file's place would hang the reader.
    return os.open(path, os.O_RDONLY | os.O_NONBLOCK)


def read(fd: int, offset: int, out: memoryview) -> int:
    return os.preadv(fd, [out], offset)


def write(fd: int, buffers: Sequence[Bytes]) -> int:
    """Write some of the buffers' bytes, and return how many."""
    return os.writev(fd, buffers)


def start_writeback(fd: int, offset: int, size: int) -> None:
    """Have the disk start on these bytes now, instead of idling until the fsync."""
    if hasattr(os, "posix_fadvise"):
        with contextlib.suppress(OSError):
            os.posix_fadvise(fd, offset, size, os.POSIX_FADV_DONTNEED)


def truncate(fd: int, size: int) -> None:
    os.ftruncate(fd, size)


def fsync(fd: int) -> None:
    _flush(fd)


def _flush(fd: int) -> None:
    # On macOS, fsync leaves the bytes in the drive's cache, and this call does not.
    if full := getattr(fcntl, "F_FULLFSYNC", None):
        try:
            fcntl.fcntl(fd, full)
            return
        except OSError as error:
            if error.errno not in {errno.ENOTTY, *UNSUPPORTED}:
                raise
    os.fsync(fd)


def close(fd: int) -> None:
    os.close(fd)


def fsync_dir(path: str) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        _flush(fd)
    except OSError as error:
        if error.errno not in UNSUPPORTED:  # some network and FUSE file systems have no such call
            raise
    finally:
        os.close(fd)


def listdir(path: str) -> list[str]:
    return os.listdir(path)


def stat(path: str) -> os.stat_result:
    return os.stat(path)


def mkdir(path: str) -> None:
    os.mkdir(path)


def rename(source: str, target: str) -> None:
    os.replace(source, target)


def link(source: str, target: str) -> None:
    os.link(source, target)


def unlink(path: str) -> None:
    os.unlink(path)


def rmdir(path: str) -> None:
    os.rmdir(path)


def lock(fd: int, *, shared: bool = False) -> None:
    """Lock an open file until it is closed, or raise BlockingIOError."""
    fcntl.flock(fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)


def free_bytes(path: str) -> int | None:
    usage = os.statvfs(path)
    # FUSE mounts often report a size of zero, which means that they do not know.
    return usage.f_bavail * usage.f_frsize if usage.f_blocks else None
