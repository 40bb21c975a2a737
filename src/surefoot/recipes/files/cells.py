"""Cuts delimited text into cells.

The csv module has a process-wide limit on a cell's size, and after a stray opening quote it
either fails or swallows the rows that follow. Here a quote that does not close a cell is text.
"""

import re
from collections.abc import Iterator

Record = tuple[int, list[str]]
"""The line on which a record starts, and its cells."""


def records(text: str, delimiter: str) -> Iterator[Record]:
    """The records that are not blank, with stripped cells. `" "` cuts at runs of white space."""
    cell = _cell_pattern(delimiter)
    start, line = 0, 1
    while start < len(text):
        end = text.find("\n", start)
        end = len(text) if end < 0 else end
        if text.find('"', start, end) < 0:
            cells = text[start:end].split(None if delimiter == " " else delimiter)
        else:
            cells, end = _quoted_record(text, start, cell)
        cells = [value.strip() for value in cells]
        if any(cells):
            yield line, cells
        line += 1 + text.count("\n", start, end)
        start = end + 1


def _cell_pattern(delimiter: str) -> re.Pattern[str]:
    mark = re.escape(delimiter)
    # Many TSV files quote nothing, so two stray quotes must not join the rows between them.
    inside = r'(?:[^"\t]++|"")*+|(?:[^"\n]++|"")*+' if delimiter == "\t" else r'(?:[^"]++|"")*+'
    return re.compile(
        rf' *+(?:"(?P<doubled>{inside})" *?|"(?P<escaped>(?:[^"\\\n]++|\\.)*+)" *?'
        rf"|(?P<bare>[^{mark}\n]*+))(?:(?P<more>{mark})|(?=\n)|\Z)"
    )


def _quoted_record(text: str, start: int, cell: re.Pattern[str]) -> tuple[list[str], int]:
    cells = []
    while True:
        match = cell.match(text, start)
        assert match  # A bare cell matches anything.
        if match["doubled"] is not None:
            cells.append(match["doubled"].replace('""', '"'))
        elif match["escaped"] is not None:
            cells.append(re.sub(r'\\(["\\])', r"\1", match["escaped"]))
        else:
            cells.append(match["bare"])
        start = match.end()
        if not match["more"]:
            return cells, start
