"""The user's rows, and which of them each model sees."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path

import numpy as np

from surefoot.errors import SurefootError
from surefoot.recipes import files
from surefoot.recipes.files.rows import named
from surefoot.recipes.files.splits import classes_of, deal, report_repeats
from surefoot.recipes.weak_to_strong.settings import Settings

_TEXT = ("sentence", "review", "content", "txt", "document", "comment", "tweet", "input", "body")
_LABEL = ("class", "target", "sentiment", "category", "hard_label", "y", "labels")


def text_column(override: str | int | None) -> files.Column:
    return files.Column("text", _TEXT, override=override)


@dataclass(frozen=True)
class Data:
    """`rows` has four parts: "weak" and "labelled" share the training rows; "valid"; "test"."""

    rows: dict[str, list[files.Row]]
    classes: files.Classes
    digest: str

    def texts(self, part: str) -> list[str]:
        return [row["text"] for row in self.rows[part]]

    def truth(self, part: str) -> np.ndarray:
        return np.array([self.classes.index(row["label"]) for row in self.rows[part]])

    def one_hot(self, part: str) -> np.ndarray:
        return (self.truth(part)[:, None] == np.arange(len(self.classes))).astype(np.float32)


def read(path: Path, settings: Settings, trained: Sequence[str] = ()) -> Data:
    """`trained` has the classes of a run that goes on."""
    together = itemgetter("text") if settings.split_by == "input" else None
    label = files.Column("label", _LABEL, kind="label", override=settings.label_column)
    splits = files.read_splits(
        path,
        [text_column(settings.text_column), label],
        seed=settings.seed,
        skip_bad_rows=settings.skip_bad_rows,
        split_column=settings.split_column,
        together=together,
    )
    classes = classes_of(splits, trained=trained)
    if len(classes) > max(20, len(splits.rows) / 2):
        raise SurefootError(
            f"{named(splits.rows)}: {len(splits.rows):,} rows have {len(classes):,} different "
            "labels, which cannot be classes. Name the column of classes with label_column=NAME."
        )
    if "confidence" in settings.losses and len(classes) != 2:
        raise SurefootError(
            f"The confidence loss is defined for two classes, and the data has {len(classes)} "
            f"({named(splits.rows)}). Use losses=cross-entropy,product."
        )
    report_repeats(splits, "text", "texts")
    train = splits.train
    if len(train) < 2:
        raise SurefootError(
            f"{named(train)}: One training row cannot be shared between two models. Add rows."
        )
    size = min(max(round(settings.weak_share * len(train)), 1), len(train) - 1)
    halves = deal(train, {"weak": size}, f"weak:{settings.seed}", together)
    rows = {
        "weak": halves["weak"],
        "labelled": halves["train"],
        "valid": splits.valid,
        "test": splits.test,
    }
    return Data(rows, classes, splits.digest)
