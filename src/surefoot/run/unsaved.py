"""Warnings about state that the user means to have saved, and that a save would not hold."""

import logging
import warnings
from collections.abc import Mapping
from typing import Any

from surefoot.checkpoint.snapshot import check_storable
from surefoot.errors import SurefootError
from surefoot.state.state import State

log = logging.getLogger("surefoot")


class Rebinding:
    """Watches the mapping that was passed as `state`, of which a run keeps a copy."""

    def __init__(self, mapping: Mapping[str, Any]) -> None:
        self._mapping, self._registered = mapping, dict(mapping)
        self._told: set[str] = set()

    def warn(self) -> None:
        for name, value in self._mapping.items():
            if value is None or value is self._registered.get(name) or name in self._told:
                continue
            self._told.add(name)
            warnings.warn(
                f"state[{name!r}] was assigned after it was registered, and the new object is not "
                "saved, so a resume would lose it. Change it in place, or keep it in a dict within "
                f"the state, as in state['values'][{name!r}] = ...",
                RuntimeWarning,
                stacklevel=2,
            )


class Storability:
    """Looks between saves. That is no error, as the loop may take the value out in time."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._told: set[str] = set()

    def warn(self) -> None:
        try:
            check_storable(self._state)
        except SurefootError as error:
            if str(error) not in self._told:
                self._told.add(str(error))
                log.warning("A save at this step would fail. %s", error)
