"""Text cut into samples of (tokens, targets)."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from surefoot import SurefootError
from surefoot.recipes import files
from surefoot.recipes.lm.settings import Settings
from surefoot.recipes.lm.tokens import Tokenizer

IGNORED = -100
"""The target of a position that adds nothing to the loss."""
Sample = tuple[Tensor, Tensor]
Arrays = dict[str, np.ndarray]


class Objective:
    """Makes a sample of a stretch of tokens."""

    def __init__(self, tokenizer: Tokenizer, settings: Settings) -> None:
        self._tokenizer, self._mask_share = tokenizer, settings.mask_share
        self.causal, self.context = settings.objective == "causal", settings.context
        self.window = settings.context - sum(map(len, tokenizer.frame)) + self.causal
        """The tokens that a sample takes. A causal one needs one more, as its last target."""

    def sample(self, window: np.ndarray, seed: int | None) -> Sample:
        """It may change `window`. With no `seed`, masks come from the step's global generator.

        Held-out masks must never change, whatever the step, the batch size or the processes.
        """
        if self.causal:
            return torch.from_numpy(window[:-1]), torch.from_numpy(window[1:])
        random = np.random if seed is None else np.random.RandomState(seed % 2**32)
        chosen = random.permutation(len(window))[: max(1, round(self._mask_share * len(window)))]
        targets = np.full_like(window, IGNORED)
        targets[chosen] = window[chosen]
        # As in BERT: 80% are hidden, 10% are replaced at random and 10% are left.
        fate = random.random_sample(len(chosen))
        window[chosen[fate < 0.8]] = self._tokenizer.mask
        replaced = chosen[fate >= 0.9]
        window[replaced] = random.randint(self._tokenizer.size, size=len(replaced))
        before, after = self._tokenizer.frame
        return (
            torch.tensor([*before, *window.tolist(), *after]),
            torch.from_numpy(np.pad(targets, (len(before), len(after)), constant_values=IGNORED)),
        )


class Windows:
    """Consecutive stretches of a text. In training they shift and are masked anew each time."""

    def __init__(
        self, tokens: np.ndarray, tokenizer: Tokenizer, settings: Settings, *, training: bool
    ) -> None:
        self.tokens, self.training = tokens, training
        self._objective = objective = Objective(tokenizer, settings)
        self._usable = len(tokens) - objective.causal
        self._length = min(objective.window - objective.causal, self._usable)
        self.tokens_per_sample = self._length + sum(map(len, tokenizer.frame))

    def __len__(self) -> int:
        return self._usable // self._length

    def __getitem__(self, index: int) -> Sample:
        if not 0 <= index < len(self):
            raise IndexError(index)
        start = index * self._length
        if self.training:
            start += np.random.randint(min(self._length, self._usable - self._length - start + 1))
        window = self.tokens[start : start + self._length + self._objective.causal]
        return self._objective.sample(window.astype(np.int64), None if self.training else index)


@dataclass(frozen=True)
class Data:
    train: Any
    valid: Any
    test: Any
    """None if the user gave none."""
    digest: str
    held_out: list[int]
    """Validation tokens for the closing sample to go on from."""


def tokenized(path: Path | None, tokenizer: Tokenizer, settings: Settings) -> Arrays:
    """The tokens of each split of the user's text, or else of Python's own documentation."""
    if path is None:
        return {"train": tokenizer.encode(python_topics())}
    end = getattr(tokenizer.pretrained, "eos_token", None) or ""
    corpus = files.read_corpus(
        path,
        column=text_column(settings),
        skip_bad_rows=settings.skip_bad_rows,
        split_column=settings.split_column,
        sequence_end=None if settings.form == "text" else end + "\n",
    )
    texts = {"train": corpus.train, "valid": corpus.valid, "test": corpus.test}
    return {split: tokenizer.encode(text) for split, text in texts.items() if text is not None}


def as_data(
    arrays: Arrays, digest: str, path: Path | None, tokenizer: Tokenizer, settings: Settings
) -> Data:
    def windows(tokens: np.ndarray, split: str) -> Windows:
        if len(tokens) < 2:
            raise SurefootError(f"{path} is too short: it leaves no {split} text. Add more.")
        return Windows(tokens, tokenizer, settings, training=split == "training")

    train, valid = arrays["train"], arrays.get("valid")
    if valid is None:
        cut = len(train) - min(settings.valid_tokens, len(train) // 10)
        train, valid = train[:cut], train[cut:]
    return Data(
        windows(train, "training"),
        windows(valid, "validation"),
        windows(arrays["test"], "test") if "test" in arrays else None,
        digest,
        valid[: settings.context // 2].tolist(),
    )


def text_column(settings: Settings) -> files.Column:
    names = ("prompt", "content", "document", "body", "sentence")
    return files.Column("text", names, override=settings.text_column)


def python_topics() -> str:
    from pydoc_data.topics import topics

    # Topics quote each other whole, which would put held-out text into training.
    paragraphs = dict.fromkeys(part for text in topics.values() for part in text.split("\n\n"))
    return "\n\n".join(paragraphs)
