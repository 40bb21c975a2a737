"""A tokenizer or processor, kept in the run folder as one file so that a kill cannot tear it."""

import contextlib
import io
import tempfile
import zipfile
import zlib
from pathlib import Path
from typing import Any

from surefoot.errors import Damage, SurefootError
from surefoot.folder.folder import RunFolder
from surefoot.storage.layout import TOKENIZER
from surefoot.storage.store import MISSING, explained

_MOST_BYTES = 2**30


def pack(tokenizer: Any) -> bytes:
    """What `save_pretrained` writes. The same tokenizer gives the same bytes."""
    if not callable(getattr(tokenizer, "save_pretrained", None)):
        raise SurefootError(
            "tokenizer must be a transformers tokenizer or processor, with save_pretrained, not "
            f"{type(tokenizer).__name__}."
        )
    packed = io.BytesIO()
    with tempfile.TemporaryDirectory() as scratch, zipfile.ZipFile(packed, "w") as archive:
        tokenizer.save_pretrained(scratch)
        for file in sorted(each for each in Path(scratch).rglob("*") if each.is_file()):
            entry = zipfile.ZipInfo(file.relative_to(scratch).as_posix())  # with no date
            archive.writestr(entry, file.read_bytes(), zipfile.ZIP_DEFLATED, 1)
    return packed.getvalue()


def store(folder: RunFolder, packed: bytes) -> None:
    if _stored(folder) != packed:
        with explained("write", folder.store.path(TOKENIZER)):
            folder.store.put(TOKENIZER, packed)


def unpack(folder: RunFolder, out: Path) -> bool:
    """Write the run's tokenizer into `out`, if it has one."""
    if (packed := _stored(folder)) is None:
        return False
    try:
        with zipfile.ZipFile(io.BytesIO(packed)) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > _MOST_BYTES:
                raise zipfile.BadZipFile("it is too large")
            archive.extractall(out)  # which keeps every name inside `out`
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        raise Damage(
            f"{folder.store.path(TOKENIZER)} is damaged: {error}. Start the run again, which "
            "rewrites it, or delete it to export without a tokenizer.",
            TOKENIZER,
        ) from None
    return True


def _stored(folder: RunFolder) -> bytes | None:
    with explained("read", folder.store.path(TOKENIZER)), contextlib.suppress(*MISSING):
        return folder.store.read(TOKENIZER)
    return None
