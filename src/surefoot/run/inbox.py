"""The live job's side of `surefoot save`, `stop` and `set`."""

import contextlib
import logging
import threading
from typing import Any

from surefoot.errors import SurefootError
from surefoot.folder import crashes, messages
from surefoot.folder.amendments import Amendment, Amendments, amend
from surefoot.folder.folder import RunFolder
from surefoot.group import Topology

log = logging.getLogger("surefoot")

PATH_SECONDS = 0.25
URL_SECONDS = 10.0


class Inbox:
    """A thread of the process that writes looks for requests, so no step waits for the storage."""

    def __init__(self, folder: RunFolder, topology: Topology) -> None:
        self.amendments = Amendments()
        self._folder, self._world, self._writes = folder, topology.world, topology.writes
        self._found: dict[str, str] = {}  # replaced whole by the thread
        self._taken: dict[str, str] = {}
        self._answered: set[str] = set()
        self._reached = 0
        self._closed = threading.Event()

    def read_amendments(self) -> None:
        self.amendments = self._world.first(lambda: Amendments.read(self._folder))

    def open(self, reached: int) -> None:
        """Begin to look. `reached` is the last step that an earlier start took."""
        self._reached = reached
        if self._writes:
            crashes.move_note_to_log(self._folder)
            for name in messages.waiting(self._folder):  # a command that still waits asks again
                messages.withdraw(self._folder, name)
            threading.Thread(target=self._look, name="surefoot-inbox", daemon=True).start()

    def _look(self) -> None:
        while not self._closed.wait(PATH_SECONDS if self._folder.local_path else URL_SECONDS):
            with contextlib.suppress(SurefootError):  # a save will report storage that stays down
                self._found = messages.waiting(self._folder)

    def take(self, step: int) -> set[str]:
        """The kinds of the requests that are to be served after a step."""
        self._reached = max(self._reached, step)
        self._taken = {name: k for name, k in self._found.items() if name not in self._answered}
        return set(self._taken.values())

    @property
    def wants_stop(self) -> bool:
        return "stop" in self._found.values()

    def amend(self) -> None:
        """Serve `surefoot set`. Every process calls it, and then has the same amendments."""
        self._world.first(self._store_amendments)
        self.read_amendments()

    def _store_amendments(self) -> None:
        for name in self._of_kind("set"):
            try:
                request = self._folder.read_json(name) or {"amendments": []}  # or it was withdrawn
                wanted = [Amendment.of(each) for each in request["amendments"]]
                placed = amend(self._folder, wanted, self._reached)
            except (SurefootError, KeyError, TypeError, ValueError) as error:
                self._answer(name, refusal=str(error))
                continue
            for each in placed:
                log.info("Amended: %s.", each)
            self._answer(name, amendments=[each.as_json() for each in placed])

    def saved(self, kind: str, step: int) -> None:
        """Tell those who asked for a "save" or a "stop" that its checkpoint is committed."""
        if kind == "stop":  # `wants_stop` may have seen one that came after the last `take`
            self.take(step)
        for name in self._of_kind(kind):
            self._answer(name, step=step)

    def close(self) -> None:
        self._closed.set()

    def _of_kind(self, kind: str) -> list[str]:
        return [n for n, its in self._taken.items() if its == kind and n not in self._answered]

    def _answer(self, name: str, **content: Any) -> None:
        self._answered.add(name)
        messages.answer(self._folder, name, content)
