"""From a user's table or FASTA file to tokens and targets."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import torch

from surefoot.errors import SurefootError
from surefoot.recipes import files
from surefoot.recipes.pretrained import pad
from surefoot.recipes.protein.settings import Settings
from surefoot.recipes.protein.tokens import Vocabulary, split
from surefoot.recipes.tasks import Task, read_task

log = logging.getLogger("surefoot")

_SEQUENCE = ("seq", "sequences", "protein", "peptide", "protein_sequence", "aa_seq", "primary")
_LABEL = ("target", "class", "y", "fitness", "score", "value", "activity", "labels")

Sample = tuple[np.ndarray, float]


@dataclass(frozen=True)
class Collate:
    padding: int

    def __call__(self, samples: Sequence[Sample]) -> dict[str, torch.Tensor]:
        tokens, targets = zip(*samples, strict=True)
        return {**pad(list(tokens), self.padding), "targets": torch.tensor(targets)}


def input_columns(
    vocabulary: Vocabulary, sequence: str | int | None, structure: str | int | None
) -> list[files.Column]:
    columns = [files.Column("sequence", _SEQUENCE, override=sequence)]
    if vocabulary.structure_aware:
        names = ("3di", "foldseek", "struct", "struc_seq")
        columns.append(files.Column("structure", names, required=False, override=structure))
    elif structure is not None:
        raise SurefootError(
            f"structure_column={structure} needs a structure-aware model. "
            "Choose a SaProt model, or model=scratch scratch.structure=true."
        )
    return columns


def check(row: files.Row) -> str | None:
    try:
        residues, structure = split(row["sequence"], row.values.get("structure"))
    except ValueError as error:
        return str(error)
    row.values.update(residues=residues, structure=structure)
    return None


def read(path: Path, settings: Settings, vocabulary: Vocabulary) -> tuple[files.Splits, Task]:
    inputs = input_columns(vocabulary, settings.sequence_column, settings.structure_column)

    def splits(kind: Literal["label", "number"]) -> files.Splits:
        label = files.Column("label", _LABEL, kind, override=settings.label_column)
        return files.read_splits(
            path,
            [*inputs, label],
            seed=settings.seed,
            check=check,
            skip_bad_rows=settings.skip_bad_rows,
            split_column=settings.split_column,
        )

    return read_task(splits, settings.task)


def encode(
    rows: Sequence[files.Row], vocabulary: Vocabulary, limit: int, where: str
) -> list[np.ndarray]:
    lengths = (len(row["residues"]) for row in rows)
    files.report_truncation(lengths, limit, unit="residues", where=where)
    paired = sum(row["structure"] is not None for row in rows)
    if paired and not vocabulary.structure_aware:
        log.warning(
            f"{paired:,} of {len(rows):,} rows in {where} are read as pairs of a residue and a "
            "structure letter (MdKv). This model uses only the residues."
        )
    return [vocabulary.encode(row["residues"], row["structure"], limit) for row in rows]
