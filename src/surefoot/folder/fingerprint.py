"""A hash of the weights' names, types, shapes and bytes, the same however they are sharded."""

import json

import xxhash

from surefoot.folder import tiles
from surefoot.folder.folder import RunFolder
from surefoot.folder.manifest import ITEM_SIZES, Manifest, TensorRecord
from surefoot.folder.reader import BUFFER_BYTES, Reader
from surefoot.storage.content import checksum


def fingerprint(folder: RunFolder, manifest: Manifest, entry: str = "model") -> str:
    """If the entry has no tensors, all tensors count: runs that differ must not look alike."""
    names = [name for name in manifest.tensors if name.partition("/")[0] == entry]
    tiled, rows = dict(tiles.cuts_by_name(manifest.state)), []
    with folder.reader(manifest) as reader:
        for name in sorted(names or manifest.tensors):
            record = manifest.tensors[name]
            key = name.partition("/")[2] if names else name
            cuts = tiles.parse(record.shape, tiled[name]) if name in tiled else ()
            digest = tensor_checksum(reader, name, record, cuts)
            rows.append((key, record.dtype, record.shape, digest))
    return checksum(json.dumps(rows, separators=(",", ":")).encode())


def tensor_checksum(reader: Reader, name: str, record: TensorRecord, cuts: tiles.Cuts) -> str:
    """The checksum of a whole tensor. Only one that is stored in several pieces is read."""
    pieces = [piece for piece in record.pieces if piece.stop > piece.start]
    if len(pieces) == 1:
        return pieces[0].checksum
    if any(piece.file is None for piece in pieces):
        # Its bytes are not stored, so this one case does depend on the sharding.
        return checksum("".join(piece.checksum for piece in pieces).encode())
    item = ITEM_SIZES[record.dtype]
    buffer = memoryview(bytearray(min(BUFFER_BYTES, record.nbytes)))
    digest = xxhash.xxh3_128()

    def read(start: int, out: memoryview) -> None:
        reader.read(name, start, start + out.nbytes // item, out)

    for start in range(0, record.elements, BUFFER_BYTES // item):
        stop = min(start + BUFFER_BYTES // item, record.elements)
        part = buffer[: (stop - start) * item]
        if cuts:
            tiles.read_in_rows(read, record.shape, cuts, item, start, part)
        else:
            read(start, part)
        digest.update(part)
    return digest.hexdigest()
