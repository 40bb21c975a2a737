"""Reading a checkpoint's entries, with their tensors left on disk until they are needed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from surefoot.checkpoint import own
from surefoot.checkpoint.tensors import DTYPES, Stored, raw
from surefoot.checkpoint.tree import decode
from surefoot.errors import StorageError, SurefootError
from surefoot.folder.folder import RunFolder
from surefoot.folder.manifest import Manifest
from surefoot.group import Group


def process_count(manifest: Manifest) -> int:
    return 1 + len(manifest.state.get("processes", ()))


@contextmanager
def open_entries(
    folder: RunFolder, manifest: Manifest, group: Group | None = None
) -> Iterator[dict[str, Any]]:
    """The saved entries by name. Verify the checkpoint first: reading checks nothing.

    A process gets its own copy of an entry if the process count is unchanged, else the first's.
    """
    if not isinstance(entries := manifest.state.get("entries", {}), dict):
        raise StorageError(f"Step {manifest.step} of {folder.location} does not list its entries.")
    trees, mine = dict(entries), own.NOTHING
    if group is not None and group.size != process_count(manifest):
        _refuse_if_divided(folder, manifest, group.size)
    elif group is not None and group.rank > 0:
        trees.update(manifest.state["processes"][group.rank - 1])
        mine = own.Own.of(manifest, group.rank)
    with folder.reader(manifest) as reader:

        def find(name: str) -> Stored:
            name = mine.names.get(name, name)

            def fill(start: int, out: Tensor) -> None:
                reader.read(name, start, start + out.numel(), raw(out))

            record = manifest.tensors[name]
            by_hash = any(piece.file is None for piece in record.pieces)
            known = {(piece.start, piece.stop): piece.checksum for piece in record.pieces}
            dtype = DTYPES[record.dtype]
            return Stored(record.shape, dtype, None if by_hash else fill, checksums=known)

        yield {name: decode(tree, find) for name, tree in trees.items()}


def _refuse_if_divided(folder: RunFolder, manifest: Manifest, processes: int) -> None:
    count = process_count(manifest)
    for rank in range(1, count):
        if name := own.Own.of(manifest, rank).trained:
            raise SurefootError(
                f"In step {manifest.step} of {folder.location}, {name} differs between the {count} "
                f"processes, so it cannot be shared out among {processes}. Resume on {count} "
                "processes. Only tensors that are DTensors, or the same everywhere, move to "
                "another number."
            )
