"""A split that the file gives itself, in a column that marks each row as train, valid or test."""

from collections import Counter
from collections.abc import Mapping, Sequence

from surefoot.errors import SurefootError
from surefoot.recipes.files.columns import Column, listed, plain
from surefoot.recipes.files.folders import SPLIT_WORDS
from surefoot.recipes.files.rows import Row, log, named, shown

_NAMES = ("set", "subset", "partition", "stage", "usage", "fold")
_TRUE = ("true", "1", "1.0", "yes")


def mark_columns(choice: str | int | None, wanted: Sequence[Column]) -> list[Column]:
    """The columns to read besides the `wanted` ones, for the setting `split_column`."""
    override = None if choice == "auto" else choice
    columns = [
        Column("split", _NAMES, required=False, override=override, incidental=True),
        # FLIP's validation rows have set=train and validation=True.
        Column("validation", required=False, incidental=True),
    ]
    return [] if any(column.role in ("split", "validation") for column in wanted) else columns


def follow_marks(
    files: Mapping[str, list[Row]], choice: str | int | None, roles: Sequence[Column]
) -> Mapping[str, list[Row]]:
    """The rows of each split: as marked, unless `choice` is None or the splits have own files.

    `roles` are `mark_columns`, whose values the rows lose. A row with no usable mark is bad.
    """
    rows = [row for part in files.values() for row in part]
    cells = [[row.values.pop(column.role, None) for column in roles] for row in rows]
    marks = [_mark(*pair) for pair in cells]
    if "eval" in marks:  # as in the names of files
        marks = [("test" if "valid" in marks else "valid") if m == "eval" else m for m in marks]
    if not any(marks):
        _report_unusable(rows, [cell for cell, _ in cells], choice)
        return files
    places = [split for split, part in files.items() for _ in part]
    if choice is None or len(files) > 1:
        if others := [r for r, m, at in zip(rows, marks, places, strict=True) if m and m != at]:
            why = "split_column is none" if len(files) == 1 else "each split has its own file"
            log.warning(
                f"{named(others)} has a split column, which is not followed, as {why}. "
                f"It marks {len(others):,} rows for another split, such as {others[0].where}."
            )
        return files

    marked: dict[str, list[Row]] = {"train": []}
    for row, mark, (cell, _) in zip(rows, marks, cells, strict=True):
        if mark is None:
            found = "is missing" if cell is None else f"{shown(cell)} is not train, valid or test"
            row.problem = row.problem or f"the split {found}"
        marked.setdefault(mark or "train", []).append(row)
    if "train" not in marks:
        raise SurefootError(
            f"The split column of {named(rows)} marks no row as train. Give the training data, "
            "or split these rows at random with split_column=none."
        )
    counts = ", ".join(f"{n:,} {mark}" for mark, n in Counter(filter(None, marks)).items())
    log.info("Following the split in %s: %s. split_column=none ignores it.", named(rows), counts)
    return marked


def _mark(split: str | None, validation: str | None) -> str | None:
    mark = SPLIT_WORDS.get(plain(split or "").removesuffix("set").rstrip("_"))
    return "valid" if mark == "train" and str(validation).lower() in _TRUE else mark


def _report_unusable(
    rows: Sequence[Row], cells: Sequence[str | None], choice: str | int | None
) -> None:
    values = list(dict.fromkeys(filter(None, cells)))
    if choice not in ("auto", None):
        raise SurefootError(
            f"split_column={choice}: {named(rows)} has no such column of train, valid and test"
            + (f". It holds {listed(values[:5])}." if values else ".")
        )
    if values and choice == "auto":
        log.warning(
            f"{named(rows)} has a column named like a split, which is not followed: it holds "
            f"{listed(values[:5])}, and not train, valid and test. split_column=none hides this."
        )
