"""Stand-ins for the run folder's file operations: one that fails, and one that loses power."""

import collections
import contextlib
import errno
import os
import re
import stat
import threading
from pathlib import Path

import pytest

from support.processes import die
from surefoot.storage import disk

CHANGES = (
    *("create", "open_to_append", "write", "truncate", "fsync", "close", "fsync_dir"),
    *("mkdir", "rename", "link", "unlink", "rmdir"),
)
READS = ("open_to_read", "read", "listdir", "stat")


class Watched:
    """While entered, numbers each operation on a folder and passes it to `intercept`.

    A point is (operation, path, how many such came before). Unlike a plain count, that names the
    same operation in every run, however the saving thread and the loop interleave.
    """

    def __init__(self, root, operations=CHANGES + READS):
        self.root = str(root)
        self.points = []
        self._operations = operations
        self._counts = collections.Counter()
        self._patch = pytest.MonkeyPatch()
        self._lock = threading.RLock()

    def __enter__(self):
        for name in self._operations:
            self._patch.setattr(disk, name, self._wrap(name, getattr(disk, name)))
        return self

    def __exit__(self, *error):
        self._patch.undo()

    def intercept(self, point, real, args):
        return real(*args)

    def _wrap(self, name, real):
        def call(*args):
            path = args[0] if isinstance(args[0], str) else os.readlink(f"/proc/self/fd/{args[0]}")
            path = re.sub(r"[0-9a-f]{12}\b", "*", os.path.relpath(path, self.root))
            with self._lock:
                point = (name, path, self._counts[name, path])
                self._counts[name, path] += 1
                self.points.append(point)
                return self.intercept(point, real, args)

        return call


class Failing(Watched):
    """Fails one operation with "kill", "ENOSPC" or "EIO". A write gets half of its bytes out."""

    def __init__(self, root, point, fault):
        super().__init__(root)
        self._point, self._fault = point, fault
        self.struck = False

    def intercept(self, point, real, args):
        if point != self._point:
            return real(*args)
        self.struck = True
        if point[0] == "write":
            data = b"".join(args[1])
            os.write(args[0], data[: len(data) // 2])
        elif point[0] == "close":
            real(*args)
        if self._fault == "kill":
            die()
        code = getattr(errno, self._fault)
        raise OSError(code, os.strerror(code))


class PowerCuts(Watched):
    """After each change, works out what a power cut could leave of an empty folder's contents.

    A file's bytes are safe once it is fsynced, and a name once its folder is. `images` maps each
    distinct outcome to the first point that can give it, and the most that `promised()` returned
    at any such point.
    """

    # Whether names, and bytes, that were never synced reach the disk all the same.
    LUCK = (
        ("none", "none"),
        ("all", "none"),
        ("all", "some"),
        ("deletions", "none"),
        ("additions", "none"),
    )

    def __init__(self, root, promised):
        super().__init__(root, CHANGES)
        self.images = {}
        self._promised = promised
        self._names = {}
        self._bytes = {}
        self._pinned = {}

    def __exit__(self, *error):
        self._record(("end", "", 0))
        for fd in self._pinned.values():
            os.close(fd)
        super().__exit__(*error)

    def intercept(self, point, real, args):
        self._record(point)
        if point[0] == "fsync":
            inode = self._pin(f"/proc/self/fd/{args[0]}")
            self._bytes[inode] = self._current_bytes(inode)
        elif point[0] == "fsync_dir":
            inode = self._pin(args[0])
            self._names[inode] = self._current_names(inode)
        else:
            return real(*args)

    def _record(self, point):
        for luck in self.LUCK:
            image = tuple(self._walk(self._pin(self.root), "", *luck))
            first, promised = self.images.get(image, ((point, luck), -1))
            self.images[image] = first, max(promised, self._promised())

    def _walk(self, inode, path, names_luck, bytes_luck):
        if not stat.S_ISDIR(os.fstat(self._pinned[inode]).st_mode):
            data = self._bytes.get(inode, b"")
            if bytes_luck == "some" and (now := self._current_bytes(inode)).startswith(data):
                # The new length was stored, with a hole in the new bytes.
                third = (len(now) - len(data)) // 3
                data = now[: len(data) + third] + bytes(third) + now[len(data) + 2 * third :]
            yield path, data
            return
        yield path, None
        safe, now = self._names.get(inode, {}), self._current_names(inode)
        names = {
            "none": safe,
            "all": now,
            "deletions": {name: found for name, found in safe.items() if name in now},
            "additions": safe | now,
        }[names_luck]
        for name, child in sorted(names.items()):
            if name != ".surefoot-lock":  # never read, and it would double the outcomes
                yield from self._walk(child, f"{path}/{name}", names_luck, bytes_luck)

    def _pin(self, path):
        """Hold a file open, so that it outlives its names and its number is not reused."""
        inode = os.stat(path).st_ino
        if inode not in self._pinned:
            self._pinned[inode] = os.open(path, os.O_RDONLY)
        return inode

    def _current_names(self, inode):
        path = f"/proc/self/fd/{self._pinned[inode]}"
        with contextlib.suppress(FileNotFoundError):
            return {name: self._pin(f"{path}/{name}") for name in os.listdir(path)}
        return {}

    def _current_bytes(self, inode):
        fd = self._pinned[inode]
        return os.pread(fd, os.fstat(fd).st_size, 0)


def restore_image(image, root):
    for path, data in image:
        target = Path(f"{root}{path}")
        target.mkdir() if data is None else target.write_bytes(data)
