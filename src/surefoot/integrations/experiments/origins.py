"""The framework's own checkpoint that a script names, in `ckpt_path` or the like."""

import os
from dataclasses import dataclass
from typing import Any

import fsspec

from surefoot.redaction import redacted
from surefoot.storage.content import checksum

_READ = 2**20


@dataclass(frozen=True)
class Named:
    path: str
    mark: str | None
    """Stands for its content. None if it is gone."""
    newest: bool = False
    """Whether the script only asked for the newest that there is, as with "last"."""

    @classmethod
    def at(cls, path: Any, *, newest: bool = False) -> "Named":
        path = os.fspath(path)
        return cls(redacted(path if "://" in path else os.path.realpath(path)), _mark(path), newest)

    def is_same(self, other: dict[str, Any]) -> bool:
        if self.mark is None or other["mark"] is None:
            return self.path == other["path"]
        return self.mark == other["mark"]


def _mark(path: str) -> str | None:
    """A hash of both ends of each file. The end of one by torch.save has checksums of all of it."""
    try:
        filesystem, root = fsspec.url_to_fs(path)
        files = filesystem.find(root, detail=True)
        ends = []
        for name in sorted(files):
            with filesystem.open(name) as file:
                start = file.read(_READ)
                file.seek(max(0, file.seek(0, os.SEEK_END) - _READ))
                ends.append(checksum(start + file.read(_READ)))
    except (OSError, ValueError):
        return None
    return checksum("".join(ends).encode())[:16] if ends else None
