"""What one start of a run checks against the earlier ones, says about itself, and records."""

import logging
from collections.abc import Mapping
from dataclasses import astuple
from typing import Any

import surefoot
from surefoot.checkpoint.exporting.describe import describe
from surefoot.data import Cursor
from surefoot.folder.folder import RunFolder
from surefoot.folder.info import data_in
from surefoot.group import Group
from surefoot.run import record
from surefoot.run.history import History
from surefoot.run.journal import Journal
from surefoot.run.options import Options, Target
from surefoot.run.origin import place
from surefoot.run.settings import environment, refusal, why_not_same_bits
from surefoot.run.trackers import Trackers

log = logging.getLogger("surefoot")


class Start:
    def __init__(
        self,
        folder: RunFolder,
        options: Options,
        history: History,
        journal: Journal,
        group: Group,
        *,
        model: Any,
        conditions: Mapping[str, Any],
    ) -> None:
        self.conditions = {
            **environment(history.state, group.size, options.deterministic),
            **conditions,
        }
        self.data: dict[str, Any] | None = None
        self.announced = False
        self._folder, self._options, self._group = folder, options, group
        self._history, self._journal = history, journal
        self._export = describe(model)
        self._origin_cursor: Cursor | None = None

    @property
    def cursor(self) -> Cursor:
        """Where the loaded checkpoint stands in this start's data."""
        history = self._history
        if self._origin_cursor is not None and history.is_origin(history.loaded):
            return self._origin_cursor
        return history.loaded_cursor

    @property
    def was_finished(self) -> bool:
        manifest = self._history.loaded
        return manifest is not None and manifest.run.get("finished") is True

    def was_stopped(self, target: Target) -> bool:
        """Whether the run ended itself early, and is not now asked to go further than then."""
        manifest = self._history.loaded
        if manifest is None or self._history.is_origin(manifest) or not manifest.run.get("stopped"):
            return False
        pairs = zip(astuple(target), astuple(Target(**manifest.run["target"])), strict=True)
        return all(before is None or (now is not None and now <= before) for now, before in pairs)

    @property
    def surplus_steps(self) -> int:
        """What a branch's earlier steps add to its length, if they had another batch size."""
        return self._history.info.get("surplus_steps", 0)

    def use_data(
        self, data: dict[str, Any], steps_in: place.StepsIn, step: int, cursor: Cursor
    ) -> Cursor:
        """Record the data, and return the place in it. The first call checks it for changes."""
        history, info, group = self._history, self._history.info, self._group
        if self.data is None:
            changes = [] if history.untrained else record.data_changes(info, data, cursor)
            if changes := group.broadcast(changes):
                raise refusal(self._folder.location, changes, step)
            if history.untrained or "data" not in info["settings"]:
                info["settings"] = {**info["settings"], "data": data}
            if history.is_origin(history.loaded):
                cursor = self._origin_cursor = place.place(cursor, info["origin"], data, steps_in)
                info["surplus_steps"] = place.surplus(step, cursor, steps_in)
        self.data = data
        if group.broadcast(data_in(info, cursor.epoch) != data):
            info["data_by_epoch"] = {**info.get("data_by_epoch", {}), str(cursor.epoch): data}
            history.write_info()
        return cursor

    def announce(self, step: int, *, finished: bool) -> None:
        """Once: cut the log back to the checkpoint, and say what kind of start this is."""
        if self.announced:
            return
        self.announced = True
        manifest, info, journal = self._history.loaded, self._history.info, self._journal
        first = self._group.rank == 0
        if first:
            specs = self._options.trackers
            journal.trackers = Trackers(specs, self._folder, info["id"], info["settings"])
        if manifest is None:
            journal.rewind(0, expect_replay=False)
            journal.event(0, "start")
            return
        reasons = why_not_same_bits(manifest.run.get("environment", {}), self.conditions)
        level = 3 if not self.conditions.get("repeatable", True) else 2 if reasons else 1
        # The lines after the checkpoint are the last start's, which need not have written it.
        same_as_last = not why_not_same_bits(info.get("environment", {}), self.conditions)
        lost = journal.rewind(step, expect_replay=level == 1 and same_as_last)
        if finished and self.was_finished:
            return
        info["failures"] = info.get("failures", 0) + (not self.was_finished)
        journal.event(step, "resume", level=level, reasons=reasons, lost_steps=lost)
        if first:
            log.info("Resuming %s from step %d.", self._folder.location, step)
        if first and level == 2:
            log.warning(
                "This resume keeps the samples and the state (level 2), but may not give the "
                "same bits: %s.",
                "; ".join(reasons),
            )

    def write_info(self) -> None:
        options = self._options
        self._history.info.update(
            surefoot=surefoot.__version__,
            environment=self.conditions,
            extra=options.extra,
            export=self._export,
            options={
                "save_every": str(options.cadence),
                "keep": options.keep,
                "keep_best": options.keep_best,
                "keep_every": options.keep_every,
                "best": options.goal and f"{options.goal.mode}:{options.goal.key}",
            },
        )
        self._history.write_info()
