"""From `--data` to samples. The tokens are kept in the run folder, for the next start."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import safetensors.numpy
import xxhash

from surefoot.errors import SurefootError
from surefoot.recipes.files.corpus import corpus_files, holds_records
from surefoot.recipes.files.folders import splits_digest
from surefoot.recipes.files.read import peek
from surefoot.recipes.files.unread import check_unread
from surefoot.recipes.job import Job
from surefoot.recipes.lm import chat, conversations, data
from surefoot.recipes.lm.settings import Settings
from surefoot.recipes.lm.tokens import Tokenizer

_WORTH_KEEPING = 200_000
"""Fewer tokens than this take under a second to make again."""
_DECIDING = {"text_column", "prompt_column", "answer_column", "form", "split_column", "split_by"}
_DECIDING |= {"seed", "skip_bad_rows", "valid_tokens"}


@dataclass(frozen=True)
class Loaded:
    """`layout` is None for running text. The Trainer is to get the `callbacks`."""

    data: data.Data
    layout: chat.Layout | None = None
    callbacks: list[Any] = field(default_factory=list)


class _AfterFirstStep:
    """Until a run has started, the folder may be someone else's, or another job's."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._pending = [action]

    def after_step(self, trainer: Any, values: Any) -> None:
        while self._pending:
            with suppress(SurefootError):  # The tokens only save time, so they may be lost.
                self._pending.pop()()


def load(job: Job[Settings], tokenizer: Tokenizer, limit: int | None) -> Loaded:
    """`limit` is the most tokens that an example may have."""
    path, settings = job.data, job.settings
    if path is None:
        digest = xxhash.xxh3_128_hexdigest(data.python_topics().encode())
        arrays = data.tokenized(None, tokenizer, settings)
        return Loaded(data.as_data(arrays, digest, None, tokenizer, settings))

    paths = corpus_files(path)
    digest, first = splits_digest(paths), paths["train"][0]
    if columns := conversations.columns_of(first, settings):
        layout = chat.Layout.of(tokenizer, settings, columns)
        if layout.style == "template":  # Another template would make other samples of the files.
            template = json.dumps([digest, tokenizer.pretrained.chat_template])
            digest = xxhash.xxh3_128_hexdigest(template.encode())
        arrays, callbacks = _kept(
            job, tokenizer, digest, partial(chat.tokenized, paths, columns, layout, settings, limit)
        )
        return Loaded(chat.as_data(arrays, digest), layout, callbacks)

    if holds_records(first):
        chosen = settings.form == "text" or settings.text_column is not None
        advice = "Name one column with text_column=, or two with prompt_column= and answer_column="
        check_unread(peek(first, [data.text_column(settings)]), None if chosen else advice)
    arrays, callbacks = _kept(
        job, tokenizer, digest, partial(data.tokenized, path, tokenizer, settings)
    )
    return Loaded(data.as_data(arrays, digest, path, tokenizer, settings), None, callbacks)


def _kept(
    job: Job[Settings], tokenizer: Tokenizer, digest: str, tokenize: Callable[[], data.Arrays]
) -> tuple[data.Arrays, list[Any]]:
    """The tokens that an earlier start kept, or else new ones and the callback that keeps them."""
    if tokenizer.pretrained is None:  # Bytes are their own tokens.
        return tokenize(), []
    key = " ".join([digest, tokenizer.hash, job.settings.model_dump_json(include=_DECIDING)])
    if job.stored and (found := job.place.recall("tokens", key)) is not None:
        return safetensors.numpy.load(found), []
    arrays = tokenize()
    if sum(map(len, arrays.values())) < _WORTH_KEEPING:
        return arrays, []
    return arrays, [
        _AfterFirstStep(lambda: job.place.keep("tokens", key, safetensors.numpy.save(arrays)))
    ]
