"""From a file's bytes to its text, a piece at a time: compression, encoding and line ends."""

import io
import lzma
import operator
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

import chardet
import ftfy
from fsspec.compression import compr

from surefoot.errors import SurefootError
from surefoot.recipes.files import limits
from surefoot.recipes.files.rows import log

COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst")
LINE = re.compile(r"[^\n]*\n|[^\n]+")
PIECE_CHARACTERS = 2**18
LONGEST_LINE = 2**26

# By its first bytes, as browsers and scripts unpack or rename a file and leave its ending.
_PACKINGS = {b"\x1f\x8b": "gzip", b"BZh.1AY": "bz2", b"\xfd7zXZ": "xz", b"[(]\xb5/\xfd": "zstd"}
_BLOCK_BYTES = 2**18
_SEARCHED_BYTES = 2**26
"""How far a file of any size is searched for a byte that shows its encoding."""
_CERTAIN = {
    "ascii": "utf-8",
    "utf-8": "utf-8",
    "utf-8-sig": "utf-8",
    "utf-16": "utf-16",
    "utf-32": "utf-32",
}
_GUESSES = {
    "cp1252": "Windows-1252",
    **dict.fromkeys(["utf-16-le", "utf-16-be"], "UTF-16 with no byte-order mark"),
}
# Almost any bytes decode as Windows-1252, so these are candidates too, in order to be refused.
_OTHER_SCRIPTS = ("cp1250", "cp1251", "cp1253", "cp932", "cp949", "gb18030", "big5")
_CONFIDENT = 0.1
_STRAY_ZEROS = 0.003
"""Less than their share of random bytes, as in an archive."""
_LEAST_EVIDENCE = 8
"""Characters that another script would read otherwise. A guess from fewer is chance."""
_FOREIGN = {
    b"PK\x03\x04": "a zip archive or a workbook. Unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file. Save it as CSV or text",
    b"%PDF-": "a PDF. Save its content as text",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run: git lfs pull",
}


class DataFile:
    """A user's file. One that is to be held in memory `whole` must be within the limits."""

    def __init__(self, path: Path, *, whole: bool) -> None:
        self.path, self.whole = path, whole
        self._raw: io.BufferedReader | None = None

    @property
    def bytes_read(self) -> int:
        """As it is on disk."""
        return 0 if self._raw is None or self._raw.closed else self._raw.tell()

    @contextmanager
    def unpacked(self) -> Iterator[IO[bytes]]:
        path, packing = self.path, None
        if path.exists() and not path.is_file():
            raise SurefootError(f"{path} is a folder or a pipe. Give the path of a file.")
        try:
            with path.open("rb") as self._raw:
                limits.check_bytes(path, path.stat().st_size if self.whole else 0)
                start = self._raw.peek()
                packing = next(
                    (n for magic, n in _PACKINGS.items() if re.match(magic, start)), None
                )
                if packing not in compr:
                    raise SurefootError(
                        f"{path} is compressed with zstd. Run: pip install zstandard"
                    )
                with compr[packing](self._raw, mode="rb") as file:
                    yield file
        except FileNotFoundError:
            raise SurefootError(f"{path} does not exist. Check the path.") from None
        except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError) as error:
            why = getattr(error, "strerror", None) or (
                f"it is a damaged {packing or 'text'} file ({error}). Copy it again"
            )
            raise SurefootError(f"Cannot read {path}: {why}.") from None

    def start(self, count: int) -> bytes:
        with self.unpacked() as file:
            return file.read(count)

    def measure(self) -> bytes:
        """Refuse a file past the limit. Gives the first block that is not plain ASCII, if any."""
        sample, size = b"", 0
        with self.unpacked() as file:
            for block in iter(partial(file.read, _BLOCK_BYTES), b""):
                size += len(block)
                if not sample and (not block.isascii() or b"\0" in block):
                    sample = block + file.readline(_BLOCK_BYTES)  # and so no part of a character
                if self.whole:  # nothing is kept yet: a small file may unpack to any size
                    limits.check_bytes(self.path, size)
                elif sample or size >= _SEARCHED_BYTES:
                    break
        return sample

    def pieces(self) -> Iterator[str]:
        """Its text, with every line end as `\\n`. A piece ends with a line, unless that is long.

        A byte that does not fit the encoding comes as a surrogate, so that its line can be named.
        """
        encoding = self._encoding()
        with self.unpacked() as file:
            text = io.TextIOWrapper(file, encoding, "surrogateescape", newline="\n")
            while piece := text.read(PIECE_CHARACTERS):
                piece += text.readline(PIECE_CHARACTERS)
                if encoding.endswith("1252"):  # as is UTF-8 with one stray byte, which this mends
                    piece = "".join(map(ftfy.fix_encoding, LINE.findall(piece)))
                piece = piece.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
                # Files joined with `cat` keep their marks, and DOS tools end a file with Ctrl-Z.
                yield piece.lstrip("\ufeff").replace("\n\ufeff", "\n").removesuffix("\x1a")

    def _encoding(self) -> str:
        path, start = self.path, self.start(32)
        for magic, what in _FOREIGN.items():
            if start.startswith(magic):
                raise SurefootError(f"{path} is {what}.")
        sample = self.measure()
        if not self.whole and sample.count(0) < _STRAY_ZEROS * len(sample):
            sample = sample.replace(b"\0", b"")  # A crawl of any size has a few.
        guess = chardet.detect(
            sample,
            max_bytes=len(sample) or 1,
            include_encodings=[*_CERTAIN, *_GUESSES, *_OTHER_SCRIPTS],
            compat_names=False,
        )
        found = guess["encoding"]
        if found is None or (b"\0" in sample and not found.startswith(("utf-16", "utf-32"))):
            raise SurefootError(
                f"{path} is not a text file in UTF-8, UTF-16 or Windows-1252: it holds zero bytes, "
                "or uses another encoding. Unpack it if it is an archive, or save it as UTF-8."
            )
        if found in _CERTAIN:
            return _CERTAIN[found]
        if found in _OTHER_SCRIPTS and guess["confidence"] > _CONFIDENT and _shows(sample, found):
            raise SurefootError(f"{path} seems to be in the encoding {found}: save it as UTF-8.")
        found = found if found in _GUESSES else "cp1252"
        message = "%s is read as %s. If that garbles its text, save it as UTF-8."
        log.warning(message, path, _GUESSES[found])
        return "sloppy-windows-1252" if found == "cp1252" else found


def _shows(sample: bytes, encoding: str) -> bool:
    readings = (sample.decode(each, "replace") for each in (encoding, "cp1252"))
    return sum(map(operator.ne, *readings)) >= _LEAST_EVIDENCE


def read_text(path: str | Path) -> str:
    """The text of one file, compressed or not, with every line end as `\\n`."""
    file = DataFile(Path(path).expanduser(), whole=True)
    return "".join(sound(file.path, file.pieces()))


def read_lines(path: str | Path) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, stripped, with its number from 1."""
    text = read_text(path)
    limits.check_row_count(Path(path), text.count("\n"))
    return lines(text)


def sound(path: Path, pieces: Iterable[str]) -> Iterator[str]:
    """For running text, which has no row to leave out: refuse a byte that did not decode."""
    number = 1
    for piece in pieces:
        try:
            piece.encode()
        except UnicodeEncodeError as error:
            number += piece.count("\n", 0, error.start)
            raise SurefootError(
                f"{path}, line {number}: not valid UTF-8. Save the file as UTF-8."
            ) from None
        number += piece.count("\n")
        yield piece


def raw_lines(text: str) -> Iterator[str]:
    """With their ends. `splitlines` would also break at U+2028, which is legal in a JSON string."""
    return (match[0] for match in LINE.finditer(text))


def lines_of(path: Path, pieces: Iterable[str]) -> Iterator[str]:
    """`raw_lines`, of a text that comes in pieces."""
    begun = ""
    for piece in pieces:
        whole, end, rest = piece.rpartition("\n")
        yield from raw_lines(begun + whole + end) if end else ()
        begun = rest if end else begun + rest
        if len(begun) > LONGEST_LINE:
            raise SurefootError(
                f"{path} has a line of more than {LONGEST_LINE:,} characters. "
                "Save the file with one record on each line."
            )
    yield from raw_lines(begun)


def lines(text: str | Iterable[str]) -> Iterator[tuple[int, str]]:
    """As `read_lines`, for decoded text or its raw lines."""
    for number, raw in enumerate(raw_lines(text) if isinstance(text, str) else text, 1):
        if line := raw.strip():
            yield number, line
