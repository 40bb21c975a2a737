"""Where in its data a branched or imported run goes on."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from surefoot.data import Cursor, StepsIn, recognised
from surefoot.folder.records import Origin
from surefoot.run.settings import differences


def place_in_data(
    cursor: Cursor, origin: Origin, data: Mapping[str, Any], steps_in: StepsIn
) -> tuple[Cursor, str | None]:
    """The place, and a warning if it is lost. `cursor` is the one in the first checkpoint."""
    if origin.imported:
        return _imported(origin, steps_in), None
    before = (origin.settings or {}).get("data")
    if before is None or cursor == Cursor(cursor.epoch):
        return cursor, None
    before = recognised(before, data)
    # Another batch size keeps the place. Other data cannot.
    free = () if data.get("stream") else ("batch_size", "drop_last")
    old, new = ({k: v for k, v in each.items() if k not in free} for each in (before, data))
    if change := next(differences(old, new), None):
        return Cursor(cursor.epoch), f"Epoch {cursor.epoch} starts again, as {change}."
    steps, size, length = steps_in(cursor.epoch), data.get("batch_size"), data.get("length")
    if before == data or not (steps and size and length and cursor.sample):
        return cursor, None
    left = (math.floor if data.get("drop_last") else math.ceil)((length - cursor.sample) / size)
    return replace(cursor, batch=max(0, steps - left)) if left else Cursor(cursor.epoch + 1), None


def _imported(origin: Origin, steps_in: StepsIn) -> Cursor:
    step, epoch, batch = origin.step, origin.epoch, origin.batch
    steps = steps_in(epoch or 0)
    if batch is None and steps and (epoch is None or 0 <= step - epoch * steps <= steps):
        epoch, batch = divmod(step, steps)
    epoch = epoch or 0
    if not batch:
        return Cursor(epoch)
    steps = steps_in(epoch)
    return Cursor(epoch + 1) if steps and batch >= steps else Cursor(epoch, batch, None)


def surplus_steps(step: int, cursor: Cursor, steps_in: StepsIn) -> int:
    """How many more steps the run has taken than its data, as batched now, needs to get here."""
    counts = [steps_in(epoch) for epoch in range(cursor.epoch)]
    return 0 if None in counts else step - sum(filter(None, counts)) - cursor.batch
