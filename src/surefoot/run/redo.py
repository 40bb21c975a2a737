"""A resume redoes a step whose result is known, and compares.

The step after each save is recorded: checksums of its batch, and of the state after it. A start
that resumes from that save takes the same step first, and must get the same checksums.
"""

import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from surefoot.data import Batch, nested
from surefoot.errors import SurefootError
from surefoot.findings import Finding, Kind
from surefoot.folder.records import StepRecord, Verdict
from surefoot.folder.step_records import StepRecords
from surefoot.group import Group
from surefoot.run.resume import Plan
from surefoot.state import gradients
from surefoot.state.digest import diff, digest
from surefoot.state.state import State
from surefoot.storage.content import checksum

BATCH = "_batch"  # no entry of the user's starts with an underscore
_WORDS = {BATCH: "batch", gradients.ENTRY: "gradients"}
# An entry with more parts than this has one checksum, which keeps the record small.
_MOST_PARTS = 64


@dataclass(frozen=True)
class _Watched:
    """The step that is to be recorded or, if it has a record, compared."""

    token: str
    expected: StepRecord | None = None
    batch: str | None = None


class StepCheck:
    """Every process makes the same calls, and gets the same verdict."""

    def __init__(self, records: StepRecords, state: State, group: Group) -> None:
        self._records, self._state, self._group = records, state, group
        self._watched: _Watched | None = None
        self._context: dict[str, Any] = {"the number of processes": group.size}

    def depends_on(self, **values: Any) -> None:
        """Name JSON values that a resume may change, and that may rightly change a step."""
        self._context |= values

    @property
    def watching(self) -> bool:
        return self._watched is not None

    def after_save(self, token: str) -> None:
        self._watched = _Watched(token)

    def after_restore(self, plan: Plan, token: str) -> Verdict:
        """Find the record of the next step. Gives the verdict so far."""
        record = self._group.first(lambda: self._records.load(token))
        if plan.level != 1:
            return Verdict(plan.step + 1, unchecked=f"the resume is level {plan.level}")
        if record is None:
            self._watched = _Watched(token) if token else None  # for the next resume from here
            why = "it has no record, as after a clean stop or a restart from memory"
            return Verdict(plan.step + 1, unchecked=why)
        self._watched = _Watched(token, record)
        return Verdict(plan.step + 1)

    @property
    def recording(self) -> bool:
        return self._watched is not None and self._watched.expected is None

    def cancel(self) -> None:
        self._watched = None

    def begin_step(self, batch: Batch | None) -> None:
        if self._watched is not None and batch is not None:
            # Now, as the step may change its batch in place.
            mine = nested.digest([part.data for part in batch.micro_batches])
            self._watched = replace(self._watched, batch=mine)

    def end_step(self, step: int, loss: object, *, updated: bool) -> Verdict | None:
        """Record the step, or give the verdict on it.

        A step that `updated` nothing, as within accumulation, shows only in its gradients.
        """
        watched, self._watched = self._watched, None
        if watched is None:
            return None
        mine = {BATCH: watched.batch} if watched.batch else {}
        states = self._group.each(lambda: self._checksums(mine, updated=updated))
        each = [one for one in states if one is not None]
        if len(each) < len(states):
            why = "the state after it holds something that cannot be stored"
            return Verdict(step, unchecked=why) if watched.expected else None
        record = StepRecord(
            step,
            {name: _checksum_of([one.get(name) for one in each]) for one in each for name in one},
            {name: _checksum_of(value) for name, value in self._context.items()},
            None if loss is None else repr(loss),
        )
        if watched.expected is not None:
            return self._group.broadcast(compare(watched.expected, record))
        if self._group.rank == 0:
            self._records.add(watched.token, record)
        return None

    def _checksums(self, batch: dict[str, str], *, updated: bool) -> dict[str, str] | None:
        """Surefoot's own entries are left out: they may rightly differ after a resume."""
        entries = self._state.entries
        try:
            values = self._state.capture([name for name in entries if not name.startswith("_")])
            if not updated and gradients.ENTRY in entries:
                values[gradients.ENTRY] = {"pending": entries[gradients.ENTRY].capture()["pending"]}
            return batch | _by_part(digest(values))
        except SurefootError:  # only a save may refuse the state
            return None


def _by_part(table: Mapping[str, Any]) -> dict[str, str]:
    """A digest, shortened to names such as "optimizer/state"."""
    entries: dict[str, dict[str, dict[str, Any]]] = defaultdict(lambda: defaultdict(dict))
    for name, mark in table.items():
        path = name.split("/", 2)
        entries[path[0]]["/".join(path[:2])][name] = mark
    found: dict[str, str] = {}
    for entry, parts in entries.items():
        whole = entry == gradients.ENTRY or len(parts) > _MOST_PARTS
        found |= (
            {entry: _checksum_of(parts)} if whole else {n: _checksum_of(parts[n]) for n in parts}
        )
    return found


def _checksum_of(value: Any) -> str:
    return checksum(json.dumps(value, sort_keys=True).encode())


def compare(old: StepRecord, new: StepRecord) -> Verdict:
    differing = diff(old.checksums, new.checksums)
    if not differing:
        return Verdict(new.step, same=True)
    if changed := diff(old.context, new.context):
        return Verdict(new.step, unchecked=f"{next(iter(changed))} changed since it was recorded")
    first_of_entry: dict[str, str] = {}
    for name in differing:
        first_of_entry.setdefault(name.partition("/")[0], _WORDS.get(name, name))
    first, *others = first_of_entry.values()
    losses = [old.loss, new.loss] if old.loss != new.loss else []
    return Verdict(new.step, same=False, first=first, others=others, losses=losses)


def finding_of(verdict: Verdict) -> Finding:
    """For a step that differed."""
    names = [str(verdict.first), *verdict.others]
    message = (
        f"The replay of step {verdict.step} differs from that step before the restart, so this "
        f"resume is not bit for bit. What differs: {', '.join(names)}. "
    )
    if verdict.losses:
        message += "The loss was {}, and is now {}. ".format(*verdict.losses)
    if verdict.first == _WORDS[BATCH]:
        message += (
            "The data has changed, or loading it depends on earlier calls, on the clock or on a "
            "generator of its own."
        )
        if not verdict.others:
            message += (
                " The state is the same, so the batch may only carry something that differs "
                "between jobs, such as a scratch path: leave that out of it."
            )
    else:
        message += (
            "Something that training changes is not in the saved state, the code has changed, a "
            "kernel is not deterministic, or the state holds a clock time."
        )
    return Finding(Kind.INEXACT, message)
