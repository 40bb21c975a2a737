"""The runs that a command keeps in its folder: one, a recipe's stages, or a script's several."""

from pathlib import Path

from surefoot.folder.folder import RunFolder
from surefoot.folder.manifest import Manifest
from surefoot.storage.layout import INFO, PREVIOUS


def find_runs(root: Path) -> list[str]:
    """Their paths relative to `root`, in the order in which they began."""
    found = []
    for info in root.rglob(INFO):
        relative = info.parent.relative_to(root)
        if PREVIOUS not in relative.parts and RunFolder(info.parent).steps():
            found.append((info.stat().st_mtime_ns, str(relative)))
    return [name for _, name in sorted(found)]


def newest(folder: Path) -> Manifest | None:
    run = RunFolder(folder)
    steps = run.steps()
    return run.manifest(steps[-1]) if steps else None


def is_finished(folder: Path) -> bool:
    manifest = newest(folder)
    return manifest is not None and manifest.record.finished


def progress(run: RunFolder) -> tuple[int, int]:
    """The newest saved step, and the newest step known to be done."""
    saved = max(run.steps(), default=0)
    return saved, max(saved, run.metrics.tail().get("step", 0))


def events(folder: Path, kind: str) -> list[dict]:
    return [event for event in RunFolder(folder).events.read() if event.get("event") == kind]
