"""What commands print and write. All of it is plain text: nothing is read as markup."""

import contextlib
import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO

from surefoot.errors import StorageError, SurefootError, printable

__all__ = ["printable", "replacing", "sections", "show_notices", "size", "table"]


def show_notices(*, quiet: bool = False) -> None:
    """Send the log to stderr. Every process reads the data, and only one should comment on it."""
    from surefoot.run import progress

    progress.show_notices()
    if quiet:
        progress.log.setLevel(logging.ERROR)


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Lines with their cells in columns."""
    cells = [[re.sub(r"\s", " ", cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def sections(title: str, parts: Iterable[tuple[str, Sequence[str]]], *, width: int) -> str:
    """A title, and under it each part's lines beside its label."""
    lines = [title]
    for label, values in parts:
        lines += [f"  {'' if at else label:<{width}}{value}" for at, value in enumerate(values)]
    return "\n".join(lines)


def size(count: float) -> str:
    """A number of bytes, for people."""
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.0f} {unit}" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"


@contextlib.contextmanager
def replacing(location: str) -> Iterator[IO[bytes]]:
    """A file that appears at its path whole, or not at all."""
    if "://" in location:
        raise SurefootError(f"Cannot write to the URL {location}. Give a path.")
    try:
        with _local(Path(location)) as file:
            yield file
    except OSError as error:
        raise StorageError(f"Could not write {location}: {error}") from error


@contextlib.contextmanager
def _local(path: Path) -> Iterator[IO[bytes]]:
    if path.is_symlink() or (path.exists() and not path.is_file()):
        # Renaming over a link, a pipe or /dev/stdout would replace it instead of writing to it.
        with path.open("wb") as file:
            yield file
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
