"""Everything that the page says about a run, read from its folder. Nothing is written there."""

import contextlib
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from surefoot.errors import Damage, SurefootError
from surefoot.folder import clock
from surefoot.folder.amendments import Amendments
from surefoot.folder.folder import RunFolder
from surefoot.folder.records import RunInfo
from surefoot.folder.stages import read_stages, runs_in, stage_location, started
from surefoot.report.curves import Curve, read_curves


@dataclass(frozen=True)
class History:
    """One run. `info` is its run.json, and `notes` say what could not be read."""

    name: str
    state: str
    info: dict[str, Any]
    curves: dict[str, Curve]
    events: list[dict[str, Any]]
    checkpoints: list[int]
    notes: list[str]
    last_logged: float = 0.0

    def of(self, *kinds: str) -> list[dict[str, Any]]:
        """The events of these kinds, oldest first."""
        return [event for event in self.events if event["event"] in kinds]

    @property
    def standing(self) -> str:
        caveat = RunInfo.of(self.info).caveat
        return f"{self.state} ({caveat})" if caveat else self.state

    @property
    def step(self) -> int:
        logged = [int(curve.last[-1]) for curve in self.curves.values()]
        return max([0, *logged, *self.checkpoints[-1:]])

    @property
    def seconds(self) -> dict[str, float]:
        """The measured time, by what it was spent on."""
        totals: dict[str, float] = {}
        for event in self.of("timing"):
            parts = event.get("seconds")
            for part in parts if isinstance(parts, dict) else ():
                totals[part] = totals.get(part, 0.0) + amount(parts, part)
        return totals

    def total(self, kind: str, field: str) -> float:
        return sum(amount(event, field) for event in self.of(kind))

    @property
    def rolled_back(self) -> float:
        """The steps that rollbacks undid."""
        return sum(max(0, event["step"] - amount(event, "to")) for event in self.of("rollback"))


def amount(record: Any, field: str) -> float:
    """A count or a time from a record; 0 if it has none."""
    value = record.get(field) if isinstance(record, dict) else None
    return value if isinstance(value, int | float) and 0 <= value < math.inf else 0


def read_histories(locations: Sequence[str]) -> list[History]:
    """A history for each run folder, each run of a sweep, and each stage that has started."""
    folders: dict[str, tuple[RunFolder, int]] = {}
    for location in (run for each in locations for run in runs_in(each)):
        for folder, depth in _runs(location):
            folders[folder.store.root] = folder, depth
    names = short_names({location: depth for location, (_, depth) in folders.items()})
    return [_read(folder, names[location]) for location, (folder, _) in folders.items()]


def short_names(depths: dict[str, int]) -> dict[str, str]:
    """The last `depth` parts of each location, and more of them where two would be the same."""
    depths = dict(depths)
    parts = {each: re.sub("//[^/]*@", "//", each).rstrip("/").split("/") for each in depths}
    while True:
        names = {key: "/".join(parts[key][-depth:]) for key, depth in depths.items()}
        counts = Counter(names.values())
        unclear = [key for key in names if counts[names[key]] > 1 and depths[key] < len(parts[key])]
        if not unclear:
            return names
        depths.update({key: depths[key] + 1 for key in unclear})


def _runs(location: str) -> list[tuple[RunFolder, int]]:
    """Each run at `location`, with how many parts of its path it takes to name it."""
    stages = read_stages(location)
    if stages is None:
        folder = RunFolder(location)
        folder.require_run()
        return [(folder, 1)]
    folders = [RunFolder(stage_location(location, name)) for name in stages["stages"]]
    runs = [(folder, 2) for folder in folders if started(folder)]
    if not runs:
        raise SurefootError(f"No stage of {location} has started. Train it first.")
    return runs


def _read(folder: RunFolder, name: str) -> History:
    # Asked first: a run that ends while it is being read must not look as if it was cut off.
    live = folder.is_live()
    try:
        info = folder.read_info()
    except Damage:
        info = None
    notes = [] if info else ["run.json is missing or damaged, so the settings are not shown."]
    curves = read_curves(folder.metrics.read())
    events = [
        event
        for event in folder.events.read()
        if isinstance(event.get("event"), str) and isinstance(event.get("step"), int)
    ]
    # Their own file has the last word: a branch has no events of them, and some get replaced.
    with contextlib.suppress(Damage):
        amendments = [{"event": "amend", **each} for each in Amendments.read(folder).as_json()]
        logged = [{k: v for k, v in event.items() if k != "time"} for event in events]
        pairs = zip(events, logged, strict=True)
        standing = [e for e, bare in pairs if e["event"] != "amend" or bare in amendments]
        events = [each for each in amendments if each not in logged] + standing
    steps = folder.steps()
    state = "live" if live else _how_it_ended(folder, steps, events)
    return History(name, state, info or {}, curves, events, steps, notes, clock.last_logged(folder))


def _how_it_ended(folder: RunFolder, steps: list[int], events: list[dict[str, Any]]) -> str:
    # The manifest decides: a kill can come between the last commit and its event.
    with contextlib.suppress(Damage):
        if steps and folder.manifest(steps[-1]).record.finished:
            return "finished"
    endings = {"finish": "finished", "stop": "stopped", "crash": "crashed"}
    for event in reversed(events):
        if event["event"] in ("start", "resume", "extend", *endings):
            return endings.get(event["event"], "interrupted")
    return "interrupted"
