"""Sequences as tokens: one a residue, which in SaProt also carries a structure letter."""

import re
from collections.abc import Sequence

import numpy as np

UNKNOWN = "#"
_SPECIAL = ["<cls>", "<pad>", "<eos>", "<unk>"]
_FOLDSEEK = "pynwrqhgdlvtmfsaeikc#"
ESM_TOKENS = [*_SPECIAL, *"LAGVSERTIDPKQNFYMHWCXBUZO.-", "<null_1>", "<mask>"]
SAPROT_TOKENS = [*_SPECIAL, "<mask>", *(a + b for a in "ACDEFGHIKLMNPQRSTVWY#" for b in _FOLDSEEK)]

_PAIRED = re.compile(f"(?:[A-Z#][{_FOLDSEEK}])+")
_NO_RESIDUE = re.compile(r"[^A-Za-z.#-]")
_NO_STRUCTURE = re.compile(f"[^{_FOLDSEEK}]")


def split(sequence: str, structure: str | None = None) -> tuple[str, str | None]:
    """Residues and structure letters, from `MKV`, `mkv`, SaProt's `MdK#Vp`, or two columns.

    Raises ValueError with what is wrong.
    """
    # A final * is the stop codon of a translated gene.
    sequence = "".join(sequence.split()).removesuffix("*")
    if bad := _NO_RESIDUE.search(sequence):
        raise ValueError(f"{bad[0]!r} at position {bad.start() + 1} is not a residue")
    if not sequence.strip(".-"):
        raise ValueError("the sequence has no residues")
    if _PAIRED.fullmatch(sequence):
        return sequence[::2], sequence[1::2]
    if UNKNOWN in sequence and not sequence.isupper():
        raise ValueError("the sequence is not all pairs of a residue and a structure letter")
    if structure is not None:
        structure = "".join(structure.split()).lower()
        if bad := _NO_STRUCTURE.search(structure):
            raise ValueError(f"{bad[0]!r} is not a Foldseek structure letter")
        if len(structure) != len(sequence):
            raise ValueError(f"{len(sequence)} residues have {len(structure)} structure letters")
    return sequence.upper(), structure


class Vocabulary:
    """A model's tokens, in the order of its embedding."""

    def __init__(self, tokens: Sequence[str]) -> None:
        self.tokens = list(tokens)
        self.ids = {token: i for i, token in enumerate(tokens)}
        self.structure_aware = "A" + UNKNOWN in self.ids
        self.pad = self.ids["<pad>"]

    def encode(self, residues: str, structure: str | None, limit: int) -> np.ndarray:
        """The first `limit` residues, between the start and end tokens."""
        ids, residues = self.ids, residues[:limit]
        if self.structure_aware:
            pairs = zip(residues, structure or UNKNOWN * len(residues), strict=False)
            body = [ids.get(residue + letter, ids[UNKNOWN + letter]) for residue, letter in pairs]
        else:
            body = [ids.get(residue, ids["X"]) for residue in residues]
        return np.array([ids["<cls>"], *body, ids["<eos>"]], dtype=np.int16)
