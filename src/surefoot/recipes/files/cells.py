"""Cuts delimited text into cells. A quote that does not close a cell is text."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress

from surefoot.recipes.files.decode import LINE

Record = tuple[int, list[str]]
"""The line on which a record starts, and its cells."""


def records(text: str, delimiter: str) -> Iterator[Record]:
    """The records that are not blank, with stripped cells. `" "` cuts at runs of white space."""
    # The limit on a cell's size holds for the whole process, so it is never lowered.
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    taken = 0
    for number, line in enumerate(LINE.finditer(text), 1):
        if number > taken:
            cells = _cells(line, delimiter)
            taken = number + "".join(cells).count("\n")
            if any(cells := [cell.strip() for cell in cells]):
                yield number, cells


def _cells(first: re.Match[str], delimiter: str) -> list[str]:
    """The record that starts on the line `first`."""
    # As written; then without padding after a quoted cell; then with backslash escapes too.
    for attempt in range(3 if '"' in first[0] else 0):
        lines = (line[0] for line in LINE.finditer(first.string, first.start()))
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
    line = " ".join(first[0].split()) if delimiter == " " else first[0]
    return next(csv.reader([line], delimiter=delimiter, quoting=csv.QUOTE_NONE))
