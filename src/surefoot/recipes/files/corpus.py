"""Running text for language models: one file, or a folder of them."""

from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from surefoot.errors import SurefootError
from surefoot.recipes.files import limits
from surefoot.recipes.files.columns import Column
from surefoot.recipes.files.decode import read_text
from surefoot.recipes.files.folders import (
    FORMATS,
    entries,
    split_paths,
    splits_digest,
    suffix,
    warn_of_unread,
)
from surefoot.recipes.files.read import read_marked, read_rows
from surefoot.recipes.files.rows import Row
from surefoot.recipes.files.splits import usable

_PLAIN = {".txt", ".text", ".raw", ".tokens"}
_PROSE = _PLAIN | {".md", ".rst", ""}
_RECORDS = {name for name, kind in FORMATS.items() if kind in ("table", "json", "jsonl", "parquet")}
_FASTA = {name for name, kind in FORMATS.items() if kind == "fasta"}
TEXT = Column("text", ("content", "document", "body", "sentence"))


@dataclass(frozen=True)
class Corpus:
    """The text of each split; None where the user gave none. `digest` hashes the files."""

    train: str
    valid: str | None
    test: str | None
    digest: str


def read_corpus(
    path: str | Path,
    *,
    column: Column = TEXT,
    skip_bad_rows: bool = False,
    split_column: str | int | None = "auto",
    sequence_end: str | None = "\n",
) -> Corpus:
    """Read a file, a folder with train, valid and test, or all the text files under a folder.

    Files are joined in order of name, each on a new line. A table or JSON file gives the
    texts of `column`, with a blank line between them. `split_column` is as in `read_splits`.
    FASTA gives its sequences, each followed by `sequence_end`, or with None all of its text.
    """
    path = Path(path).expanduser()
    files = corpus_files(path)
    if "train" in (found := _split_paths(path)):
        warn_of_unread(path, found, _PROSE | _RECORDS, entries(path, {".txt"}))
    if all(holds_records(file) for paths in files.values() for file in paths):
        for paths in files.values():
            limits.check_bytes(path, sum(file.stat().st_size for file in paths if file.exists()))
        rows = usable(read_marked(files, [column], split_column), None, skip_bad_rows=skip_bad_rows)
        texts = {split: _paragraphs(part, column) for split, part in rows.items()}
    else:
        texts = {
            s: _joined(path, paths, column, skip_bad_rows, sequence_end)
            for s, paths in files.items()
        }
    return Corpus(texts["train"], texts.get("valid"), texts.get("test"), splits_digest(files))


def corpus_files(path: Path) -> dict[str, list[Path]]:
    """The files that `read_corpus` reads for each split."""
    if "train" not in (found := _split_paths(path)):
        return {"train": _files(path)}
    return {split: [f for p in paths for f in _files(p)] for split, paths in found.items()}


def holds_records(file: Path) -> bool:
    """Whether it is a table, JSON or Parquet, by its name."""
    return suffix(file) in _RECORDS


def _split_paths(path: Path) -> dict[str, list[Path]]:
    if not path.is_dir():
        return {}
    found = split_paths(path, _PROSE | _RECORDS)
    return found if "train" in found else split_paths(path, _FASTA)


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    # Beside .txt files or tables, a Markdown file is a note about the data.
    files = (
        _under(path, _PLAIN)
        or _under(path, _RECORDS)
        or _under(path, _FASTA)
        or _under(path, _PROSE)
    )
    if not files:
        raise SurefootError(f"{path} holds no text file. Add .txt files, or give one file.")
    return files


def _under(folder: Path, suffixes: set[str]) -> list[Path]:
    files = []
    for entry in entries(folder, suffixes):
        if not entry.is_dir():
            files.append(entry)
        elif not entry.is_symlink():  # A link may lead back up.
            files += _under(entry, suffixes)
    return files


def _paragraphs(rows: list[Row], column: Column) -> str:
    files = (part for _, part in groupby(rows, key=lambda row: row.path))
    return "".join("\n\n".join(row[column.role] for row in part) + "\n" for part in files)


def _joined(
    root: Path, files: list[Path], column: Column, skip_bad_rows: bool, sequence_end: str | None
) -> str:
    parts: list[str] = []
    size = 0
    for file in files:
        if holds_records(file):
            text = _paragraphs(read_rows(file, [column], skip_bad_rows=skip_bad_rows), column)
        elif suffix(file) in _FASTA and sequence_end is not None:
            rows = read_rows(file, [column], skip_bad_rows=skip_bad_rows)
            text = "".join(row[column.role] + sequence_end for row in rows)
        else:
            text = read_text(file)
        size += len(text)
        limits.check_bytes(root, size)
        if text:
            parts += ["\n", text] if parts and not parts[-1].endswith("\n") else [text]
    if all(part.isspace() for part in parts):
        raise SurefootError(f"{files[0]} holds no text. Check that it is the right file.")
    return "".join(parts)
