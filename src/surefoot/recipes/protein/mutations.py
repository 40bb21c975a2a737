"""Mutations such as `A12C:D30E`, applied to a wild type."""

import os
import re
from dataclasses import dataclass

from surefoot.errors import SurefootError
from surefoot.recipes import files
from surefoot.recipes.protein.tokens import split

NAMES = ("mutant", "mutants", "mutation", "mutations", "variant", "substitution", "substitutions")
_ONE = re.compile(r"([A-Za-z])(-?[0-9]{1,9})([A-Za-z=*])")
_BETWEEN = re.compile(r"[\s:;,+/|_]+")
_UNCHANGED = ("wt", "_wt", "wildtype", "wild_type", "wild-type", "wild type")


def is_mutant(cell: str) -> bool:
    return all(map(_ONE.fullmatch, _BETWEEN.split(cell)))


def read_wild_type(given: str) -> str:
    """The sequence itself, whether that or its FASTA file is `given`."""
    path = os.path.expanduser(given)
    if os.path.isfile(path):
        rows = files.read_rows(path, [files.Column("sequence")])
        if len(rows) > 1:
            raise SurefootError(f"wild_type={given} holds {len(rows)} sequences. Give one.")
        given = rows[0]["sequence"]
    elif re.search(r"[./\\]", given):
        raise SurefootError(f"wild_type={given} does not exist. Give a sequence or a FASTA file.")
    try:
        split(given)
    except ValueError as error:
        raise SurefootError(f"wild_type is not a sequence: {error}.") from None
    return given


@dataclass(frozen=True)
class WildType:
    """`start` is the first residue's position, and the model reads `limit` residues."""

    sequence: str
    start: int
    limit: int

    def mutated(self, cell: str) -> tuple[str, str | None] | None:
        """As `split` gives them, or None if `cell` is a whole sequence. Raises ValueError."""
        wild, structure = split(self.sequence)
        if cell.lower() in _UNCHANGED:
            return wild, structure
        if not any(map(str.isdigit, cell)):
            if len(cell) < len(wild) / 2:  # `Parent` and `None` are made of residues too.
                raise ValueError(
                    f"{cell[:20]!r} is not WT or a substitution such as A12C, and is too short "
                    "for a whole sequence"
                )
            return None
        residues, changed = list(wild), set()
        for word in _BETWEEN.split(cell):
            if not (match := _ONE.fullmatch(word)) or match[3] in "*Xx":  # both mark a stop
                raise ValueError(f"{word[:20]!r} is not a substitution such as A12C")
            index = int(match[2]) - self.start
            if not 0 <= index < len(wild) or wild[index] != match[1].upper():
                found = wild[index] if 0 <= index < len(wild) else "no residue"
                raise ValueError(
                    f"{word}: the wild type has {found} there, with wild_type_start={self.start}"
                )
            if index >= self.limit:
                raise ValueError(f"{word} lies past the {self.limit:,} residues that are read")
            if index in changed:
                raise ValueError(f"{word} changes a position for the second time")
            changed.add(index)
            residues[index] = wild[index] if match[3] == "=" else match[3].upper()
        return "".join(residues), structure
