"""From a path that a user gives to what the checkpoint there holds."""

import os
import re
from pathlib import Path

from surefoot.convert.importing import hugging_face, keys, layouts, zero
from surefoot.convert.importing.contents import Old
from surefoot.convert.importing.files import read_file
from surefoot.errors import SurefootError

_SUFFIXES = (".pt", ".pth", ".pb", ".bin", ".ckpt", ".safetensors", ".tar")
_SHARD = re.compile(r"(.+)-\d{5}-of-\d{5}(\.\w+)")


def read_checkpoint(source: str | os.PathLike[str], *, training: bool = True) -> Old:
    """The checkpoint in a file or a folder. Without `training`, only its weights matter."""
    if "://" in os.fspath(source):
        raise SurefootError(f"{source} is a URL. Download it, and give its path.")
    path = Path(source).expanduser()
    if not (os.fspath(source) and path.exists()):
        raise SurefootError(f"The checkpoint {os.fspath(source)!r} does not exist.")
    old = _read(path, training)
    for key in old.weights:
        if keys.is_rotary_cache(key) and re.search("rotary|rope", key) and key not in old.dropped:
            old.dropped.append(key)
    bare = keys.unwrapped(old.weights)
    old.weights = {bare[k]: value for k, value in old.weights.items() if k not in old.dropped}
    old.dropped = [bare[key] for key in old.dropped]
    return old


def _read(path: Path, training: bool) -> Old:
    if path.is_dir() and (tagged := zero.find(path)):
        return zero.read(tagged, path, _beside(path, tagged), training=training)
    if path.is_dir():
        path = _file_in(path)
    if shard := _SHARD.fullmatch(path.name):
        path = path.with_name(f"{shard[1]}{shard[2]}.index.json")
        if not path.exists():
            raise SurefootError(f"{shard[0]} is one shard of several, and {path} is missing.")
    if path.name in hugging_face.WEIGHTS or path.suffix == ".json":
        return hugging_face.read(path, training=training)
    if path.name == layouts.SMI_TED_OPTIMIZERS:
        raise SurefootError(f"{path} holds only optimizers. Give the checkpoint beside it.")
    if (path.parent / zero.SAPROT_TAG).is_dir():
        return zero.read(path.parent / zero.SAPROT_TAG, path.parent, path, training=training)
    old = layouts.interpret(read_file(path), path)
    old.ordered = path.suffix != ".safetensors"
    return old


def _beside(folder: Path, tagged: Path) -> Path | None:
    """SaProt's own file, next to DeepSpeed's."""
    if tagged == folder or tagged.name != zero.SAPROT_TAG:
        return None
    return _file_in(folder) if _candidates(folder) else None


def _candidates(folder: Path) -> list[Path]:
    files = (each for each in folder.iterdir() if each.is_file() and each.name[0] != ".")
    return sorted(
        file
        for file in files
        if file.suffix in _SUFFIXES and file.name != layouts.SMI_TED_OPTIMIZERS
    )


def _file_in(folder: Path) -> Path:
    for name in (*hugging_face.WEIGHTS, f"{folder.name}.pt"):
        if (folder / name).is_file():
            return folder / name
    found = _candidates(folder)
    if len(found) == 1 or (found and all(_SHARD.fullmatch(file.name) for file in found)):
        return found[0]
    found = found or sorted(folder.glob("checkpoint-*"))
    if not found:
        raise SurefootError(f"{folder} holds no checkpoint that surefoot knows. Name the file.")
    names = ", ".join(each.name for each in found[:8]) + (", ..." if len(found) > 8 else "")
    raise SurefootError(f"Name one of the checkpoints in {folder}: {names}")
