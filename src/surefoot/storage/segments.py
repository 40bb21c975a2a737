"""A log in a store that cannot append: the file, and further segments named by their offsets.

`metrics.jsonl.4096` holds the bytes that follow the first 4,096. A reader starts at the file and
follows the sizes, so it passes over segments that a merge has replaced and not yet deleted.
"""

import math
from collections.abc import Iterator

from surefoot.storage.content import Invalid
from surefoot.storage.disk import Bytes
from surefoot.storage.store import CHUNK_BYTES, Source, Store

SMALL_BYTES = 4096  # a segment this small is cheaper to send again than to keep apart


class Segments:
    """One log as the store holds it."""

    def __init__(self, store: Store, name: str) -> None:
        self._store, self._name = store, name
        self._cut: float = math.inf
        self._list()

    def _list(self) -> None:
        stored = {
            offset: size
            for entry, size in self._store.sizes("").items()
            if (offset := self._offset(entry)) is not None
        }
        self._starts: list[int] = []
        self.size = 0
        while stored.get(self.size):
            self._starts.append(self.size)
            self.size += stored.pop(self.size)
        self._stale = set(stored) - {0}
        self._known = True

    @property
    def scattered(self) -> bool:
        return len(self._starts) > 1 or bool(self._stale)

    def spans(self) -> list[tuple[str, int, int]]:
        """Each segment's name, and the offsets in the log at which it starts and stops."""
        stops = [*self._starts[1:], self.size]
        return [(self._entry(a), a, b) for a, b in zip(self._starts, stops, strict=False)]

    def cut(self, size: int) -> None:
        """The next upload drops what follows this offset."""
        self._cut = min(self._cut, size)

    def upload(self, log: Source, *, whole: bool = False) -> None:
        """Make the store hold `log`, which differs only by a cut and by added bytes."""
        if not self._known:
            self._list()  # the last upload failed, and any of its requests may have landed
        self._known = False
        while self._starts and self._starts[-1] >= max(1, self._cut):
            self.size = self._starts.pop()
            self._stale.add(self.size)
        # These go first. A reader would take one for the sequel of a log that ends there.
        self._delete_stale()
        kept, start = list(self._starts), self.size
        if self._cut < start or (whole and len(kept) > 1):
            start = kept.pop()
        if start < log.size or start < self.size:
            # A segment absorbs those before it that are no larger. So there are only log(n) of
            # them, and each byte is sent about log(n) times.
            while kept and (whole or start - kept[-1] <= max(log.size - start, SMALL_BYTES)):
                start = kept.pop()
            self._store.replace(self._entry(start), lambda: _from(log, start), log.size - start)
            self._stale = set(self._starts) - {*kept, start}
            self._starts, self.size = [*kept, start] if log.size else [], log.size
            self._delete_stale()
        self._cut, self._known = math.inf, True

    def delete(self) -> None:
        for offset in sorted({0, *self._starts, *self._stale}, reverse=True):
            self._store.delete_file(self._entry(offset))

    def _delete_stale(self) -> None:
        for offset in sorted(self._stale, reverse=True):
            self._store.delete_file(self._entry(offset))
            self._stale.remove(offset)

    def _entry(self, offset: int) -> str:
        return f"{self._name}.{offset}" if offset else self._name

    def _offset(self, entry: str) -> int | None:
        digits = entry.removeprefix(self._name).removeprefix(".") or "0"
        named = digits.isdecimal() and len(digits) < 20 and entry == self._entry(int(digits))
        return int(digits) if named else None


def _from(log: Source, start: int) -> Iterator[Bytes]:
    for offset in range(start, log.size, CHUNK_BYTES):
        yield log.read(offset, min(CHUNK_BYTES, log.size - offset))


class Joined(Source):
    """The segments of a log as one file."""

    def __init__(self, store: Store, name: str, segments: Segments | None = None) -> None:
        self._store, self._name = store, name
        segments = segments or Segments(store, name)
        self._spans, self.size = segments.spans(), segments.size

    def read_into(self, offset: int, out: memoryview) -> None:
        while True:
            try:
                return self._read_into(offset, out)
            except FileNotFoundError:
                # A live run has merged segments. The bytes are the same, under another name.
                before, self._spans = self._spans, Segments(self._store, self._name).spans()
                if self._spans == before:
                    raise

    def _read_into(self, offset: int, out: memoryview) -> None:
        if offset + len(out) > (self._spans[-1][2] if self._spans else 0):
            raise Invalid("it ends too early")
        for entry, start, stop in self._spans:
            low, high = max(offset, start), min(offset + len(out), stop)
            if low < high:
                self._store.read_range(entry, low - start, out[low - offset : high - offset])

    def close(self) -> None:
        """No file stays open between reads."""
