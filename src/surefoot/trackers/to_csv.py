"""metrics.csv: a row for each step, a column for each key."""

import csv
import io
import os
from collections.abc import Iterable
from pathlib import Path

from surefoot.trackers.sink import Ending, Line, Order


class Writer:
    """Writes the table afresh at each start, and again when a new column appears."""

    def __init__(self, order: Order) -> None:
        self._final = Path(order.options.get("path") or Path(order.home, "metrics.csv"))
        self._final.parent.mkdir(parents=True, exist_ok=True)
        self._begin(self._final)

    def _begin(self, path: Path) -> None:
        self._path = path
        self._keys: dict[str, None] = {}
        self._last: dict[int, dict[str, float | None]] = {}
        self._last_bytes = 0
        self._header_bytes = len(self._header())

    def resume(self, history: Iterable[list[Line]]) -> None:
        # Built beside the old table, so that a reader never finds it half done.
        self._begin(_beside(self._final))
        self._path.write_bytes(self._header())
        for lines in history:
            self.write(lines)
        self._path = self._path.replace(self._final)

    def write(self, lines: list[Line]) -> None:
        # The last step may get another line, such as its evaluation: its row is written again.
        rows = dict(self._last)
        for step, values in lines:
            rows[step] = rows.get(step, {}) | values
        known = len(self._keys)
        for values in rows.values():
            self._keys.update(dict.fromkeys(values))
        if len(self._keys) > known:
            self._widen(len(self._keys) - known)
        encoded = [self._row(step, values) for step, values in rows.items()]
        with self._path.open("r+b") as file:
            file.seek(-self._last_bytes, os.SEEK_END)
            file.writelines(encoded)
            file.truncate()
        self._last, self._last_bytes = dict([rows.popitem()]), len(encoded[-1])

    def close(self, ending: Ending) -> None:
        """Every write is complete, so there is nothing to flush."""

    def _widen(self, columns: int) -> None:
        header, wider = self._header(), _beside(self._path)
        with self._path.open("rb") as old, wider.open("wb") as new:
            old.seek(self._header_bytes)
            new.write(header)
            new.writelines(row[:-1] + b"," * columns + b"\n" for row in old)
        wider.replace(self._path)
        self._header_bytes = len(header)
        self._last_bytes += columns if self._last else 0

    def _header(self) -> bytes:
        text = io.StringIO()
        # With its default line ending, the writer quotes names that hold either \r or \n.
        csv.writer(text).writerow(["step", *map(_as_text, self._keys)])
        return text.getvalue().removesuffix("\r\n").encode(errors="backslashreplace") + b"\n"

    def _row(self, step: int, values: dict[str, float | None]) -> bytes:
        cells = (_cell(values[key]) if key in values else "" for key in self._keys)
        return ",".join([str(step), *cells]).encode() + b"\n"


def _cell(value: float | None) -> str:
    return "nan" if value is None else str(int(value) if isinstance(value, bool) else value)


def _as_text(key: str) -> str:
    """Put an apostrophe before a name that a spreadsheet would run as a formula."""
    # Names that start with an apostrophe get one too, so that no two names become the same.
    return f"'{key}" if key.lstrip().startswith(("=", "+", "-", "@", "'")) else key


def _beside(path: Path) -> Path:
    return path.with_name(f"{path.name}.tmp")
