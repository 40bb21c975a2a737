"""From `--data` to checked rows, whatever the format."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from surefoot.errors import SurefootError
from surefoot.recipes.files import limits
from surefoot.recipes.files.columns import Column
from surefoot.recipes.files.decode import decode, read_bytes
from surefoot.recipes.files.folders import FORMATS, data_files, splits_digest, suffix
from surefoot.recipes.files.labels import is_regression, mark_missing
from surefoot.recipes.files.marks import follow_marks, mark_columns
from surefoot.recipes.files.objects import json_rows
from surefoot.recipes.files.parquet import parquet_rows
from surefoot.recipes.files.rows import Check, Row, check_rows
from surefoot.recipes.files.sequences import fasta_rows, smi_rows
from surefoot.recipes.files.splits import Splits, make_splits, usable
from surefoot.recipes.files.tables import find_layout, table_rows
from surefoot.recipes.files.values import convert

_STARTS = {
    "jsonl": re.compile(r'\s*(\[\s*)?\{\s*"'),
    "fasta": re.compile(r"\s*>[^\n]*\n\s*[A-Za-z#*-]+ *(\n|\Z)"),
}
_FENCED = re.compile(r"\A(\s*)```\w*(\n.*\n)```\s*\Z", re.DOTALL)
_EXCEL_HINT = re.compile(r'\A"?sep=.?"?[,;\t]*(?=\n)')
# No line of JSON starts like this, as a string cannot span lines.
_JSON_COMMENT = re.compile(r"^[ \t]*+(//|#).*", re.MULTILINE)


def read_rows(
    path: str | Path,
    columns: Sequence[Column],
    *,
    check: Check | None = None,
    skip_bad_rows: bool = False,
) -> list[Row]:
    """The rows of one file, in order. Bad rows raise one error that names them, unless skipped."""
    rows = _read_file(Path(path).expanduser(), columns)
    for column in _labels(columns):
        # Measurements are read again as numbers, which reports these rows.
        if not is_regression([row for row in rows if not row.problem], column.role):
            mark_missing(rows, column)
    return check_rows(rows, check, skip_bad_rows=skip_bad_rows)


def read_splits(
    path: str | Path,
    columns: Sequence[Column],
    *,
    seed: int,
    check: Check | None = None,
    skip_bad_rows: bool = False,
    valid_share: float = 0.1,
    test_share: float = 0.1,
    split_column: str | int | None = "auto",
) -> Splits:
    """Read one file, or a folder with train, valid and test files.

    `split_column` is the column that marks one file's rows as train, valid or test, or "auto" to
    look for it. With None, a warning says if there is one.
    A split that is not given is cut from train by `seed`; with a share of 0 it stays empty.
    The bad rows of all files are reported together.
    """
    files = data_files(Path(path).expanduser())
    read = read_marked(files, columns, split_column)
    for column in _labels(columns):
        mark_missing([row for rows in read.values() for row in rows], column)
    given = usable(read, check, skip_bad_rows=skip_bad_rows)
    return make_splits(
        given,
        seed=seed,
        digest=splits_digest(files),
        skipped=sum(map(len, read.values())) - sum(map(len, given.values())),
        valid_share=valid_share,
        test_share=test_share,
    )


def read_marked(
    files: Mapping[str, list[Path]], columns: Sequence[Column], split_column: str | int | None
) -> Mapping[str, list[Row]]:
    """Every row, the bad ones included, under the split that its file or its mark gives it."""
    marks = mark_columns(split_column, columns)
    read = {
        split: [row for file in paths for row in _read_file(file, [*columns, *marks])]
        for split, paths in files.items()
    }
    return follow_marks(read, split_column, marks) if marks else read


def _labels(columns: Sequence[Column]) -> list[Column]:
    return [column for column in columns if column.kind == "label"]


def _read_file(path: Path, columns: Sequence[Column]) -> list[Row]:
    """Every row of one file, the bad ones included."""
    data = read_bytes(path)
    kind = FORMATS.get(suffix(path), "text")
    semicolons = False
    if kind == "parquet" or (data.startswith(b"PAR1") and data.endswith(b"PAR1")):
        rows = list(parquet_rows(path, data, columns))
    else:
        text = decode(path, data)
        del data
        limits.check_row_count(path, text.count("\n"))
        text = _without_wrapping(text, kind)
        if kind in ("text", "table"):
            kind = next((name for name, start in _STARTS.items() if start.match(text)), kind)
        if not text or text.isspace():
            rows = []
        elif kind in ("json", "jsonl"):
            rows = json_rows(path, text, columns, by_line=kind == "jsonl")
        elif kind == "fasta":
            rows = fasta_rows(path, text, columns)
        elif kind == "smi":
            rows = list(smi_rows(path, text, columns))
        else:
            layout = find_layout(path, text, columns, prose=kind == "text")
            rows, semicolons = list(table_rows(path, text, layout)), layout.delimiter == ";"
    if not rows:
        raise SurefootError(f"{path} holds no rows of data. Check that it is the right file.")
    convert(rows, columns, semicolons=semicolons)
    return rows


def _without_wrapping(text: str, kind: str) -> str:
    """Blank the lines that tools put around data, so that the others keep their numbers."""
    text = _FENCED.sub(r"\1\2", text)
    return (_JSON_COMMENT if kind in ("json", "jsonl") else _EXCEL_HINT).sub("", text)
