"""What each process wrote of a checkpoint, and the manifest that the writer makes of it."""

from collections import defaultdict
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

from surefoot.folder.manifest import FileRecord, Manifest, Piece, TensorRecord


@dataclass
class Report:
    """What one process wrote."""

    trees: dict[str, Any]
    files: dict[str, FileRecord]
    tensors: dict[str, TensorRecord]


def merge(step: int, reports: list[Report], run: dict[str, Any]) -> Manifest:
    files: dict[str, FileRecord] = {}
    layouts: dict[str, TensorRecord] = {}
    pieces: dict[str, list[Piece]] = defaultdict(list)
    for report in reports:
        files.update(report.files)
        layouts.update(report.tensors)
        for name, record in report.tensors.items():
            pieces[name] += record.pieces
    tensors = {
        name: replace(record, pieces=tuple(sorted(pieces[name], key=attrgetter("start"))))
        for name, record in layouts.items()
    }
    state = {"entries": reports[0].trees, "processes": [report.trees for report in reports[1:]]}
    return Manifest(step, files, tensors, state, run)
