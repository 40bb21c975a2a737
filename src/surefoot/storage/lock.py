"""One job a folder: an OS lock where the file system has them, else an expiring lease."""

import contextlib
import logging
import os
import re
import time

from surefoot.errors import SurefootError
from surefoot.storage import disk, lease, mounts
from surefoot.storage.layout import LEASE, LOCK
from surefoot.storage.lease import Lease, in_use
from surefoot.storage.local import make_folder
from surefoot.storage.ownership import replaced
from surefoot.storage.store import MISSING, Store

log = logging.getLogger("surefoot")

# `is_held` takes the lock for an instant, and a killed job takes a moment to let go of it.
GRACE_SECONDS = 1.0
# An NFSv4 server keeps the locks of a machine that died for its lease time, 90 seconds by default.
DEAD_NODE_SECONDS = 120.0

_OF_A_JOB = re.compile(f"(?:{re.escape(LOCK)}|{re.escape(LEASE)})-([0-9a-f]{{16}})")

_descriptors: set[int] = set()


def _close_in_child() -> None:
    """A forked data worker shares its parent's lock, and would keep it after the parent died."""
    while _descriptors:
        os.close(_descriptors.pop())


os.register_at_fork(after_in_child=_close_in_child)


class Lock:
    def __init__(self, store: Store, job: str | None = None) -> None:
        """A supervisor takes a lock in its `job`'s name, which keeps out all but that job."""
        self._store, self._job = store, job
        suffix = f"-{job}" if job else ""
        self._path = store.path(LOCK + suffix)
        self._lease = Lease(store, LEASE + suffix)
        self._fd: int | None = None
        self._pid: int | None = None

    @property
    def inherited(self) -> bool:
        """Whether this is a fork of the process that took the lock."""
        return self._pid not in (None, os.getpid())

    def acquire(self) -> None:
        choice = os.environ.get("SUREFOOT_LOCK", "auto")
        if choice not in ("auto", "lease"):
            raise SurefootError(f"SUREFOOT_LOCK is {choice!r}. Set it to 'auto' or 'lease'.")
        # These come first, so that a job's restart never finds its folder taken by a latecomer.
        for other in self._of_other_jobs():
            try:
                other.acquire()
            finally:
                other.release()
        self._pid = os.getpid()
        if self._store.local_path:
            if mounts.locks_stay_on_this_machine(self._store.root):
                choice = "lease"
            make_folder(self._store.root)
            self._take()
        if self._fd is None or choice == "lease":
            self._lease.acquire()
        else:
            self._lease.clear()  # of a job on a machine whose mount has no locks

    def check(self) -> None:
        """Raise if another job has taken the folder over, or could have."""
        if self._fd is not None and not self._is_current(self._fd):
            raise replaced(self._store.root)
        self._lease.check()

    def release(self) -> None:
        self._lease.release()
        self._pid = None
        if self._fd is not None:
            fd, self._fd = self._fd, None
            with contextlib.suppress(OSError):
                if self._is_current(fd):
                    disk.unlink(self._path)
            _close(fd)

    def is_held(self) -> bool:
        if (self._store.local_path and self._is_locked()) or self._lease.is_held():
            return True
        return any(other.is_held() for other in self._of_other_jobs())

    def _of_other_jobs(self) -> list["Lock"]:
        if self._job:
            return []
        jobs = {match[1] for match in map(_OF_A_JOB.fullmatch, self._store.names()) if match}
        # By the variable, so that what a script starts is part of its job too.
        return [Lock(self._store, job) for job in jobs - {os.environ.get("TORCHELASTIC_RUN_ID")}]

    def _take(self) -> None:
        began, waiting = time.monotonic(), False
        while True:
            fd = disk.open_to_append(self._path)
            _descriptors.add(fd)
            try:
                disk.lock(fd)
                # The last holder deletes the file as it leaves, perhaps after we opened it.
                if self._is_current(fd):
                    self._sign(fd)
                    self._fd = fd
                    return
            except (BlockingIOError, PermissionError):
                if (waited := time.monotonic() - began) > GRACE_SECONDS:
                    signature = os.pread(fd, 500, 0).decode(errors="replace").strip()
                    owner, _, machine = signature.partition("\n")
                    if waited > DEAD_NODE_SECONDS or not _may_be_dead(owner, machine, fd):
                        raise in_use(self._store, owner) from None
                    if not waiting:
                        waiting = True
                        log.warning(
                            "%s is locked by %s. Waiting up to %.0f s, in case that machine has "
                            "died and the file server still holds its lock.",
                            *(self._store.root, owner, DEAD_NODE_SECONDS),
                        )
            except OSError as error:
                if error.errno not in disk.UNSUPPORTED:
                    raise
                if not os.fstat(fd).st_size:
                    with contextlib.suppress(FileNotFoundError):
                        disk.unlink(self._path)
                return
            finally:
                if self._fd is None:
                    _close(fd)
            time.sleep(0.25 if waiting else 0.005)

    def _sign(self, fd: int) -> None:
        with contextlib.suppress(OSError):  # only for messages, and the disk may be full
            disk.truncate(fd, 0)
            owner = f"process {os.getpid()} on {os.uname().nodename}"
            disk.write(fd, [f"{owner}\n{lease.this_machine()}\n".encode()])

    def _is_current(self, fd: int) -> bool:
        try:
            return os.path.samestat(os.fstat(fd), disk.stat(self._path))
        except FileNotFoundError:
            return False

    def _is_locked(self) -> bool:
        try:
            fd = disk.open_to_read(self._path)
        except MISSING:
            return False
        _descriptors.add(fd)
        try:
            disk.lock(fd, shared=True)
        except (BlockingIOError, PermissionError):
            return True
        except OSError as error:
            if error.errno not in disk.UNSUPPORTED:
                raise
        finally:
            _close(fd)
        return False


def _may_be_dead(owner: str, machine: str, fd: int) -> bool:
    """Whether the lock's signature names a process that cannot be seen running here."""
    signed = re.fullmatch(r"process ([0-9]{1,9}) on ([\w.-]+)", owner)
    if not signed:
        return False
    # A pod that has moved keeps its host name, and its processes get their old ids.
    if machine and machine.split()[:2] != lease.this_machine().split()[:2]:
        return True
    if int(signed[1]) == os.getpid():
        return not any(os.path.sameopenfile(fd, other) for other in _descriptors - {fd})
    try:
        os.getpgid(int(signed[1]))
    except ProcessLookupError:
        return True
    return signed[2] != os.uname().nodename


def _close(fd: int) -> None:
    _descriptors.discard(fd)
    os.close(fd)
