"""The parameters that training has frozen or unfrozen, and the modules whose mode it changed."""

from typing import Any

from torch import nn

from surefoot.state import modules
from surefoot.state.state import Entry, State

MODES_ENTRY = "_modes"


class Modes(Entry):
    """It saves the changes since the objects were built or, if `phased`, since `enter`."""

    per_process = True

    def __init__(self, state: State, *, phased: bool = False) -> None:
        self._state, self._phased = state, phased
        self._waiting: dict[str, Any] | None = None  # restored, and waiting for its phase
        self.enter(None)

    def enter(self, phase: str | None) -> None:
        """Call once a phase has set the model up."""
        owners: dict[str, dict[str, Any]] = {
            "requires_grad": {n: p for p, n in self._state.parameter_names().items() if p.is_leaf},
            "training": {
                f"{path}/{prefix}": each
                for path, module in self._state.find(nn.Module)
                for prefix, each in modules.by_prefix(module).items()
            },
        }
        self._at_first = {
            flag: {name: (owner, getattr(owner, flag)) for name, owner in named.items()}
            for flag, named in owners.items()
        }
        saved, self._waiting, self._phase = self._waiting, None, phase
        if saved and saved["phase"] == phase:
            self._apply(saved)

    def capture(self) -> dict[str, Any]:
        changed = {
            flag: {
                n: not first for n, (owner, first) in named.items() if getattr(owner, flag) != first
            }
            for flag, named in self._at_first.items()
        }
        return self._waiting or {"phase": self._phase, **changed}

    def restore(self, saved: dict[str, Any]) -> None:
        if self._phased:
            self._waiting = saved
        else:
            self._apply(saved)

    def _apply(self, saved: dict[str, Any]) -> None:
        for flag, named in self._at_first.items():
            for name in saved[flag].keys() & named.keys():
                setattr(named[name][0], flag, saved[flag][name])
