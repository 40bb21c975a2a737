"""A Hugging Face tokenizer, set to turn many documents into ids."""

import json
import tempfile
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_128_hexdigest

from surefoot.errors import SurefootError
from surefoot.recipes.lm.documents import Part
from surefoot.recipes.pretrained import Pretrained

_PROBE = " The naïve  Tokenizer's 1,234.5\n\tpieces: MKVLA 漢字"


def tokenizer_hash(tokenizer: Any) -> str:
    """The same for tokenizers that give the same ids, wherever and however they are stored."""
    vocabulary = sorted(tokenizer.get_vocab().items())
    pieces = tokenizer.encode(_PROBE, add_special_tokens=False, verbose=False)
    return xxh3_128_hexdigest(json.dumps([vocabulary, pieces]).encode())


class Encoder:
    """`encode` may be called from several threads."""

    def __init__(self, name: str) -> None:
        self._tokenizer = Pretrained(name, setting="--tokenizer", extra="lm").tokenizer()
        tokenizer = self._tokenizer
        ends = [end for end in (tokenizer.eos_token_id, tokenizer.sep_token_id) if end is not None]
        if not ends:
            raise SurefootError(
                f"The tokenizer {name} has no end token to put after each document. Save it with "
                "an eos_token or a sep_token."
            )
        self.end: int = ends[0]
        self.size: int = max(tokenizer.get_vocab().values()) + 1
        # This call also turns off any padding and truncation that the tokenizer was saved with.
        self.hash = tokenizer_hash(tokenizer)

    def encode(self, parts: Sequence[Part]) -> np.ndarray:
        texts = [text for text, _ in parts]
        if backend := getattr(self._tokenizer, "backend_tokenizer", None):
            # It leaves out the offsets, and lets go of the interpreter's lock.
            rows = [row.ids for row in backend.encode_batch_fast(texts, add_special_tokens=False)]
        else:
            rows = [
                self._tokenizer.encode(t, add_special_tokens=False, verbose=False) for t in texts
            ]
        for row, (_, ends) in zip(rows, parts, strict=True):
            if ends:
                row.append(self.end)
        return np.fromiter(chain.from_iterable(rows), np.uint32, sum(map(len, rows)))

    def files(self) -> dict[str, bytes]:
        """What `AutoTokenizer.from_pretrained` needs."""
        with tempfile.TemporaryDirectory() as folder:
            self._tokenizer.save_pretrained(folder)
            paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
            return {str(path.relative_to(folder)): path.read_bytes() for path in paths}
