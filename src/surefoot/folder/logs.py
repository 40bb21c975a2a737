"""metrics.jsonl and events.jsonl: one JSON object a line, appended and never rewritten."""

import contextlib
import json
import logging
import math
import os
import threading
import time
from collections.abc import Iterator
from typing import Any

from surefoot.storage import disk
from surefoot.storage.content import Invalid
from surefoot.storage.local import FileSource, make_folder, write_all
from surefoot.storage.segments import Joined, Segments
from surefoot.storage.store import MISSING, Source, Store, explained, failure

log = logging.getLogger("surefoot")

_BLOCK_BYTES = 1 << 16
_encoder = json.JSONEncoder(allow_nan=False, default=str)
_decoder = json.JSONDecoder(parse_constant=lambda name: None)


class _Log:
    """For an object store, lines go to a temporary local file, whose end `sync` uploads."""

    def __init__(self, store: Store, name: str) -> None:
        self._store = store
        self._name = name
        self._where = store.path(name)
        self._fd: int | None = None
        self._whole = False  # open, and ending at the end of a line
        self._changed = False
        self._name_synced = False
        self._lock = threading.RLock()
        self._segments: Segments | None = None
        self._spool: str | None = None  # set only where the local file has to keep its name

    @property
    def path(self) -> str:
        """A local file that holds the whole log until `close`, for another process to follow."""
        with explained("open", self._where):
            fd = self._open()
        if self._store.local_path:
            return self._where
        return self._spool or f"/proc/{os.getpid()}/fd/{fd}"

    def read(self) -> Iterator[dict[str, Any]]:
        """Every record, oldest first. Torn and damaged lines are passed over."""
        unreadable = 0
        # Invalid: a live run cut the file meanwhile.
        with explained("read", self._where), contextlib.suppress(*MISSING, Invalid):
            with self.source() as source:
                rest = b""
                for chunk in source.chunks():
                    *lines, rest = (rest + chunk).split(b"\n")
                    for line in lines:
                        if record := _parse(line):
                            yield record
                        elif line.strip():
                            unreadable += 1
            if record := _parse(rest):
                yield record
        self._warn(unreadable, "passed over")

    def mend(self) -> None:
        """Drop a torn last line now, in case nothing is appended. An upload is never torn."""
        if self._store.local_path and self._name in self._store.names():
            self._open()

    def sync(self, *, whole: bool = False) -> None:
        """Make every line so far durable. Other threads may append meanwhile.

        With `whole`, an object store is left with the log in one file.
        """
        with self._lock, explained("write", self._where):
            scattered = self._segments is not None and self._segments.scattered
            if self._fd is None or not (self._changed or (whole and scattered)):
                return
            self._changed = False
            try:
                self._persist(self._fd, whole)
            except BaseException:
                self._changed = True
                raise

    def close(self) -> None:
        with self._lock:
            if self._fd is not None:
                fd, self._fd = self._fd, None
                self._whole = self._name_synced = False
                self._segments = None
                with contextlib.suppress(OSError):
                    os.close(fd)
                    if self._spool:
                        os.unlink(self._spool)

    def delete(self) -> None:
        self.close()
        if self._store.local_path:
            self._store.delete(self._name)
        else:
            Segments(self._store, self._name).delete()

    def _persist(self, fd: int, whole: bool) -> None:
        if self._segments:
            with self.source() as source:
                self._segments.upload(source, whole=whole)
            return
        disk.fsync(fd)
        if not self._name_synced:
            disk.fsync_dir(self._store.root)
            self._name_synced = True

    def _append(self, line: bytes) -> None:
        try:
            write_all(self._fd if self._whole and self._fd is not None else self._open(), [line])
        except OSError as error:
            self._whole = False
            raise failure("write", self._where, error) from error
        self._changed = True

    def _open(self) -> int:
        with self._lock:
            if self._fd is None:
                self._fd = self._open_file() if self._store.local_path else self._download()
                self._changed = self._store.local_path is not None
            if not self._whole:
                self._end_line(self._fd)
                self._whole = True
            return self._fd

    def _open_file(self) -> int:
        make_folder(self._store.root)
        return disk.open_to_append(self._where)

    def _download(self) -> int:
        import tempfile

        handle, path = tempfile.mkstemp(prefix="surefoot-")
        try:
            fd = disk.open_to_append(path)
        finally:
            os.close(handle)
            if os.path.isdir("/proc/self/fd"):
                os.unlink(path)  # so that a kill leaves nothing on the local disk
            else:
                self._spool = path
        try:
            self._segments = Segments(self._store, self._name)
            for chunk in Joined(self._store, self._name, self._segments).chunks():
                write_all(fd, [chunk])
        except BaseException:
            os.close(fd)
            raise
        return fd

    def _end_line(self, fd: int) -> None:
        """End the file at the end of a line, so that the next one is not glued to a torn one."""
        with self.source() as source:
            offset, line = next(_lines_backwards(source))
        if _parse(line):
            write_all(fd, [b"\n"])
        elif line:
            self._truncate(fd, offset)

    def _truncate(self, fd: int, size: int) -> None:
        disk.truncate(fd, size)
        if self._segments:
            self._segments.cut(size)

    def _warn(self, lines: int, fate: str) -> None:
        if lines:
            message = '%s: %s %d line(s) that are not JSON objects with a whole "step".'
            log.warning(message, self._where, fate, lines)

    def source(self) -> Source:
        """The log's bytes as they are now."""
        if self._fd is not None:
            return FileSource(os.dup(self._fd))
        if self._store.local_path:
            return self._store.open(self._name)
        return Joined(self._store, self._name)


class MetricsLog(_Log):
    """Steps never decrease in the file. One step may have several lines, with different keys."""

    def append(self, step: int, values: dict[str, Any]) -> None:
        self._append(_encode({"step": step, **values} | {"step": step}))

    def rewind(self, step: int) -> list[dict[str, Any]]:
        """Cut the lines after `step`, and return them oldest first. Reads only those lines."""
        with self._lock, explained("write", self._where):
            fd = self._open()
            cut, unreadable = [], 0
            with self.source() as source:
                end = 0
                for offset, line in _lines_backwards(source):
                    if record := _parse(line):
                        if record["step"] <= step:
                            end = offset + len(line) + 1
                            break
                        cut.append(record)
                    elif line.strip():
                        unreadable += 1
            self._warn(unreadable, "dropped")
            if end < source.size:
                self._truncate(fd, end)
                self._changed = True
                if self._store.local_path:
                    disk.fsync(fd)  # or a power cut could mix the cut lines with their successors
            return cut[::-1]

    def tail(self) -> dict[str, Any]:
        """The lines of the last step, merged. Empty if there is none."""
        merged: dict[str, Any] = {}
        with (
            explained("read", self._where),
            contextlib.suppress(*MISSING, Invalid),
            self.source() as source,
        ):
            for _, line in _lines_backwards(source):
                if record := _parse(line):
                    if merged and record["step"] != merged["step"]:
                        break
                    merged = record | merged
        return merged


class EventLog(_Log):
    """What happened to the run, in order of time. It is never cut."""

    def append(self, step: int, event: str, **fields: Any) -> None:
        record = {"step": step, "event": event, "time": round(time.time(), 3), **fields}
        self._append(_encode(record))


def _encode(record: dict[str, Any]) -> bytes:
    try:
        text = _encoder.encode(record)
    except ValueError:
        text = _encoder.encode(without_non_finite(record))
    return (text + "\n").encode()


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        record = _decoder.decode(line.decode().removeprefix("\ufeff"))
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) and type(record.get("step")) is int else None


def _lines_backwards(source: Source) -> Iterator[tuple[int, bytes]]:
    """Each line and its offset, starting with what follows the last newline, even if nothing."""
    position, rest = source.size, b""
    while position:
        size = min(position, max(_BLOCK_BYTES, len(rest)))
        position -= size
        block = source.read(position, size) + rest
        end = position + len(block)
        rest, *lines = block.split(b"\n")
        for line in reversed(lines):
            yield end - len(line), line
            end -= len(line) + 1
    yield 0, rest


def without_non_finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_non_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
