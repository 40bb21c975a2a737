"""From a file's columns of labels to a task: one label a row, or several with blank cells."""

import logging
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from surefoot.errors import SurefootError
from surefoot.recipes import files
from surefoot.recipes.files.columns import is_bookkeeping, listed, others, plain
from surefoot.recipes.files.folders import data_files
from surefoot.recipes.files.marks import mark_columns
from surefoot.recipes.files.read import peek
from surefoot.recipes.files.rows import named
from surefoot.recipes.files.splits import classes_of
from surefoot.recipes.tasks import Classification, Regression, Several, Single, Task

log = logging.getLogger("surefoot")

Read = Callable[[Sequence[files.Column]], files.Splits]
"""Reads a recipe's inputs, with these columns of labels."""


def first_rows(
    path: Path, columns: Sequence[files.Column], *, whole: bool = False
) -> list[files.Row]:
    """Of the training data, with their values as the file has them."""
    return peek(
        data_files(path)["train"][0], [*columns, *mark_columns("auto", columns)], whole=whole
    )


def label_columns(
    path: Path, inputs: Sequence[files.Column], label: files.Column
) -> list[files.Column]:
    """`label`, or a column for each name that its override lists with commas or matches with *."""
    choice = str(label.override)
    if "," not in choice and "*" not in choice:
        return [label]
    rows = first_rows(path, inputs, whole="*" in choice)
    fields = list(dict.fromkeys(name for row in rows for name in others(row)))
    if ("*" not in choice and plain(choice) in map(plain, fields)) or choice in fields:
        return [label]  # one name, with a comma in it
    names: list[str] = []
    for part in filter(None, map(str.strip, choice.split(","))):
        found = [name for name in fields if fnmatchcase(name, part) and not is_bookkeeping(name)]
        if "*" in part and not found:
            raise SurefootError(f"label_column={part} matches none of {listed(fields)}.")
        names += found if "*" in part else [part]
    if len(names := list(dict.fromkeys(names))) == 1:
        return [replace(label, override=names[0])]
    log.info("Learning %d labels: %s.", len(names), listed(names))
    return [
        files.Column(f"label {n}", (), "label", override=n, setting=label.option) for n in names
    ]


def read_task(
    read: Read, labels: Sequence[files.Column], asked: str, stored: dict[str, Any] | None = None
) -> tuple[files.Splits, Task]:
    """The rows, each with its `label`, and their task. `asked` may be "auto".

    `stored` describes the task of a run that goes on.
    """
    several = len(labels) > 1
    labels = [replace(column, blank=several) for column in labels]
    splits = None if asked == "regression" else read(labels)
    measured = [
        column.role
        for column in labels
        if splits is None or (asked == "auto" and files.is_regression(splits.rows, column.role))
    ]
    if splits is None or measured:
        if splits is not None:
            log.info("The labels are measurements, so the task is regression.")
        splits = read([replace(c, kind="number") if c.role in measured else c for c in labels])
    trained = (stored or {}).get("classes", ())
    found = {
        str(column.override): task_of(splits, column.role, column.role in measured, trained)
        for column in labels
    }
    if asked == "auto" and not stored:
        for task in found.values():
            _refuse_unique_labels(task, splits)
    if not several:
        return splits, found.popitem()[1]
    for row in splits.rows:
        row.values["label"] = {str(column.override): row[column.role] for column in labels}
    return splits, Several(found)


def task_of(splits: files.Splits, role: str, measured: bool, trained: Sequence[str] = ()) -> Single:
    """The task of one column, whose blank cells are None."""
    labels = [row[role] for row in splits.train if row[role] is not None]
    if labels and not measured:
        return Classification(classes_of(splits, role, trained).names)
    if len(set(labels)) < 2:
        raise SurefootError(
            f"Every training {role} is {f'{labels[0]:g}' if labels else 'blank'}, so there is "
            f"nothing to learn. Check the label column of {named(splits.train)}."
        )
    return Regression(statistics.fmean(labels), statistics.pstdev(labels))


def _refuse_unique_labels(task: Single, splits: files.Splits) -> None:
    if task.outputs > max(20, len(splits.rows) / 2):
        raise SurefootError(
            f"{named(splits.rows)}: {len(splits.rows):,} rows have {task.outputs:,} different "
            "labels, which do not look like classes. Name another column with label_column=NAME, "
            "or say what they are with task=."
        )
