"""Checksums of the live state, by name, in a form that two starts of a run can compare."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from surefoot.checkpoint import own
from surefoot.checkpoint.snapshot import Part, take
from surefoot.state.checksums import checksums
from surefoot.state.state import State
from surefoot.storage.content import checksum

GRADIENTS = "_gradients"
_PENDING = f"{GRADIENTS}/pending/"
_MAPPINGS = ("dict", "OrderedDict", "defaultdict", "Counter")
# An entry with more parts than this has one checksum, which keeps the record small.
_MOST_PARTS = 64


def state_digests(state: State, rank: int, *, gradients: bool) -> dict[str, str]:
    """Of what this process holds of the user's entries, under names such as "optimizer/state".

    Surefoot's own entries are left out: they may rightly differ after a resume. With
    `gradients`, those that wait for an update are taken in.
    """
    snapshot = take(state, rank, everything=True)
    found: dict[str, list[tuple[str, str]]] = {
        name: list(_leaves(snapshot.trees.get(name), name))
        for name in state.entries
        if not name.startswith("_")
    }

    def paths(part: Part) -> list[str]:
        bare = (name.removeprefix(own.prefix(rank)) for name in part.names)
        return [p for p in bare if p[0] != "_" or (gradients and p.startswith(_PENDING))]

    parts = list(filter(paths, snapshot.parts))
    for part, digest in zip(parts, checksums([part.data for part in parts]), strict=True):
        for path in paths(part):
            found.setdefault(path.partition("/")[0], []).append((path, f"{part.start} {digest}"))
    return dict(each for entry, pairs in found.items() for each in _by_part(entry, pairs))


def _leaves(node: Any, path: str) -> Iterator[tuple[str, str]]:
    """The values other than tensors. A restore may change the order of a dict, so that is lost."""
    kind = node.get("type") if isinstance(node, dict) else None
    if kind in _MAPPINGS:
        for key, item in node["items"]:
            yield from _leaves(item, f"{path}/{key}")
    elif isinstance(node, list) and any(isinstance(item, dict | list) for item in node):
        for index, item in enumerate(node):
            yield from _leaves(item, f"{path}/{index}")
    elif kind is not None and "items" in node:
        yield from _leaves(node["items"], path)
    elif kind is None or "name" not in node:
        yield path, json.dumps(node)


def _by_part(entry: str, pairs: list[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    parts: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for pair in pairs:
        parts["/".join(pair[0].split("/", 2)[:2])].append(pair)
    whole = entry == GRADIENTS or len(parts) > _MOST_PARTS
    for name, members in ({entry: pairs} if whole else parts).items():
        yield name, checksum(json.dumps(sorted(members)).encode())
