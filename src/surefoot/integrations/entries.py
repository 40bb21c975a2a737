"""The entries of state that every integration has, beside its model and optimizers."""

from collections.abc import Callable
from typing import Any

from torch import nn

from surefoot.group import Group
from surefoot.state.gradients import Gradients
from surefoot.state.state import Entry, State
from surefoot.state.tree import materialise


class FrameworkState(Entry):
    """Values that a framework keeps. It cannot give them before its start-up hooks have run."""

    per_process = True

    def __init__(
        self, read: Callable[[], Any], write: Callable[[Any], None], ready: Callable[[], bool]
    ) -> None:
        self._read, self._write, self._ready = read, write, ready
        self._restored: Any = None

    def capture(self) -> Any:
        if self._ready():
            self._restored = None
            return self._read()
        return self._restored

    def restore(self, saved: Any) -> None:
        self._restored = materialise(saved)
        self._write(self._restored)


class Modes(Gradients):
    """What training has frozen, unfrozen or put in another mode, for a loop whose gradients never
    outlast their step."""

    def __init__(self, model: nn.Module, group: Group) -> None:
        super().__init__(State({"model": model}), group)

    def capture(self) -> dict[str, Any]:
        return {**super().capture(), "pending": {}, "zero": []}
