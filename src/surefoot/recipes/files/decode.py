"""From a file's bytes to its text: gzip, encodings and line ends."""

import codecs
import gzip
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from surefoot.errors import SurefootError
from surefoot.recipes.files import limits

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_FOREIGN = {
    b"PK\x03\x04": "a zip archive or a workbook. Unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file. Save it as CSV or text",
    b"BZh91AY": "compressed with bzip2. Unpack it, or use gzip",
    b"\xfd7zXZ": "compressed with xz. Unpack it, or use gzip",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip",
    b"%PDF-": "a PDF. Save its content as text",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run: git lfs pull",
}
# Accents and curly quotes as UTF-8 writes them. Windows-1252 text has no use for these pairs.
_SURELY_UTF8 = re.compile(rb"[\xc2\xc3][\x80-\xbf]|\xe2\x80[\x80-\xbf]")
_HIGH_RUN = re.compile(rb"[\x80-\xff]+")
_LINE = re.compile(r"[^\n]*\n|[^\n]+")
_SAMPLE_BYTES = 2**20


def read_text(path: str | Path) -> str:
    """The text of one file, gzipped or not, with every line end as `\\n`."""
    path = Path(path).expanduser()
    return decode(path, read_bytes(path))


def read_lines(path: str | Path) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, stripped, with its number from 1."""
    text = read_text(path)
    limits.check_row_count(Path(path), text.count("\n"))
    return lines(text)


def lines(text: str) -> Iterator[tuple[int, str]]:
    """As `read_lines`, for decoded text."""
    # str.splitlines also breaks at U+2028 and form feeds, which are legal inside a JSON string.
    for number, match in enumerate(_LINE.finditer(text), 1):
        if line := match[0].strip():
            yield number, line


def read_bytes(path: Path) -> bytes:
    """A file's content, unpacked if it is gzip (whatever its name)."""
    try:
        if path.exists() and not path.is_file():
            raise SurefootError(f"{path} is a folder or a pipe. Give the path of a file.")
        limits.check_bytes(path, path.stat().st_size)
        data = path.read_bytes()
        return _gunzip(path) if data.startswith(b"\x1f\x8b") else data
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise SurefootError(f"{path} is a damaged gzip file ({error}). Copy it again.") from None
    except FileNotFoundError:
        raise SurefootError(f"{path} does not exist. Check the path.") from None
    except OSError as error:
        raise SurefootError(f"Cannot read {path}: {error.strerror}.") from None


def _gunzip(path: Path) -> bytes:
    with gzip.open(path) as stream:
        # Measure first and keep nothing: the size that gzip records wraps at 4 GiB.
        size = 0
        while chunk := stream.read(2**18):
            size += len(chunk)
            limits.check_bytes(path, size)
        stream.seek(0)
        return stream.read(size)


def decode(path: Path, data: bytes) -> str:
    """Text from UTF-8, UTF-16, UTF-32 or Windows-1252. `path` is for messages."""
    for magic, what in _FOREIGN.items():
        if data.startswith(magic):
            raise SurefootError(f"{path} is {what}.")
    encoding = _encoding(data)
    if b"\0" in data and encoding in (None, "utf-8"):
        raise SurefootError(
            f"{path} is not a text file: line {_line_at(data, data.index(0))} holds a zero byte. "
            "Unpack it if it is an archive, or save it as UTF-8 text."
        )
    try:
        text = data.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        legacy = None if encoding else _windows_1252(data)
        if legacy is None:
            raise SurefootError(
                f"{path}, line {_line_at(data, error.start)}: byte {data[error.start]:#04x} is not "
                f"{(encoding or 'utf-8').upper()}, and the file does not read as Windows-1252 "
                "either. It mixes encodings or uses another one: save it as UTF-8."
            ) from None
        text = legacy
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    # Files joined with `cat` keep their marks, and DOS tools end a file with Ctrl-Z.
    return text.lstrip("\ufeff").replace("\n\ufeff", "\n").removesuffix("\x1a")


def _encoding(data: bytes) -> str | None:
    """The encoding that a byte-order mark states, or that UTF-16's zero bytes give away."""
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    head = data[:4096]
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 8 and min(even, odd) <= max(even, odd) / 10:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _windows_1252(data: bytes) -> str | None:
    """Almost any bytes decode as Windows-1252, so first rule out what would come out garbled."""
    if _SURELY_UTF8.search(data):
        return None
    first = _HIGH_RUN.search(data)
    start = first.start() if first else 0
    runs = _HIGH_RUN.findall(data, start, start + _SAMPLE_BYTES)
    # Western accents stand alone or in pairs; Chinese or Cyrillic code pages fill whole words.
    in_words = sum(len(run) for run in runs if len(run) > 3 and len(set(run)) > 2)
    if in_words > sum(map(len, runs)) / 2:
        return None
    try:
        return data.decode("cp1252")
    except UnicodeDecodeError:
        return None


def _line_at(data: bytes, offset: int) -> int:
    return data.count(b"\n", 0, offset) + 1
