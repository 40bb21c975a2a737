"""LJSpeech's layout: lines of `id|transcript|normalised transcript`, beside `wavs/ID.wav`."""

import os
from itertools import islice
from pathlib import Path

from surefoot.recipes import files

_LINES_TRIED = 20


def find(path: Path) -> Path | None:
    """The list, if `path` is one or is the folder with `metadata.csv`."""
    listed = path / "metadata.csv" if path.is_dir() else path
    if listed.suffix.lower() not in (".csv", ".txt") or not listed.is_file():
        return None
    if not listed.with_name("wavs").is_dir():
        return None
    lines = (content for _, content in islice(files.read_lines(listed), _LINES_TRIED))
    keys = (content.partition("|")[0].strip() for content in lines if "|" in content)
    return listed if any(os.path.isfile(listed.parent / _source(key)) for key in keys) else None


def read(listed: Path) -> list[files.Row]:
    """Not as CSV: a transcript's quotes are text, and often do not close."""
    rows = []
    for line, content in files.read_lines(listed):
        key, *texts = (cell.strip() for cell in content.split("|"))
        target = next(filter(None, reversed(texts)), None)
        row = files.Row(listed, line, {"key": key, "source": _source(key), "target": target})
        if target is None or len(texts) > 2:
            row.problem = "expected id|transcript, or id|transcript|normalised transcript"
        rows.append(row)
    return rows


def _source(key: str) -> str:
    return f"wavs/{key}.wav"
