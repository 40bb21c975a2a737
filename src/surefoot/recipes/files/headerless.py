"""What the cells of a table say about its columns, when no name is recognised."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from surefoot.errors import SurefootError
from surefoot.recipes.files.columns import Column, deciding, listed
from surefoot.recipes.files.folders import SPLIT_WORDS
from surefoot.recipes.files.values import NO_NUMBER, is_number

_SERIAL = re.compile(r"[^\W\d]+[-.]?\d+")


def starts_with_header(sample: Sequence[Sequence[str]]) -> bool:
    """Whether the first of these rows, all of one width, names the columns."""
    votes = []
    for first, *rest in zip(*sample, strict=True):
        if not first:
            continue
        if _numeric(rest):
            votes.append(not is_number(first) and not NO_NUMBER.fullmatch(first))
        elif len(rest) >= 4 and _repeating(rest):
            # One rare class may be chance; a lone value among only frequent ones is a name.
            votes.append(first not in rest and min(Counter(rest).values()) > 1)
    return bool(votes) and all(votes)


def match_content(
    path: Path, sample: Sequence[Sequence[str]], columns: Sequence[Column]
) -> dict[str, int]:
    """Each role's position in a table with no header, from rows that are all of one width."""
    cells = dict(enumerate(zip(*sample, strict=True)))
    found: dict[str, int] = {}
    for column in columns:
        if column.override is not None:
            if column.position not in cells:
                raise _unclear(path, sample[0], column, f"no column {column.override!r}")
            found[column.role] = column.position
    marks = [i for i in cells if {cell.casefold() for cell in cells[i]} <= SPLIT_WORDS.keys()]
    if len(cells) > sum(column.required for column in columns) and len(marks) == 1:
        found = {c.role: marks[0] for c in columns if c.incidental and c.role == "split"} | found
    wanted = [column for column in deciding(columns) if column.role not in found]
    required = [column for column in wanted if column.required]
    free = [i for i in cells if i not in found.values() and any(cells[i])]
    if len(free) == len(wanted) > 2 and all(column.kind == "text" for column in wanted):
        return found | {column.role: i for column, i in zip(wanted, free, strict=True)}
    if len(free) > len(required):
        free = [i for i in free if not _identifiers(cells[i])]
    for column in required:
        if column.kind != "text":
            fits = _targets(column, {i: cells[i] for i in free})
            if len(fits) != 1 or len(free) < len(required) - len(found):
                raise _unclear(path, sample[0], column, f"no clear {column.role} column")
            found[column.role] = fits[0]
            free.remove(fits[0])
    texts = [column for column in required if column.kind == "text"]
    if len(free) > len(texts):
        free = [i for i in free if not _numeric(cells[i]) and not _repeating(cells[i])]
    if texts and len(free) != len(texts):
        raise _unclear(path, sample[0], texts[0], f"no clear {texts[0].role} column")
    return found | {column.role: i for column, i in zip(texts, free, strict=False)}


def with_split(
    found: dict[str, Any],
    columns: Sequence[Column],
    first: Mapping[Any, Any],
    cells_of: Callable[[Any], Iterable[Any]],
) -> dict[str, Any]:
    """`found`, and a split column with no usual name: it holds only train and other splits.

    `found` has each role's position or key, and `first` has the first row's cells by the same.
    """
    wanted = any(c.incidental and c.role == "split" and c.override is None for c in columns)
    if not wanted or "split" in found:
        return found
    for key, cell in first.items():
        if key not in found.values() and str(cell).casefold() in SPLIT_WORDS:
            marks = {SPLIT_WORDS.get(str(each).casefold()) for each in cells_of(key) if each}
            # Only the first candidate is read through, as each costs a pass over the file.
            return found | {"split": key} if None not in marks and marks > {"train"} else found
    return found


def _targets(column: Column, cells: dict[int, Sequence[str]]) -> list[int]:
    """The positions that could hold a number or a label. One column alone is the text."""
    if len(cells) < 2:
        return []
    fits = [i for i, values in cells.items() if _numeric(values)]
    if column.kind == "label":
        classes = [i for i, values in cells.items() if i not in fits and _repeating(values)]
        # Where the texts repeat too, the labels repeat more.
        if len(fits) + len(classes) == len(cells):
            classes.sort(key=lambda i: (len(set(cells[i])), sum(map(len, cells[i]))))
            classes = classes[:-1]
        fits += classes
    return fits


def _numeric(values: Sequence[str]) -> bool:
    return sum(map(is_number, values)) > 0.6 * sum(map(bool, values))


def _repeating(values: Sequence[str]) -> bool:
    return len(set(values)) <= 0.7 * len(values)


def _identifiers(values: Sequence[str]) -> bool:
    """Row numbers, or names such as `seq12`."""
    if len(values) < 3 or len(set(values)) < len(values):
        return False
    if all(value.isdecimal() and len(value) < 20 for value in values):
        return list(values) == sorted(values, key=int)
    return all(_SERIAL.fullmatch(value) for value in values)


def _unclear(path: Path, first: Sequence[str], column: Column, cause: str) -> SurefootError:
    return SurefootError(
        f"{path} has {cause}: its first row, {listed(first)}, holds none of the names "
        f"{listed(column.known_as)}. Add a header, or set {column.option} to the column's name "
        "or its position, from 1."
    )
