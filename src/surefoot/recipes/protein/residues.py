"""Labels for each residue: a string with a mark for each, or a list of words or numbers."""

import re
from collections.abc import Sequence
from typing import Any

from surefoot.errors import SurefootError
from surefoot.recipes import files
from surefoot.recipes.files.rows import named
from surefoot.recipes.files.values import is_number, number
from surefoot.recipes.labelled import task_of
from surefoot.recipes.tasks import Classification, PerToken

_SHORTEST = 10
"""A label as short as this may be a word or a number, which fits a peptide's length by chance."""
_UNKNOWN = ("?", "nan", "none", "null", "na", "-100")
_WHOLE = re.compile(r"\A(-?\d+)\.0*\Z")
"""`1.0` is the class `1`, and `-100.0` is unknown."""


def marks(label: Any, residues: int) -> list[str]:
    """A label's parts. A space is a mark too where that gives one a residue, as in DSSP."""
    if isinstance(label, list):
        return list(map(str, label))
    text = str(label)
    if len(text) == residues:
        return list(text)
    parts = re.split(r"[\s,;]+", text.strip("[] \t"))
    return [part.strip("'\"") for part in parts] if len(parts) > 1 else list(text.strip())


def have_marks(rows: Sequence[files.Row]) -> bool:
    """Whether most labels have a part for each of their row's `residues`."""
    fitting = [
        row
        for row in rows
        if len(marks(row["label"], len(row["residues"]))) == len(row["residues"])
        and not ("." in (label := str(row["label"])) and is_number(label))
    ]
    lengths = {len(row["residues"]) for row in fitting}
    by_design = len(lengths) > 2 or (
        max(lengths, default=0) >= _SHORTEST and len({str(row["label"]) for row in fitting}) > 2
    )
    return len(fitting) > len(rows) / 2 and by_design


def check(row: files.Row) -> str | None:
    """Makes the row's label a list, with None where a residue's label is unknown."""
    found, count = marks(row["label"], len(row["residues"])), len(row["residues"])
    if len(found) != count:
        return f"{count} residues have {len(found)} labels"
    found = [_WHOLE.sub(r"\1", mark) for mark in found]
    row.values["label"] = [None if mark.lower() in _UNKNOWN else mark for mark in found]
    return None if any(row["label"]) else "no residue has a label"


def task_for(splits: files.Splits) -> PerToken:
    """Classes or a measurement, by the rule for one label a row. Measurements become floats."""

    def by_residue(rows: Sequence[files.Row], *, distinct: bool = False) -> list[files.Row]:
        return [
            files.Row(row.path, row.line, {"label": mark})
            for row in rows
            for mark in (dict.fromkeys(row["label"]) if distinct else row["label"])
        ]

    distinct = by_residue(splits.rows, distinct=True)
    if not files.is_regression(distinct):
        # Each mark is a class as it stands: in DSSP and in topologies, case has a meaning.
        classes = sorted({row["label"] for row in distinct} - {None})
        if len(classes) < 2:
            raise SurefootError(f"Every residue in {named(splits.rows)} has the same label.")
        return PerToken(Classification(classes))
    for row in splits.rows:
        row.values["label"] = [mark and number(mark) for mark in row["label"]]
    return PerToken(task_of(files.Splits(by_residue(splits.train), [], [], ""), "label", True))
