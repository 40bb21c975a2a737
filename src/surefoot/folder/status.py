"""Where a run stands, read quickly and without disturbing it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from surefoot.errors import Damage
from surefoot.folder import clock, crashes, source
from surefoot.folder.amendments import Amendments
from surefoot.folder.fingerprint import fingerprint
from surefoot.folder.folder import RunFolder
from surefoot.folder.manifest import Manifest
from surefoot.folder.reader import reading
from surefoot.folder.records import RunInfo, Verdict
from surefoot.folder.stages import Location, read_stages, stage_location, started
from surefoot.redaction import without_passwords
from surefoot.storage.content import Invalid
from surefoot.storage.layout import step_path
from surefoot.storage.store import explained

_ROUTINE = ("checkpoint", "timing", "skip")


def status(folder: Location) -> dict[str, Any]:
    """A run's step, state, fingerprint, newest metrics, checkpoints and settings.

    It describes the newest checkpoint whose manifest and file sizes are right. It does not hash
    the tensors: `surefoot verify` does. For a folder of several runs it describes the last one
    started, and each of them under "stages".
    """
    return _without_passwords(_status(folder))


def _without_passwords(value: Any) -> Any:
    """Its paths repeat the folder's URL."""
    if isinstance(value, dict):
        return {key: _without_passwords(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_passwords, value))
    return without_passwords(value) if isinstance(value, str) else value


def _status(folder: Location) -> dict[str, Any]:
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
    deciding = stages[-1:] if staged.get("side_by_side") else stages
    finished = all(stage["finished"] for stage in deciding)
    live = any(stage["live"] for stage in stages)
    return current | {
        "folder": RunFolder(folder).store.root,
        "state": _state(finished, live),
        "finished": finished,
        "live": live,
        "extra": staged["extra"],
        "caveat": next(filter(None, (stage["caveat"] for stage in stages)), None),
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
        "amendments": [],
        "check": None,
        "failed_checks": [],
        "accepted": [],
        "caveat": None,
        "source": {},
        "clock": clock.account([], 0, 0),
        "crash": None,
    }


def _describe(folder: RunFolder) -> dict[str, Any]:
    # Asked first: a run that finishes meanwhile must not look stopped and unfinished.
    live = folder.is_live()
    result = _blank(folder) | _checkpoints(folder)
    content = None
    with _noting_damage(result["damaged"]):
        content = folder.read_info()
    with _noting_damage(result["damaged"]):
        result["amendments"] = Amendments.read(folder).as_json()
    info, check = RunInfo.of(content), (content or {}).get("check")
    everything = list(folder.events.read())
    events = [event for event in everything if event.get("event") not in _ROUTINE]
    checks = [event for event in events if event.get("event") == "check"]
    newest = folder.metrics.tail()
    logged_step = newest.pop("step", 0)
    # Lines of the checkpoint's own step count too: those logged after the loop come after it.
    if logged_step == result["step"] or (logged_step > result["step"] and not result["finished"]):
        result["metrics"] |= newest
    return result | {
        "state": _state(result["finished"], live),
        "live": live,
        "logged_step": logged_step,
        "target": info.target,
        "aside": [asdict(aside) for aside in folder.aside()],
        "config": (info.settings or {}).get("config"),
        "extra": info.extra,
        "check": check if isinstance(check, dict) else checks[-1] if checks else None,
        "failed_checks": [event for event in checks if Verdict.of(event).failed],
        "accepted": info.accepted,
        "caveat": info.caveat,
        "source": {
            "commit": info.source.get("commit"),
            "edits": info.edits,
            "changed": source.changed(info.source, source.on_disk(info.source)),
        },
        "clock": clock.account(
            everything, max(logged_step, result["step"]), clock.last_logged(folder)
        ),
        "crash": crashes.last(folder, events),
    }


@contextmanager
def _noting_damage(damaged: list[dict[str, Any]]) -> Iterator[None]:
    try:
        yield
    except Damage as damage:
        damaged.append({"step": None, "file": damage.file, "problem": str(damage)})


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
    for file, stored in manifest.files.items():
        with reading(folder.store, f"{step_path(manifest.step)}/{file}"):
            if file not in sizes:
                raise FileNotFoundError(file)
            if sizes[file] != stored.size:
                raise Invalid(f"it has {sizes[file]:,} bytes, not {stored.size:,}")
    record = manifest.record
    return {
        "step": manifest.step,
        "finished": record.finished,
        "fingerprint": fingerprint(folder, manifest),
        "metrics": dict(record.metrics),
        "best": record.best and record.best.as_json(),
    }


def _state(finished: bool, live: bool) -> str:
    return "live" if live else "finished" if finished else "stopped"
