"""Telling a job that repeats its command from a new one, so that `fresh=True` acts once a job.

A script may start over in one folder many times, as for trials. So a run is marked with its job
and its turn: how often the script had asked for `fresh=True` there when the run began. After a
restart, each turn gets its own run back, from `previous/` if a later one has taken its place.
"""

import contextlib
import os
import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import psutil

from surefoot.folder.folder import RunFolder, stored_info
from surefoot.folder.stages import Location, read_stages, stage_location
from surefoot.storage import layout, ownership
from surefoot.storage.content import checksum
from surefoot.storage.store import explained
from surefoot.supervision import supervisor

_RESTARTS = "TORCHELASTIC_RESTART_COUNT"

_turns: Counter[tuple[str, ...]] = Counter()
"""By `_key`. A folder that this process has claimed is in it, even if its turn is 0."""
_agents: set[str] = set()


def torchrun_agent() -> str | None:
    """Names the torchrun that started this process. The job itself has no name of its own."""
    if _RESTARTS not in os.environ or supervisor():
        return None
    for parent in psutil.Process().parents():
        with contextlib.suppress(psutil.Error):
            if _RESTARTS in parent.environ():  # a wrapper, which restarts with this process
                continue
        # Counted from the boot, as the clock may be set meanwhile.
        born = parent.create_time() - psutil.boot_time()
        return f"torchrun-{os.uname().nodename}-{parent.pid}-{born:.2f}"
    return None


def note_agents(names: Iterable[str | None]) -> None:
    """Give those of all nodes. After a restart any of them may be first, or may be new."""
    _agents.update(filter(None, names))


def _jobs() -> dict[str, bool]:
    """The names of the jobs that this process is part of, and whether each may have run before."""
    # torchrun counts a restart only on the node that failed, so its count tells nothing.
    jobs = dict.fromkeys(filter(None, [*sorted(_agents), torchrun_agent()]), True)
    if number := os.environ.get("SLURM_JOB_ID"):
        # A batch script may run several commands in one folder, and each starts over once.
        command = checksum(ascii(sys.argv).encode())
        jobs[f"slurm-{number}/{command}"] = os.environ.get("SLURM_RESTART_COUNT", "0") != "0"
    if above := supervisor():
        jobs[above.job] = above.restarts > 0
    return jobs


def _repeated() -> list[str]:
    names = [name for name, again in _jobs().items() if again]
    return [*names, *(name.partition("/")[0] for name in names)]  # as 0.3.0 named a Slurm job


def _key(folder: RunFolder) -> tuple[str, ...]:
    return (
        _held_as(folder),
        *(os.environ.get(name, "") for name in (_RESTARTS, "SLURM_RESTART_COUNT")),
    )


def _marks(names: Iterable[str], turn: int) -> list[str]:
    return [name if turn == 1 else f"{name}#{turn}" for name in names]


def _find(folder: RunFolder, turn: int) -> str | None:
    """Where in the folder an earlier start of this job left the run of a turn: "" is its top."""
    marks = set(_marks(_repeated(), turn))
    if not marks:
        return None
    with explained("read", folder.location):
        moved = ownership.previous_runs(folder.store)
    for place in ["", *moved]:
        info = stored_info(_inside(folder, place))
        if info is not None and marks.intersection(info.jobs):
            return place
    return None


def _inside(folder: RunFolder, place: str) -> RunFolder:
    return RunFolder(stage_location(folder.location, place)) if place else folder


def run_to_resume(folder: RunFolder, *, fresh: bool) -> RunFolder | None:
    """Where the run is now that `claim` would go on with. None if it would start over."""
    place = _find(folder, _turns[_key(folder)] + fresh)
    return None if place is None and fresh else _inside(folder, place or "")


def claim(folder: RunFolder, *, fresh: bool) -> list[str]:
    """Claim the folder, with this turn's run at its top. Returns the marks for a new run."""
    folder.claim()
    try:
        key = _key(folder)
        turn = _turns[key] + fresh
        place = _find(folder, turn)
        if place or (fresh and place is None):
            if key in _turns:
                _mark(folder, _marks(_jobs(), _turns[key]))
            folder.start_over(bring_back=place)
        _turns[key] = turn
        if above := supervisor():
            above.hold(_held_as(folder), is_url=folder.local_path is None)
    except BaseException:
        folder.release()
        raise
    # Only `_mark` gives turn 0: a run that another command moves aside must not come back.
    return _marks(_jobs(), turn or -1)


def leave(folder: RunFolder, *, failed: bool) -> None:
    """Call as a start ends. Its supervisor then lets go of the folder, unless it is to restart."""
    if above := supervisor():
        above.release(_held_as(folder), failed=failed)


def _held_as(folder: RunFolder) -> str:
    return os.path.realpath(folder.local_path) if folder.local_path else folder.location


def _mark(folder: RunFolder, marks: list[str]) -> None:
    """The script has used this run, which may be older than the job."""
    info = stored_info(folder)
    if info is not None and (missing := [mark for mark in marks if mark not in info.jobs]):
        folder.write_json(layout.INFO, replace(info, jobs=[*info.jobs, *missing]).as_json())


def may_start_over(location: Location) -> bool:
    """False if the folder's run was begun by this very job, before a restart or a requeue."""
    if not (repeated := _repeated()):
        return True
    if staged := read_stages(location):
        location = stage_location(location, staged["stages"][0])
    info = stored_info(RunFolder(location))
    return info is None or not any(mark.partition("#")[0] in repeated for mark in info.jobs)
