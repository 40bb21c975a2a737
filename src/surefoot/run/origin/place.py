"""Where in its data a branched or imported run goes on."""

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from surefoot.data import Cursor
from surefoot.run.settings import differences

log = logging.getLogger("surefoot")

StepsIn = Callable[[int], int | None]


def place(
    cursor: Cursor, origin: Mapping[str, Any], data: Mapping[str, Any], steps_in: StepsIn
) -> Cursor:
    """`cursor` is the one that the first checkpoint holds."""
    if origin["kind"] == "import":
        return _imported(origin, steps_in)
    before = (origin.get("settings") or {}).get("data")
    if before is None or cursor == Cursor(cursor.epoch):
        return cursor
    # Another batch size keeps the place. Other data cannot.
    free = () if data.get("stream") else ("batch_size", "drop_last")
    old, new = ({k: v for k, v in each.items() if k not in free} for each in (before, data))
    if change := next(differences(old, new), None):
        log.warning("Epoch %d starts again, as %s.", cursor.epoch, change)
        return Cursor(cursor.epoch)
    steps, size, length = steps_in(cursor.epoch), data.get("batch_size"), data.get("length")
    if before == data or not (steps and size and length and cursor.sample):
        return cursor
    left = (math.floor if data.get("drop_last") else math.ceil)((length - cursor.sample) / size)
    return replace(cursor, batch=max(0, steps - left)) if left else Cursor(cursor.epoch + 1)


def _imported(origin: Mapping[str, Any], steps_in: StepsIn) -> Cursor:
    step, epoch, batch = origin["step"], origin["epoch"], origin["batch"]
    steps = steps_in(epoch or 0)
    if batch is None and steps and (epoch is None or 0 <= step - epoch * steps <= steps):
        epoch, batch = divmod(step, steps)
    if not batch:
        return Cursor(epoch or 0)
    steps = steps_in(epoch)
    return Cursor(epoch + 1) if steps and batch >= steps else Cursor(epoch, batch, None)


def surplus(step: int, cursor: Cursor, steps_in: StepsIn) -> int:
    """How many more steps the run has taken than its data, as batched now, needs to get here."""
    counts = [steps_in(epoch) for epoch in range(cursor.epoch)]
    return 0 if None in counts else step - sum(filter(None, counts)) - cursor.batch
