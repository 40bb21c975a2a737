"""The documents of a file of any size, one after another, in bounded memory."""

import csv
import io
import json
import lzma
import re
import zlib
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, cast

from fsspec.compression import compr

from surefoot.errors import SurefootError, need
from surefoot.recipes.files import Column
from surefoot.recipes.files.columns import listed, match_names
from surefoot.recipes.files.folders import FORMATS, entries, suffix
from surefoot.recipes.files.objects import json_rows
from surefoot.recipes.files.rows import log, shown
from surefoot.recipes.files.tables import find_layout

_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd"}
_KINDS = {name: kind for name, kind in FORMATS.items() if kind not in ("fasta", "smi")}
_DECODER = json.JSONDecoder(strict=False)
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
_ONE_VALUE_START = re.compile(r"\s*(\[|\{[ \t]*[\r\n])")
"""Of an array, or of an object that is spread over lines."""
_PIECE_CHARACTERS = 2**18
"""A tokenizer needs a hundred times its input's memory, so a longer text file goes in pieces."""
_LONGEST_LINE = 2**26
_LARGEST_VALUE_MIB = 1024
_HEAD_CHARACTERS = 2**16
_LONGEST_HEAD = 2**24
_HEAD_LINES = 20
_NAMED_BAD_ROWS = 20

Part = tuple[str, bool]
"""Text, and whether it ends its document."""


@dataclass(frozen=True)
class _Bad:
    problem: str


_Record = tuple[str, int, Any]
"""The unit and the number of a place in the file, and the text there or a `_Bad`."""


def input_files(path: Path) -> list[Path]:
    """A file, or the data files under a folder, in order of name."""
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise SurefootError(f"{path} is a pipe, a device or a broken link. Give a file's path.")
    if (path / "tokens.json").is_file() and (path / "tokenizer").is_dir():
        return []  # An earlier corpus, whose JSON files are not text to train on.
    # A link to a folder may lead back up.
    data = entries(path, {*_KINDS, *_COMPRESSIONS})
    data = [entry for entry in data if not (entry.is_dir() and entry.is_symlink())]
    if others := sorted(set(entries(path, set(map(suffix, path.iterdir())))) - set(data)):
        names = listed([entry.name for entry in others])
        log.warning("%s: these are read only if you give them by name: %s.", path, names)
    return [file for entry in data for file in input_files(entry)]


class Documents:
    """Reads files. A text file is one document or, `by_line`, one for each line with text."""

    def __init__(self, column: Column, *, by_line: bool, skip_bad_rows: bool) -> None:
        self._column, self._by_line, self._skip = column, by_line, skip_bad_rows
        self.skipped = 0
        self._raw: IO[bytes] | None = None

    @property
    def bytes_read(self) -> int:
        """Of the file at hand, as it is on disk."""
        return 0 if self._raw is None or self._raw.closed else self._raw.tell()

    def of(self, path: Path) -> Iterator[Part]:
        packing = _COMPRESSIONS.get(path.suffix.lower())
        kind = _KINDS.get(Path(path.stem if packing else path.name).suffix.lower())
        if packing is not None and packing not in compr:
            raise SurefootError(f"{path} is compressed with zstd. Run: pip install zstandard")
        try:
            with ExitStack() as stack:
                self._raw = stack.enter_context(path.open("rb"))
                if kind == "parquet":
                    yield from self._checked(path, self._parquet(path, self._raw))
                    return
                file = stack.enter_context(_as_text(compr[packing](self._raw, mode="rb")))
                yield from self._decoded(path, kind, file)
        except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError) as error:
            raise SurefootError(f"Cannot read {path}: {error}. Copy it again.") from None

    def _decoded(self, path: Path, kind: str | None, file: io.TextIOWrapper) -> Iterator[Part]:
        start = cast(io.BufferedReader, file.buffer).peek().decode(file.encoding, "ignore")
        if kind is None:  # as in `part-00000` or `web.jsonl.03`
            kind = "json" if _JSON_START.match(start) else "text"
        _refuse_binary(path, start if kind == "text" else start.partition("\n")[0])
        if kind == "text" and not self._by_line:
            return _running_text(path, file)
        if kind == "text":
            records = _text_lines(_lines(path, file))
        elif kind == "table":
            records = self._table(path, _lines(path, file))
        elif _ONE_VALUE_START.match(start):
            records = self._json_value(path, file, by_line=kind == "jsonl")
        else:
            records = self._json_lines(path, _lines(path, file))
        return self._checked(path, records)

    def _checked(self, path: Path, records: Iterator[_Record]) -> Iterator[Part]:
        for unit, number, text in records:
            if (problem := _problem(text)) is None:
                yield text, True
                continue
            if not self._skip:
                raise SurefootError(
                    f"{path}, {unit} {number}: {problem}. Fix it, or pass --skip-bad-rows, and "
                    "run the command again: it goes on from there."
                )
            self.skipped += 1
            if self.skipped <= _NAMED_BAD_ROWS:
                log.warning("Skipping %s, %s %d: %s.", path, unit, number, problem)

    def _json_value(self, path: Path, file: IO[str], *, by_line: bool) -> Iterator[_Record]:
        """One value over the whole file, which can only be parsed in memory."""
        whole = "".join(file.read(2**20) for _ in range(_LARGEST_VALUE_MIB))
        if file.read(1):
            raise SurefootError(
                f"{path} is one JSON value of more than {_LARGEST_VALUE_MIB:,} MiB. "
                "Save it as JSON Lines, with one document on each line."
            )
        for row in json_rows(path, whole, [self._column], by_line=by_line):
            text = row.values.get(self._column.role)
            yield row.unit, row.line, _Bad(row.problem) if row.problem else text

    def _json_lines(self, path: Path, lines: Iterator[str]) -> Iterator[_Record]:
        filled = ((number, line) for number, line in enumerate(lines, 1) if not line.isspace())
        head = list(islice(filled, _HEAD_LINES))
        # From several lines, as the first may be the one that lacks its text.
        objects = [value for _, line in head if isinstance(value := _parsed(line), dict)]
        fields = list(dict.fromkeys(chain.from_iterable(objects)))
        key = self._chosen(path, fields) if objects else self._column.override or "text"
        for number, line in chain(head, filled):
            if isinstance(value := _parsed(line), dict):
                value = value[key] if key in value else _Bad(f"it has no {shown(key)}")
            yield "line", number, value

    def _table(self, path: Path, lines: Iterator[str]) -> Iterator[_Record]:
        head = _table_head(lines)
        if not "".join(head).strip():
            return
        layout = find_layout(path, "".join(head), [self._column], prose=False)
        position, header = layout.positions[self._column.role], layout.header or (0, [])
        csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_LINE))
        # Unless it is strict, a reader swallows the rows that follow a stray opening quote.
        rows = csv.reader(
            chain(head, lines),
            delimiter=layout.delimiter or "\0",
            skipinitialspace=True,
            strict=True,
        )
        while True:
            number = rows.line_num + 1
            try:
                if (cells := next(rows, None)) is None:
                    return
            except csv.Error as error:
                if number > header[0]:
                    yield (
                        "line",
                        number,
                        _Bad(f"badly quoted, up to line {rows.line_num} ({error})"),
                    )
                continue
            if number <= header[0] or not "".join(cells).strip() or cells == header[1]:
                continue
            fits = position < len(cells) and not any(cells[layout.width :])
            problem = _Bad(f"{len(cells)} cells where {layout.width} are expected")
            yield "line", number, cells[position] if fits else problem

    def _parquet(self, path: Path, raw: IO[bytes]) -> Iterator[_Record]:
        arrow, parquet = need("pyarrow", "parquet"), need("pyarrow.parquet", "parquet")
        try:
            file = parquet.ParquetFile(raw, buffer_size=2**20, pre_buffer=False)
            name = self._chosen(path, file.schema_arrow.names)
            batches = file.iter_batches(256, columns=[name], use_threads=False)
            texts = chain.from_iterable(batch[0].to_pylist() for batch in batches)
            for number, text in enumerate(texts, 1):
                # Older writers store strings as plain bytes.
                text = text.decode(errors="surrogateescape") if isinstance(text, bytes) else text
                yield "row", number, text
        except arrow.ArrowException as error:
            raise SurefootError(f"{path} is not a sound Parquet file: {error}") from None

    def _chosen(self, path: Path, fields: list[str]) -> str:
        return fields[match_names(path, fields, [self._column])[self._column.role]]


def _table_head(lines: Iterator[str]) -> list[str]:
    """The first lines, up to the end of a row: those of half a cell would pass for rows."""
    head, size, quotes = [], 0, 0
    for line in lines:
        head.append(line)
        size, quotes = size + len(line), quotes + line.count('"')
        if size >= (_LONGEST_HEAD if quotes % 2 else _HEAD_CHARACTERS):
            break
    return head


def _parsed(line: str) -> Any:
    try:
        return _DECODER.decode(line.lstrip("\ufeff"))
    except (ValueError, RecursionError) as error:
        return _Bad(f"not valid JSON ({getattr(error, 'msg', 'too deep or too long')})")


def _as_text(file: Any) -> io.TextIOWrapper:
    """Bytes that are not UTF-8 come through as surrogates, so that their line can be named."""
    buffered = io.BufferedReader(file)
    if buffered.peek(2)[:2] in (BOM_UTF16_LE, BOM_UTF16_BE):
        return io.TextIOWrapper(buffered, "utf-16")
    return io.TextIOWrapper(buffered, "utf-8-sig", "surrogateescape")


def _problem(text: Any) -> str | None:
    if isinstance(text, _Bad):
        return text.problem
    if not isinstance(text, str):
        return "its text is null" if text is None else f"its text is not a string: {shown(text)}"
    try:
        text.encode()
    except UnicodeEncodeError:
        return "not valid UTF-8"
    return None


def _lines(path: Path, file: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(partial(file.readline, _LONGEST_LINE), ""), 1):
        if len(line) == _LONGEST_LINE:
            raise SurefootError(
                f"{path}, line {number} is longer than {_LONGEST_LINE:,} characters. "
                "Save the file with one document on each line."
            )
        yield line


def _text_lines(lines: Iterator[str]) -> Iterator[_Record]:
    for number, line in enumerate(lines, 1):
        if not line.isspace():
            yield "line", number, line.removesuffix("\n")


def _running_text(path: Path, file: IO[str]) -> Iterator[Part]:
    number, piece = 1, file.read(_PIECE_CHARACTERS)
    while piece:
        piece += file.readline(_PIECE_CHARACTERS)
        if _problem(piece):
            number += next(n for n, line in enumerate(piece.split("\n")) if _problem(line))
            raise SurefootError(
                f"{path}, line {number}: not valid UTF-8. Save the file as UTF-8, and run the "
                "command again: it goes on from there."
            )
        following = file.read(_PIECE_CHARACTERS)
        yield piece, not following
        number, piece = number + piece.count("\n"), following


def _refuse_binary(path: Path, start: str) -> None:
    if "\0" in start[:1024]:
        raise SurefootError(
            f"{path} is not UTF-8 text: it holds zero bytes. Unpack it if it is an archive, or "
            "save it as UTF-8."
        )
