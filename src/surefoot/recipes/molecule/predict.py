"""Embed new molecules, and rebuild each from its embedding."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from pydantic import PositiveInt
from torch.nn.utils.rnn import pad_sequence

import surefoot
from surefoot.recipes import files
from surefoot.recipes.job import trained
from surefoot.recipes.molecule import reading
from surefoot.recipes.molecule.data import report_what_is_cut
from surefoot.recipes.molecule.model import EncoderDecoder
from surefoot.recipes.molecule.settings import Settings
from surefoot.recipes.molecule.tokens import PAD, Vocabulary
from surefoot.recipes.settings import Section


class Options(Section):
    smiles_column: str | int | None = None
    """The column of SMILES, by name or by position from 1."""
    skip_bad_rows: bool = False
    """Leave out invalid molecules, instead of stopping."""
    batch_size: PositiveInt = 32
    """Molecules in one forward pass."""
    device: str = "cpu"
    """cpu, cuda or mps."""


def predict(folder: str, data: Path, options: Options) -> Iterator[dict]:
    settings, extra = trained(folder, Settings)
    rows = files.read_rows(
        data,
        reading.columns(options.smiles_column),
        check=partial(reading.check, canonical=settings.canonical),
        skip_bad_rows=options.skip_bad_rows,
    )
    vocabulary = Vocabulary(extra["vocabulary"])
    report_what_is_cut(rows, vocabulary, settings.max_tokens, where=str(data))
    model = EncoderDecoder(settings, len(vocabulary))
    model.load_state_dict(surefoot.load_weights(folder, "best" if settings.keep_best else "last"))
    model.to(options.device).eval().requires_grad_(False)

    for start in range(0, len(rows), options.batch_size):
        chunk = rows[start : start + options.batch_size]
        ids = [torch.tensor(vocabulary.encode(r["molecule"], settings.max_tokens)) for r in chunk]
        latents, outputs = model(pad_sequence(ids, True, PAD).to(options.device))
        for row, latent, output in zip(chunk, latents.tolist(), outputs.tolist(), strict=True):
            reconstruction = vocabulary.decode(output)
            yield {
                "line": row.line,
                "name": row["name"],
                "smiles": row["smiles"],
                "reconstruction": reconstruction,
                "exact": reconstruction == row["molecule"],
                "embedding": latent,
            }
