"""Predictions of the best checkpoint, for new sequences."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import surefoot
from surefoot.recipes import files, tasks
from surefoot.recipes.job import best_if_any, trained
from surefoot.recipes.pretrained import infer, known_by
from surefoot.recipes.protein.data import check, encode, input_columns
from surefoot.recipes.protein.export import plain
from surefoot.recipes.protein.model import residue_limit
from surefoot.recipes.protein.settings import Settings
from surefoot.recipes.protein.tokens import Vocabulary
from surefoot.recipes.settings import Section


class Options(Section):
    """Options of `surefoot predict`."""

    sequence_column: str | int | None = None
    """The column of sequences. By default it is found as in training."""
    structure_column: str | int | None = None
    """The column of Foldseek letters."""
    skip_bad_rows: bool = False
    """Leave out input that cannot be read, instead of stopping."""
    device: str = "auto"
    """auto, cpu, cuda, cuda:1 or mps."""


def predict(folder: str, data: Path, options: Options) -> Iterator[dict[str, Any]]:
    settings, extra = trained(folder, Settings)
    vocabulary, task = Vocabulary(extra["tokens"]), tasks.restore(extra["task"])
    columns = input_columns(vocabulary, options.sequence_column, options.structure_column)
    columns = [known_by(column, getattr(settings, column.option)) for column in columns] + [
        files.Column("id", ("name", "accession", "entry"), required=False)
    ]
    rows = files.read_rows(data, columns, check=check, skip_bad_rows=options.skip_bad_rows)
    tokens = encode(rows, vocabulary, residue_limit(settings, extra["encoder"]), data.name)

    model = plain(folder, surefoot.load_weights(folder, best_if_any(folder) or "last"))
    for row, output in zip(rows, infer(model, tokens, vocabulary.pad, options.device), strict=True):
        name = {} if row["id"] is None else {"id": row["id"]}
        yield {**name, "sequence": row["sequence"], **task.prediction(output)}
