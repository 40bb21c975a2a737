"""How much more memory this job may take."""

import contextlib
import math
import resource
from pathlib import Path

import psutil

_GROUPS = Path("/sys/fs/cgroup")
# By the controller's name in /proc/self/cgroup, which in version 2 is empty.
_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def free_bytes(membership: Path = Path("/proc/self/cgroup"), groups: Path = _GROUPS) -> int:
    """Slurm and containers set a limit below the machine's, and kill a job that passes it."""
    free = [psutil.virtual_memory().available]
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controller, path = line.split(":", 2)
        for group in (Path(path), *Path(path).parents) if controller in _FILES else ():
            folder = groups / controller / group.relative_to("/")
            limit, used, prefix = _FILES[controller]
            with contextlib.suppress(OSError, ValueError):  # this level sets no limit
                stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                # The kernel takes the page cache back, active or not, before it kills anything.
                cache = sum(int(stats.get(f"{prefix}{k}_file", 0)) for k in ("active", "inactive"))
                held = int((folder / used).read_text()) - cache
                free.append(int((folder / limit).read_text()) - held)
    return min(free)


def free_addresses() -> float:
    """How much more this one process may map, under `ulimit -v`."""
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    return (
        math.inf if limit == resource.RLIM_INFINITY else limit - psutil.Process().memory_info().vms
    )
