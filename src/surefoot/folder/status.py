"""Where a run stands, read quickly and without disturbing it."""

from dataclasses import asdict
from typing import Any

from surefoot.errors import Damage
from surefoot.folder.document import Invalid
from surefoot.folder.fingerprint import fingerprint
from surefoot.folder.folder import RunFolder
from surefoot.folder.layout import step_path
from surefoot.folder.manifest import Manifest
from surefoot.folder.reader import reading
from surefoot.folder.stages import Location, read_stages, stage_location, started
from surefoot.folder.store import explained


def status(folder: Location) -> dict[str, Any]:
    """A run's step, state, fingerprint, newest metrics, checkpoints and settings.

    It describes the newest checkpoint whose manifest and file sizes are right. It does not hash
    the tensors: `surefoot verify` does. For a folder of several runs it describes the last one
    started, and each of them under "stages".
    """
    staged = read_stages(folder)
    if staged is None:
        run = RunFolder(folder)
        run.require_run()
        return _describe(run)
    stages = []
    current = _blank(RunFolder(folder))
    for name in staged["stages"]:
        run = RunFolder(stage_location(folder, name))
        if started(run):
            current = _describe(run)
            stages.append({"name": name} | current)
        else:
            stages.append({"name": name} | _blank(run) | {"state": "waiting"})
    finished = all(stage["finished"] for stage in stages)
    live = any(stage["live"] for stage in stages)
    return current | {
        "folder": RunFolder(folder).store.root,
        "state": _state(finished, live),
        "finished": finished,
        "live": live,
        "extra": staged["extra"],
        "stages": stages,
    }


def _blank(folder: RunFolder) -> dict[str, Any]:
    return {
        "folder": folder.store.root,
        "state": "stopped",
        "finished": False,
        "live": False,
        "step": 0,
        "logged_step": 0,
        "target": {},
        "fingerprint": None,
        "metrics": {},
        "best": None,
        "checkpoints": [],
        "damaged": [],
        "aside": [],
        "config": None,
        "extra": None,
    }


def _describe(folder: RunFolder) -> dict[str, Any]:
    # Asked first: a run that finishes meanwhile must not look stopped and unfinished.
    live = folder.is_live()
    result = _blank(folder) | _checkpoints(folder)
    try:
        info = folder.read_info() or {}
    except Damage as damage:
        info = {}
        result["damaged"].append({"step": None, "file": damage.file, "problem": str(damage)})
    newest = folder.metrics.tail()
    logged_step = newest.pop("step", 0)
    # Lines of the checkpoint's own step count too: those logged after the loop come after it.
    if logged_step == result["step"] or (logged_step > result["step"] and not result["finished"]):
        result["metrics"] |= newest
    return result | {
        "state": _state(result["finished"], live),
        "live": live,
        "logged_step": logged_step,
        "target": _mapping(info.get("target")),
        "aside": [asdict(aside) for aside in folder.aside()],
        "config": _mapping(info.get("settings")).get("config"),
        "extra": info.get("extra"),
    }


def _checkpoints(folder: RunFolder) -> dict[str, Any]:
    while True:
        steps = folder.steps()
        found: dict[str, Any] = {"checkpoints": [], "damaged": []}
        for step in reversed(steps):
            with explained("read", folder.step_path(step)):
                sizes = folder.store.sizes(step_path(step))
            try:
                if "step" not in found:
                    found |= _summary(folder, folder.manifest(step), sizes)
            except Damage as damage:
                found["damaged"].append({"step": step, "file": damage.file, "problem": str(damage)})
                continue
            if sizes:
                entry = {"step": step, "path": folder.step_path(step), "size": sum(sizes.values())}
                found["checkpoints"].insert(0, entry)
        # What a live run deleted under us only looks damaged.
        if ("step" in found and not found["damaged"]) or folder.steps() == steps:
            return found


def _summary(folder: RunFolder, manifest: Manifest, sizes: dict[str, int]) -> dict[str, Any]:
    for file, record in manifest.files.items():
        with reading(folder.store, f"{step_path(manifest.step)}/{file}"):
            if file not in sizes:
                raise FileNotFoundError(file)
            if sizes[file] != record.size:
                raise Invalid(f"it has {sizes[file]:,} bytes, not {record.size:,}")
    return {
        "step": manifest.step,
        "finished": manifest.run.get("finished") is True,
        "fingerprint": fingerprint(folder, manifest),
        "metrics": dict(_mapping(manifest.run.get("metrics"))),
        "best": manifest.run.get("best"),
    }


def _state(finished: bool, live: bool) -> str:
    return "live" if live else "finished" if finished else "stopped"


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
