"""What a process under `surefoot run` has from its supervisor, and what it tells it."""

import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Supervisor:
    """As one rank sees it."""

    job: str
    """The same on every node, and after every restart."""
    restarts: int
    nodes: int
    earlier_seconds: float
    """How long the job had run when this process started."""
    saved_at: Mapping[str, float]
    """When each run folder last got a checkpoint, by `time.monotonic`."""
    memory: list[int]
    """Descriptors of two files in memory. They outlive this process, and not the supervisor."""
    local_ranks: int
    send: Callable[[dict[str, Any]], None]
    pid: int = field(default_factory=os.getpid)
    _known: set[str] = field(default_factory=lambda: set(sys.modules))

    def reached(self, folder: str, step: int, *, durable: bool) -> None:
        """Say that a restart would go on from this step, and what it would have to import."""
        imported = []
        if len(sys.modules) != len(self._known):
            names = list(sys.modules)
            imported, self._known = [name for name in names if name not in self._known], set(names)
        files = {name: _file_of(name) for name in imported}
        self.send({"reached": [folder, step, durable], "imported": files})


def _file_of(name: str) -> str | None:
    # Not through getattr: asking a lazy module for anything may import the rest of it.
    try:
        spec = object.__getattribute__(sys.modules.get(name), "__spec__")
    except AttributeError:
        return None
    return spec.origin if spec is not None and spec.name == name else None


_supervisor: Supervisor | None = None


def attach(found: Supervisor) -> None:
    global _supervisor
    _supervisor = found


def supervisor() -> Supervisor | None:
    """None in any process but a rank itself: its forks must leave its memory alone."""
    return _supervisor if _supervisor is not None and _supervisor.pid == os.getpid() else None
