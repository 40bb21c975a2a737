"""From a file's cells to texts, numbers and labels."""

import json
import math
import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any

from surefoot.recipes.files.columns import Column
from surefoot.recipes.files.rows import Row, shown

NO_NUMBER = re.compile(r"n/?a|nan|null|none|-?inf(inity)?|#.*[!?]|#n/a|[-?]", re.IGNORECASE)
"""What programs write where a number is missing."""

_TIDY = str.maketrans("\u2212\u00a0\u202f\u2009\u2019", "-   '")
_TIDY |= {wide: wide - 0xFEE0 for wide in range(0xFF0B, 0xFF1A)}  # Full-width signs and digits.
_SURROGATE = re.compile("[\ud800-\udfff]")
_OTHER = {".": ",", ",": "."}
_NUMBER = {
    mark: re.compile(
        rf"[+-]?(?:(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{other} '][0-9]{{3}})+)(?:[{mark}][0-9]*)?"
        rf"|[{mark}][0-9]+)(?:[eE][+-]?[0-9]+)?"
    )
    for mark, other in _OTHER.items()
}


class _Unusable(Exception):
    """What is wrong with one value, as the end of a sentence."""


def number(text: str, mark: str = ".") -> float | None:
    """`text` as a finite number whose decimal mark is `mark`, or None."""
    if not text.isascii():
        text = text.translate(_TIDY)
    if not _NUMBER[mark].fullmatch(text):
        return None
    value = float(re.sub(f"[{_OTHER[mark]} ']", "", text).replace(",", "."))
    return value if math.isfinite(value) else None


def is_number(text: str) -> bool:
    """Whether `text` is a number with either decimal mark."""
    return any(number(text, mark) is not None for mark in _OTHER)


def convert(rows: Sequence[Row], columns: Sequence[Column], *, semicolons: bool = False) -> None:
    """Give each of one file's rows its final values, or else its `problem`."""
    for column in columns:
        cells = (row.values.get(column.role) for row in rows)
        marks = set() if column.kind in ("text", "raw") else _decimal_marks(cells)
        for row in rows:
            try:
                value = _value(row.values.get(column.role), column, marks, semicolons)
            except _Unusable as error:
                if column.incidental:  # whoever reads it decides whether it matters
                    row.values[column.role] = str(row.values[column.role])
                else:
                    row.problem = row.problem or f"the {column.role} {error}"
            else:
                row.values[column.role] = value
    if rows and not rows[-1].problem and _is_total(rows, columns):
        rows[-1].problem = "a total of the rows above, not a sample"


def _is_total(rows: Sequence[Row], columns: Sequence[Column]) -> bool:
    """Whether the last row is a spreadsheet's sum. The word alone could be a peptide."""
    columns = [column for column in columns if not column.incidental]
    words = {str(rows[-1].values.get(column.role)).casefold().rstrip(":") for column in columns}
    if words.isdisjoint({"total", "totals", "grand total", "sum"}):
        return False
    for column in columns:
        *above, last = (number(str(row.values.get(column.role))) for row in rows)
        if last and math.isclose(last, sum(filter(None, above)), rel_tol=1e-3):
            return True
    return False


def _decimal_marks(cells: Iterable[Any]) -> set[str]:
    """The marks for which the column has proof: a value that can be read in no other way."""
    marks: set[str] = set()
    for text in {cell.strip() for cell in cells if isinstance(cell, str)}:
        readable = [mark for mark in _OTHER if number(text, mark) is not None]
        if len(readable) == 1:
            marks.update(readable)
    return marks


def _value(cell: Any, column: Column, marks: set[str], semicolons: bool) -> Any:
    if column.kind == "raw" and cell is not None and str(cell).strip():
        if _SURROGATE.search(json.dumps(cell, ensure_ascii=False, default=str)):
            raise _Unusable("is not valid UTF-8")
        return cell
    if cell is not None and not isinstance(cell, str | int | float | Decimal):
        raise _Unusable(f"is a {type(cell).__name__}, not a single text or number")
    text = "" if cell is None or cell != cell else str(cell).strip()
    if not text:
        if column.required and not column.blank:
            raise _Unusable("is missing")
        return None
    if not text.isascii() and _SURROGATE.search(text):
        raise _Unusable("holds half of a Unicode character (a lone surrogate)")
    if isinstance(cell, bool):
        return float(cell) if column.kind == "number" else text.lower()
    if column.kind == "text":
        return text
    if column.kind == "label" and text.isdecimal():
        return text  # A code such as 007, or one too long for a float, keeps its digits.
    value = _number(text, marks, semicolons) if isinstance(cell, str) else number(text)
    if column.kind == "label":
        return text if value is None else repr(value + 0.0).removesuffix(".0")
    if value is None and column.blank and text.lower() in ("na", "n/a", "#n/a", "nan", "null"):
        return None
    if value is None:
        raise _Unusable(f"{shown(text)} is not a finite number")
    return value


def _number(text: str, marks: set[str], semicolons: bool) -> float | None:
    point, comma = number(text, "."), number(text, ",")
    if point is None or comma is None or point == comma:
        return comma if point is None else point
    # What is left looks like 1,234 or 1.234.
    if "." in text and marks != {","}:
        return point
    if len(marks) == 1:
        return comma if "," in marks else point
    if semicolons and not marks:
        return comma
    raise _Unusable(f"{shown(text)} could be {comma:g} or {point:g}; write it as one of those")
