"""Making sure that a copy's steps are in the log, as a resume from it will not log them again."""

import json
import os
from collections import deque
from typing import Any

from surefoot.folder.logs import MetricsLog


class LogEnd:
    """A local log outlives a kill. At a URL, the lines since the last commit go with the copy."""

    def __init__(self, log: MetricsLog, *, local: bool) -> None:
        self._log, self._local = log, local
        self._unsent: deque[tuple[int, str]] = deque()
        self._read = 0

    def mark(self, committed: int) -> dict[str, Any]:
        """What a copy must hold, given the step of the folder's newest checkpoint."""
        if self._local:
            return {"size": os.path.getsize(self._log.path)}
        with open(self._log.path, "rb") as file:
            file.seek(self._read)
            self._unsent += [(json.loads(line)["step"], line.decode()) for line in file]
            self._read = file.tell()
        while self._unsent and self._unsent[0][0] < committed:
            self._unsent.popleft()
        return {"from": committed, "lines": [line for _, line in self._unsent]}

    def is_safe(self, mark: dict[str, Any]) -> bool:
        return not self._local or os.path.getsize(self._log.path) >= mark["size"]

    def restore(self, mark: dict[str, Any]) -> None:
        if not self._local:
            self._log.rewind(mark["from"] - 1)
            for values in map(json.loads, mark["lines"]):
                self._log.append(values.pop("step"), values)

    def forget(self) -> None:
        """Call when the log is about to be cut."""
        self._unsent.clear()
        self._read = 0
