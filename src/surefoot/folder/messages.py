"""How a command reaches a live job: by a request in the run folder, and an answer there.

Both are hidden files at the top of the folder. That is never empty, so one listing, which is one
request to an object store, finds all of them.
"""

import os
import re
import time
from collections.abc import Mapping
from typing import Any

from surefoot.folder.folder import RunFolder
from surefoot.storage.store import explained

_REQUEST = re.compile(r"\.surefoot-request-(save|stop|set)-[0-9a-f]{16}")


def waiting(folder: RunFolder) -> dict[str, str]:
    """The kind of each request, by its name."""
    with explained("read", folder.location):
        matches = map(_REQUEST.fullmatch, sorted(folder.store.names()))
        return {match[0]: match[1] for match in matches if match}


def withdraw(folder: RunFolder, name: str) -> None:
    with explained("delete", folder.store.path(name)):
        folder.store.delete(name)


def answer(folder: RunFolder, request: str, content: dict[str, Any]) -> None:
    folder.write_json(_answer_to(request), content)


def ask(folder: RunFolder, kind: str, content: Mapping[str, Any]) -> dict[str, Any] | None:
    """The job's answer, or None once no job is live."""
    request = f".surefoot-request-{kind}-{os.urandom(8).hex()}"
    if not folder.is_live():
        return None
    try:
        while True:
            live = folder.is_live()  # asked first, as a job may answer and then end
            if (answered := folder.read_json(_answer_to(request))) is not None or not live:
                return answered
            if request not in waiting(folder):  # a job that starts clears what it finds
                folder.write_json(request, dict(content))
            pause(folder)
    finally:
        withdraw(folder, request)
        withdraw(folder, _answer_to(request))


def pause(folder: RunFolder) -> None:
    time.sleep(0.05 if folder.local_path else 1.0)


def _answer_to(request: str) -> str:
    return request.replace("request", "answer")
