"""Waiting to be killed by `surefoot drill`, so that no run is too quick for it."""

import json
import math
import os
import time
from pathlib import Path

from surefoot.folder.folder import RunFolder

_LONGEST_WAIT_SECONDS = 120  # by then the drill itself is gone


class DrillPause:
    def __init__(self, folder: RunFolder) -> None:
        self._asked = json.loads(os.environ.get("SUREFOOT_DRILL") or "{}").get("pause")
        mine = self._asked and os.path.realpath(folder.store.root) == self._asked["folder"]
        self.step: float = self._asked["step"] if mine else math.inf

    def wait(self) -> None:
        self.step = math.inf
        Path(self._asked["note"]).touch()
        time.sleep(_LONGEST_WAIT_SECONDS)
