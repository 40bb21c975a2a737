"""Labels, as words or numbers, and the classes that they stand for."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

from surefoot.errors import SurefootError
from surefoot.recipes.files.columns import Column, listed
from surefoot.recipes.files.rows import Row, log, named, shown
from surefoot.recipes.files.values import NO_NUMBER, is_number, number

_MOST_NUMBERED_CLASSES = 20
_ALSO_NO_NUMBER = {"<na>", ".", "\\n", "-nan", "n.a.", "n.d.", "missing"}


class Classes:
    """The classes of a task, in the order of a model's outputs. Store `names` with the run."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = list(names)
        self._indices = {_key(name): i for i, name in enumerate(self.names)}

    @classmethod
    def of(cls, rows: Iterable[Row], role: str = "label") -> "Classes":
        """The classes in `rows`: numbers by value, words by alphabet, in any order of rows."""
        rows = list(rows)
        counts = Counter(str(row[role]) for row in rows if row[role] is not None)
        names: dict[str, str] = {}
        for label in sorted(counts, key=lambda label: (-counts[label], label)):
            name = names.setdefault(_key(label), label)
            if name != label:
                log.warning("The %s %s is read as %s.", role, shown(label), shown(name))
        if len(names) < 2:
            raise SurefootError(
                f"Classification needs at least two classes, but the only {role} is "
                f"{listed(list(names.values())) or 'empty'}. Check the {role} column of "
                f"{named(rows)}."
            )
        return cls(sorted(names.values(), key=_order))

    def __len__(self) -> int:
        return len(self.names)

    def index(self, label: str) -> int:
        """The number of a label's class."""
        try:
            return self._indices[_key(label)]
        except KeyError:
            raise SurefootError(
                f"The label {shown(label)} is none of the classes {listed(self.names)}."
            ) from None


def _key(label: str) -> str:
    return unicodedata.normalize("NFKC", str(label)).casefold().removesuffix(".")


def _order(name: str) -> tuple[bool, float, str]:
    value = number(name)
    return value is None, value or 0.0, _key(name)


def mark_missing(rows: Sequence[Row], column: Column) -> None:
    """Among words, `NA` may be North America. Among numbers, it is a value that is lacking."""
    rows = [row for row in rows if not row.problem]
    labels = {row[column.role] for row in rows} - {None}
    marks = {m for m in labels if NO_NUMBER.fullmatch(m) or m.lower() in _ALSO_NO_NUMBER}
    others = labels - marks
    if not others or not all(is_number(o) or o.lower() in ("true", "false") for o in others):
        return
    for row in rows:
        if row[column.role] not in marks:
            continue
        if column.required:
            row.problem = f"the {column.role} {shown(row[column.role])} marks a missing value"
        else:
            row.values[column.role] = None


def is_regression(rows: Sequence[Row], role: str = "label") -> bool:
    """Whether labels are measurements: numbers with fractions, or over 20 different ones.

    A few words among them (`n/a`) do not make classes. Reading the column again with
    kind="number" reports those rows.
    """
    labels = {str(row[role]) for row in rows if row[role] is not None}
    values = [value for value in map(number, labels) if value is not None]
    if len(values) <= len(labels) / 2:
        return False
    return len(values) > _MOST_NUMBERED_CLASSES or not all(v.is_integer() for v in values)
