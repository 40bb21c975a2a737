"""Why a start of a run failed.

It is an event of the first process. No other can add to the log, so the first of those to fail
leaves a note, which the next start moves there.
"""

import contextlib
import traceback
from collections.abc import Iterable, Sequence
from typing import Any

from surefoot.errors import Damage, SurefootError
from surefoot.folder.folder import RunFolder
from surefoot.folder.messages import withdraw
from surefoot.redaction import redacted

_NOTE = ".surefoot-crash"
_LONGEST_TEXT = 2000


def record(
    folder: RunFolder, rank: int, step: int, error: Exception, samples: Sequence[Any] | None
) -> None:
    """`step` is the last that was finished, and `samples` are those of the one under way."""
    frames = traceback.extract_tb(error.__traceback__)[-8:]
    crash = {
        "error": redacted(f"{type(error).__name__}: {error}")[:_LONGEST_TEXT],
        "rank": rank,
        "where": [f"{frame.filename}:{frame.lineno} in {frame.name}" for frame in frames],
        "samples": samples,
    }
    with contextlib.suppress(SurefootError):  # the storage may be what failed
        if rank == 0:
            folder.events.append(step, "crash", **crash)
        elif not isinstance(error, SurefootError) and _note(folder) is None:  # all raise those
            folder.write_json(_NOTE, {"step": step, **crash, "samples": None})


def move_note_to_log(folder: RunFolder) -> None:
    if note := _note(folder):
        fields = {key: note.get(key) for key in ("error", "rank", "where")}
        folder.events.append(note["step"], "crash", **fields)
        withdraw(folder, _NOTE)


def last(folder: RunFolder, events: Iterable[dict[str, Any]]) -> dict[str, Any] | None:
    """What ended the newest start, if it was an error."""
    crash = None
    for event in events:
        if event.get("event") in ("crash", "start", "resume", "extend", "finish"):
            crash = event if event["event"] == "crash" else None
    return _note(folder) or crash  # after a note, the first process has only lost its peer


def _note(folder: RunFolder) -> dict[str, Any] | None:
    with contextlib.suppress(Damage):
        note = folder.read_json(_NOTE)
        if note is not None and type(note.get("step")) is int:
            return note
    return None
