"""Transcripts: their normal form, the CTC alphabet, and error counts."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import groupby, pairwise

from surefoot.errors import need

# Scripts that put no space between words: Thai and Lao, Tibetan, Myanmar, Khmer, kana, Han.
_UNSPACED = (
    "\u0e00-\u0eff\u0f00-\u0fff\u1000-\u109f\u1780-\u17ff\u3001-\u30ff\uff66-\uff9f"
    "\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af"
)
_WORD = re.compile(f"[{_UNSPACED}]|[^\\s{_UNSPACED}]+")


def normalise(text: str, *, lowercase: bool) -> str:
    """Accents composed, and single spaces between words."""
    return " ".join(unicodedata.normalize("NFC", text.lower() if lowercase else text).split())


class Alphabet:
    """The model's outputs. One that writes nothing, such as the blank, has the symbol ""."""

    def __init__(self, symbols: Sequence[str], blank: int = 0) -> None:
        self.symbols = list(symbols)
        self.blank = blank
        self._ids = {symbol: index for index, symbol in enumerate(symbols)}

    @classmethod
    def of(cls, texts: Iterable[str]) -> "Alphabet":
        return cls(["", *sorted({character for text in texts for character in text})])

    def encode(self, text: str) -> list[int]:
        """Leaves out unknown characters. They still count as errors, which compare the text."""
        return [self._ids[character] for character in text if character in self._ids]

    def decode(self, path: Iterable[int]) -> str:
        """The text of one output a frame: repeats merge, then blanks go."""
        return " ".join("".join(self.symbols[index] for index, _ in groupby(path)).split())


def frames_needed(text: str) -> int:
    """CTC needs a frame for each character, and a blank between two that are the same."""
    return len(text) + sum(first == second for first, second in pairwise(text))


def word_errors(references: Sequence[str], hypotheses: Sequence[str]) -> tuple[int, int]:
    """Edits and reference words. In a script without spaces, each character is a word."""
    return _errors(_WORD, references, hypotheses)


def character_errors(references: Sequence[str], hypotheses: Sequence[str]) -> tuple[int, int]:
    """Edits and reference characters, not counting spaces."""
    return _errors(re.compile(r"\S"), references, hypotheses)


def _errors(
    unit: re.Pattern[str], references: Sequence[str], hypotheses: Sequence[str]
) -> tuple[int, int]:
    counts = need("jiwer", "speech").process_words(
        [" ".join(unit.findall(text)) for text in references],
        [" ".join(unit.findall(text)) for text in hypotheses],
    )
    wrong = counts.substitutions + counts.deletions
    return wrong + counts.insertions, wrong + counts.hits
