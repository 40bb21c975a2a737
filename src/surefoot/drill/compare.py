"""Where two copies of a run part ways. Manifests hold checksums, so no tensor is read."""

import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from surefoot.folder.folder import RunFolder
from surefoot.folder.manifest import Manifest, TensorRecord

_NOTES = "_notes"  # the entry in which another framework keeps clock times and paths


@dataclass(frozen=True)
class Parting:
    """The first checkpoint that differs, and the last before it that agrees."""

    step: int
    agreed: int | None
    names: list[str]


@dataclass(frozen=True)
class LogParting:
    step: int
    key: str
    values: tuple[Any, Any]


def differences(one: Manifest, other: Manifest) -> list[str]:
    """The names of the tensors that differ, the model's first, and then of other saved values."""
    tensors = [
        name
        for name in {**one.tensors, **other.tensors}
        if _bits(one.tensors.get(name)) != _bits(other.tensors.get(name))
    ]
    tensors = [name for name in tensors if not name.rpartition("::")[2].startswith(f"{_NOTES}/")]
    tensors.sort(key=lambda name: not name.startswith("model/"))
    values = dict.fromkeys(_different_values(_values(one), _values(other), ""))
    return tensors + [name for name in values if name not in tensors]


def first_parting(one: Path, other: Path) -> Parting | None:
    """Compares the steps that both have kept."""
    left, right = RunFolder(one), RunFolder(other)
    agreed = None
    for step in sorted(set(left.steps()) & set(right.steps())):
        if names := differences(left.manifest(step), right.manifest(step)):
            return Parting(step, agreed, names)
        agreed = step
    return None


def log_partings(one: Path, other: Path, ignored: Collection[str] = ()) -> list[LogParting]:
    """For each logged key that differs, its first step that does; the earliest first."""
    found: dict[str, LogParting] = {}
    for (step, left), (other_step, right) in zip(_logged(one), _logged(other), strict=False):
        if step != other_step:
            break
        for key in {**left, **right}:
            if left.get(key) != right.get(key) and key not in ignored:
                found.setdefault(key, LogParting(step, key, (left.get(key), right.get(key))))
    return list(found.values())


def _logged(folder: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    for step, lines in itertools.groupby(RunFolder(folder).metrics.read(), lambda r: r["step"]):
        yield step, {key: value for line in lines for key, value in line.items()}


def _values(manifest: Manifest) -> dict[str, Any]:
    """The first process's entries by name, and those that other processes keep for themselves."""
    values = dict(manifest.state["entries"])
    for rank, entries in enumerate(manifest.state["processes"], 1):
        values |= {f"rank {rank}/{name}": value for name, value in entries.items()}
    return {name: value for name, value in values.items() if name.rpartition("/")[2] != _NOTES}


def _bits(record: TensorRecord | None) -> object:
    if record is None:
        return None
    return record.dtype, record.shape, [(p.start, p.stop, p.checksum) for p in record.pieces]


def _different_values(one: Any, other: Any, path: str) -> Iterator[str]:
    if one == other:
        return
    left, right = (_children(one), _children(other)) if path else (one, other)
    if not left or left.keys() != right.keys() or left == right:
        yield path
        return
    for key in left:
        yield from _different_values(left[key], right[key], f"{path}/{key}".lstrip("/"))


def _children(node: Any) -> dict[str, Any]:
    """The parts of a value in a manifest, where a dict is stored as a type and a list of pairs."""
    if isinstance(node, list):
        return {str(index): item for index, item in enumerate(node)}
    if not isinstance(node, dict):
        return {}
    if node["type"] in ("dict", "OrderedDict", "Counter", "defaultdict"):
        return {str(key): item for key, item in node["items"]}
    return _children(node.get("items"))
