"""Which files of a folder an export wrote, so that the next can remove those and no others."""

import contextlib
import json
import logging
import re
from collections.abc import Collection
from pathlib import Path

import xxhash

from surefoot.errors import SurefootError
from surefoot.storage.store import CHUNK_BYTES

log = logging.getLogger("surefoot")

NAME = ".surefoot-export"

# A name proves nothing: the user may have written a config.json too.
_USUAL = re.compile(
    r"(info|config|generation_config|adapter_config|model\.safetensors\.index)\.json"
    r"|(model(-\d+-of-\d+)?|adapter_model|other_weights)\.safetensors"
)


def write(folder: Path) -> None:
    """List a new export's files. A bare file of weights stays alone in its folder."""
    files = {f.relative_to(folder).as_posix(): f for f in sorted(folder.rglob("*")) if f.is_file()}
    if list(files) != ["model.safetensors"]:
        listed = {name: _checksum(file) for name, file in files.items()}
        (folder / NAME).write_text(json.dumps(listed, indent=2) + "\n", encoding="utf-8")


def refuse_shadowed(folder: Path, export: Path) -> None:
    """`from_pretrained` opens an adapter that it finds, in place of the model beside it."""
    adapter = folder / "adapter_config.json"
    if not adapter.is_file() or (export / adapter.name).exists():
        return
    if (export / "config.json").exists() and _read(folder).get(adapter.name) != _checksum(adapter):
        raise SurefootError(
            f"{adapter} would stay, and from_pretrained would apply that adapter to the exported "
            "model. Move it away, or choose another folder."
        )


def remove_stale(folder: Path, current: Collection[Path]) -> None:
    """Delete what the earlier export in `folder` listed, unless it is `current` or has changed."""
    for name, checksum in _read(folder).items():
        file = folder / name
        if file in current or not file.is_file():
            continue
        inside = file.resolve() == file and file.is_relative_to(folder)  # no link, and no ".."
        if inside and _checksum(file) == checksum:
            file.unlink()
            if file.parent != folder:
                with contextlib.suppress(OSError):  # it holds other files
                    file.parent.rmdir()
    (folder / NAME).unlink(missing_ok=True)
    if kept := [f.name for f in folder.iterdir() if f not in current and _USUAL.fullmatch(f.name)]:
        log.warning(
            "%s also holds %s, which this export did not write and a loader may pick up. Delete "
            "what is left from an earlier model.",
            *(folder, ", ".join(sorted(kept))),
        )


def _read(folder: Path) -> dict[str, object]:
    try:
        listed = json.loads((folder / NAME).read_bytes())
    except (FileNotFoundError, ValueError):
        return {}
    return listed if isinstance(listed, dict) else {}


def _checksum(file: Path) -> str:
    digest = xxhash.xxh3_128()
    with file.open("rb") as handle:
        while chunk := handle.read(CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest()
