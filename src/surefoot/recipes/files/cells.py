"""Cuts delimited text into cells. A quote that does not close a cell is text."""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from copy import copy
from itertools import chain, tee

from surefoot.recipes.files.decode import LONGEST_LINE, raw_lines

Record = tuple[int, list[str]]
"""The line on which a record starts, and its cells."""


def records(text: str | Iterable[str], delimiter: str, *, strip: bool = True) -> Iterator[Record]:
    """The records of a text, or of its lines, that are not blank. `" "` cuts at any white space."""
    # The limit on a cell's size holds for the whole process, so it is never lowered.
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
    (source,) = tee(raw_lines(text) if isinstance(text, str) else text, 1)  # a copy can look ahead
    taken = 0
    for number, line in enumerate(source, 1):
        if number > taken:
            cells = _cells(line, source, delimiter)
            taken = number + (joined := "".join(cells)).count("\n")
            if joined and not joined.isspace():
                yield number, [cell.strip() for cell in cells] if strip else cells


def _cells(first: str, following: Iterator[str], delimiter: str) -> list[str]:
    """The record that starts on the line `first`. It leaves `following` where it is."""
    # As written; then without padding after a quoted cell; then with backslash escapes too.
    for attempt in range(3 if '"' in first else 0):
        lines: Iterator[str] = chain([first], copy(following))
        if attempt > 0:
            lines = (re.sub(rf'" +(?={re.escape(delimiter)}|$)', '"', line) for line in lines)
        if attempt > 1:
            lines = (re.sub(r'\\(\\)|\\(")', r"\1\2\2", line) for line in lines)
        with suppress(csv.Error):
            # Unless it is strict, a reader swallows the rows that follow a stray opening quote.
            cells = next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True))
            # Many TSV files quote nothing, so two stray quotes must not join the rows between them.
            if delimiter != "\t" or not any("\t" in cell and "\n" in cell for cell in cells):
                return cells
    line = " ".join(first.split()) if delimiter == " " else first
    return next(csv.reader([line], delimiter=delimiter, quoting=csv.QUOTE_NONE))
