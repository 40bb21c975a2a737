"""Text as token numbers: its UTF-8 bytes, or a Hugging Face tokenizer's pieces."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from surefoot import SurefootError
from surefoot.recipes.lm.encoding import tokenizer_hash

_CHUNK_CHARACTERS = 100_000


class Tokenizer(Protocol):
    size: int
    mask: int
    """The token that hides another. Only a masked model's tokenizer has one."""
    frame: tuple[list[int], list[int]]
    """The special tokens that a masked model expects before and after its text."""
    start: int
    """The token that a causal model continues when it is given no text."""
    end: int
    """The token that ends an answer."""
    name: str
    pretrained: Any
    """The Hugging Face tokenizer behind it, or None."""

    @property
    def hash(self) -> str: ...

    def encode(self, text: str) -> np.ndarray: ...

    def decode(self, tokens: Sequence[int]) -> str: ...


class Bytes:
    """One token for each byte. Nothing is learned from the data, so all peers of a swarm agree."""

    size = 257
    mask = end = 256  # a masked model has no answers, and a causal one no masks
    start = ord("\n")
    name = hash = "bytes"
    pretrained: Any = None

    def __init__(self) -> None:
        self.frame: tuple[list[int], list[int]] = ([], [])

    def encode(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(errors="replace"), dtype=np.uint8)

    def decode(self, tokens: Sequence[int]) -> str:
        return bytes(ord("_") if each == self.mask else each for each in tokens).decode(
            errors="replace"
        )


class Pieces:
    """A Hugging Face tokenizer."""

    def __init__(self, tokenizer: Any, name: str, *, masked: bool) -> None:
        self.pretrained = tokenizer
        self.name = name
        self.size = len(tokenizer)
        starts = (tokenizer.bos_token_id, tokenizer.eos_token_id, 0)
        self.start: int = next(token for token in starts if token is not None)
        ends = (tokenizer.eos_token_id, tokenizer.sep_token_id, self.start)
        self.end: int = next(token for token in ends if token is not None)
        self.mask: int = tokenizer.mask_token_id
        self.frame: tuple[list[int], list[int]] = ([], [])
        if masked:
            if tokenizer.mask_token is None:
                raise SurefootError(f"{name} has no mask token. Use objective=causal.")
            framed = tokenizer(tokenizer.mask_token)["input_ids"]
            middle = framed.index(self.mask)
            self.frame = (framed[:middle], framed[middle + 1 :])

    @cached_property
    def hash(self) -> str:
        return tokenizer_hash(self.pretrained)

    def encode(self, text: str) -> np.ndarray:
        parts = [
            np.array(self.pretrained.encode(chunk, add_special_tokens=False, verbose=False), "i4")
            for chunk in _chunks(text)
        ]
        return np.concatenate(parts) if parts else np.empty(0, "i4")

    def decode(self, tokens: Sequence[int]) -> str:
        return self.pretrained.decode(list(tokens))


def _chunks(text: str) -> Iterator[str]:
    """Pieces that end with a line: a tokenizer needs a hundred times its input's memory."""
    start = 0
    while start < len(text):
        limit = start + _CHUNK_CHARACTERS
        stop = limit if limit >= len(text) else text.rfind("\n", start, limit) + 1 or limit
        yield text[start:stop]
        start = stop
