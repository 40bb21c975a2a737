"""From a file's bytes to its text: gzip, encodings and line ends."""

import gzip
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

import charset_normalizer

from surefoot.errors import SurefootError
from surefoot.recipes.files import limits
from surefoot.recipes.files.rows import log

# Short files fit many encodings, so only these are tried. Without "ascii" among them, the
# library does not stop at sound UTF-8, and may prefer Windows-1252 to it.
_ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_32", "utf_16_le", "utf_16_be", "cp1252"]
# Almost any bytes decode as one of these, so the user is told.
_GUESSES = {
    "cp1252": "Windows-1252",
    **dict.fromkeys(["utf_16_le", "utf_16_be"], "UTF-16 with no byte-order mark"),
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
LINE = re.compile(r"[^\n]*\n|[^\n]+")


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
    for number, match in enumerate(LINE.finditer(text), 1):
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
    # Not preemptive: a `charset=` in a row of data says nothing about the file.
    match = charset_normalizer.from_bytes(
        data, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    ).best()
    if match is None or "\0" in (text := str(match)):
        raise SurefootError(
            f"{path} is not a text file in UTF-8, UTF-16 or Windows-1252: it holds zero bytes, or "
            "uses another encoding. Unpack it if it is an archive, or save it as UTF-8."
        )
    if guess := _GUESSES.get(match.encoding):
        log.warning("%s is read as %s. If that garbles its text, save it as UTF-8.", path, guess)
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    # Files joined with `cat` keep their marks, and DOS tools end a file with Ctrl-Z.
    return text.lstrip("\ufeff").replace("\n\ufeff", "\n").removesuffix("\x1a")
