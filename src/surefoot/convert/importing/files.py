"""The files that checkpoints come in: torch.save's two formats, safetensors, and shard indexes."""

import io
import json
import mmap
import struct
import zipfile
import zlib
from pathlib import Path, PurePosixPath
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from surefoot.convert.importing.pickles import Builder, Hostile, Notes, Storage
from surefoot.errors import StorageError, SurefootError
from surefoot.state.tensors import Stored, held

_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_LFS = b"version https://git-lfs"
_LARGEST_CHECKED_RECORD = 1 << 31
_HOMES = WeakTensorKeyDictionary()
"""The file and key of each tensor that is a view of a safetensors file."""


def read_file(path: Path) -> Any:
    """What a torch or safetensors file holds. Its content decides which it is, not its name."""
    if not path.is_file():
        raise SurefootError(f"{path} does not exist, or is not a file.")
    try:
        with path.open("rb") as file:
            head = file.read(32)
        if head.startswith(b"PK\x03\x04"):
            return _read_zip(path)
        if head.startswith(b"\x80") and _LEGACY_MAGIC in head:
            return _read_legacy(path)
        if head[8:9] == b"{" and head[4:8] == bytes(4):
            tensors = safetensors.torch.load_file(path)
            _HOMES.update({tensor: (path, key) for key, tensor in tensors.items()})
            return tensors
        if head.startswith(b"\x80"):
            with path.open("rb") as file:
                Notes(file).load()
    except Hostile as error:
        raise SurefootError(
            f"{path} would run code when unpickled: it calls {error}. Nothing was run, and "
            "nothing was taken from it. Get the checkpoint from a source that you trust."
        ) from None
    except PermissionError as error:
        raise SurefootError(f"{path} cannot be read: permission is denied.") from error
    except Exception as error:  # a damaged pickle can fail in any way
        raise SurefootError(
            f"{path} cannot be read as a checkpoint: {str(error).rstrip('.') or repr(error)}. "
            "If it was cut short or damaged, copy it again."
        ) from error
    if head.startswith(_LFS):
        raise SurefootError(f"{path} is a Git LFS pointer. Fetch the file with `git lfs pull`.")
    what = "is neither a torch.save file nor a safetensors file" if head else "is empty"
    raise SurefootError(f"{path} {what}. Give a checkpoint, or the folder that holds it.")


def stored(tensor: Tensor) -> Stored:
    """A tensor from `read_file`, to be loaded into a model.

    What is read through a mapped file counts as this process's memory for as long as it is mapped.
    So a safetensors file is mapped anew for each read.
    """
    if tensor not in _HOMES:
        return held(tensor)
    path, key = _HOMES[tensor]

    def fill(start: int, out: Tensor) -> None:
        with safetensors.safe_open(path, "pt") as file:
            out.copy_(file.get_tensor(key).view(-1)[start : start + out.numel()].view(out.shape))

    return Stored(tuple(tensor.shape), tensor.dtype, fill)


def _mapped(path: Path) -> mmap.mmap:
    """Tensors are views of the file, so that a checkpoint need not fit in memory."""
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


def _typed(data: Any, storage: Storage) -> Tensor:
    if len(data) != storage.elements * storage.dtype.itemsize:
        raise ValueError("a tensor's data is incomplete")
    if not len(data):
        return torch.empty(0, dtype=storage.dtype, device="cpu")
    tensor = torch.frombuffer(data, dtype=torch.uint8)
    return (tensor.clone() if tensor.data_ptr() % 16 else tensor).view(storage.dtype)


def _read_zip(path: Path) -> Any:
    whole = memoryview(_mapped(path))
    try:
        archive = zipfile.ZipFile(path)
    except zipfile.BadZipFile:
        raise ValueError("its end is missing or damaged") from None
    with archive:
        records = {each.filename.partition("/")[2]: each for each in archive.infolist()}
        if "data.pkl" not in records:
            raise ValueError("it is a zip archive that torch.save did not write; unpack it first")
        if "constants.pkl" in records:
            raise ValueError("it is a TorchScript program; save the model's state_dict() instead")

        def read(name: str) -> Any:
            record = records[name]
            if record.compress_type != zipfile.ZIP_STORED:
                return bytearray(archive.read(record))
            lengths = struct.unpack_from("<HH", whole, record.header_offset + 26)
            start = record.header_offset + 30 + sum(lengths)
            data = whole[start : start + record.file_size]
            # torch writes 0 when told not to compute checksums.
            checked = record.CRC and len(data) < _LARGEST_CHECKED_RECORD
            if checked and zlib.crc32(data) != record.CRC:
                raise ValueError(f"the checksum of its record {name} does not match")
            return data

        if "byteorder" in records and bytes(read("byteorder")) != b"little":
            raise ValueError("it was written on a big-endian machine")
        notes = Notes(io.BytesIO(read("data.pkl"))).load()
        return Builder(lambda storage: _typed(read(f"data/{storage.key}"), storage)).build(notes)


def _read_legacy(path: Path) -> Any:
    """The format of torch before 1.6: five pickles, then each storage after its length."""
    whole = memoryview(_mapped(path))
    with path.open("rb") as file:
        _, _, system = (Notes(file).load() for _ in range(3))
        if not system["little_endian"]:
            raise ValueError("it was written on a big-endian machine")
        reader = Notes(file)
        notes, keys, position = reader.load(), Notes(file).load(), file.tell()
    data = {}
    for key in keys:
        storage = reader.storages[key]
        start = position + 8
        position = start + storage.elements * storage.dtype.itemsize
        data[key] = whole[start:position]
    return Builder(lambda storage: _typed(data[storage.key], storage)).build(notes)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # bytes: it may have a BOM, or be UTF-16
    except (ValueError, RecursionError) as error:
        raise SurefootError(f"{path} is not valid JSON: {error}.") from error
    except OSError as error:
        raise StorageError(f"Could not read {path}: {error}") from error
    if not isinstance(content, dict):
        raise SurefootError(f"{path} does not hold a JSON object.")
    return content


def read_shards(index: Path) -> dict[str, Any]:
    """The weights that an index file lists, from the shards beside it."""
    listed = read_json(index).get("weight_map")
    if not (listed and isinstance(listed, dict) and all(type(v) is str for v in listed.values())):
        raise SurefootError(
            f'{index} is not an index of shards: it has no "weight_map" from keys to files.'
        )
    shards = {}
    for name in dict.fromkeys(listed.values()):
        if PurePosixPath(name).name != name or "\\" in name:
            raise SurefootError(f"{index} names the shard {name!r}, which is outside its folder.")
        if not (index.parent / name).is_file():
            raise SurefootError(f"{index} names the shard {name!r}, which is missing. Copy it in.")
        shard = shards[name] = read_file(index.parent / name)
        if not isinstance(shard, dict):
            raise SurefootError(f"The shard {index.parent / name} holds no weights.")
    for key, name in listed.items():
        if key not in shards[name]:
            raise SurefootError(
                f"{index} says that {key!r} is in {name}, and it is not. "
                "The index and the shards come from different saves."
            )
    return {key: value for shard in shards.values() for key, value in shard.items()}
