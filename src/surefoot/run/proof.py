"""A start's checks of its promise, as the session calls them, and what is made of their results."""

import logging
import time
from dataclasses import replace
from typing import Any

from surefoot.data import Batch
from surefoot.errors import SurefootError
from surefoot.folder.folder import RunFolder
from surefoot.folder.records import CheckpointRecord, Verdict
from surefoot.group import Topology
from surefoot.run.check import StepCheck, report
from surefoot.run.inbox import Inbox
from surefoot.run.lapses import Lapses
from surefoot.run.log import RunLog
from surefoot.run.resume import Plan
from surefoot.run.settings import COMPILED_BY_HISTORY, VARYING_SHAPES, can_repeat
from surefoot.state.state import State

log = logging.getLogger("surefoot")


class Proof:
    """Every process makes the same calls."""

    def __init__(
        self,
        folder: RunFolder,
        state: State,
        topology: Topology,
        run_log: RunLog,
        inbox: Inbox,
        *,
        strict: bool,
    ) -> None:
        self.conditions: dict[str, Any] = {}
        """What training has shown that keeps a resume from level 1."""
        self._folder, self._topology, self._log, self._inbox = folder, topology, run_log, inbox
        self._strict = strict
        self._check = StepCheck(folder.step_records, state, topology.world)
        self._lapses = Lapses(state, speaks=topology.writes)
        self._verdict: Verdict | None = None  # on the first step, before that is taken
        self._inexact: list[str] = []

    @property
    def check_status(self) -> str:
        """Whether a resume's first step will be checked, as its event says it."""
        return "unchecked" if self._verdict and self._verdict.unchecked else "pending"

    @property
    def wants_a_step(self) -> bool:
        """Whether a stop should wait for the record of the step after its save."""
        return self._strict and self._check.watching

    def depends_on(self, **values: Any) -> None:
        self._check.depends_on(**values)

    def restored(self, plan: Plan, record: CheckpointRecord, mismatches: list[str]) -> None:
        self._inexact += [f"once restored, {each}" for each in mismatches[:1]]
        self._verdict = self._check.after_restore(plan, record.token)

    def begin(self, plan: Plan) -> Plan:
        """The plan, with what only acting on it could show. Whoever found that has warned of it."""
        assert plan.work is not None
        if plan.action == "resume" and not plan.finished and (other := plan.work.seek(plan.cursor)):
            if self._strict:
                raise SurefootError(f"This resume is not exact, and strict=True: {other}.")
            self._inexact.append(other)
        if self._inexact and self._check.recording:
            self._check.cancel()  # an exact resume must not be compared with this one
        if self._inexact:
            plan = replace(plan, level=3, reasons=[*plan.reasons, *self._inexact], replays=False)
        info = plan.info
        self.depends_on(settings=info.settings, target=info.target, best=info.options["best"])
        if info.environment.get("repeatable", True):  # a swarm steps optimizers of its own
            self._lapses.watch(first_start=plan.action == "start")
        if self._verdict and not plan.finished:
            return replace(plan, info=info.with_check(self._verdict))
        return plan

    def begin_step(self, batch: Batch | None) -> None:
        self._lapses.begin_step(batch)
        self._check.begin_step(batch)

    def end_step(self, step: int) -> Verdict | None:
        """A verdict is for the caller to store, and then to `tell`."""
        verdict = None
        if self._check.watching:
            began = time.perf_counter()
            self.depends_on(amendments=self._inbox.amendments.up_to(step).as_json())
            loss, updated = self._log.value("loss"), self._lapses.updated
            verdict = self._check.end_step(step, loss, updated=updated)
            self._log.spend("save", time.perf_counter() - began)
        self._lapses.end_step(logged=bool(self._log.pending))
        return verdict

    def tell(self, verdict: Verdict) -> None:
        if verdict.same is not None:
            fields = {key: value for key, value in verdict.as_json().items() if key != "step"}
            self._log.event(verdict.step, "check", **fields)
        if verdict.same is False:
            self._log.expect_no_replay()
            report(verdict, strict=self._strict, warns=self._topology.writes)

    def before_save(self) -> None:
        if not self.conditions and self._topology.world.any(self._lapses.shapes_vary()):
            self.conditions = {VARYING_SHAPES: True}
            if self._topology.writes:
                log.warning("A resume may not give the same bits: %s.", COMPILED_BY_HISTORY)

    def after_save(self, record: CheckpointRecord) -> None:
        if can_repeat(record.environment):
            self._check.after_save(record.token)

    def roll_back(self) -> None:
        self._check.cancel()

    def finish(self) -> None:
        self._lapses.finish()
        self._topology.world.first(self._folder.step_records.clear)

    def close(self) -> None:
        self._lapses.close()
