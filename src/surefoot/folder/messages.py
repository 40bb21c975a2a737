"""How a command reaches a live job: by a request in the run folder, and an answer there.

Both are hidden files at the top of the folder. That is never empty, so one listing, which is one
request to an object store, finds all of them.

A job may be killed after it has acted and before it has answered. So it first writes the answer as
a promise, and whoever comes next sees from the run itself whether that was kept.
"""

import contextlib
import os
import re
import time
from collections.abc import Mapping
from typing import Any

from surefoot.errors import Damage
from surefoot.folder.amendments import Amendments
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


def promise(folder: RunFolder, request: str, content: dict[str, Any]) -> None:
    folder.write_json(_promise_of(request), content)


def kept_promise(folder: RunFolder, request: str) -> dict[str, Any] | None:
    """The answer that a killed job owes, if it has done what was asked."""
    with contextlib.suppress(Damage, KeyError, TypeError):
        if (content := folder.read_json(_promise_of(request))) is None:
            return None
        if "amendments" in content:
            stored = Amendments.read(folder).as_json()
            return content if all(each in stored for each in content["amendments"]) else None
        step = content["step"]
        if step in folder.steps() and step in folder.manifest(step).record.kept:
            return content
    return None


def ask(folder: RunFolder, kind: str, content: Mapping[str, Any]) -> dict[str, Any] | None:
    """The job's answer, or None once no job is live."""
    request = f".surefoot-request-{kind}-{os.urandom(8).hex()}"
    if not folder.is_live():
        return None
    try:
        while True:
            live = folder.is_live()  # asked first, as a job may answer and then end
            if (answered := folder.read_json(_answer_to(request))) is not None:
                return answered
            if not live:
                return kept_promise(folder, request)
            if request not in waiting(folder):  # a job that starts clears what it finds
                folder.write_json(request, dict(content))
            pause(folder)
    finally:
        for name in (request, _answer_to(request), _promise_of(request)):
            withdraw(folder, name)


def pause(folder: RunFolder) -> None:
    time.sleep(0.05 if folder.local_path else 1.0)


def _promise_of(request: str) -> str:
    return request.replace("request", "promise")


def _answer_to(request: str) -> str:
    return request.replace("request", "answer")
