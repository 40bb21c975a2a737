"""CSV, TSV and plain text: finding the delimiter and the header, then reading the rows."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import dropwhile, islice
from pathlib import Path

from surefoot.recipes.files.cells import Record, records
from surefoot.recipes.files.columns import Column, deciding, main_column, match_names, plain
from surefoot.recipes.files.decode import lines
from surefoot.recipes.files.headerless import match_content, starts_with_header, with_split
from surefoot.recipes.files.rows import Row, log

# In `AC;1,5` both marks cut every row alike, so the semicolon is tried before the comma.
_DELIMITERS = "\t;,| "
# Decoded text has no zero byte, so this cuts nothing but still takes quotes off.
_UNCUT = "\0"
_SAMPLE_ROWS = 200
_TITLE_ROWS = 30


@dataclass(frozen=True)
class Layout:
    """How a table is written. With no delimiter, each line is one text."""

    delimiter: str | None
    positions: dict[str, int]
    width: int = 1
    header: Record | None = None


def find_layout(path: Path, text: str, columns: Sequence[Column], *, prose: bool) -> Layout:
    """Work out a table's layout. In `prose` (a .txt file), a comma is just a comma."""
    layout = _by_sample(path, text, columns, prose)
    if layout.header is None or layout.delimiter is None:
        return layout
    (header_line, header), delimiter = layout.header, layout.delimiter

    def body() -> Iterator[list[str]]:
        return (
            row for line, row in records(text, delimiter) if line > header_line and row != header
        )

    first = dict(enumerate(next(body(), [])[: layout.width]))
    positions = with_split(
        layout.positions, columns, first, lambda i: (row[i] for row in body() if i < len(row))
    )
    return replace(layout, positions=positions)


def _by_sample(path: Path, text: str, columns: Sequence[Column], prose: bool) -> Layout:
    samples = {mark: list(islice(records(text, mark), _SAMPLE_ROWS)) for mark in _DELIMITERS}
    if layout := _by_names(path, samples, columns, prose):
        return layout
    one_text = sum(column.required for column in columns) <= 1
    for delimiter, sample in samples.items():
        if not sample or (one_text and delimiter not in ("\t" if prose else "\t;,|")):
            continue
        width, count = Counter(len(cells) for _, cells in sample).most_common(1)[0]
        if width > 1 and count > 0.7 * len(sample):
            return _by_content(path, delimiter, [r for r in sample if len(r[1]) == width], columns)
    return _one_column(path, text, columns, prose)


def _one_column(path: Path, text: str, columns: Sequence[Column], prose: bool) -> Layout:
    line, first = next(lines(text))
    words = plain(first).split("_")
    if not prose and len(words) <= 3 and words[-1] in main_column(columns).known_as:
        return Layout(_UNCUT, match_names(path, [first], columns), header=(line, [first]))
    return Layout(None if prose else _UNCUT, match_content(path, [[first]], columns))


def _by_names(
    path: Path, samples: dict[str, list[Record]], columns: Sequence[Column], prose: bool
) -> Layout | None:
    """The layout whose header holds the most wanted names, if any row can be a header."""
    best: tuple[tuple[int, bool, bool], str, int] | None = None
    for delimiter, sample in samples.items():
        for index, (_, cells) in enumerate(sample[:_TITLE_ROWS]):
            names = set(map(plain, cells))
            matched = sum(not names.isdisjoint(column.known_as) for column in deciding(columns))
            if not matched:
                continue
            below = [row for _, row in sample[index + 1 :]]
            fitting = sum(_fits(row, len(cells)) for row in below) >= 0.7 * len(below)
            if delimiter == " " and not (fitting and matched > 1 and index == 0):
                continue  # Or any sentence with the word "text" would be a header.
            if matched == 1 and not _stands_out(sample, index, fitting, prose):
                continue
            score = (matched, fitting, len(cells) > 1)
            if best is None or score > best[0]:
                best = (score, delimiter, index)
    if best is None:
        return None
    _, delimiter, index = best
    header = samples[delimiter][index]
    fields = header[1]
    below = [row for _, row in samples[delimiter][index + 1 :]]
    if len(below) > 2 and all(
        len(row) == len(fields) + 1 and row[0] == str(i) for i, row in enumerate(below, 1)
    ):
        fields = ["", *fields]  # R writes row numbers under no name at all.
    positions = match_names(path, fields, columns)
    if len(fields) == 1:
        return Layout(None if prose else _UNCUT, positions, header=header)
    return Layout(delimiter, positions, len(fields), header)


def _fits(cells: list[str], width: int) -> bool:
    return len(cells) >= width and not any(cells[width:])


def _stands_out(sample: list[Record], index: int, fitting: bool, prose: bool) -> bool:
    """Whether a row with just one known name is the header, and not data that holds the word."""
    cells = sample[index][1]
    if len(cells) == 1:
        return index == 0 or (index <= 3 and not prose and index < len(sample) - 1)
    if prose and not fitting:
        return False
    if any(cell.lstrip("-").replace(".", "", 1).isdecimal() for cell in cells) and index:
        return False
    as_full = sum(sum(map(bool, row)) >= sum(map(bool, cells)) for _, row in sample[:index])
    return index == 0 or (fitting and as_full <= 2)


def _by_content(
    path: Path, delimiter: str, sample: list[Record], columns: Sequence[Column]
) -> Layout:
    # A spreadsheet pads its title rows with empty cells.
    sample = list(dropwhile(lambda record: sum(map(bool, record[1])) < 2, sample)) or sample
    rows = [cells for _, cells in sample]
    width = len(rows[0])
    if not starts_with_header(rows):
        return Layout(delimiter, match_content(path, rows, columns), width)
    return Layout(delimiter, match_names(path, rows[0], columns), width, sample[0])


def table_rows(path: Path, text: Iterable[str], layout: Layout) -> Iterator[Row]:
    """The rows below the header, from the table's lines. Cells keep their padding."""
    header_line, header = layout.header or (0, [])
    names = list(map(plain, header))
    if layout.delimiter is None:
        source: Iterator[Record] = ((line, [content]) for line, content in lines(text))
    else:
        source = records(text, layout.delimiter, strip=False)
    titles = 0
    for line, cells in source:
        if line <= header_line:
            titles += line < header_line
            continue
        if len(cells) == len(names) > 1 and all(map(_same_name, cells, names)):
            continue  # Files that were joined repeat their header.
        if layout.delimiter == _UNCUT and not cells[0].strip().strip(",;"):
            continue  # A spreadsheet's blank row.
        row = Row(path, line, {r: cells[i] for r, i in layout.positions.items() if i < len(cells)})
        if any(map(str.strip, cells[layout.width :])):
            row.problem = (
                f"{len(cells)} cells where {layout.width} are expected; "
                f"put a cell that holds {layout.delimiter!r} in double quotes"
            )
        yield row
    if titles:
        log.warning("%s: the header is on line %d; what is above it is ignored.", path, header_line)


def _same_name(cell: str, name: str) -> bool:
    return len(cell.strip()) < 2 * len(name) + 10 and plain(cell) == name
