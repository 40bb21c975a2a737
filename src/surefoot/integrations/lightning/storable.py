"""Leaving out, with a warning, what only pickle could save."""

import logging
from typing import Any

from surefoot.checkpoint.tree import encode
from surefoot.errors import SurefootError

log = logging.getLogger("surefoot")


class Storable:
    """Lightning pickles. What needs that is most often a config, which each start rebuilds."""

    def __init__(self, *, warns: bool) -> None:
        self.left_out = False
        self._warns = warns
        self._warned: set[str] = set()

    def of(self, values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
        kept = {}
        for key, value in values.items():
            try:
                encode(value, f"{prefix}{key}", {})
            except SurefootError as error:
                self.warn_once(f"{error} It is not saved, so a resume does not bring it back.")
                self.left_out = True
            else:
                kept[key] = value
        return kept

    def warn_once(self, message: str) -> None:
        if self._warns and message not in self._warned:
            self._warned.add(message)
            log.warning("%s", message)
