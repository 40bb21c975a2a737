"""A resume redoes a step whose result is known, and compares.

The step after each save is recorded: checksums of its batch and of the state after it, and a
measure of its update. A start that resumes from that save takes the same step first.
"""

import json
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import Tensor

from surefoot.checkpoint import own
from surefoot.data import Batch, nested
from surefoot.errors import SurefootError
from surefoot.findings import Finding, Kind
from surefoot.folder.records import StepRecord, Verdict
from surefoot.folder.step_records import StepRecords
from surefoot.group import Group
from surefoot.run import closeness
from surefoot.run.resume import Plan
from surefoot.state import gradients
from surefoot.state.digest import diff, digest_later, leaves
from surefoot.state.state import State
from surefoot.storage.content import checksum

BATCH = "_batch"  # no entry of the user's starts with an underscore
_WORDS = {BATCH: "batch", gradients.ENTRY: "gradients"}
# An entry with more parts than this has one checksum, and only so many processes are measured.
_MOST_PARTS, _MOST_MEASURED = 64, 4


@dataclass(frozen=True)
class _Watched:
    """The step that is to be recorded and, if it has a record already, compared."""

    token: str
    before: Mapping[str, Tensor]
    expected: StepRecord | None = None
    same_kernels: bool = True
    batch: dict[str, str] = field(default_factory=dict)


class _Result(NamedTuple):
    """One process's share of a `StepRecord`."""

    checksums: dict[str, str]
    rounded: str
    counted: str
    measures: closeness.Measures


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

    def watch(self, token: str) -> None:
        """Call when the state is that of the checkpoint with this token."""
        before: Mapping[str, Tensor] = {}
        with suppress(SurefootError):
            before = closeness.sample(leaves(self._captured(with_gradients=False)))
        self._watched = _Watched(token, before)

    def expect(self, plan: Plan, token: str) -> Verdict:
        """Find the record of the step after a restore. Gives the verdict so far."""
        record = self._group.first(lambda: self._records.load(token))
        if plan.step in plan.info.accepted:
            return Verdict(plan.step + 1, unchecked="a change was accepted")
        if not plan.only_rounds:
            return Verdict(plan.step + 1, unchecked=f"the resume is level {plan.level}")
        if record is None or self._watched is None:
            why = "it has no record, as after a kill within it or a restart from memory"
            return Verdict(plan.step + 1, unchecked=why)
        self._watched = replace(self._watched, expected=record, same_kernels=plan.replays)
        return Verdict(plan.step + 1)

    def cancel(self) -> None:
        self._watched = None

    def begin_step(self, batch: Batch | None) -> None:
        if self._watched is not None and batch is not None:
            # Now, as the step may change its batch in place.
            mine = nested.digest([part.data for part in batch.micro_batches], text=False)
            self._watched = replace(self._watched, batch={BATCH: mine})

    def end_step(self, step: int, loss: object, *, updated: bool) -> Verdict | None:
        """Record the step, or give the verdict on it.

        A step that `updated` nothing, as within accumulation, shows only in its gradients.
        """
        watched, self._watched = self._watched, None
        if watched is None:
            return None
        results = self._group.each(lambda: self._result(watched, updated=updated))
        each = [one for one in results if one is not None]
        if len(each) < len(results):
            why = "the state after it holds something that cannot be stored"
            return Verdict(step, unchecked=why) if watched.expected else None
        names = {name: None for one in each for name in one.checksums}
        record = StepRecord(
            step,
            {name: _checksum_of([one.checksums.get(name) for one in each]) for name in names},
            {name: _checksum_of(value) for name, value in self._context.items()},
            None if loss is None else repr(loss),
            _checksum_of([one.rounded for one in each]),
            _checksum_of([one.counted for one in each]),
            {name: measure for one in each for name, measure in one.measures.items()},
        )
        if watched.expected is not None:
            return self._group.broadcast(compare(watched.expected, record, watched.same_kernels))
        if self._group.rank == 0:
            self._records.add(watched.token, record)
        return None

    def _captured(self, *, with_gradients: bool) -> dict[str, Any]:
        """Surefoot's own entries are left out: they may rightly differ after a resume."""
        entries = self._state.entries
        values = self._state.capture([name for name in entries if not name.startswith("_")])
        if with_gradients and gradients.ENTRY in entries:
            values[gradients.ENTRY] = {"pending": entries[gradients.ENTRY].capture()["pending"]}
        return values

    def _result(self, watched: _Watched, *, updated: bool) -> _Result | None:
        try:
            found = leaves(self._captured(with_gradients=not updated))
            later = digest_later(found)
        except SurefootError:  # only a save may refuse the state
            return None
        rank = self._group.rank
        measures = closeness.measure(found, watched.before) if rank < _MOST_MEASURED else {}
        table = later()
        return _Result(
            watched.batch | _by_part(table),
            _checksum_of({k: table[k] for k, v in found.items() if closeness.is_rounded(k, v)}),
            _checksum_of({k: table[k] for k, v in found.items() if closeness.is_counted(k, v)}),
            {own.prefix(rank) + name: measure for name, measure in measures.items()},
        )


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


def compare(old: StepRecord, new: StepRecord, same_kernels: bool) -> Verdict:
    differing = diff(old.checksums, new.checksums)
    if not differing:
        return Verdict(new.step, same=True)
    if changed := diff(old.context, new.context):
        return Verdict(new.step, unchecked=f"{next(iter(changed))} changed since it was recorded")
    if _is_close(old, new, same_kernels):
        return Verdict(new.step, same=False, close=True)
    first_of_entry: dict[str, str] = {}
    for name in differing:
        first_of_entry.setdefault(name.partition("/")[0], _WORDS.get(name, name))
    first, *others = first_of_entry.values()
    losses = [old.loss, new.loss] if old.loss != new.loss else []
    return Verdict(new.step, same=False, first=first, others=others, losses=losses)


def _is_close(old: StepRecord, new: StepRecord, same_kernels: bool) -> bool:
    """Whether rounding or a clock explains how they differ."""
    tolerance = closeness.ON_THE_SAME_KERNELS if same_kernels else closeness.ON_OTHER_KERNELS
    within = closeness.within_rounding(old.measures, new.measures, tolerance)
    other_batch = old.checksums.get(BATCH) != new.checksums.get(BATCH)
    if within is False or not old.measures or (within is None and other_batch):
        return False
    if old.rounded == new.rounded:  # then no count has an excuse, as that of right answers might
        return old.counted == new.counted
    return not same_kernels or not (within is None or other_batch)


def finding_of(verdict: Verdict) -> Finding:
    """For a step that was not the same."""
    if verdict.close:
        return Finding(
            Kind.NOTE,
            f"The replay of step {verdict.step} differs from that step before the restart by no "
            "more than rounding or a clock's reading. So this resume keeps the samples and the "
            "state (level 2), but may not give the same bits.",
        )
    names = [str(verdict.first), *verdict.others]
    message = (
        f"The replay of step {verdict.step} differs from that step before the restart, by more "
        f"than rounding. What differs: {', '.join(names)}. "
    )
    if verdict.losses:
        message += "The loss was {}, and is now {}. ".format(*verdict.losses)
    if verdict.first == _WORDS[BATCH]:
        message += (
            "The data has changed, or loading it depends on earlier calls, on the clock or on a "
            "generator of its own."
        )
    else:
        message += "Something that training changes is not in state=, or the code has changed."
    return Finding(Kind.INEXACT, message)
