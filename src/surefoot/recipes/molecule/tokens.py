"""SMILES tokens, their numbers, and masking."""

import re
from collections.abc import Iterable, Sequence
from itertools import takewhile

import torch
from torch import Tensor

SPECIAL = ("<pad>", "<start>", "<end>", "<mask>", "<unknown>")
PAD, START, END, MASK, UNKNOWN = range(len(SPECIAL))

_TOKEN = re.compile(
    r"""
    \[[!-Z^-~]+\] | Br | Cl | [BCNOPSFIbcnops*]     # atoms
    | %[0-9]{2} | %\([0-9]+\) | [0-9]               # ring closures
    | [-=\#$:/\\~<>.()]                             # bonds and branches
    """,
    re.VERBOSE,
)


def tokenize(smiles: str) -> list[str]:
    """Raises ValueError at a character that is no token, which `findall` alone would drop."""
    tokens = _TOKEN.findall(smiles)
    if sum(map(len, tokens)) == len(smiles):
        return tokens
    position = 0
    while match := _TOKEN.match(smiles, position):
        position = match.end()
    raise ValueError(f"{smiles[position]!r} at position {position + 1} is not SMILES")


class Vocabulary:
    def __init__(self, tokens: Sequence[str]) -> None:
        self.tokens = list(tokens)
        self._ids = {token: index for index, token in enumerate(tokens)}

    @classmethod
    def of(cls, molecules: Iterable[str]) -> "Vocabulary":
        return cls([*SPECIAL, *sorted({token for each in molecules for token in tokenize(each)})])

    def __len__(self) -> int:
        return len(self.tokens)

    def encode(self, smiles: str, max_tokens: int) -> list[int]:
        """With start and end. A truncated molecule has lost its end, which is how it is known."""
        ids = [START, *(self._ids.get(token, UNKNOWN) for token in tokenize(smiles)), END]
        return ids[:max_tokens]

    def decode(self, ids: Sequence[int]) -> str:
        """The text between the first position, which is the start, and the first end."""
        return "".join(self.tokens[each] for each in takewhile(END.__ne__, ids[1:]))


def mask(
    ids: Tensor, share: float, vocabulary_size: int, generator: torch.Generator | None = None
) -> tuple[Tensor, Tensor]:
    """The model's input, and which tokens were chosen: 80% masked, 10% random, 10% kept."""
    choice, fate = torch.rand(2, *ids.shape, generator=generator)
    random = torch.randint(len(SPECIAL), vocabulary_size, ids.shape, generator=generator)
    chosen = (choice < share) & (ids >= len(SPECIAL))
    replaced = torch.where(fate < 0.8, MASK, random)
    return torch.where(chosen & (fate < 0.9), replaced, ids), chosen
