"""The runs in a sweep's folder, and the settings in which they differ."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from surefoot.folder import layout, ownership
from surefoot.folder.folder import RunFolder
from surefoot.folder.stages import stage_location
from surefoot.folder.store import explained

_DEEPEST = 3  # as Hydra's multirun/DATE/TIME/N


def runs_in(location: str) -> list[str]:
    """The runs under a folder that is not one itself. Otherwise the folder, run or not."""
    return list(_search(location, _DEEPEST)) or [location]


def _search(location: str, depth: int) -> Iterator[str]:
    store = RunFolder(location).store
    with explained("read", location):
        names = store.names()
        if layout.STAGES in names or ownership.holds_run(store, names):
            yield location
            return
        files = store.sizes("") if names else {}
    for name in sorted(names, key=lambda name: (len(name) if name.isdecimal() else 0, name)):
        if depth and name not in files and not name.startswith("."):
            yield from _search(stage_location(location, name), depth - 1)


def flattened(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """Each setting's dotted name and JSON. As JSON, 1 is not "1"."""
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for key, item in value.items():
            yield from flattened(item, f"{path}.{key}" if path else str(key))
    elif value is not None:
        yield path, json.dumps(value, sort_keys=True)


def differing(settings: Sequence[Any]) -> dict[str, list[str | None]]:
    """Each setting that differs, with its JSON in each run.

    One is left out if an earlier one has the same values, as the optimizer's rate has the config's.
    """
    flat = [dict(flattened(each)) for each in settings]
    keys = dict.fromkeys(key for each in flat for key in each)
    found: dict[str, list[str | None]] = {}
    for key in keys:
        values = [each.get(key) for each in flat]
        is_users = key.startswith("config.") or key == "seed"
        if len(set(values)) > 1 and (is_users or values not in found.values()):
            found[key] = values
    return found
