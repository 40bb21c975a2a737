"""Finding a sound copy of run.json, and how far a run has come."""

import contextlib

from surefoot.errors import Damage
from surefoot.folder.folder import RunFolder
from surefoot.folder.records import RunInfo


def stored_info(folder: RunFolder) -> RunInfo | None:
    """run.json, or else a checkpoint's copy of it."""
    return readable_info(folder) or copied_info(folder)


def reached(folder: RunFolder) -> int:
    """The last step that was logged or saved."""
    return max([folder.metrics.tail().get("step", 0), *folder.steps()])


def readable_info(folder: RunFolder) -> RunInfo | None:
    with contextlib.suppress(Damage):
        content = folder.read_info()
        if content is not None and "settings" in content:
            return RunInfo.of(content)
    return None


def copied_info(folder: RunFolder) -> RunInfo | None:
    """The copy of run.json in the newest manifest that can be read."""
    for step in reversed(folder.steps()):
        with contextlib.suppress(Damage):
            if info := folder.manifest(step).record.info:
                return info
    return None
