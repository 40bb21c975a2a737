"""Rows that know where they came from, and the reports on those that cannot be used."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from surefoot.errors import SurefootError

log = logging.getLogger("surefoot")

_LISTED = 50
_NUMBERED = 1000


@dataclass(slots=True)
class Row:
    """One sample. `row[role]` is a str, a float for a number, or None if optional and absent.

    `line` is where it starts, from 1; it counts records (`unit`) in a file without lines.
    `problem` says why the row cannot be used. The readers never return such a row.
    """

    path: Path
    line: int
    values: dict[str, Any]
    problem: str | None = None
    unit: str = "line"

    def __getitem__(self, role: str) -> Any:
        return self.values[role]

    @property
    def where(self) -> str:
        """The place, for messages: `train.csv, line 3`."""
        return f"{self.path}, {self.unit} {self.line}"


Check = Callable[[Row], str | None]
"""Says what is wrong with a row, or returns None. It may add to or change `row.values`."""


def check_rows(
    rows: Iterable[Row], check: Check | None = None, *, skip_bad_rows: bool = False
) -> list[Row]:
    """The usable rows. Bad ones are reported together: as an error, or as a warning if skipped."""
    good: list[Row] = []
    bad: list[Row] = []
    for row in rows:
        if check and not row.problem:
            row.problem = check(row)
        (bad if row.problem else good).append(row)
    if not bad:
        return good
    count = f"{len(bad):,} of {len(good) + len(bad):,} rows"
    if not good:
        raise SurefootError(
            f"No row can be used ({count}):\n{_listing(bad[:10])}\n"
            "Check that this is the right file, and that the right columns are read."
        )
    if not skip_bad_rows:
        raise SurefootError(
            f"{count} cannot be used:\n{_listing(bad)}\n"
            "Fix them, or pass skip_bad_rows=true to leave them out."
        )
    log.warning("Skipping %s:\n%s", count, _listing(bad))
    return good


def _listing(bad: list[Row]) -> str:
    """The first rows with their reasons, and the later ones by number."""
    listing = [f"  {row.where}: {row.problem}" for row in bad[:_LISTED]]
    later: dict[str, list[int]] = {}
    for row in bad[_LISTED:]:
        later.setdefault(f"{row.path}, {row.unit}s", []).append(row.line)
    for place, numbers in later.items():
        more = f" and {len(numbers) - _NUMBERED:,} more" if len(numbers) > _NUMBERED else ""
        listing.append(f"  also {place} {', '.join(map(str, numbers[:_NUMBERED]))}{more}")
    return "\n".join(listing)


def named(rows: Iterable[Row]) -> str:
    """The files that rows came from, for a message."""
    paths = [str(path) for path in dict.fromkeys(row.path for row in rows)]
    return ", ".join(paths[:3]) + (", ..." if len(paths) > 3 else "") or "the data"


def shown(value: object) -> str:
    """A user's value, quoted and short enough for a message."""
    text = str(value)
    return repr(text if len(text) <= 40 else text[:37] + "...")


def report_truncation(
    lengths: Iterable[int], limit: int, *, unit: str = "tokens", where: str = "the data"
) -> int:
    """Warn of how many of the untruncated `lengths` exceed `limit`, and return that count."""
    total = over = longest = 0
    for length in lengths:
        total += 1
        over += length > limit
        longest = max(longest, length)
    if over:
        log.warning(
            f"{over:,} of {total:,} rows in {where} are longer than {limit:,} {unit} "
            f"and are truncated (the longest has {longest:,})."
        )
    return over
