"""Columns of text that a language model would not see."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from surefoot.errors import SurefootError
from surefoot.recipes.files.columns import is_bookkeeping, listed, others, plain
from surefoot.recipes.files.rows import Row, log, named

_ANSWERS = {"completion", "output", "response", "answer", "answers", "chosen", "solution"}
_TEXTS = {*_ANSWERS, "choices", "options", "smiles"}
"""Columns that hold text, however few words they have."""


def check_unread(rows: Sequence[Row], advice: str | None) -> None:
    """Name the other columns of `peek`'s rows that hold text which the read ones do not repeat.

    With `advice` on how to choose, refuse if they hold answers, or half as much as is read.
    """
    read, unread, prose = 0, Counter[str](), set()
    for row in rows:
        taken = "\n".join(_texts([v for k, v in row.values.items() if not k.startswith("*")]))
        read += len(taken)
        for name, value in others(row).items():
            for text in filter(lambda text: text.strip() not in taken, _texts(value)):
                unread[name] += len(text)
                if plain(name) in _TEXTS or (_is_prose(text) and not is_bookkeeping(name)):
                    prose.add(name)
    if not (names := [name for name in unread if name in prose]):
        return
    message = f"{named(rows)}: the text in {listed(names)} would not be trained on."
    major = sum(unread[name] for name in names) >= read / 2 or _ANSWERS & set(map(plain, names))
    if advice and major:
        raise SurefootError(f"{message} {advice}, or join the columns into one.")
    log.warning(message.replace("would not be", "is not"))


def _is_prose(text: str) -> bool:
    """Not a label, a date or a URL. Sequences and some scripts have no spaces."""
    words = sum(word.isalpha() for word in text[:1000].split())
    sequence = len(text) >= 20 and text.isalpha()
    return words >= 2 or sequence or (len(text) >= 10 and not text.isascii())


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _texts(each)
