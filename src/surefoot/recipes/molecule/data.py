"""Molecules as a data set of masked tokens, and their batches."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from surefoot.recipes import files
from surefoot.recipes.molecule.settings import Settings
from surefoot.recipes.molecule.tokens import PAD, Vocabulary, mask, tokenize

logger = logging.getLogger("surefoot")


class Tokens(NamedTuple):
    """One molecule, or a padded batch of them."""

    ids: Tensor
    masked: Tensor
    chosen: Tensor


class Molecules(torch.utils.data.Dataset[Tokens]):
    """Training masks are new each time. A held-out molecule's is fixed, however it is batched."""

    def __init__(
        self,
        rows: Sequence[files.Row],
        vocabulary: Vocabulary,
        settings: Settings,
        *,
        training: bool,
    ) -> None:
        self.smiles = [row["molecule"] for row in rows]
        self.vocabulary = vocabulary
        self.settings = settings
        self.training = training

    def __len__(self) -> int:
        return len(self.smiles)

    def __getitem__(self, index: int) -> Tokens:
        ids = torch.tensor(self.encode(index))
        generator = None if self.training else torch.Generator().manual_seed(int(index))
        return Tokens(ids, *mask(ids, self.settings.mask_share, len(self.vocabulary), generator))

    def encode(self, index: int) -> list[int]:
        return self.vocabulary.encode(self.smiles[index], self.settings.max_tokens)


def collate(samples: list[Tokens]) -> Tokens:
    columns = zip(*samples, strict=True)
    return Tokens(*(pad_sequence(list(column), True, PAD) for column in columns))


def report_what_is_cut(
    rows: Sequence[files.Row], vocabulary: Vocabulary, max_tokens: int, *, where: str
) -> None:
    """Warn of what the model will not see: the ends of long molecules, and unknown tokens."""
    known = set(vocabulary.tokens)
    lengths = []
    unknown: dict[str, list[str]] = {}
    for row in rows:
        tokens = tokenize(row["molecule"])
        lengths.append(len(tokens) + 2)
        for token in sorted(set(tokens) - known):
            unknown.setdefault(token, []).append(row.where)
    files.report_truncation(lengths, max_tokens, where=where)
    if unknown:
        count = len({place for places in unknown.values() for place in places})
        listed = [f"{token} ({places[0]})" for token, places in unknown.items()]
        logger.warning(
            f"{count:,} of {len(rows):,} molecules in {where} have tokens that training lacks, "
            f"read as <unknown>: {'; '.join(listed[:10])}" + "; ..." * (len(listed) > 10)
        )
