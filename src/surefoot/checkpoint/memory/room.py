"""How much more memory this job may take."""

import contextlib
from pathlib import Path

import psutil

_GROUPS = Path("/sys/fs/cgroup")
# By the controller's name in /proc/self/cgroup, which in version 2 is empty.
_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def free_bytes(membership: Path = Path("/proc/self/cgroup"), groups: Path = _GROUPS) -> int:
    """Slurm and containers set a limit below the machine's, and kill a job that passes it."""
    free = [psutil.virtual_memory().available]
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controller, path = line.split(":", 2)
        for group in (Path(path), *Path(path).parents) if controller in _FILES else ():
            folder = groups / controller / group.relative_to("/")
            limit, used, cache = _FILES[controller]
            with contextlib.suppress(OSError, ValueError):  # this level sets no limit
                stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                held = int((folder / used).read_text()) - int(stats.get(cache, 0))
                free.append(int((folder / limit).read_text()) - held)
    return min(free)
