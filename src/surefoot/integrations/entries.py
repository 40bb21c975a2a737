"""What a framework keeps beside its model and optimizers, as an entry of the state."""

import copy
from collections.abc import Callable
from typing import Any

from surefoot.state.state import Entry
from surefoot.state.tree import materialise


class FrameworkState(Entry):
    """Values that a framework keeps. It cannot give them before its start-up hooks have run."""

    per_process = True

    def __init__(
        self, read: Callable[[], Any], write: Callable[[Any], None], ready: Callable[[], bool]
    ) -> None:
        self._read, self._write, self._ready = read, write, ready
        self._saved: Any = None
        self._restored: Any = None

    def capture(self) -> Any:
        if self._ready():
            self._saved = self._restored = None
            return self._read()
        return self._restored

    def restore(self, saved: Any) -> None:
        # A resume restores before the framework's start-up hooks, and again after them. It reads
        # the values once, and hands out copies, which the hooks may change.
        if saved is not self._saved:
            self._saved, self._restored = saved, materialise(saved)
        self._write(copy.deepcopy(self._restored))
