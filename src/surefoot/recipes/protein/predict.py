"""Predictions of the best checkpoint, for new sequences."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

import surefoot
from surefoot.recipes import files, tasks
from surefoot.recipes.job import best_if_any, trained
from surefoot.recipes.pretrained import infer, known_by
from surefoot.recipes.protein.data import check, encode, input_columns, wild_type_of, windows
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
    limit = residue_limit(settings, extra["encoder"])
    wild_type = wild_type_of(settings, limit)
    columns = input_columns(
        vocabulary, options.sequence_column, options.structure_column, mutants=bool(wild_type)
    )
    columns = [known_by(column, getattr(settings, column.option), data) for column in columns] + [
        files.Column("id", ("name", "accession", "entry"), required=False)
    ]
    checked = partial(check, wild_type=wild_type)
    rows = files.read_rows(data, columns, check=checked, skip_bad_rows=options.skip_bad_rows)
    per_residue = isinstance(task, tasks.PerToken)
    if per_residue:
        parts = [windows(row, vocabulary, limit) for row in rows]
    else:
        parts = [[tokens] for tokens in encode(rows, vocabulary, limit, data.name)]

    model = plain(folder, surefoot.load_weights(folder, best_if_any(folder) or "last"))
    outputs = infer(model, [each for own in parts for each in own], vocabulary.pad, options.device)
    for row, own in zip(rows, parts, strict=True):
        if per_residue:
            output = torch.cat([next(outputs)[1 : len(window) - 1] for window in own])
        else:
            output = next(outputs)
        name = {} if row["id"] is None else {"id": row["id"]}
        yield {**name, "sequence": row["sequence"], **task.prediction(output)}
