"""A folder of several runs, one sub-folder each, listed in order in stages.json."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from surefoot.errors import Damage, SurefootError
from surefoot.folder import ownership
from surefoot.folder.folder import RunFolder
from surefoot.folder.layout import STAGES, is_plain_name
from surefoot.folder.store import explained

Location = str | os.PathLike[str]


def write_stages(
    location: Location, names: Sequence[str], extra: Mapping[str, Any] | None = None
) -> None:
    folder = RunFolder(location)
    if not _are_names(list(names)):
        raise SurefootError(
            f"{list(names)} cannot name stages. Give each its own name, of letters, digits, "
            "'_', '-' and '.'."
        )
    with explained("open", folder.location):
        present = folder.store.names()
        if STAGES not in present:
            if ownership.holds_run(folder.store, present):
                raise SurefootError(
                    f"{folder.location} holds a single run, and this job has several. "
                    "Choose another folder."
                )
            ownership.require_vacant(folder.store, [n for n in present if n not in names])
    folder.write_json(STAGES, {"stages": list(names), "extra": dict(extra or {})})


def read_stages(location: Location) -> dict[str, Any] | None:
    """The content of stages.json, or None for any other folder."""
    folder = RunFolder(location)
    content = folder.read_json(STAGES)
    if content is not None and not (
        _are_names(content.get("stages")) and isinstance(content.setdefault("extra", {}), dict)
    ):
        where = folder.store.path(STAGES)
        raise Damage(f"{where} is damaged: it does not list sub-folders.", STAGES)
    return content


def stage_location(location: Location, name: str) -> str:
    return f"{os.fspath(location).rstrip('/')}/{name}"


def started(folder: RunFolder) -> bool:
    """Whether a stage's folder holds a run yet."""
    with explained("read", folder.location):
        return ownership.holds_run(folder.store, folder.store.names())


def _are_names(names: Any) -> bool:
    return (
        isinstance(names, list)
        and all(map(is_plain_name, names))
        and 0 < len(names) == len(set(names))
    )
