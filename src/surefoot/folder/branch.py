"""A new run that starts from a checkpoint: another run's, or one that is being imported."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from surefoot.errors import SurefootError, nearest
from surefoot.folder import layout
from surefoot.folder.folder import RunFolder
from surefoot.folder.info import data_in, identity, stored_info
from surefoot.folder.manifest import Manifest
from surefoot.folder.stages import Location, read_stages, stage_location, started, write_stages
from surefoot.folder.store import explained


def branch(
    folder: Location, out: Location, *, step: int | str = "last", stage: str | None = None
) -> int:
    """Make `out` a run that starts from a kept step of `folder`, and return that step.

    Its first start may change any setting. `step` may also be "last" or "best". In a folder of
    several runs, `stage` picks one (default: the last started), and those before it are copied.
    """
    staged = read_stages(folder)
    if staged is None:
        if stage is not None:
            raise SurefootError(f"{os.fspath(folder)} is a single run, so it has no stages.")
        parent = RunFolder(folder)
        return _branch(parent, parent.resolve(step), RunFolder(out))

    names = staged["stages"]
    stage = stage or last_started(folder, names)
    if stage not in names:
        raise SurefootError(f"{os.fspath(folder)} has no stage {stage!r}. {nearest(stage, names)}")
    parent = RunFolder(stage_location(folder, stage))
    manifest = parent.resolve(step)
    if read_stages(out) is not None:
        raise _occupied(os.fspath(out))
    write_stages(out, names, staged["extra"])
    for name in names[: names.index(stage)]:
        _copy(RunFolder(stage_location(folder, name)), RunFolder(stage_location(out, name)))
    return _branch(parent, manifest, RunFolder(stage_location(out, stage)))


def last_started(folder: Location, names: list[str]) -> str:
    begun = [name for name in names if started(RunFolder(stage_location(folder, name)))]
    return (begun or names)[-1]


def _branch(parent: RunFolder, manifest: Manifest, child: RunFolder) -> int:
    info = stored_info(parent) or {}
    origin = {"kind": "branch", "step": manifest.step, "settings": _settings_at(info, manifest)}
    earlier = info.get("origin")
    if earlier and earlier["step"] == manifest.step:
        origin = dict(earlier)  # this checkpoint was not written under the parent's settings
    origin["parent"] = {"folder": parent.store.root, "id": info.get("id")}
    inherited: dict[str, Any] = {
        key: info[key] for key in ("extra", "plan", "export") if key in info
    }
    with new_run(child, origin, inherited) as own:
        fresh = {"finished": False, "stopped": False, "best": None, "seconds": 0.0, "info": own}
        parent.copy_step(replace(manifest, run={**manifest.run, **fresh}), child)
    return manifest.step


def _settings_at(info: Mapping[str, Any], manifest: Manifest) -> dict[str, Any]:
    """The parent's settings, with the data that it had in the checkpoint's epoch."""
    settings = dict(info.get("settings") or {})
    epoch = (manifest.run.get("cursor") or {}).get("epoch", 0)
    if (data := data_in(info, epoch)) is not None:
        settings["data"] = data
    return settings


@contextmanager
def new_run(
    folder: RunFolder, origin: dict[str, Any], inherited: Mapping[str, Any]
) -> Iterator[dict[str, Any]]:
    """Hold a vacant folder while its first checkpoint is committed. Gives its run.json."""
    if started(folder):  # asked first: claiming would tidy a folder that is not ours to touch
        _require_unused(folder)
    folder.claim()
    try:
        _require_unused(folder)
        info = {**identity(), **inherited, "settings": None, "origin": origin}
        # Written first: after a kill, training then refuses the folder, and never starts from 0.
        folder.write_info(info)
        yield info
    finally:
        folder.release()


def _require_unused(folder: RunFolder) -> None:
    if folder.steps() or folder.aside() or folder.metrics.tail():
        raise _occupied(folder.location)


def _occupied(location: str) -> SurefootError:
    return SurefootError(f"{location} already holds a run. Choose a new or empty folder.")


def _copy(source: RunFolder, target: RunFolder) -> None:
    """A finished stage, as it is."""
    if not started(source):
        return
    source.resolve("last")  # refuses a stage that has no checkpoint
    info = stored_info(source) or {}
    target.claim()
    try:
        _require_unused(target)
        target.write_info(info)
        for name in {layout.METRICS, layout.EVENTS}.intersection(source.store.names()):
            with explained("copy", source.store.path(name)), source.store.open(name) as log:
                target.store.replace(name, log.chunks, log.size)
        for step in reversed(source.steps()):
            source.copy_step(source.manifest(step), target)
    finally:
        target.release()
