"""Reading a checkpoint's entries, with their tensors left on disk until they are needed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from surefoot.checkpoint.tensors import DTYPES, Stored, raw
from surefoot.checkpoint.tree import decode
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
    trees = dict(manifest.state.get("entries", {}))
    if group is not None and group.rank > 0 and group.size == process_count(manifest):
        trees.update(manifest.state["processes"][group.rank - 1])
    with folder.reader(manifest) as reader:

        def find(name: str) -> Stored:
            def fill(start: int, out: Tensor) -> None:
                reader.read(name, start, start + out.numel(), raw(out))

            record = manifest.tensors[name]
            by_hash = any(piece.file is None for piece in record.pieces)
            return Stored(record.shape, DTYPES[record.dtype], None if by_hash else fill)

        yield {name: decode(tree, find) for name, tree in trees.items()}
