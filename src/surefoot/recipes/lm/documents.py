"""The documents of a file of any size, one after another, in bounded memory."""

from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from pathlib import Path

from surefoot.errors import SurefootError
from surefoot.recipes.files import Column, Row
from surefoot.recipes.files.columns import listed
from surefoot.recipes.files.decode import COMPRESSIONS, DataFile, lines_of, sound
from surefoot.recipes.files.folders import FORMATS, entries, suffix
from surefoot.recipes.files.read import STARTS, peek, raw_rows
from surefoot.recipes.files.rows import log, shown
from surefoot.recipes.files.unread import check_unread

_KINDS = {name: kind for name, kind in FORMATS.items() if kind not in ("smi", "sdf")}
_NAMED_BAD_ROWS = 20

Part = tuple[str, bool]
"""Text, and whether it ends its document."""


def input_files(path: Path) -> list[Path]:
    """A file, or the data files under a folder, in order of name."""
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise SurefootError(f"{path} is a pipe, a device or a broken link. Give a file's path.")
    if (path / "tokens.json").is_file() and (path / "tokenizer").is_dir():
        return []  # An earlier corpus, whose JSON files are not text to train on.
    everything = entries(path, set(map(suffix, path.iterdir())))
    data = [entry for entry in everything if _holds_data(entry)]
    if others := sorted(set(everything) - set(data)):
        names = listed([entry.name for entry in others])
        log.warning("%s: these are read only if you give them by name: %s.", path, names)
    return [file for entry in data for file in input_files(entry)]


def _holds_data(entry: Path) -> bool:
    if entry.is_dir():
        return not entry.is_symlink()  # A link may lead back up.
    return suffix(entry) in _KINDS or entry.suffix.lower() in COMPRESSIONS


class Documents:
    """Reads files. A text file is one document or, `by_line`, one for each line with text."""

    def __init__(self, column: Column, *, by_line: bool, skip_bad_rows: bool) -> None:
        self._column, self._by_line, self._skip = column, by_line, skip_bad_rows
        self.skipped = 0
        self._file: DataFile | None = None

    @property
    def bytes_read(self) -> int:
        """Of the file at hand, as it is on disk."""
        return self._file.bytes_read if self._file else 0

    def of(self, path: Path) -> Iterator[Part]:
        file = self._file = DataFile(path, whole=False)
        kind = _KINDS.get(suffix(path))
        if kind is None:  # as in `part-00000` or `web.jsonl.03`
            kind = "jsonl" if STARTS["jsonl"].match(next(file.pieces(), "")) else "text"
        if kind not in ("text", "fasta") and self._column.override is None:
            check_unread(peek(path, [self._column]), "Name the one to read with --column NAME")
        if kind != "text":
            return self._checked(raw_rows(file, [self._column])[0])
        if self._by_line:
            lines = enumerate(lines_of(path, file.pieces()), 1)
            texts = ((number, line.removesuffix("\n")) for number, line in lines if line.strip())
            return self._checked(Row(path, n, {self._column.role: text}) for n, text in texts)
        # A tokenizer needs a hundred times its input's memory, so a long text goes in pieces.
        pieces = pairwise(chain(sound(path, file.pieces()), [""]))
        return ((piece, not following) for piece, following in pieces)

    def _checked(self, rows: Iterable[Row]) -> Iterator[Part]:
        for row in rows:
            text = row.values.get(self._column.role, None)
            if (problem := row.problem or _problem(text)) is None:
                yield str(text), True
                continue
            if not self._skip:
                raise SurefootError(
                    f"{row.where}: {problem}. Fix it, or pass --skip-bad-rows, and run the command "
                    "again: it goes on from there."
                )
            self.skipped += 1
            if self.skipped <= _NAMED_BAD_ROWS:
                log.warning("Skipping %s: %s.", row.where, problem)


def _problem(text: object) -> str | None:
    if text is None:
        return "its text is null or missing"
    if not isinstance(text, str):
        return f"its text is not a string: {shown(text)}"
    try:
        text.encode()
    except UnicodeEncodeError:
        return "not valid UTF-8"
    return None
